"""Integer and mask subscripts, to read and to assign."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.axes import axis_number
from tilewright.errors import BoundsError, OwnershipError
from tilewright.runtime.recording import is_recording
from tilewright.tensor_ops.copying import assign
from tilewright.tensor_ops.indexing import compaction, repeats, subscript_keys
from tilewright.tensor_ops.indexing.gathering import Selection, gather, scatter
from tilewright.tensor_ops.indexing.index_arrays import as_tensor, regrouped
from tilewright.tensor_ops.indexing.index_checks import Check, IndexedAxis
from tilewright.tensor_ops.indexing.subscript_keys import Index, Key, on_device
from tilewright.tensors import foreign, transfer, views
from tilewright.tensors.geometry import Shape
from tilewright.tensors.tensor import Tensor, allocate, allocate_unfilled

_broadcast_shapes = functools.lru_cache(maxsize=1024)(np.broadcast_shapes)


def read(x: Tensor, key: Any) -> Tensor:
    parsed = subscript_keys.parse(x, key)
    view, indices, _ = parsed
    if not indices:
        return view[...]
    x._refuse_atomic("indexed by an array")
    if _is_one_mask(indices) and indices[0].array.ndim == view.ndim and dtypes.words_of(x.dtype)[1] == 1:
        return compaction.compress(view, on_device(indices[0].array, x._geometry.device))
    return _gathered(_select(parsed), _needs_check(indices))


def write(x: Tensor, key: Any, value: Any) -> None:
    parsed = subscript_keys.parse(x, key)
    view, indices, _ = parsed
    if not indices:
        assign(view, value)
        return
    _require_writable(view)
    value = _as_value(value, view)
    if _is_one_mask(indices) and _fill_under_mask(parsed, value):
        return
    selection = _select(parsed)
    value = _fitted(value, selection.shape)
    axes = [axis._replace(array=_apart_from(view, axis.array)) for axis in selection.axes]
    _scatter_in_order(selection._replace(axes=axes), value, _needs_check(indices), _is_one_mask(indices))


def take_along_axis(x: Any, indices: Any, axis: int | None) -> Tensor:
    x = as_tensor(x, indices)
    x._refuse_atomic("indexed by an array")
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = axis_number(operator.index(axis), x.ndim)
    index = Index(subscript_keys.index_array(indices, x._geometry.device), axis, axis)
    if index.is_mask:
        raise TypeError("take_along_axis needs indices that are integers, not bools")
    given = index.array.shape
    if len(given) != x.ndim:
        raise ValueError(f"the tensor has {x.ndim} axes, so its indices need as many, not the shape {given}")
    others = x._borrow((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.strides)
    try:
        shape = np.broadcast_shapes(others.shape, given)
    except ValueError:
        raise IndexError(f"indices of shape {given} do not broadcast with {x.shape}, apart from axis {axis}") from None
    selection = Selection(x, [_indexed_axis(x, index, is_used=0 not in shape)], shape, others._broadcast_strides(shape))
    return _gathered(selection, _needs_check([index]) and 0 not in shape)


def _is_one_mask(indices: Sequence[Index]) -> bool:
    return len(indices) == 1 and indices[0].is_mask


def _needs_check(indices: Sequence[Index]) -> bool:
    """Whether some index could be out of range, and only the device can tell."""
    return any(isinstance(index.array, Tensor) and not index.is_mask for index in indices)


def _select(key: Key) -> Selection:
    view, indices, place = key
    indices = subscript_keys.integer_indices(indices, view._geometry.device)
    shapes = [index.array.shape for index in indices]
    try:
        common = _broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"indices of shapes {' and '.join(map(str, shapes))} do not broadcast together") from None
    sliced = sorted(set(range(view.ndim)) - {index.view_axis for index in indices})
    sizes, strides = [view.shape[axis] for axis in sliced], [view.strides[axis] for axis in sliced]
    axes = [_indexed_axis(view, index, is_used=0 not in common) for index in indices]
    if trailing := len(sliced) - place:
        axes = [axis._replace(array=_with_trailing_axes(axis.array, trailing)) for axis in axes]
    shape = (*sizes[:place], *common, *sizes[place:])
    return Selection(view, axes, shape, (*strides[:place], *[0] * len(common), *strides[place:]))


def _with_trailing_axes(x: Tensor, count: int) -> Tensor:
    return x._borrow_as(regrouped(x._geometry, x.dtype, x.shape + (1,) * count, x.strides + (0,) * count))


def _indexed_axis(view: Tensor, index: Index, *, is_used: bool) -> IndexedAxis:
    """Check what the host can, and put the index on the device."""
    array, size, device = index.array, view.shape[index.view_axis], view._geometry.device
    if isinstance(array, np.ndarray):
        if is_used and (bad := array[(array < -size) | (array >= size)]).size:
            raise views.out_of_range(bad[0], index.axis, size)
        array = on_device(array if is_used else np.zeros(array.shape, np.int64), device)
    elif is_used and not size:
        if is_recording(device):
            raise BoundsError(f"every index is out of range for axis {index.axis}, which has size 0")
        raise views.out_of_range(array[(0,) * array.ndim].item(), index.axis, 0)
    return IndexedAxis(index.axis, size, view.strides[index.view_axis], array)


def _index_shape(selection: Selection) -> Shape:
    """The shape to which the index arrays broadcast, with as many axes as the selection has."""
    return _broadcast_shapes((1,) * len(selection.shape), *(axis.array.shape for axis in selection.axes))


def _gathered(selection: Selection, needs_check: bool) -> Tensor:
    x, axes, shape, _ = selection
    device, index_shape = x._geometry.device, _index_shape(selection)
    check = Check(axes, index_shape) if needs_check and 0 not in index_shape else None
    findings = None
    if check and is_recording(device):  # the fault comes first, so that the gather spreads its damage to the result
        check.finish()
        findings, check = check.findings, None
    out = allocate_unfilled(shape, x.dtype, device)
    if out.size and x.dtype.size:
        gather(out, selection, findings)
    if check:
        check.finish()
    return out


def _require_writable(target: Tensor) -> None:
    target._refuse_atomic("assigned to")
    target._storage.refuse_if_shared()
    if target._geometry.readonly:
        raise OwnershipError("the target is read-only")
    if target._region.overlaps_itself():
        raise OwnershipError("the target overlaps itself, as a broadcast view does, so it cannot be assigned to")


def _apart_from(target: Tensor, x: Tensor) -> Tensor:
    return x.copy() if target._overlaps(x) else x


def _as_value(value: Any, target: Tensor) -> Tensor:
    """Convert what is assigned to a tensor of the target's type and device, which does not overlap it."""
    device = target._geometry.device
    if foreign.is_array(value) and not isinstance(value, np.ndarray):
        value = as_tensor(value).to(device)
        return _apart_from(target, value) if value.dtype is target.dtype else value.astype(target.dtype)
    if isinstance(value, int | float | complex | np.generic) and dtypes.is_numeric(target.dtype):
        number = allocate((), target.dtype, device)
        assign(number, value)
        return number
    return transfer.tensor_of(value, target.dtype, device)


