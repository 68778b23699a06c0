"""Finds devices by name."""

import atexit
import contextlib
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

from tilewright.errors import DeviceError, OutOfMemoryError
from tilewright.runtime import driver
from tilewright.runtime.device import Block, Device
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.host import HostDevice, physical_bytes
from tilewright.runtime.locks import new_lock
from tilewright.runtime.recording import CaptureError, refuse_while_recording

OPEN: dict[str, Device] = {"cpu": HostDevice()}
_opening = new_lock()


def get_device(name: Any = None) -> Device:
    """Return the device of this name, or the default one: TILEWRIGHT_DEVICE, else the first GPU, else the CPU."""
    if isinstance(name, Device):
        return name
    if name is None:
        name = os.environ.get("TILEWRIGHT_DEVICE") or ("cuda" if driver.device_count() else "cpu")
    name = "cuda:0" if str(name) == "cuda" else str(name)
    return OPEN.get(name) or _open(name)


def _open(name: str) -> Device:
    match = re.fullmatch(r"cuda:(0|[1-9]\d*)", name)
    if match is None:
        raise ValueError(f'{name!r} is not a device; choose "cpu", "cuda" or "cuda:N"')
    count = driver.device_count()
    if int(match[1]) >= count:
        gpus = "GPUs" if count > 1 else "GPU"
        raise DeviceError(f"there is no {name}: this machine has {count or 'no'} usable NVIDIA {gpus}")
    with _opening:
        if name not in OPEN:
            OPEN[name] = CudaDevice(int(match[1]))
    return OPEN[name]


@contextlib.contextmanager
def locked(devices: Iterable[Device]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device in sorted(devices, key=lambda device: device.name):
            stack.enter_context(device.lock)
        yield


def _usable() -> list[Device]:
    return [device for device in list(OPEN.values()) if not getattr(device, "is_forked", False)]


def settle_all() -> None:
    """After a wait, raise a kernel's fault if one has come to light."""
    for device in _usable():
        if device.imports.has_leases:
            with device.lock:
                device.imports.end_leases()
        device.settle()


def synchronize() -> None:
    """Wait for all work on every device in use, and raise a kernel's fault if there was one."""
    refuse_while_recording("wait")
    if any(device.foreign_capture(device.queue.get()) for device in _usable()):
        raise CaptureError("cannot wait for the device while this thread records another library's graph")
    for device in _usable():
        device.drain()
    settle_all()


def memory_stats(device: Any = None) -> dict[str, int]:
    """Bytes that tensors and graphs hold ("allocated"), that are kept for reuse ("cached"), and both ("reserved")."""
    return get_device(device).memory_stats()


def empty_cache() -> None:
    """Give the memory that is kept for reuse back to the driver, once the work on it has ended."""
    refuse_while_recording("empty the cache")
    for device in _usable():
        device.empty_cache()


def pinned_block(nbytes: int) -> Block:
    """Allocate page-locked host memory, or plain memory if there is no GPU to lock it for."""
    limit = physical_bytes() // 2  # locked pages cannot be swapped, so more would starve the system
    gpu = _any_gpu()
    block = None
    if nbytes <= limit:
        block = gpu.pinned.allocate(nbytes, OPEN["cpu"].default_queue) if gpu else OPEN["cpu"].allocate(nbytes)
    if block is None:
        raise OutOfMemoryError(f"cannot pin {nbytes} bytes; the limit is half of host memory, {limit} bytes")
    return block


def _any_gpu() -> Any:
    """Return a GPU that is in use, or else the default one, or None."""
    for device in _usable():
        if isinstance(device, CudaDevice):
            return device
    chosen = os.environ.get("TILEWRIGHT_DEVICE", "")
    try:
        if not driver.device_count():
            return None
        return get_device(chosen if chosen.startswith("cuda") else "cuda")
    except DeviceError:
        if chosen != "cpu":  # which is what the error advises
            raise
        return None


@atexit.register
def _raise_at_exit(process: int = os.getpid()) -> None:
    """Fail the process if a kernel failed and nobody waited for it."""
    if os.getpid() != process:  # a forked child
        return
    try:
        for device in _usable():
            if device.watch.log or device.watch.standing:
                device.drain()
            device.settle()
    except Exception as error:
        traceback.print_exception(error.with_traceback(None))
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exit handler has no other way to fail the process


def _after_fork() -> None:
    for device in OPEN.values():
        if isinstance(device, CudaDevice):
            device.is_forked = True
            device.watch.log.append(((), 0))  # sends every launch down the path that notices the fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
