"""Merge sort and top-k along an axis. Equal elements keep their order, and NaN is the greatest."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, require, swapped
from tilewright.ops.decorator import operation
from tilewright.ops.fallback import halvings
from tilewright.ops.kernels.order import greatest, least, less

_THREADS = 512
_ITEMS = 8  # for each thread
_RUN = _THREADS * _ITEMS  # what one block sorts
_FEW = 16  # the largest k that is found by repeated selection, not by sorting


@tw.thread_kernel(threads=_THREADS)
def _sort_runs(keys: tw.Out, at: tw.Out, x: tw.In, places: tw.In, DESCENDING: tw.Const) -> None:
    """Each block sorts one run of a row, and keeps as many of its first elements as its piece holds."""
    block = tw.this_block()
    row, run = keys.index
    start = run * block.size * _ITEMS
    padding = least(x.dtype) if DESCENDING else greatest(x.dtype)
    items = tw.coop.load(block, x[row], _ITEMS, offset=start, valid=x.shape[1] - start, default=padding)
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
    row, b = tw.block_index()
    width = x.shape[1]
    i = b * _THREADS + tw.this_block().rank
    if i >= width:
        return
    key = x[row, i]
    own = i // run
    other = min((own ^ 1) * run, width)
    low, high = other, min(other + run, width)
    while low < high:
        middle = (low + high) // 2
        probe = x[row, middle]
        if DESCENDING:
            before, after = less(key, probe), less(probe, key)
        else:
            before, after = less(probe, key), less(key, probe)
        probe_is_first = before or (own % 2 == 1 and not after)  # the earlier run wins a tie
        low = middle + 1 if probe_is_first else low
        high = high if probe_is_first else middle
    place = i - own % 2 * run + low - other
    keys.store((row, place), key)
    at.store((row, place), places[row, i])


@tw.kernel
def _select(keys: tw.Out, at: tw.Out, x: tw.In, places: tw.In, BLOCK: tw.Const, DESCENDING: tw.Const) -> None:
    """Picks the first few of a run one by one, which is quicker than sorting it."""
    row, run, _ = keys.index
    numbers = tw.arange(BLOCK, dtype=tw.int32)
    items = x[row].load(run * BLOCK, BLOCK)
    remains = run * BLOCK + numbers < x.shape[1]
    for i in range(keys.extent[2]):
        if DESCENDING:
            wins = ~less(items, tw.where(remains, items, least(x.dtype)).max())
        else:
            highest = math.inf if x.dtype.is_float else greatest(x.dtype)
            wins = items == tw.where(remains & (items == items), items, highest).min()
        # Take the first winner. If only NaNs remain there is none, so take the first that remains.
        first = tw.where(remains, tw.where(wins, numbers, numbers + BLOCK), 2 * BLOCK).min() % BLOCK
        remains = remains & (numbers != first)
        place = run * BLOCK + first
        key = x[row, place]  # both loads first, so that they overlap
        origin = place if places is None else places[row, place]
        keys[0, 0, i] = key
        at[0, 0, i] = origin


def _sorted_runs(rows: Array, places: Array, keep: int, descending: bool) -> tuple[Array, Array]:
    """Sort each run of each row, and keep its first `keep` elements. Return those, and where they came from."""
    count, width = rows.shape
    threads = next(n for n in halvings(_THREADS, 32)[::-1] if n * _ITEMS >= min(width, _RUN))
    shape = count, width // _RUN * keep + min(width % _RUN, keep)
    keys, at = empty(rows, shape), empty(rows, shape, tw.int64)
    if keep <= _FEW and shape[1] % keep == 0:
        runs = (count, shape[1] // keep, keep)
        piece = (1, 1, _FEW)
        pieces = (tw.partition(t.reshape(runs), piece) for t in (keys, at))
        _select.using(warps=max(threads // 128, 1))(*pieces, rows, places, threads * _ITEMS, descending)
    else:
        pieces = (tw.partition(t, (1, keep)) for t in (keys, at))
        _sort_runs.using(threads=threads)(*pieces, rows, places, descending)
    return keys, at


def _first(x: Array, k: int, axis: int, descending: bool) -> tuple[Array, Array]:
    """Return the first `k` elements in sorted order, and their positions.

    For a small `k`, long rows are first cut down to the best `k` of each run, until one run holds them all.
    """
    moved = swapped(x, axis)
    keys = as_rows(moved)
    at = None
    require(dtype_of(x).is_real, f"{dtype_of(x)} has no order")
    while 0 < k <= _RUN // 4 and keys.shape[1] > _RUN:
        keys, at = _sorted_runs(keys, at, k, descending)
    keys, at = _sorted_runs(keys, at, k if 0 < k <= _FEW else _RUN, descending)
    run = _RUN
    while run < keys.shape[1]:
        merged = empty(keys), empty(at)
        _merge.using(grid=(keys.shape[0], tw.cdiv(keys.shape[1], _THREADS)))(*merged, keys, at, run, descending)
        keys, at = merged
        run *= 2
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
