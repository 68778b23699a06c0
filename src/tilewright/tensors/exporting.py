"""Lends a tensor's memory to other libraries."""

from __future__ import annotations

import operator
import sys
from typing import Any, Self

from tilewright import dtypes
from tilewright.runtime import foreign_capture
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.recording import refuse_while_recording
from tilewright.tensors import dlpack, ownership
from tilewright.tensors.base import TensorBase

_NO_ORDERING = -1  # as a DLPack stream


class Exporting(TensorBase):
    """The DLPack and CUDA array protocols of `Tensor`."""

    __slots__ = ("_lent_copy",)
    _lent_copy: Self  # what `__cuda_array_interface__` describes, if it could not be this tensor

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._geometry.device.dlpack_id

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        return _to_dlpack(self, stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return _cuda_array_interface(self)


def _to_dlpack(tensor: TensorBase, stream: int | None, max_version: Any, device: Any, copy: bool | None) -> Any:
    own = tensor._geometry
    if not dtypes.is_numeric(own.dtype):
        raise BufferError(f"DLPack cannot describe {own.dtype}")
    if stream is not None and operator.index(stream) < _NO_ORDERING:
        raise ValueError(f"{stream} is not a stream")
    if device is not None and tuple(device) != own.device.dlpack_id:
        if copy is False or device[0] != dlpack.CPU:
            raise BufferError(f"a tensor on {tensor.device} cannot be shared with DLPack device {device}")
        return dlpack.as_copy(_to_dlpack(tensor.to("cpu"), None, max_version, None, None))
    # A consumer may ignore the read-only flag, so bytes that must stay valid are copied too.
    guarded = own.readonly and not tensor._storage.is_foreign
    is_fatal = min(own.strides, default=0) < 0 and _may_be_for_pytorch(max_version)
    handle = None if copy or guarded or is_fatal else ownership.export(tensor._storage, tensor._handle)
    if handle is None:
        if copy is False:
            what = "a reversed view, which PyTorch cannot take," if is_fatal else "a shared or read-only tensor"
            raise BufferError(f"{what} is exported only as a copy")
        return dlpack.as_copy(_to_dlpack(tensor.copy(), stream, max_version, None, None))
    _order_consumer(tensor, stream)
    described = dlpack.Described(tensor._region, own.dtype, own.readonly)
    return dlpack.make(described, own.device.dlpack_id, (tensor._storage, handle), max_version)


def _may_be_for_pytorch(max_version: Any) -> bool:
    """Guess from the call stack whether PyTorch is the consumer.

    It aborts the process on a negative stride, which NumPy and CuPy accept, and DLPack does not say who is asking.
    """
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("tilewright."):
        frame = frame.f_back
    is_bare_capsule = max_version is None and "torch" in sys.modules
    return is_bare_capsule or frame.f_globals.get("__name__", "").startswith("torch.")


def _cuda_array_interface(tensor: Exporting) -> dict[str, Any]:
    own, storage = tensor._geometry, tensor._storage
    if not isinstance(own.device, CudaDevice) or not dtypes.is_numeric(own.dtype):
        raise AttributeError("only a tensor of numbers on a GPU has __cuda_array_interface__")
    guarded = own.readonly and not storage.is_foreign
    # PyTorch asks from C++, so a reversed view is shared only if a library that can take it might be asking.
    is_fatal = min(own.strides, default=0) < 0 and "torch" in sys.modules and not {"cupy", "numba"} & sys.modules.keys()
    if guarded or is_fatal or ownership.export(storage, tensor._handle, for_ever=True) is None:
        # The consumer keeps only this tensor alive, and may ask more than once before it takes a pointer.
        if hasattr(tensor, "_lent_copy"):
            tensor._kernels.assign(tensor._lent_copy, tensor)
        else:
            tensor._lent_copy = tensor.copy()
        return _cuda_array_interface(tensor._lent_copy)
    _order_consumer(tensor, None)
    return {
        "version": 3,
        "shape": own.shape,
        "typestr": "|V1" if own.dtype.is_float and own.dtype.size == 1 else own.dtype.numpy.str,
        "data": (tensor._pointer if own.size else 0, own.readonly),
        "strides": tuple(stride * own.dtype.size for stride in own.strides),
        "stream": 1,
    }


def _order_consumer(tensor: TensorBase, handle: int | None) -> None:
    """Make the consumer's stream wait for our work on the tensor. `handle` is the `stream` of `__dlpack__`."""
    refuse_while_recording("export a tensor")
    storage = tensor._storage
    if storage.lender:
        storage.lender.check()
    device = storage.device
    write = not tensor._geometry.readonly
    if isinstance(device, CudaDevice):
        with device.lock:
            device.imports.export(storage)
            if capture := device.foreign_capture(device.foreign_queue(max(handle or 0, 0))):
                foreign_capture.adopt(capture, storage)
            elif handle == _NO_ORDERING:
                tensor._expose(next(iter(tensor._writers()), device.queue.get()), write=False)
            else:
                queue = device.foreign_queue(handle or 0)
                tensor._expose(queue, write=write)
                queue.last_marker = device.record(queue, sleepy=True) if queue.is_foreign else None
    else:
        tensor._expose(device.queue.get(), write=write)
    device.settle(waited=False)
    tensor._raise_if_damaged()
