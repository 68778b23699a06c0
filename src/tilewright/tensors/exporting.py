"""Lends a tensor's memory to other libraries."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from tilewright import dtypes
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.recording import refuse_while_recording
from tilewright.tensors import dlpack, ownership

if TYPE_CHECKING:
    from tilewright.tensors.tensor import Tensor

_NO_ORDERING = -1


def to_dlpack(tensor: Tensor, stream: int | None, max_version: Any, device: Any, copy: bool | None) -> Any:
    own = tensor._geometry
    if not dtypes.is_numeric(own.dtype):
        raise BufferError(f"DLPack cannot describe {own.dtype}")
    if stream is not None and operator.index(stream) < _NO_ORDERING:
        raise ValueError(f"{stream} is not a stream")
    if device is not None and tuple(device) != own.device.dlpack_id:
        if copy is False or device[0] != 1:
            raise BufferError(f"a tensor on {tensor.device} cannot be shared with DLPack device {device}")
        return dlpack.as_copy(to_dlpack(tensor.to("cpu"), None, max_version, None, None))
    # A consumer may ignore the read-only flag, so bytes that must stay valid are copied too.
    guarded = own.readonly and not tensor._storage.is_foreign
    handle = None if copy or guarded else ownership.export(tensor._storage, tensor._handle)
    if handle is None:
        if copy is False:
            raise BufferError("a shared or read-only tensor is exported only as a copy")
        return dlpack.as_copy(to_dlpack(tensor.copy(), stream, max_version, None, None))
    _complete(tensor, stream)
    described = dlpack.Described(tensor._region, own.dtype, own.readonly)
    return dlpack.make(described, own.device.dlpack_id, (tensor._storage, handle), max_version)


def cuda_array_interface(tensor: Tensor) -> dict[str, Any]:
    own, storage = tensor._geometry, tensor._storage
    if not isinstance(own.device, CudaDevice) or not dtypes.is_numeric(own.dtype):
        raise AttributeError("only a tensor of numbers on a GPU has __cuda_array_interface__")
    guarded = own.readonly and not storage.is_foreign
    if guarded or ownership.export(storage, tensor._handle, for_ever=True) is None:
        # The consumer keeps only this tensor alive, and may ask more than once before it takes a pointer.
        storage.lent_copies += (tensor.copy(),)
        return cuda_array_interface(storage.lent_copies[-1])
    _complete(tensor, None)
    return {
        "version": 3,
        "shape": own.shape,
        "typestr": own.dtype.numpy.str,
        "data": (tensor._pointer if own.size else 0, own.readonly),
        "strides": tuple(stride * own.dtype.size for stride in own.strides),
        "stream": 1,
    }


def _complete(tensor: Tensor, handle: int | None) -> None:
    """Make a tensor complete for another library's stream, given as DLPack numbers them."""
    refuse_while_recording("export a tensor")
    storage = tensor._storage
    device = storage.device
    write = not tensor._geometry.readonly
    if isinstance(device, CudaDevice):
        with device.lock:
            device.imports.visible.add(storage)
            if handle == _NO_ORDERING:
                tensor._expose(next(iter(tensor._writers()), device.queue.get()), write=False)
            else:
                queue = device.foreign_queue(handle or 0)
                tensor._expose(queue, write=write)
                queue.last_marker = device.record(queue, sleepy=True) if queue.is_foreign else None
    else:
        tensor._expose(device.queue.get(), write=write)
    device.settle(waited=False)
    tensor._raise_if_damaged()
