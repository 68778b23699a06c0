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
    """Count the GPUs. One that is present but unusable raises or warns, so the CPU never takes its place silently."""
    if sys.platform == "win32":
        advice = "For a GPU, use WSL; to silence this, set TILEWRIGHT_DEVICE=cpu."
        warnings.warn(f"tilewright uses GPUs only on Linux, so kernels run on the simulator. {advice}", stacklevel=1)
        return 0
    library = _load()
    has_device_file = any(_ROOT.glob("dev/nvidia[0-9]*"))
    status = _STUB_LIBRARY if library is None else library.cuInit(0)
    if status == _NO_DEVICE and "CUDA_VISIBLE_DEVICES" in os.environ:
        return 0
    # WSL has /dev/dxg for a GPU of any maker, so it counts only if NVIDIA's driver is there too.
    is_on_wsl = status not in (_STUB_LIBRARY, _NO_DEVICE) and (_ROOT / "dev/dxg").exists()
    if status and not (has_device_file or is_on_wsl):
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
    if not status:
        status = library.cuDeviceGetCount(ctypes.byref(count))
    if status:
        raise DeviceError(f"the NVIDIA driver cannot use its GPU (error {status}), so see nvidia-smi, or {ADVICE}")
    return count.value


def _load() -> Any:
    try:
        return ctypes.CDLL(_LIBRARY) if sys.platform == "linux" else None
    except OSError:
        return None


def _has_card_without_driver() -> bool:
    """Look for an NVIDIA card with no driver bound. One with a driver but no file in /dev is the container host's."""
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


@functools.cache
def encode_function() -> Any:
    """`cuTensorMapEncodeTiled` in the same way, since a launch on a new shape calls it for each tensor map."""
    return ctypes.PyDLL(_LIBRARY).cuTensorMapEncodeTiled


def check(result: tuple[Any, ...]) -> Any:
    """Raise if a driver call failed, and otherwise return its value. The bindings return the status first."""
    if result[0]:
        raise error_for(result[0])
    return result[1] if len(result) > 1 else None


def is_done(result: tuple[Any, ...]) -> bool:
    """Interpret the result of `cuStreamQuery` or `cuEventQuery`."""
    if result[0] == NOT_READY:
        return False
    check(result)
    return True


def error_for(status: int) -> Exception:
    try:
        code = api().CUresult(status)
        text = f"{code.name}: {(api().cuGetErrorString(code)[1] or b'unknown to this driver').decode()}"
    except ValueError:  # the driver is newer than the bindings
        text = f"CUDA error {status}"
    return OutOfMemoryError(text) if status == OUT_OF_MEMORY else DeviceError(text)
