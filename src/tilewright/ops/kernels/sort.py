"""Merge sort and top-k along an axis. Equal elements keep their order, and NaN is the greatest."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, require, require_shape, swapped
from tilewright.ops.fallback import halvings
from tilewright.ops.kernels.order import greatest, least, less
from tilewright.ops.kernels.rows import row_piece

_THREADS = 512
_ITEMS = 8  # for each thread
_RUN = _THREADS * _ITEMS  # what one block sorts
_FEW = 16  # the largest k that is found by repeated selection, not by sorting
_SCATTERED = 1024  # by one block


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
    """Each element finds its rank in the neighbouring run, and so its place in the two together.

    `keys` may be shorter than `x`, and then gets only the first elements.
    """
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
    if place < keys.shape[1]:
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
        pieces = (tw.partition(t.reshape(runs), (1, 1, _FEW)) for t in (keys, at))
        _select.using(warps=max(threads // 128, 1))(*pieces, rows, places, threads * _ITEMS, descending)
    else:
        piece = (1, keep if width > _RUN else _RUN)  # each size is a compilation, and a lone piece may be ragged
        pieces = (tw.partition(t, piece) for t in (keys, at))
        _sort_runs.using(threads=threads)(*pieces, rows, places, descending)
    return keys, at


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
    keys, at = _first(as_rows(moved), k, descending) if k else (empty(x, shape), empty(x, shape, tw.int64))
    return swapped(keys.reshape(shape), axis), swapped(at.reshape(shape), axis)


def _first(keys: Array, k: int, descending: bool) -> tuple[Array, Array]:
    """For a small `k`, long rows are first cut down to the best `k` of each run, until one run holds them all."""
    at = None
    while k <= _RUN // 4 and keys.shape[1] > _RUN:
        keys, at = _sorted_runs(keys, at, k, descending)
    count, width = keys.shape
    keys, at = _sorted_runs(keys, at, k if width <= _RUN else _RUN, descending)
    run = _RUN
    while run < width:
        shape = count, width if 2 * run < width else k
        merged = empty(keys, shape), empty(at, shape)
        _merge.using(grid=(count, tw.cdiv(width, _THREADS)))(*merged, keys, at, run, descending)
        keys, at = merged
        run *= 2
    return keys, at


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
