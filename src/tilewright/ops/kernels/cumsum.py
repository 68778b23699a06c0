"""Running sums. A long row takes two passes: one totals its chunks, and one scans them."""

from __future__ import annotations

import tilewright as tw
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, require, swapped
from tilewright.ops.kernels.rows import CHUNK, row_piece


@tw.kernel
def _chunk_totals(totals: tw.Out, x: tw.In) -> None:
    totals.store(x.tiles((1, CHUNK))[totals.index].astype(totals.dtype).sum())


@tw.kernel
def _scan(y: tw.Out, x: tw.In, running: tw.In, WORKING: tw.Const, REVERSE: tw.Const) -> None:
    """`running` has the sum up to and including each chunk."""
    before = 0 if running is None else running.load((y.index[0], y.index[1] + (1 if REVERSE else -1)), (1, 1))
    terms = x.load_like(y).astype(WORKING)
    y.store((terms[:, ::-1].cumsum(axis=1)[:, ::-1] if REVERSE else terms.cumsum(axis=1)) + before)


def check_cumsum(x: Array, axis: int, reverse: bool) -> None:
    require(dtype_of(swapped(x, axis)).is_real, f"cumsum takes real numbers, not {dtype_of(x)}")


def cumsum(x: Array, axis: int, reverse: bool) -> Array:
    """Floats are summed in twice their bits where there is such a type, since each sum inherits all earlier errors.

    With `reverse` the sums start from the far end, which is the backward pass.
    """
    check_cumsum(x, axis, reverse)
    moved = swapped(x, axis)
    dtype = dtype_of(x)
    if dtype.is_float:
        working = tw.float64 if dtype.size >= 4 else tw.float32
    else:
        dtype = working = tw.int64
    rows = as_rows(moved)
    count, width = rows.shape
    y = empty(rows, dtype=dtype)
    running = None
    if width > 2 * CHUNK:
        totals = empty(x, (count, tw.cdiv(width, CHUNK)), working)
        _chunk_totals(tw.partition(totals, (1, 1)), rows)
        running = cumsum(totals, -1, reverse)
    _scan(tw.partition(y, row_piece(width, 2 * CHUNK, CHUNK // 2)), rows, running, working, reverse)
    return swapped(y.reshape(moved.shape), axis)
