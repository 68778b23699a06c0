"""Identifies this package's own source, for the cache's keys."""

from __future__ import annotations

import hashlib
from importlib import resources
from importlib.resources.abc import Traversable


def source_digest(folder: Traversable) -> str:
    """A hash of the names and contents of the source files in a folder, at any depth."""
    digest = hashlib.sha256()
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc", ".cuh")) and entry.is_file():
            digest.update(entry.name.encode() + hashlib.sha256(entry.read_bytes()).digest())
        elif entry.name != "__pycache__" and entry.is_dir():
            digest.update(f"{entry.name}/{source_digest(entry)}".encode())
    return digest.hexdigest()


# Taken on import: the files may be edited or upgraded later, while this process still runs the code that it loaded.
SOURCE_DIGEST = source_digest(resources.files("tilewright"))
