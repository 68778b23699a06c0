"""Brings a tensor's contents to the host."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.dtypes import host_data
from tilewright.runtime import streams
from tilewright.runtime.devices import settle_all
from tilewright.runtime.recording import refuse_while_recording

if TYPE_CHECKING:
    from tilewright.tensors.tensor import Tensor


def to_numpy(tensor: Tensor) -> Any:
    refuse_while_recording("read a tensor")
    own = tensor._geometry
    nbytes = own.high - own.low
    if nbytes > 2 * own.size * own.dtype.size + 4096 and not own.dtype.has_atomic:
        return tensor.copy().numpy()  # it is mostly gaps, so gather it on the device first
    raw, queue = np.empty(nbytes, np.uint8), own.device.queue.get()
    streams.wait(streams.positions(tensor._writers()))  # first without the lock, which other threads need
    with own.device.lock:
        if tensor._storage.unfilled:
            nbytes = 0
        elif nbytes:
            tensor._expose(queue, write=False)
            with own.device.despite_capture():
                own.device.copy(queue.handle, raw.ctypes.data, tensor._pointer + own.low, nbytes)
            queue.position().wait()
    settle_all()
    tensor._raise_if_damaged()
    if not nbytes:
        return host_data.blank(own.shape, own.dtype)
    strides = [stride * own.dtype.size for stride in own.strides]
    array = np.ndarray(own.shape, own.dtype.numpy, raw, -own.low, strides)
    return host_data.to_array(array, own.dtype)[0]
