"""Running sums and products, which have the same bits each time.

Long rows take one pass, in `row_scan`. Any other long axis takes two: one totals its chunks, and one scans them.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright import dtypes
from tilewright.axes import axis_number
from tilewright.dtypes import DType
from tilewright.language.functions import cdiv, next_power_of_2
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops.arrays import Array, empty
from tilewright.tensor_ops.scanning.row_scan import scan_rows
from tilewright.tensor_ops.scanning.scan_rules import Scan, products, sums, terms
from tilewright.tensors.foreign import partition
from tilewright.tensors.tensor import Tensor
from tilewright.tile_sizes import tile_size

_TILE, _LONGEST_WHOLE = 2048, 8192
_WIDEST = 64  # the columns that a tile takes of a long axis


@kernel
def _chunk_totals(totals: Out, x: In, SCAN: Const, CHUNK: Const) -> None:
    chunk = x.tiles((1, CHUNK, totals.shape[2]), fill=SCAN.identity)[totals.index]
    totals.store(SCAN.reduce(terms(chunk, SCAN), 1, keepdims=True))


@kernel
def _scan_chunks(y: Out, x: In, so_far: In, SCAN: Const, REVERSE: Const) -> None:
    """`so_far` has the result up to and including each chunk."""
    own = terms(x.load_like(y, fill=SCAN.identity), SCAN)
    results = SCAN.running(own[:, ::-1], 1)[:, ::-1] if REVERSE else SCAN.running(own, 1)
    if so_far is not None:
        at = y.offset[0], y.index[1] + (1 if REVERSE else -1), y.offset[2]
        results = SCAN.combine(so_far.load(at, (1, 1, y.shape[2]), fill=SCAN.identity), results)
    y.store(results.astype(y.dtype))


def scan_middle_axis(x: Array, scan: Scan, *, reverse: bool = False) -> Array:
    """`x` has three axes. With `reverse` the scan starts from the far end."""
    outer, length, inner = x.shape
    y, columns = empty(x, x.shape, scan.result), min(next_power_of_2(inner), _WIDEST)
    if not outer * length * inner:
        return y
    if length * columns <= _LONGEST_WHOLE * 8 // max(scan.working.size, 8):
        size = tile_size(length) if length > _TILE // 8 and inner == 1 else next_power_of_2(length)
        columns = min(next_power_of_2(inner), max(_TILE // size, columns))
        _scan_chunks(partition(y, (next_power_of_2(_TILE // (size * columns)), size, columns)), x, None, scan, reverse)
    elif inner == 1 and not reverse:
        scan_rows(y[:, :, 0], x[:, :, 0], scan)
    else:
        chunk = 2 * _TILE // columns
        totals = empty(x, (outer, cdiv(length, chunk), inner), scan.working)
        _chunk_totals(partition(totals, (1, 1, columns)), x, scan, chunk)
        so_far = scan_middle_axis(totals, scan._replace(result=scan.working), reverse=reverse)
        _scan_chunks(partition(y, (1, chunk, columns)), x, so_far, scan, reverse)
    return y


def cumsum(x: Tensor, axis: int | None, dtype: DType | None = None) -> Tensor:
    return _along(x, axis, sums, dtype)


def cumprod(x: Tensor, axis: int | None, dtype: DType | None = None) -> Tensor:
    return _along(x, axis, products, dtype)


def _along(x: Tensor, axis: int | None, rule: Callable[[DType], Scan], dtype: DType | None) -> Tensor:
    """The result follows the order of `x` in memory, so only a view with gaps between its axes is copied."""
    if dtype is None:
        dtype = x.dtype if x.dtype.is_float else dtypes.accumulator(dtypes.require_numeric(x.dtype))
    dtypes.require_convertible(x.dtype, dtypes.require_numeric(dtype))
    if axis is None:
        x, axis = x.reshape(-1), 0
    order = sorted(range(x.ndim), key=lambda a: -abs(x.strides[a]))
    moved, at = x.permute(order), order.index(axis_number(axis, x.ndim))
    shape = math.prod(moved.shape[:at]), moved.shape[at], math.prod(moved.shape[at + 1 :])
    y = scan_middle_axis(moved.reshape(shape), rule(dtype))
    return y.reshape(moved.shape).permute([order.index(a) for a in range(x.ndim)])