def _fitted(value: Tensor, shape: Shape) -> Tensor:
    given = value.shape
    if given == shape:
        return value
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0]
    try:
        return value.broadcast_to(shape)
    except ValueError:
        raise ValueError(f"a value of shape {given} does not broadcast to the subscript's shape, {shape}") from None


def _fill_under_mask(key: Key, value: Tensor) -> bool:
    """Assign a value that is the same for each true element, which needs no count of them. Say whether it is."""
    view, (index,), place = key
    first, last = index.view_axis, index.view_axis + index.array.ndim
    shape = [*view.shape[:first], *view.shape[last:]]
    shape.insert(place, 1)
    try:
        value = _fitted(value, tuple(shape))
    except ValueError:
        return False
    strides = value.strides[:place] + value.strides[place + 1 :]
    value = value._borrow(view.shape, (*strides[:first], *[0] * index.array.ndim, *strides[first:]))
    mask = _apart_from(view, on_device(index.array, view._geometry.device))
    compaction.assign_where(view, _with_trailing_axes(mask, view.ndim - last), value)
    return True


def _scatter_in_order(selection: Selection, value: Tensor, needs_check: bool, is_distinct: bool) -> None:
    axes, shape = selection.axes, _index_shape(selection)
    if 0 in shape:
        return
    is_moved = value.size > 0 and value.dtype.size > 0
    differs = any(size > 1 and stride for size, stride in zip(shape, value.strides, strict=True))
    order_matters = is_moved and differs and not is_distinct
    check = Check(axes, shape, order=order_matters) if needs_check else None
    findings = check.findings if check else None
    if order_matters and not is_recording(value._geometry.device):
        if (bitmap := repeats.new_bitmap(axes, shape)) is not None:
            scatter(selection, value, findings, bitmap=bitmap)
        order_matters = check is None or check.finish()
        if bitmap is not None and not (order_matters and repeats.has_repeats(bitmap)):
            return
        check = findings = None
    if order_matters:
        for chunk, some, skipped in repeats.in_chunks(axes, shape):
            part = value[chunk]
            scatter(selection._replace(axes=some, shape=part.shape), part, findings, skipped)
    elif is_moved:
        scatter(selection, value, findings)
    if check:  # last, so that in a graph the fault does not damage the target
        check.finish()
