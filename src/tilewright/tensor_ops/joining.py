"""`concatenate` and `stack`."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.axes import axis_number
from tilewright.tensor_ops import mapping
from tilewright.tensor_ops.copying import assign
from tilewright.tensors import transfer
from tilewright.tensors.geometry import row_major_strides
from tilewright.tensors.tensor import Tensor, allocate_unfilled


def concatenate(tensors: Any, axis: int | None) -> Tensor:
    parts = _parts(tensors, "concatenate")
    if axis is None:
        out = _allocate((sum(part.size for part in parts),), parts)
        start = 0
        for part in parts:
            assign(out._view(part.shape, row_major_strides(part.shape), start), part)
            start += part.size
        return out
    model = parts[0].shape
    if not model:
        raise ValueError("tensors with no axes cannot be concatenated; use tw.stack, or axis=None")
    axis = axis_number(operator.index(axis), len(model))
    before, after = model[:axis], model[axis + 1 :]
    for i, part in enumerate(parts):
        if part.ndim != len(model) or part.shape[:axis] != before or part.shape[axis + 1 :] != after:
            raise ValueError(f"part {i}, of shape {part.shape}, does not join one of shape {model} along axis {axis}")
    out = _allocate((*before, sum(part.shape[axis] for part in parts), *after), parts)
    start = 0
    for part in parts:
        if part.size:
            assign(out._view(part.shape, out.strides, start * out.strides[axis]), part)
        start += part.shape[axis]
    return out


def stack(tensors: Any, axis: int) -> Tensor:
    parts = _parts(tensors, "stack")
    model = parts[0].shape
    axis = axis_number(operator.index(axis), len(model) + 1)
    for i, part in enumerate(parts):
        if part.shape != model:
            raise ValueError(f"stack needs tensors of one shape, but part 0 has {model} and part {i} has {part.shape}")
    out = _allocate((*model[:axis], len(parts), *model[axis:]), parts)
    strides = out.strides[:axis] + out.strides[axis + 1 :]
    for i, part in enumerate(parts if out.size else ()):
        assign(out._view(model, strides, i * out.strides[axis]), part)
    return out


def _parts(given: Any, name: str) -> list[Tensor]:
    """Convert what is to be joined to tensors, on the device of those that are ours."""
    items = list(given)
    ours = [item for item in items if isinstance(item, Tensor)]
    if not ours:
        raise ValueError(f"{name} needs at least one tensor")
    return [item if isinstance(item, Tensor) else _part(item, ours[0], name) for item in items]


def _part(item: Any, beside: Tensor, name: str) -> Tensor:
    device = beside._geometry.device
    if not dtypes.is_numeric(beside.dtype) and isinstance(item, list | tuple | np.ndarray | np.generic):
        return transfer.tensor_of(item, beside.dtype, device)
    part = mapping.as_operand(item, device, beside.dtype)
    if part is NotImplemented:
        raise TypeError(f"{name} joins tensors, arrays and lists, not {type(item).__name__}")
    return part if isinstance(part, Tensor) else transfer.tensor_of(part, mapping.common_type((beside, part)), device)


def _allocate(shape: tuple[int, ...], parts: list[Tensor]) -> Tensor:
    types = list(dict.fromkeys(part.dtype for part in parts))
    if len(types) > 1 and not all(map(dtypes.is_numeric, types)):
        raise TypeError(f"tensors of {' and '.join(map(str, types))} have no common type")
    parts[0]._refuse_atomic("joined")
    return allocate_unfilled(shape, dtypes.promote_all(types, ()), mapping.common_device(parts))
