"""The first elements of each row in sorted order: all of them, or the top k.

The k first elements lie within the k runs whose own first elements come first. So for a small k, one pass finds the
best key of each run, and two problems remain, each near the geometric mean of k and the length.
"""

from __future__ import annotations

import math
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import int64
from tilewright.language.arithmetic import where
from tilewright.language.functions import cdiv, next_power_of_2
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops.arrays import Array, dtype_of, empty
from tilewright.tensor_ops.creation import arange
from tilewright.tensor_ops.ordering import block_sort, radix_sort
from tilewright.tensor_ops.ordering.order import Order, ascending, last_key
from tilewright.tensors.foreign import partition

_SHORTEST_RUN, _LONGEST_RUN = 4, 512
_SHORTEST_ROW = 512  # below which a sort is as quick
_FEW_ELEMENTS = 2**19  # and below which it is quicker than more launches
_TILE, _PICKS = 4096, 256


def _keys_at(x: In, rows: Any, places: Any, order: Order) -> Any:
    exists = (rows < x.shape[0]) & (places >= 0) & (places < x.shape[1])
    return where(exists, order(x.gather((rows, places), mask=exists)), last_key(order, x.dtype))


def _rows_of(piece: Out) -> Any:
    return piece.offset[0] + arange(piece.shape[0])[:, None]


@kernel
def _best_of_runs(best: Out, x: In, ORDER: Const, RUN: Const) -> None:
    (rows, runs), start = best.shape, best.offset[1] * RUN
    keys = ORDER(x.load((best.offset[0], start), (rows, runs * RUN)))
    keys = where(start + arange(runs * RUN) < x.shape[1], keys, last_key(ORDER, x.dtype))
    best.store(keys.reshape(rows, runs, RUN).min(axis=2))


@kernel
def _keys_of_runs(keys: Out, x: In, chosen: In, ORDER: Const, RUN: Const) -> None:
    (rows, width), (first, start) = keys.shape, keys.offset
    places = chosen.load((first, start // RUN), (rows, width // RUN))[:, :, None] * RUN + arange(RUN)
    keys.store(_keys_at(x, _rows_of(keys), places.reshape(keys.shape), ORDER))


@kernel
def _trace_back(values: Out, places: Out, x: In, chosen: In, picks: In, run: int) -> None:
    """`picks` are places among the elements of the `chosen` runs."""
    piece = places if values is None else values
    rows, pick = _rows_of(piece), picks.load_like(piece)
    place = _inside(chosen, rows, pick // run) * run + pick % run
    if values is not None:
        values.store(_inside(x, rows, place))
    if places is not None:
        places.store(place)


def _inside(x: In, rows: Any, places: Any) -> Any:
    return x.gather((rows, places), mask=(rows < x.shape[0]) & (places >= 0) & (places < x.shape[1]))


def _pieces(y: Array, elements: int, least_width: int = 1) -> Any:
    width = min(max(next_power_of_2(y.shape[1]), least_width), elements)
    return partition(y, (elements // width, width))


def _run_length(rows: int, length: int, k: int) -> int | None:
    run = min(next_power_of_2(math.isqrt(length // k // 2) + 1), _LONGEST_RUN)
    spares_radix_sort = max(cdiv(length, run), k * run) <= block_sort.LONGEST < length
    pays = spares_radix_sort or (length > _SHORTEST_ROW and rows * length > _FEW_ELEMENTS)
    return run if pays and run >= _SHORTEST_RUN else None


def first_in_order(x: Array, k: int, order: Order, *, values: bool = True, places: bool = True) -> tuple[Array, Array]:
    """The first `k` elements of each row of a matrix, and where they were, or None for what is not wanted."""
    rows, length = x.shape
    found = empty(x, (rows, k)) if values else None, empty(x, (rows, k), int64) if places else None
    if not rows * k:
        return found
    run = _run_length(rows, length, k)
    if run is None:
        (block_sort if length <= block_sort.LONGEST else radix_sort).sort_rows(*found, x, order)
        return found
    key = dtypes.unsigned(dtype_of(x).size)
    best = empty(x, (rows, cdiv(length, run)), key)
    _best_of_runs(_pieces(best, _TILE // run), x, order, run)
    _, chosen = first_in_order(best, k, ascending, values=False)
    chosen, _ = first_in_order(chosen, k, ascending, places=False)  # back in the row's order, which breaks ties
    keys = empty(x, (rows, k * run), key)
    _keys_of_runs(_pieces(keys, 2 * _LONGEST_RUN), x, chosen, order, run)
    _, picks = first_in_order(keys, k, ascending, values=False)
    _trace_back(*(None if y is None else _pieces(y, _PICKS, 16) for y in found), x, chosen, picks, run)
    return found
