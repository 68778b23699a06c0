"""Finds devices by name."""

import atexit
import os
import re
import sys
import threading
import traceback
from typing import Any

from tilewright.errors import DeviceError
from tilewright.runtime import driver
from tilewright.runtime.device import Device
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.host import HostDevice

OPEN: dict[str, Device] = {"cpu": HostDevice()}
_opening = threading.Lock()


def get_device(name: Any = None) -> Device:
    """The device of this name, or the default one: TILEWRIGHT_DEVICE, else the first GPU, else the CPU."""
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
        raise DeviceError(f"there is no {name}: this machine has {count or 'no'} usable NVIDIA GPU{'s' * (count > 1)}")
    with _opening:
        if name not in OPEN:
            OPEN[name] = CudaDevice(int(match[1]))
    return OPEN[name]


def synchronize() -> None:
    """Wait for all work on every device in use, and raise a kernel's fault if there was one."""
    for device in list(OPEN.values()):
        device.drain()
        device.settle()


@atexit.register
def _raise_at_exit(process: int = os.getpid()) -> None:
    try:
        for device in list(OPEN.values()) if os.getpid() == process else ():
            device.settle()
    except Exception as error:
        traceback.print_exception(error.with_traceback(None))
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exit handler has no other way to fail the process


def _after_fork() -> None:
    global _opening
    _opening = threading.Lock()
    for device in OPEN.values():
        device.lock._at_fork_reinit()  # type: ignore[attr-defined]
        if isinstance(device, CudaDevice):
            device.watch.distrust()  # sends every launch down the path that notices the fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
