"""Running sums and products, which have the same bits each time.

Long contiguous rows take one pass, in which blocks look back at each other's totals. Any other long axis takes two:
one totals its chunks, and one scans them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.axes import axis_number
from tilewright.dtypes import DType
from tilewright.language import reductions as on_tiles
from tilewright.language.functions import cdiv, next_power_of_2
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops.arrays import Array, empty
from tilewright.tensors.foreign import partition
from tilewright.tensors.tensor import Tensor

_TILE, _LONGEST_WHOLE = 2048, 8192
_WIDEST = 64  # the columns that a tile takes of a long axis


class Operation(NamedTuple):
    combine: Callable[[Any, Any], Any]
    reduce: Callable[..., Any]
    scan: Callable[..., Any]
    identity: int


SUM = Operation(operator.add, on_tiles.sum, on_tiles.cumsum, 0)
PRODUCT = Operation(operator.mul, on_tiles.prod, on_tiles.cumprod, 1)
_TWICE_AS_WIDE = {dtypes.float32: dtypes.float64, dtypes.complex64: dtypes.complex128}


@kernel
def _chunk_totals(totals: Out, x: In, OPERATION: Const, RESULT: Const, CHUNK: Const) -> None:
    tiles = x.tiles((1, CHUNK, totals.shape[2]), fill=OPERATION.identity)
    totals.store(OPERATION.reduce(tiles[totals.index].astype(RESULT).astype(totals.dtype), 1, keepdims=True))


@kernel
def _scan_chunks(y: Out, x: In, running: In, OPERATION: Const, WORKING: Const, REVERSE: Const) -> None:
    """`running` has the result up to and including each chunk."""
    terms = x.load_like(y, fill=OPERATION.identity).astype(y.dtype).astype(WORKING)
    results = OPERATION.scan(terms[:, ::-1], 1)[:, ::-1] if REVERSE else OPERATION.scan(terms, 1)
    if running is not None:
        at = y.offset[0], y.index[1] + (1 if REVERSE else -1), y.offset[2]
        results = OPERATION.combine(running.load(at, (1, 1, y.shape[2]), fill=OPERATION.identity), results)
    y.store(results.astype(y.dtype))


def scan(x: Array, operation: Operation, dtype: DType, *, reverse: bool = False) -> Array:
    """Scan the middle one of three axes, with `reverse` from its far end."""
    outer, length, inner = x.shape
    y, working = empty(x, x.shape, dtype), _TWICE_AS_WIDE.get(dtype) or dtypes.accumulator(dtype)
    columns = min(next_power_of_2(inner), _WIDEST)
    if length * columns <= _LONGEST_WHOLE:
        size = next_power_of_2(length)
        columns = min(next_power_of_2(inner), max(_TILE // size, columns))
        _scan_chunks(
            partition(y, (max(_TILE // (size * columns), 1), size, columns)), x, None, operation, working, reverse
        )
    else:
        chunk = 2 * _TILE // columns
        totals = empty(x, (outer, cdiv(length, chunk), inner), working)
        _chunk_totals(partition(totals, (1, 1, columns)), x, operation, dtype, chunk)
        running = scan(totals, operation, working, reverse=reverse)
        _scan_chunks(partition(y, (1, chunk, columns)), x, running, operation, working, reverse)
    return y


def cumsum(x: Tensor, axis: int | None, dtype: DType | None = None) -> Tensor:
    return _along(x, axis, SUM, dtype)


def cumprod(x: Tensor, axis: int | None, dtype: DType | None = None) -> Tensor:
    return _along(x, axis, PRODUCT, dtype)


def _along(x: Tensor, axis: int | None, operation: Operation, dtype: DType | None) -> Tensor:
    """The result follows the order of `x` in memory, so only a view with gaps between its axes is copied."""
    if dtype is None:
        dtype = x.dtype if x.dtype.is_float else dtypes.accumulator(dtypes.require_numeric(x.dtype))
    dtypes.require_convertible(x.dtype, dtypes.require_numeric(dtype))
    if axis is None:
        x, axis = x.reshape(-1), 0
    order = sorted(range(x.ndim), key=lambda a: -abs(x.strides[a]))
    moved, at = x.permute(order), order.index(axis_number(axis, x.ndim))
    shape = math.prod(moved.shape[:at]), moved.shape[at], math.prod(moved.shape[at + 1 :])
    y = scan(moved.reshape(shape), operation, dtype)
    return y.reshape(moved.shape).permute([order.index(a) for a in range(x.ndim)])
