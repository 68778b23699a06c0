"""Loads the CUDA driver, on first use, and turns its status codes into exceptions."""

import contextlib
import ctypes
import functools
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from tilewright.errors import DeviceError, OutOfMemoryError

_LIBRARY = "libcuda.so.1"
_MIN_VERSION = 13000
OUT_OF_MEMORY, _STUB_LIBRARY, _NO_DEVICE, NOT_READY = 2, 34, 100, 600  # status codes
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2  # the handles of the two default streams
_NEEDED = "NVIDIA driver 580 or later"
ADVICE = "set TILEWRIGHT_DEVICE=cpu to run on the simulator"
_ROOT = Path("/")


@functools.cache
def device_count() -> int:
    """How many GPUs there are. One that is present but unusable never becomes the CPU unannounced."""
    if sys.platform == "win32":
        advice = "For a GPU, use WSL; to silence this, set TILEWRIGHT_DEVICE=cpu."
        warnings.warn(f"tilewright uses GPUs only on Linux, so kernels run on the simulator. {advice}", stacklevel=1)
        return 0
    library, is_offered = _load(), any(_ROOT.glob("dev/nvidia[0-9]*"))
    status = _STUB_LIBRARY if library is None else library.cuInit(0)
    if status == _NO_DEVICE and "CUDA_VISIBLE_DEVICES" in os.environ:
        return 0
    is_offered |= status not in (_STUB_LIBRARY, _NO_DEVICE) and (_ROOT / "dev/dxg").exists()  # WSL's, for any maker
    if status and not is_offered:
        if _has_card_without_driver():
            warnings.warn(f"this machine's NVIDIA GPU is not used, because that needs {_NEEDED}", stacklevel=1)
        return 0
    if status == _STUB_LIBRARY:
        raise DeviceError(f"there is an NVIDIA GPU but no {_LIBRARY}, so install {_NEEDED}, or {ADVICE}")
    version, count = ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    if 0 < version.value < _MIN_VERSION:
        found = f"{version.value // 1000}.{version.value % 1000 // 10}"
        raise DeviceError(f"this driver has only CUDA {found}, so install {_NEEDED}, or {ADVICE}")
    if status or (status := library.cuDeviceGetCount(ctypes.byref(count))):
        raise DeviceError(f"the NVIDIA driver cannot use its GPU (error {status}), so see nvidia-smi, or {ADVICE}")
    return count.value


def _load() -> Any:
    try:
        return ctypes.CDLL(_LIBRARY) if sys.platform == "linux" else None
    except OSError:
        return None


def _has_card_without_driver() -> bool:
    """A card that has its driver, but no file in /dev, belongs to the host of this container."""
    for card in _ROOT.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            is_gpu = (card / "vendor").read_text().strip() == "0x10de" and (card / "class").read_text()[:4] == "0x03"
            if is_gpu and (card / "driver").resolve().name not in ("nvidia", "vfio-pci"):
                return True
    return False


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
    try:
        code = api().CUresult(status)
        text = f"{code.name}: {(api().cuGetErrorString(code)[1] or b'unknown to this driver').decode()}"
    except ValueError:  # the driver is newer than the bindings
        text = f"CUDA error {status}"
    return OutOfMemoryError(text) if status == OUT_OF_MEMORY else DeviceError(text)
