"""Brings a tensor's contents to the host."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tilewright.dtypes import host_data
from tilewright.runtime import streams
from tilewright.runtime.devices import settle_all
from tilewright.runtime.recording import refuse_while_recording
from tilewright.tensors.base import TensorBase


class Reading(TensorBase):
    """The methods of `Tensor` that wait for it and return host values."""

    __slots__ = ()

    def numpy(self) -> Any:
        """Wait for this tensor, and copy it to a NumPy array. Padding reads as zeros."""
        return _to_numpy(self)

    def item(self) -> Any:
        """Wait for a tensor of one element, and give that as a Python value."""
        if self.size != 1:
            raise ValueError(f"item() needs exactly one element, and this tensor has shape {self.shape}")
        return host_data.to_python(self.numpy().reshape(self.dtype.numpy.shape), self.dtype)

    def tolist(self) -> Any:
        """Wait for this tensor, and give it as nested lists."""
        return host_data.to_python(self.numpy(), self.dtype)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is neither true nor false")
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or not self.dtype.is_integer:
            raise TypeError("only an integer tensor with no axes is an index")
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.shape else super().__format__(spec)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("converting a tensor to NumPy copies it; numpy.from_dlpack shares one that is on the CPU")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)


def _to_numpy(tensor: TensorBase) -> Any:
    refuse_while_recording("read a tensor")
    own = tensor._geometry
    nbytes = own.high - own.low
    if nbytes > 2 * own.size * own.dtype.size + 4096 and not own.dtype.has_atomic:
        return _to_numpy(tensor.copy())  # it is mostly gaps, so gather it on the device first
    raw = np.empty(nbytes, np.uint8)
    queue = own.device.queue.get()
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
