"""Uploads of host data, copies between devices, and page-locked host memory."""

from __future__ import annotations

from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType, host_data
from tilewright.errors import OwnershipError
from tilewright.runtime import work
from tilewright.runtime.device import Device
from tilewright.runtime.devices import get_device, locked, pinned_block
from tilewright.runtime.recording import CAPTURES, CaptureError, current_recording, refuse_while_recording
from tilewright.runtime.storage import allocate_storage
from tilewright.tensors.geometry import as_shape, dense_like
from tilewright.tensors.ownership import Handle
from tilewright.tensors.tensor import Tensor, allocate, allocate_as, view_of


def pinned(shape: Any, dtype: Any = None) -> Tensor:
    """A tensor of zeros in page-locked host memory. Copies between it and a GPU do not block the host.

    Its device is "cpu", and whatever the host does with it first waits for the copies in flight.
    """
    dtype = dtypes.storable(dtypes.float32 if dtype is None else dtype)
    own = dense_like(get_device("cpu"), dtype, as_shape(shape), None)
    storage = allocate_storage(own.device, own.high, dtype.align, pinned_block(own.high + dtype.align))
    storage.is_pinned = True
    with own.device.lock:  # now, because a GPU's fill could not reach it
        storage.prepare(own.device.default_queue, storage.address, storage.address + storage.nbytes, write=True)
    return view_of(storage, own.at(storage.address), own.dtype, Handle())


def tensor_of(data: Any, dtype: DType | None, device: Device) -> Tensor:
    """Check host data, and upload it to a new tensor."""
    array, dtype = host_data.to_array(data, dtype)
    tensor = allocate(host_data.element_shape(array, dtype), dtype, device)
    if array.nbytes:
        storage = tensor._storage
        queue = device.queue.get()
        if device.foreign_capture(queue):
            queue = device.default_queue
        with device.lock:
            storage.born_in = None
            storage.prepare(queue, *tensor._region.bounds, write=True, replaces_all=True)
            device.upload(queue.handle, storage.address, array.ctypes.data, array.nbytes)
    # Each replay of a graph must start from this data, whatever the graph goes on to do with the tensor.
    is_recorded = (CAPTURES and current_recording()) or device.foreign_capture(device.queue.get())
    return tensor.copy() if is_recorded else tensor


def moved_to(source: Tensor, device: Device) -> Tensor:
    """Copy a tensor to another device."""
    own = source._geometry
    if not source._region.is_dense or min(own.strides, default=0) < 0:
        if not source._storage.is_pinned:
            return moved_to(source.copy(), device)
        # Packing it on the host would wait for copies in flight, so the gaps travel too.
        storage = allocate_storage(device, own.high - own.low, own.dtype.align)
        spread = view_of(storage, own.at(storage.address - own.low), own.dtype, None)
        copy_bytes(spread, source)
        return spread.copy()
    target = allocate_as(dense_like(device, own.dtype, own.shape, own.strides))
    copy_bytes(target, source)
    return target


def blank_twin(model: Tensor) -> Tensor:
    """Allocate a tensor with the strides and the alignment of `model`."""
    own = model._geometry
    lead = (model._pointer + own.low) % 16
    storage = allocate_storage(own.device, lead + own.high - own.low, own.dtype.align)
    return view_of(storage, own.at(storage.address + lead - own.low), own.dtype, None)


def assign_across(target: Tensor, source: Tensor) -> None:
    """`target[...] = source`, between two devices. Whatever must be rearranged is rearranged on a GPU."""
    own = target._geometry
    dtypes.require_convertible(source.dtype, own.dtype)
    strides = source._broadcast_strides(own.shape)
    alike = source.dtype is own.dtype and all(
        a == b or n == 1 for a, b, n in zip(own.strides, strides, own.shape, strict=True)
    )
    if own.readonly:
        target._storage.refuse_if_shared()
        raise OwnershipError("the target is read-only")
    if not target._region.is_dense or not (alike or (own.device.is_synchronous and min(own.strides, default=0) >= 0)):
        target[...] = moved_to(source, own.device)
    elif alike:
        copy_bytes(target, source)
    else:
        arranged = allocate_as(dense_like(source._geometry.device, own.dtype, own.shape, own.strides))
        arranged[...] = source
        copy_bytes(target, arranged)


def copy_bytes(target: Tensor, source: Tensor) -> None:
    """Copy everything between the source's first byte and its last."""
    target_low, target_high = target._region.bounds
    source_low, _ = source._region.bounds
    there, here = target._storage, source._storage
    device = here.device if there.device.is_synchronous else there.device
    queue = device.queue.get()
    pageable = next((s for s in (there, here) if s.device.is_synchronous and not s.is_pinned), None)
    if pageable:
        refuse_while_recording("copy pageable memory, as opposed to tw.pinned memory,")
        if device.foreign_capture(queue):
            raise CaptureError("another library's graph cannot record a copy of pageable memory; use tw.pinned")
    if target_low == target_high:
        return
    if pageable is there:
        source.sync()  # first without the locks
    with locked({there.device, here.device}):
        if pageable is here and here.damage:
            source._raise_if_damaged()
        copy = work.copy(device, target_high - target_low, device.upload if pageable is here else device.copy)
        copy.run(queue, [there, here], [target_low, source_low])
        if pageable is there:
            queue.position().wait()
        if pageable:  # the copy is done with it already
            pageable.uses = ()
            pageable.readable_on = pageable.writable_on = None
