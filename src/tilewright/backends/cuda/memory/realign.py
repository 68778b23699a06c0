"""Reads vectors that may start anywhere, as the two aligned ones that cover each, and shifts them into place.

That also reads, and drops, some neighbours, but only ever the tensor's own elements, which nothing writes meanwhile.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from tilewright.backends.cuda.memory.elements import Elements
from tilewright.backends.cuda.thread_builder import ThreadBuilder, vector
from tilewright.dtypes import DType, int32, int64, uint32, uint64, unsigned
from tilewright.ir.core import Value
from tilewright.ir.layout import log2
from tilewright.ir.roots import Argument, Root


class Unshifted(NamedTuple):
    """For each vector, the words of two aligned ones, and how many of their bytes come before its own."""

    words: Value
    shifts: Value
    dtype: DType


class Vectors(NamedTuple):
    """Some of a thread's vectors of `width` elements. `inside()` emits whether each element is to be read."""

    places: Value
    columns: Value  # their coordinates along the tensor's contiguous axis
    width: int
    are_whole: Value  # whether every element is
    inside: Callable[[], Value]


def read_unaligned(elements: Elements, root: Root, vectors: Vectors, fill: Value) -> Unshifted:
    """Nothing waits for the loads until they are shifted. At an edge, they take an element at a time."""
    emit, (places, columns, width, are_whole, inside), count = elements.emit, vectors, vectors.places.size
    shifts = misalignment(emit, root, places, width)
    starts = emit.sub(emit.cast(places, dtype := elements.offset_type(root)), emit.cast(shifts, dtype))

    def in_vectors() -> list[Value]:
        pairs = emit.add(emit.repeated(emit.cast(starts, int64), 2), emit.table([0, width] * count, int64))
        loaded = elements.load(root, pairs, emit.true(), width, fill)
        return [emit.repack(loaded, uint32), emit.mul(shifts, root.dtype.size)]

    def singly() -> list[Value]:
        each = emit.add(emit.repeated(places, width), emit.table([*range(width)] * count, int64))
        parts = emit.split(emit.repack(elements.load(root, each, inside(), 1, fill), uint32), count)
        return [emit.join([words for words in parts for _ in range(2)]), emit.broadcast(emit.const(0), places.shape)]

    memory = elements.setting.memory_of(root.name)
    lengths = [emit.argument(Argument("shape", root.name, axis)) for axis in memory.order]
    if memory.dense:
        firsts, length = starts, functools.reduce(emit.mul, lengths)
    else:
        firsts, length = emit.sub(emit.cast(columns, dtype), emit.cast(shifts, dtype)), lengths[0]
    limit = emit.maximum(emit.sub(emit.cast(length, dtype), 2 * width - 1), 0)
    are_own = emit.lt(emit.cast(firsts, unsigned(dtype.size)), emit.cast(limit, unsigned(dtype.size)))
    is_safe = emit.and_(are_whole, emit.all(are_own))
    words, nbytes = emit.branch(is_safe, in_vectors, singly)
    return Unshifted(words, nbytes, fill.dtype)


def misalignment(emit: ThreadBuilder, root: Root, places: Value, width: int) -> Value:
    """How many elements each place lies after the start of an aligned vector."""
    pointer = emit.shr(emit.argument(Argument("pointer", root.name), uint64), log2(root.dtype.size))
    return emit.and_(emit.add(emit.cast(places, int32), emit.cast(pointer, int32)), width - 1)


def shifted(emit: ThreadBuilder, read: Unshifted) -> Value:
    """The vectors' elements. Registers cannot be indexed, so whole words move by selection, a bit at a time."""
    count = read.shifts.size
    length = read.words.size // count // 2
    vectors = []
    for words, shift in zip(emit.split(read.words, count), emit.split(read.shifts, count), strict=True):
        for distance in (1 << bit for bit in reversed(range(log2(length)))):
            kept = length + distance
            moved, unmoved = (emit.pick(words, range(first, first + kept)) for first in (distance, 0))
            words = emit.where(emit.ne(emit.and_(shift, 4 * distance), 0), moved, unmoved)
        low, high = (emit.pick(words, range(first, first + length)) for first in (0, 1))
        if read.dtype.size < 4:
            pairs = emit.or_(emit.shl(emit.cast(high, uint64), 32), emit.cast(low, uint64))
            low = emit.cast(emit.shr(pairs, emit.cast(emit.mul(emit.and_(shift, 3), 8), uint64)), uint32)
        vectors.append(emit.broadcast(low, vector(length)))
    return emit.repack(emit.join(vectors), read.dtype)
