"""Where a sequence lies in a batch or in a packed tensor, and how a kernel reads and owns its rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops.arrays import Array


class Sequence(NamedTuple):
    """A sequence has an index in its `batch`, or if it is packed, the row at which it starts."""

    batch: Any
    start: Any
    length: Any


class Place(NamedTuple):
    """A piece has some `heads` from `head` on, and some `tokens` of its sequence from `first` on."""

    head: Any
    first: Any
    heads: int
    tokens: int
    is_packed: bool


def place_of(piece: Any, offsets: Any) -> Place:
    if offsets is None:
        return Place(piece.offset[1], piece.offset[2], piece.shape[1], piece.shape[2], False)
    return Place(piece.offset[1], piece.index[0] * piece.shape[0], piece.shape[1], piece.shape[0], True)


def sequence_of(piece: Any, x: Any, offsets: Any) -> Sequence:
    """The sequence of `x` that goes with the piece's."""
    if offsets is None:
        return Sequence(piece.index[0], None, x.shape[2])
    return packed_sequence(x, offsets, piece.segment)


def packed_sequence(x: Any, offsets: Any, number: Any) -> Sequence:
    start, stop = (tw.int64(offsets[number + i]) for i in range(2))
    return Sequence(None, start, tw.clip(x[:stop][start:].shape[0], 0, x.shape[0]))  # the slices check their order too


def head_of(x: Any, sequence: Sequence, head: Any) -> Any:
    """A view of one head of a sequence. Taken before a loop, it spares the trips its checks."""
    if sequence.batch is not None:
        return x[sequence.batch, head]
    return x[sequence.start : sequence.start + sequence.length, head]


def rows(x: Any, sequence: Sequence, head: Any, first: Any, *shape: int, overrun: bool = False) -> Any:
    """Load some rows of one head of a sequence.

    Rows past its end read as zeros, because a NaN in the next packed sequence would survive a weight of zero. Where
    those rows do not affect the result, `overrun` lets them come from the next sequence, so that TMA can load them.
    """
    if overrun and sequence.batch is None:
        view, first = x[:, head], sequence.start + first
    else:
        view = head_of(x, sequence, head)
    offset = (first,) if len(shape) == 1 else (first, 0)
    return view.load(offset, shape)


def rows_at(x: Any, sequence: Sequence, at: Place, size: int) -> Any:
    """Load the rows of all of a place's heads as one matrix, in their order in `x`. They may overrun."""
    if at.is_packed:
        tile = x.load((sequence.start + at.first, at.head, 0), (at.tokens, at.heads, size))
    else:
        tile = x[sequence.batch].load((at.head, at.first, 0), (at.heads, at.tokens, size))
    return tile.reshape(at.heads * at.tokens, size)


def positions(first: Any, count: int) -> Any:
    return tw.int32(first) + tw.arange(count, dtype=tw.int32)


def positions_at(at: Place) -> Any:
    """A column of the tokens that `rows_at` gives."""
    row = tw.arange(at.heads * at.tokens, dtype=tw.int32)[:, None]
    return tw.int32(at.first) + (row // at.heads if at.is_packed else row % at.tokens)


def pieces(x: Array, tokens: int, size: int | None, segments: Any, heads: int = 1) -> Any:
    """Partition a batch, or with `segments` a packed tensor. Without a `size` it has one number for each row."""
    last = () if size is None else (size,)
    if segments is None:
        return tw.partition(x, (1, heads, tokens, *last))
    return tw.partition(x, (tokens, heads, *last), splits=segments)
