"""Identifies the two programs that make an artifact, this package and NVRTC, for the cache's keys."""

from __future__ import annotations

import ctypes
import hashlib
import os
import sys
from importlib import resources
from importlib.resources.abc import Traversable

from tilewright.backends.cuda.codegen import nvrtc

_NVRTC_NAMES = ("libnvrtc.so.13", "libnvrtc.so.12")
_NVRTC_IN_WHEEL = "nvidia/cu13/lib/libnvrtc.so.13"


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


def nvrtc_identity() -> str:
    """Identify the NVRTC that this process has loaded, or would load.

    Loading it takes about as long as the rest of a cached first call, so its file stands for it where that is known.
    """
    path = _loaded_nvrtc() or _nvrtc_in_wheel()
    if path is None:
        identity = nvrtc.identity()  # which loads it
        path = _loaded_nvrtc()
        if path is None:
            return identity
    status = os.stat(path)
    return f"{os.path.realpath(path)!r} {status.st_size} {status.st_mtime_ns}"


class _SymbolInfo(ctypes.Structure):
    """The `Dl_info` that `dladdr` fills."""

    _fields_ = [("file", ctypes.c_char_p), ("unused", ctypes.c_void_p * 3)]


def _loaded_nvrtc() -> str | None:
    """The file of the NVRTC that is already in this process. Another library, such as PyTorch, may have loaded it."""
    if sys.platform != "linux":
        return None
    for name in _NVRTC_NAMES:
        try:
            library = ctypes.CDLL(name, os.RTLD_NOLOAD)
        except OSError:
            continue
        info = _SymbolInfo()
        if library.dladdr(library.nvrtcVersion, ctypes.byref(info)) and os.path.exists(info.file):
            return os.fsdecode(info.file)
    return None


def _nvrtc_in_wheel() -> str | None:
    """The file that the package nvidia-cuda-nvrtc installed, which is the loader's first choice."""
    candidates = (os.path.join(folder, _NVRTC_IN_WHEEL) for folder in sys.path)
    return next(filter(os.path.exists, candidates), None)
