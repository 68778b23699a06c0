"""Brings a few numbers to the host without waiting for the work that is queued after them."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from tilewright.dtypes import uint8
from tilewright.runtime.device import Device
from tilewright.tensors import transfer
from tilewright.tensors.tensor import Tensor

_MOST_BYTES = 1024
_SPARE_BUFFERS: dict[Device, list[Tensor]] = defaultdict(list)  # of pinned memory


def read_later(x: Tensor) -> Callable[[], list[int]]:
    """Queue a copy of a short, contiguous vector of integers. The function that is returned waits for it."""
    device, nbytes = x._geometry.device, x._geometry.high
    if device.is_synchronous:
        return x.tolist
    assert nbytes <= _MOST_BYTES
    spares, queue = _SPARE_BUFFERS[device], device.queue.get()
    try:
        buffer = spares.pop()
    except IndexError:
        buffer = transfer.pinned(_MOST_BYTES, uint8)
    with device.lock:
        if x._storage.readable_on is not queue:
            x._storage.prepare(queue, *x._region.bounds, write=False)
        if buffer._storage.writable_on is not queue:
            buffer._storage.prepare(queue, *buffer._region.bounds, write=True)
        device.copy(queue.handle, buffer._pointer, x._pointer, nbytes)
        copied = device.record(queue)

    def wait() -> list[int]:
        copied.wait()
        numbers = np.frombuffer(ctypes.string_at(buffer._pointer, nbytes), x.dtype.numpy).tolist()
        spares.append(buffer)
        device.settle()
        x._raise_if_damaged()
        return numbers

    return wait
