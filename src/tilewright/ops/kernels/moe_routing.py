"""Sorts the tokens' choices by expert, into tiles of rows that each belong to one expert.

The sort is stable, so the gradients' sums have a fixed order.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops.arrays import Array, empty, require
from tilewright.ops.kernels.sizes import tile_size

_CHUNK = 64  # choices, which a block compares in pairs
_SCANNED = 1024  # counts at a time


class Routing(NamedTuple):
    """Choices are numbered token by token. `owners` and `choices` count from 1, so that 0 means none."""

    tile_rows: int
    owners: Array  # each tile's expert. There are tiles enough for any choices, so the last are usually spare.
    choices: Array  # each row's choice
    rows: Array  # each choice's row, or -1 if it is out of range
    offsets: Array = None  # each expert's first row, and then the first spare one


def _load_chunk(experts: tw.In, first: Any, size: int, count: int) -> tuple[Any, Any]:
    """Load the experts of `size` choices, with -1 past the end, and a mask of those that are out of range."""
    chosen = experts.load(first, size).astype(tw.int64)
    is_listed = first + tw.arange(size) < experts.shape[0]
    is_wrong = is_listed & ((chosen < 0) | (chosen >= count))
    return tw.where(is_listed & ~is_wrong, chosen, -1).astype(tw.int32), is_wrong


def _load_checked_chunk(experts: tw.In, first: Any, size: int, gate: tw.In) -> Any:
    chosen, is_wrong = _load_chunk(experts, first, size, gate.shape[0])
    if is_wrong.any():
        wrong = experts[first + is_wrong.argmax()]
        raise tw.BoundsError(f"in `experts`, index {wrong} is out of range for {gate.shape[0]} experts")
    return chosen


def _ranks(chosen: Any) -> Any:
    """For each choice, the number of earlier ones with its expert."""
    places = tw.arange(chosen.shape[0], dtype=tw.int32)
    return ((chosen[:, None] == chosen[None, :]) & (places[:, None] > places[None, :])).sum(axis=1)


@tw.kernel
def _sort_few(owners: tw.Out, choices: tw.Out, rows: tw.Atomic, experts: tw.In, gate: tw.In, SIZE: tw.Const) -> None:
    """Each block sorts all the choices, and writes one tile's tables."""
    (BM,), (tile,), numbers = choices.shape, choices.index, tw.arange(SIZE, dtype=tw.int32)
    chosen = _load_checked_chunk(experts, 0, SIZE, gate)
    ranks = _ranks(chosen)
    starts_tile = (chosen >= 0) & (ranks % BM == 0)
    earlier_tiles = (starts_tile[:, None] & (chosen[:, None] < chosen[None, :])).sum(axis=0)
    row = tw.where(chosen >= 0, earlier_tiles * BM + ranks, -1)
    own_rows = (tile * BM + tw.arange(BM)).astype(tw.int32)
    owners.store(tw.where(row == tile * BM, chosen + 1, 0).sum())
    choices.store(tw.where(row[:, None] == own_rows, numbers[:, None] + 1, 0).sum(axis=0))
    rows.store(numbers, row, mask=(numbers < experts.shape[0]) & (tile == 0))


@tw.kernel
def _count(ranks: tw.Out, counts: tw.Atomic, experts: tw.In, gate: tw.In) -> None:
    chosen = _load_checked_chunk(experts, ranks.offset[0], _CHUNK, gate)
    rank = _ranks(chosen)
    ranks.store(rank)
    counts.max((chosen, ranks.index[0]), rank + 1, mask=chosen >= 0)


@tw.kernel
def _accumulate(counts: tw.Out, totals: tw.Out, unit: tw.int32) -> None:
    """Replace each count in a row by the sum of those before it. The total is rounded up to a multiple of `unit`."""
    tiles, total = counts[0].tiles(_SCANNED), tw.int32(0)
    for i in range(tiles.count[0]):
        own = tiles[i]
        tiles[i] = total + own.cumsum() - own
        total += own.sum()
    totals.store(tw.cdiv(total, unit) * unit)


@tw.kernel
def _place(
    rows: tw.Out,
    owners: tw.Atomic,
    choices: tw.Atomic,
    experts: tw.In,
    offsets: tw.In,
    earlier: tw.In,
    tile_rows: tw.int32,
) -> None:
    """`rows` starts as the ranks within each chunk, and `earlier` counts an expert's choices in the chunks before."""
    chosen, _ = _load_chunk(experts, rows.offset[0], _CHUNK, earlier.shape[0])
    exists = chosen >= 0
    row = offsets.gather(chosen, mask=exists) + earlier.gather((chosen, rows.index[0]), mask=exists) + rows.load()
    rows.store(tw.where(exists, row, -1))
    owners.store(row // tile_rows, chosen + 1, mask=exists & (row % tile_rows == 0))
    choices.store(row, (rows.offset[0] + tw.arange(_CHUNK) + 1).astype(tw.int32), mask=exists)


def sort_by_expert(experts: Array, gate: Array, tile_rows: int, *, needs_offsets: bool = False) -> Routing:
    """`experts` is a vector of indices into `gate`."""
    length, count = experts.shape[0], gate.shape[0]
    chunks, most_used = tw.cdiv(length, _CHUNK), min(max(count, 1), length)
    tiles = most_used + (length - most_used) // tile_rows
    require(tiles * tile_rows < 2**31, f"{length} choices of an expert are too many for one call")
    rows = empty(experts, dtype=tw.int32)
    if chunks == 1 and not needs_offsets:
        owners, choices = (empty(rows, (size,)) for size in (tiles, tiles * tile_rows))
        _sort_few(tw.partition(owners, 1), tw.partition(choices, tile_rows), rows, experts, gate, tile_size(length))
        return Routing(tile_rows, owners, choices, rows)
    owners, choices, offsets, counts = _zeros(rows, tiles, tiles * tile_rows, count + 1, count * chunks)
    counts, lengths = counts.reshape(count, chunks), offsets[:count]
    _count(tw.partition(rows, _CHUNK), counts, experts, gate)
    _accumulate(tw.partition(counts, (1, None)), tw.partition(lengths, 1), tile_rows)
    _accumulate(tw.partition(lengths[None], (1, None)), tw.partition(offsets[count:], 1), tile_rows)
    _place(tw.partition(rows, _CHUNK), owners, choices, experts, offsets, counts, tile_rows)
    return Routing(tile_rows, owners, choices, rows, offsets)


def _zeros(like: Array, *lengths: int) -> list[Array]:
    """Aligned vectors in one allocation, which takes one fill."""
    *starts, end = itertools.accumulate((tw.cdiv(length, 4) * 4 for length in lengths), initial=0)
    whole = empty(like, (end,), zeroed=True)
    return [whole[start : start + length] for start, length in zip(starts, lengths, strict=True)]
