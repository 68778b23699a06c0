"""Finds NVIDIA's two libraries, the driver and NVRTC.

Both NVRTC 12 and NVRTC 13 may be installed, and PyTorch loads its own on import. cuda-bindings would take whichever
was loaded first, so NVRTC is chosen here, by what the driver can run, and called through ctypes.
"""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

DRIVER = "libcuda.so.1"
OLDEST_NVRTC = (12, 8)  # the first that has every instruction which we print
NVRTC_PACKAGES = {13: "nvidia-cuda-nvrtc==13.*", 12: "nvidia-cuda-nvrtc-cu12>=12.8"}
_FOLDERS_IN_WHEELS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}


class NvrtcFile(NamedTuple):
    path: str
    size: int
    modified: int  # with the size, it stands for the patch number that NVRTC does not tell


class Nvrtc(NamedTuple):
    functions: Any
    version: tuple[int, int]
    path: str

    def __str__(self) -> str:
        return f"NVRTC {self.version[0]}.{self.version[1]}, from {self.path}"


def driver() -> Any:
    return _open(DRIVER)


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver has. Asking does not initialise it, so a later fork is safe."""
    library, version = driver(), ctypes.c_int()
    if library is not None:
        library.cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def suitable_majors() -> tuple[int, ...]:
    """The versions of NVRTC whose cubins the driver loads, the best first."""
    version = driver_version()
    return (12,) if version and version[0] == 12 else (13, 12)


@functools.cache
def nvrtc_file() -> NvrtcFile:
    """Choose NVRTC, or raise an `OSError`. A wheel's is not loaded, which takes as long as a cached first call."""
    # One that does not suit the driver can still compile for `explain`. The runtime refuses to open a GPU with it.
    majors = dict.fromkeys([*suitable_majors(), *NVRTC_PACKAGES])
    path = os.environ.get("TILEWRIGHT_NVRTC") or next(filter(None, map(_find_nvrtc, majors)), None)
    if path is None:
        raise FileNotFoundError("there is no libnvrtc.so.13 or libnvrtc.so.12")
    status = os.stat(path)
    return NvrtcFile(os.path.realpath(path), status.st_size, status.st_mtime_ns)


@functools.cache
def nvrtc() -> Nvrtc:
    """Load the chosen NVRTC, or raise an `OSError`."""
    path = nvrtc_file().path
    functions, major, minor = ctypes.CDLL(path), ctypes.c_int(), ctypes.c_int()
    if not hasattr(functions, "nvrtcVersion"):
        raise OSError(f"{path} is another library")
    functions.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    functions.nvrtcGetErrorString.restype = ctypes.c_char_p
    # NVRTC opens this by name, and some of its wheels do not look beside themselves.
    _open(str(Path(path).with_name(f"libnvrtc-builtins.so.{major.value}.{minor.value}")))
    return Nvrtc(functions, (major.value, minor.value), path)


def _find_nvrtc(major: int) -> str | None:
    """In a wheel, or else wherever the system's loader finds it, as in a toolkit."""
    name = f"libnvrtc.so.{major}"
    in_wheels = (os.path.join(folder, _FOLDERS_IN_WHEELS[major], name) for folder in sys.path)
    return next(filter(os.path.exists, in_wheels), None) or _file_of(_open(name))


class _SymbolInfo(ctypes.Structure):
    """The `Dl_info` that `dladdr` fills."""

    _fields_ = [("file", ctypes.c_char_p), ("unused", ctypes.c_void_p * 3)]


def _file_of(library: Any) -> str | None:
    info = _SymbolInfo()
    if library is None or not library.dladdr(library.nvrtcVersion, ctypes.byref(info)):
        return None
    return os.fsdecode(info.file)


def _open(name: str) -> Any:
    try:
        return ctypes.CDLL(name) if sys.platform == "linux" else None
    except OSError:
        return None
