"""Sorting and selecting along an axis. Equal elements keep their order, and NaN is the greatest."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, operation, require, swapped

_THREADS, _ITEMS = 512, 8
_RUN = _THREADS * _ITEMS
_FEW = 16
_SCAN_TILE, _LONGEST_SCAN = 2048, 1 << 15  # what one block of argmax takes at a time, and in all


def least(dtype: tw.DType) -> Any:
    if dtype.is_float:
        return -math.inf
    return -(1 << 8 * dtype.size - 1) if dtype.name.startswith("int") else 0


def greatest(dtype: tw.DType) -> Any:
    return math.nan if dtype.is_float else ~dtype(least(dtype))


def less(a: Any, b: Any) -> Any:
    return (a < b) | ((a == a) & (b != b))


@tw.kernel
def _argmax(best: tw.Out, at: tw.Out, x: tw.In, places: tw.In, BLOCK: tw.Const) -> None:
    """Each block takes one stretch of some rows. `places` has the positions that an earlier pass found."""
    (first, part), shape = best.offset, (best.shape[0], BLOCK)
    top, trip = tw.full(shape, least(x.dtype), x.dtype), tw.zeros(shape, tw.int32)
    for start in range(0, min(x.shape[1] - part * _LONGEST_SCAN, _LONGEST_SCAN), BLOCK):
        chunk = x.load((first, part * _LONGEST_SCAN + start), shape, fill=least(x.dtype))
        top, trip = tw.where(less(top, chunk), chunk, top), tw.where(less(top, chunk), tw.int32(start), trip)
    value = top.max(axis=1, keepdims=True)
    within = tw.where(less(top, value), _LONGEST_SCAN, trip + tw.arange(BLOCK, dtype=tw.int32)).min(
        axis=1, keepdims=True
    )
    place = part * _LONGEST_SCAN + within
    best.store(value)
    at.store(place if places is None else places.gather((first + tw.arange(shape[0])[:, None], place), mask=at.valid))


@operation
def argmax(x: Array, axis: int = -1) -> Array:
    """The position of the first greatest element along `axis`."""
    moved = swapped(x, axis)
    rows, places = as_rows(moved), None
    require(rows.shape[1], "argmax of no elements has no value")
    while places is None or rows.shape[1] > 1:
        block = min(tw.next_power_of_2(rows.shape[1]), _SCAN_TILE)
        shape = rows.shape[0], tw.cdiv(rows.shape[1], _LONGEST_SCAN)
        best, at, piece = empty(x, shape), empty(x, shape, tw.int64), (_SCAN_TILE // block, 1)
        _argmax(tw.partition(best, piece), tw.partition(at, piece), rows, places, block)
        rows, places = best, at
    return swapped(places.reshape(*moved.shape[:-1], 1), axis).reshape(
        [n for i, n in enumerate(x.shape) if i != axis % x.ndim]
    )


@tw.thread_kernel(threads=_THREADS)
def _sort_runs(keys: tw.Out, at: tw.Out, x: tw.In, places: tw.In, DESCENDING: tw.Const) -> None:
    """Each block sorts one run of a row, and keeps as many of its first elements as its piece holds."""
    block, (row, run) = tw.this_block(), keys.index
    start, last = run * block.size * _ITEMS, least(x.dtype) if DESCENDING else greatest(x.dtype)
    own = {"offset": start, "valid": x.shape[1] - start}
    items = tw.coop.load(block, x[row], _ITEMS, default=last, **own)
    items, order = tw.coop.sort(block, items, _numbered(block.rank), DESCENDING)
    tw.coop.store(block, keys[0], items, valid=keys.extent[1])
    for i in range(_ITEMS):
        if (rank := block.rank * _ITEMS + i) < at.extent[1]:
            at[0, rank] = start + order[i] if places is None else places[row, start + order[i]]


def _numbered(rank: Any) -> Any:
    numbers = tw.local(_ITEMS, tw.int32)
    for i in range(_ITEMS):
        numbers[i] = rank * _ITEMS + i
    return numbers


@tw.thread_kernel(threads=_THREADS)
def _merge(keys: tw.Atomic, at: tw.Atomic, x: tw.In, places: tw.In, run: int, DESCENDING: tw.Const) -> None:
    """Each element finds its rank in the neighbouring run, and so its place in the two together."""
    (row, b), width = tw.block_index(), x.shape[1]
    i = b * _THREADS + tw.this_block().rank
    if i >= width:
        return
    key, own = x[row, i], i // run
    other = min((own ^ 1) * run, width)
    low, high = other, min(other + run, width)
    while low < high:
        probe = x[row, middle := (low + high) // 2]
        before, after = (less(key, probe), less(probe, key))[:: 1 if DESCENDING else -1]
        low, high = (middle + 1, high) if before or (own % 2 == 1 and not after) else (low, middle)
    place = i - own % 2 * run + low - other
    keys.store((row, place), key)
    at.store((row, place), places[row, i])


@tw.kernel
def _select(keys: tw.Out, at: tw.Out, x: tw.In, places: tw.In, BLOCK: tw.Const, DESCENDING: tw.Const) -> None:
    """Picks the first few of a run one by one, which is quicker than sorting it."""
    (row, run, _), numbers = keys.index, tw.arange(BLOCK, dtype=tw.int32)
    items, left = x[row].load(run * BLOCK, BLOCK), run * BLOCK + numbers < x.shape[1]
    for i in range(keys.extent[2]):
        if DESCENDING:
            wins = ~less(items, tw.where(left, items, least(x.dtype)).max())
        else:
            highest = math.inf if x.dtype.is_float else greatest(x.dtype)
            wins = items == tw.where(left & (items == items), items, highest).min()
        first = tw.where(left, tw.where(wins, numbers, numbers + BLOCK), 2 * BLOCK).min() % BLOCK  # or else a NaN
        left, place = left & (numbers != first), run * BLOCK + first
        keys[0, 0, i], at[0, 0, i] = x[row, place], place if places is None else places[row, place]


def _sorted_runs(rows: Array, places: Array, keep: int, descending: bool) -> tuple[Array, Array]:
    (count, width), threads = rows.shape, min(max(tw.next_power_of_2(tw.cdiv(rows.shape[1], _ITEMS)), 32), _THREADS)
    shape = count, width // _RUN * keep + min(width % _RUN, keep)
    keys, at = empty(rows, shape), empty(rows, shape, tw.int64)
    if keep <= _FEW and shape[1] % keep == 0:
        runs, piece = (count, shape[1] // keep, keep), (1, 1, tw.next_power_of_2(keep))
        pieces = (tw.partition(t.reshape(runs), piece) for t in (keys, at))
        _select.using(warps=max(threads // 128, 1))(*pieces, rows, places, threads * _ITEMS, descending)
    else:
        pieces = (tw.partition(t, (1, keep)) for t in (keys, at))
        _sort_runs.using(threads=threads)(*pieces, rows, places, descending)
    return keys, at


def _first(x: Array, k: int, axis: int, descending: bool) -> tuple[Array, Array]:
    moved = swapped(x, axis)
    keys, at, run = as_rows(moved), None, _RUN
    require(dtype_of(x).is_real, f"{dtype_of(x)} has no order")
    while 0 < k <= _RUN // 4 and keys.shape[1] > _RUN:
        keys, at = _sorted_runs(keys, at, k, descending)
    keys, at = _sorted_runs(keys, at, k if 0 < k <= _FEW else _RUN, descending)
    while run < keys.shape[1]:
        merged = empty(keys), empty(at)
        _merge.using(grid=(keys.shape[0], tw.cdiv(keys.shape[1], _THREADS)))(*merged, keys, at, run, descending)
        (keys, at), run = merged, 2 * run
    values, places = (swapped(t[:, :k].reshape(*moved.shape[:-1], k), axis) for t in (keys, at))
    return values, places


@operation
def sort(x: Array, axis: int = -1, *, descending: bool = False) -> tuple[Array, Array]:
    """The elements in order along `axis`, and where each came from."""
    return _first(x, swapped(x, axis).shape[-1], axis, bool(descending))


@operation
def topk(x: Array, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Array, Array]:
    """The `k` greatest or least elements along `axis`, in order, and where each came from."""
    length = swapped(x, axis).shape[-1]
    require(0 <= k <= length, f"`k` must be from 0 to {length}, not {k}")
    return _first(x, k, axis, bool(largest))
