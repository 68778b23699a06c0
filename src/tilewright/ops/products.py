"""Matrix products: batched, split along K, by a vector, and in groups."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import (
    Array,
    dtype_of,
    empty,
    operation,
    require,
    require_shape,
    reshaped,
    strides_of,
    swapped,
    wide,
)
from tilewright.ops.fitting import halvings, launch_what_fits
from tilewright.ops.rows import sum_of_rows

_ENOUGH_PIECES = 96  # to keep most of a large GPU busy
_MIN_STEPS = 8  # along K, for each part of a split
_RUN = 8  # steps of float32 or float64 that are summed on their own
_CLEARING_BLOCKS, _CLEARED = 64, 1024


def accumulate(a: Any, b: Any, corner: tuple[Any, Any], shape: tuple[int, int, int], first: Any, steps: Any) -> Any:
    (top, left), (BM, BN, BK) = corner, shape

    def run(start: Any, count: Any) -> Any:
        total = tw.zeros((BM, BN), wide(a.dtype))
        for k in range(count):
            total += a.load((top, (start + k) * BK), (BM, BK)) @ b.load(((start + k) * BK, left), (BK, BN))
        return total

    if a.dtype.size < 4:
        return run(first, steps)
    # The result keeps all the bits of the sum, so one long chain of additions would show its error.
    total = tw.zeros((BM, BN), a.dtype)
    for done in range(0, steps, _RUN):
        total += run(first + done, min(steps - done, _RUN))
    return total


@tw.kernel
def _product(c: tw.Out, a: tw.In, b: tw.In, steps: int, BK: tw.Const) -> None:
    """The first axis of `c` numbers the parts of K, each of `steps` tiles. An axis of length 1 serves a whole batch."""
    part, *batch, _, _ = c.index
    left, right = (x[tuple(min(i, n - 1) for i, n in zip(batch, x.shape, strict=False))] for x in (a, b))
    c.store(accumulate(left, right, c.offset[-2:], (*c.shape[-2:], BK), part * steps, steps))


@tw.kernel
def _by_vector(y: tw.Out, w: tw.In, x: tw.In, BK: tw.Const) -> None:
    shape = (y.shape[0], BK)
    total = tw.zeros(shape, wide(w.dtype))
    for start in range(0, x.shape[0], BK):
        total += w.load((y.offset[0], start), shape).astype(total.dtype) * x.load(start, BK)
    y.store(total.sum(axis=1))


def _tile(dtype: tw.DType, batches: int, m: int, n: int) -> tuple[int, int, int]:
    """The largest tile that still makes enough pieces."""
    choices = [(128, 256), (128, 128), (64, 128)] if dtype.size <= 2 else [(128, 128), (64, 64)][dtype.size // 8 :]
    enough = (tile for tile in choices if batches * tw.cdiv(m, tile[0]) * tw.cdiv(n, tile[1]) >= _ENOUGH_PIECES)
    bm, bn = (
        min(size, max(tw.next_power_of_2(length), 16))
        for size, length in zip(next(enough, choices[-1]), (m, n), strict=True)
    )
    return bm, bn, 128 // dtype.size


@operation
def matmul(a: Array, b: Array, *, split_k: int | None = None) -> Array:
    """`a @ b`, with NumPy's rules for vectors and batches. `split_k` blocks share a sum; by default, if it pays."""
    arrays.require_floats(a=a, b=b)
    problem = f"tensors of shapes {tuple(a.shape)} and {tuple(b.shape)} do not multiply"
    require(a.ndim and b.ndim and a.shape[-1] == b.shape[-min(b.ndim, 2)], problem)
    require(split_k is None or split_k >= 1, f"`split_k` must be positive, not {split_k}")
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    batch, (m, k), n = np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2:], right.shape[-1]
    shape, dtype = (*batch, *[m] * (a.ndim > 1), *[n] * (b.ndim > 1)), dtype_of(a)
    matrix, vector = (swapped(right, -2), left) if m == 1 else (left, right)
    if 1 in (m, n) and math.prod(batch) == 1 and strides_of(matrix)[-1] == 1 and split_k is None:
        y, depth = empty(a, (m * n,)), min(tw.next_power_of_2(k), 512)
        _by_vector(tw.partition(y, 2048 // depth), reshaped(matrix, m * n, k), reshaped(vector, k), depth)
        return y.reshape(shape)
    bm, bn, bk = _tile(dtype, math.prod(batch), m, n)
    pieces, steps = math.prod(batch) * tw.cdiv(m, bm) * tw.cdiv(n, bn), tw.cdiv(k, bk)
    parts = split_k or max(min(_ENOUGH_PIECES * 4 // 3 // max(pieces, 1), steps // _MIN_STEPS), 1)
    c = empty(a, (parts, *batch, m, n), dtype if parts == 1 else wide(dtype))
    operands = [x[(None,) * (c.ndim - 1 - x.ndim)] for x in (left, right)]

    def launch(depth: int) -> None:
        _product(tw.partition(c, (*[1] * (c.ndim - 2), bm, bn)), *operands, tw.cdiv(steps, parts) * bk // depth, depth)

    launch_what_fits(launch, halvings(bk, 16), _product, a.device, dtype, bm, bn)
    return (c if parts == 1 else sum_of_rows(c.reshape(parts, math.prod(shape)), dtype)).reshape(shape)


@tw.kernel
def _grouped(c: tw.Out, a: tw.In, b: tw.In, BK: tw.Const) -> None:
    c.store(accumulate(a, b[c.segment], c.offset, (*c.shape, BK), 0, tw.cdiv(a.shape[1], BK)))


@tw.kernel
def _clear_unless_ascending(c: tw.Atomic, offsets: tw.In, rows: int) -> None:
    """With bad offsets the product writes nothing, and PyTorch would let its fresh memory be read all the same."""
    last, tiles = offsets.shape[0] - 1, c.tiles(_CLEARED)
    ascends = offsets[0] == 0 and tw.int64(offsets[last]) == rows
    for start in range(0, last, _CLEARED):
        own, following = (offsets.load(start + shift, _CLEARED).astype(tw.int64) for shift in (0, 1))
        ascends &= ((own <= following) | (start + tw.arange(_CLEARED) >= last)).all()
    if not ascends:
        for i in range(tw.block_index()[0], tiles.count[0], _CLEARING_BLOCKS):
            tiles.store(i, 0)


@operation
def grouped_matmul(a: Array, b: Array, offsets: Array) -> Array:
    """Rows `offsets[g]` to `offsets[g + 1]` of `a`, times the matrix `b[g]`. The offsets run from 0 to all the rows."""
    arrays.require_floats(a=a, b=b)
    require(
        a.ndim == 2 and b.ndim == 3 and a.shape[1] == b.shape[1],
        f"`a` must be (M, K) and `b` (groups, K, N), not {tuple(a.shape)} and {tuple(b.shape)}",
    )
    require_shape("offsets", offsets, (b.shape[0] + 1,))
    c = empty(a, (a.shape[0], b.shape[2]))
    bm, bn, bk = _tile(dtype_of(a), b.shape[0], tw.cdiv(a.shape[0], max(b.shape[0], 1)), b.shape[2])
    if arrays.is_pytorch(c):
        arrays.require_integers("offsets", offsets)
        _clear_unless_ascending.using(grid=_CLEARING_BLOCKS)(c.reshape(-1), offsets, a.shape[0])
    pieces = tw.partition(c, (bm, bn), splits=offsets)
    launch_what_fits(
        lambda depth: _grouped(pieces, a, b, depth), halvings(bk, 16), _grouped, a.device, dtype_of(a), bm, bn
    )
    return c
