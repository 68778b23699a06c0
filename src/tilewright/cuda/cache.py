"""Compiled kernels on disk. An entry is disposable: one that is missing, damaged or unwritable is compiled again."""

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32
_OUR_NAMES = re.compile(r"[0-9a-f]{64}|\.writing-\w+")


def directory() -> Path:
    chosen = os.environ.get("TILEWRIGHT_CACHE")
    return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tilewright")


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def entries() -> dict[Path, int]:
    """The size of each of our files. The folder is the user's choice, so it may hold others."""
    sizes = {}
    for path in directory().iterdir() if directory().is_dir() else ():
        with contextlib.suppress(FileNotFoundError):
            if _OUR_NAMES.fullmatch(path.name) and path.is_file():
                sizes[path] = path.stat().st_size
    return sizes


def clear() -> int:
    found = entries()
    for path in found:
        path.unlink(missing_ok=True)
    return len(found)


def _seal(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(key: str) -> bytes | None:
    try:
        stored = (directory() / key).read_bytes()
    except OSError:
        return None
    payload = stored[_DIGEST_BYTES:]
    return payload if stored[:_DIGEST_BYTES] == _seal(key, payload) else None


def write(key: str, payload: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=folder, prefix=".writing-")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_seal(key, payload) + payload)
            os.replace(temporary, folder / key)
        except OSError:
            os.unlink(temporary)
