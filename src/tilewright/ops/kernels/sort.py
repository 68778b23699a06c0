"""Sort and top-k along an axis, by the tensors' kernels. Equal elements keep their order, and NaN is the greatest."""

from __future__ import annotations

import tilewright as tw
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, require, require_shape, swapped
from tilewright.ops.kernels.rows import row_piece
from tilewright.tensor_ops.ordering.order import ascending, greatest_first
from tilewright.tensor_ops.ordering.top_k import first_in_order

_SCATTERED = 1024  # by one block


def check_topk(x: Array, k: int | None, axis: int, descending: bool) -> None:
    length = swapped(x, axis).shape[-1]
    if k is not None and not 0 <= k <= length:
        raise ValueError(f"`k` must be from 0 to {length}, not {k}")
    require(dtype_of(x).is_real, f"{dtype_of(x)} has no order")


def topk(x: Array, k: int | None, axis: int, descending: bool) -> tuple[Array, Array]:
    """Return the first `k` elements in sorted order, or with None all of them, and their positions."""
    check_topk(x, k, axis, descending)
    moved = swapped(x, axis)
    if k is None:
        k = moved.shape[-1]
    shape = (*moved.shape[:-1], k)
    keys, at = first_in_order(as_rows(moved), k, greatest_first if descending else ascending)
    return swapped(keys.reshape(shape), axis), swapped(at.reshape(shape), axis)


@tw.kernel
def _scatter(dx: tw.Atomic, grad: tw.In, places: tw.In, PIECE: tw.Const) -> None:
    first, start = (index * size for index, size in zip(tw.block_index(), PIECE, strict=True))
    rows = first + tw.arange(PIECE[0])[:, None]
    exists = (rows < grad.shape[0]) & (start + tw.arange(PIECE[1]) < grad.shape[1])
    dx.store((rows, places.load((first, start), PIECE)), grad.load((first, start), PIECE), mask=exists)


def topk_gradient(grad: Array, places: Array, length: int, axis: int) -> Array:
    """Put each value's gradient where the value came from, along an `axis` of this `length`."""
    require_shape("places", places, grad.shape)
    moved = swapped(grad, axis)
    dx = empty(grad, (*moved.shape[:-1], length), zeroed=True)
    rows = as_rows(moved)
    piece = row_piece(rows.shape[1], _SCATTERED, _SCATTERED)
    grid = tw.cdiv(rows.shape[0], piece[0]), tw.cdiv(rows.shape[1], piece[1])
    _scatter.using(grid=grid)(as_rows(dx), rows, as_rows(swapped(places, axis)), piece)
    return swapped(dx, axis)
