"""`tw.sort` and `tw.argsort` on tensors."""

from __future__ import annotations

import math

from tilewright.axes import axis_number
from tilewright.tensor_ops.ordering import order
from tilewright.tensor_ops.ordering.top_k import first_in_order
from tilewright.tensors.tensor import Tensor


def sort(x: Tensor, axis: int | None, descending: bool) -> Tensor:
    return sorted_along(x, axis, descending, places=False)[0]


def argsort(x: Tensor, axis: int | None, descending: bool) -> Tensor:
    return sorted_along(x, axis, descending, values=False)[0]


def sorted_along(x: Tensor, axis: int | None, descending: bool, **wanted: bool) -> list[Tensor]:
    """The values and their places, or the one that is `wanted`. Each is contiguous along `axis`."""
    if not x.dtype.is_real:
        raise TypeError(f"elements of {x.dtype} have no order; argsort a real key, and use tw.take_along_axis")
    if axis is None:
        x, axis = x.reshape(-1), 0
    swap = list(range(x.ndim))
    along = axis_number(axis, x.ndim)
    swap[along], swap[-1] = swap[-1], along
    moved = x.permute(swap)
    *outer, length = moved.shape
    rows = moved.reshape(math.prod(outer), length)
    found = first_in_order(rows, length, order.descending if descending else order.ascending, **wanted)
    return [y.reshape(moved.shape).permute(swap) for y in found if y is not None]
