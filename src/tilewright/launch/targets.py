"""Chooses the target that a kernel is compiled for: its GPU's own, or the one that TILEWRIGHT_TARGET names."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from tilewright.backends.cuda.target import TARGETS, Target
from tilewright.errors import DeviceError
from tilewright.runtime.device import Device
from tilewright.runtime.devices import get_device
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.host import HostDevice
from tilewright.tensors import pytorch

_WITHOUT_A_GPU, H100_MULTIPROCESSORS = "sm_90a", 132


class Destination(NamedTuple):
    target: Target  # decides the schedule, the instructions and the limits
    architecture: str  # of the cubin; another than the target's where a GPU stands in for it

    @staticmethod
    def named(name: str) -> Destination:
        target = Target.named(name)
        return Destination(target, target.architecture)


def requested_target() -> Target | None:
    """The target that TILEWRIGHT_TARGET names, if it is set."""
    name = os.environ.get("TILEWRIGHT_TARGET")
    if not name:
        return None
    if name not in TARGETS:
        raise ValueError(f"TILEWRIGHT_TARGET={name!r} is not a target; unset it, or choose from {', '.join(TARGETS)}")
    return TARGETS[name]


def destination_of(device: Device) -> Destination:
    """What to compile for, for tensors on this device. It raises if a GPU cannot stand in for the requested target."""
    wanted = requested_target()
    if not isinstance(device, CudaDevice):
        return Destination.named(wanted.name if wanted else _WITHOUT_A_GPU)
    if wanted is None:
        return Destination.named(device.target)
    own = Target.named(device.target)
    if missing := missing_from(own, wanted):
        possible = ", ".join(name for name, row in TARGETS.items() if not missing_from(own, row))
        raise DeviceError(
            f"{device.name} is {own.name}, and cannot run as TILEWRIGHT_TARGET={wanted.name}: "
            f"it lacks {', '.join(missing)}. Unset the variable, or choose from {possible}"
        )
    return Destination(wanted, own.architecture)


def multiprocessors_of(device: Device) -> int:
    """Without a GPU, those of an H100."""
    return device.multiprocessors if isinstance(device, CudaDevice) else H100_MULTIPROCESSORS


def target_info(device: Any = None) -> dict[str, Any]:
    """What kernels on a device are compiled for, so that host code can choose their tiles.

    It has the target's "name", the most "shared_bytes" of a block and "tile_bytes" of a tile, whether it has "tma"
    and "wgmma", and the GPU's "multiprocessors". It follows TILEWRIGHT_TARGET, and for the simulator gives the default
    of `compile`, an H100.
    """
    found = get_device("cpu" if pytorch.TRACING.get() else device)  # a traced tensor's device need not exist
    emulated = found.emulates if isinstance(found, HostDevice) else None
    target = Target.named(emulated) if emulated else destination_of(found).target
    return {
        "name": target.name,
        "shared_bytes": target.shared_bytes,
        "tile_bytes": target.tile_bytes,
        "tma": target.tma,
        "wgmma": target.wgmma,
        "multiprocessors": multiprocessors_of(found),
    }


def missing_from(own: Target, wanted: Target) -> list[str]:
    """Name each capability or limit in which `wanted` exceeds `own`."""
    missing = []
    for field, has, needs in zip(Target._fields, own, wanted, strict=True):
        if isinstance(has, int) and isinstance(needs, int) and needs > has:
            limits = {"shared_kib": f"{needs} KiB of shared memory", "max_cluster": f"clusters of {needs} blocks"}
            missing.append(f"{limits[field]} (it has {has})" if field in limits else field)
    return missing
