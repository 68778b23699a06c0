"""Loads the CUDA driver, on first use, and turns its status codes into exceptions."""

import ctypes
import functools
import glob
import sys
from typing import Any

from tilewright.errors import DeviceError, OutOfMemoryError

_LIBRARY = "libcuda.so.1"
_MIN_VERSION = 13000
OUT_OF_MEMORY, NO_DEVICE, NOT_READY = 2, 100, 600


@functools.cache
def device_count() -> int:
    """How many GPUs there are. One that is present but unusable is an error, so that it never becomes the CPU."""
    try:
        library = ctypes.CDLL(_LIBRARY) if sys.platform == "linux" else None
    except OSError:
        library = None
    status = NO_DEVICE if library is None else library.cuInit(0)
    has_hardware = bool(glob.glob("/dev/nvidia[0-9]*"))
    advice = "Set TILEWRIGHT_DEVICE=cpu to run on the simulator."
    if library is None and has_hardware:
        raise DeviceError(f"there is an NVIDIA GPU, but its driver's {_LIBRARY} was not found. {advice}")
    if library is None or status == NO_DEVICE or (status and not has_hardware):
        return 0
    version, count = ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    if version.value < _MIN_VERSION:
        found = f"{version.value // 1000}.{version.value % 1000 // 10}"
        raise DeviceError(
            f"tilewright needs NVIDIA driver 580 or later, for CUDA 13; this one has CUDA {found}. {advice}"
        )
    if status or (status := library.cuDeviceGetCount(ctypes.byref(count))):
        raise DeviceError(f"the NVIDIA driver did not start: error {status}. {advice}")
    return count.value


@functools.cache
def api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DeviceError("using a GPU needs the package cuda-bindings; install it with pip") from None
    return driver


@functools.cache
def launch_function() -> Any:
    """`cuLaunchKernelEx` through ctypes, keeping the GIL, which is the cheapest call that Python has."""
    return ctypes.PyDLL(_LIBRARY).cuLaunchKernelEx


def check(result: tuple[Any, ...]) -> Any:
    """The value from a driver call, which gives its status first."""
    if result[0]:
        raise error_for(result[0])
    return result[1] if len(result) > 1 else None


def error_for(status: int) -> Exception:
    code = api().CUresult(status)
    text = f"{code.name}: {api().cuGetErrorString(code)[1].decode()}"
    return OutOfMemoryError(text) if status == OUT_OF_MEMORY else DeviceError(text)
