"""Reads vectors that may start anywhere, as the two aligned ones that cover each, and shifts them into place.

That also reads, and drops, some of a row's neighbours. Nothing outside the tensor's own span of memory is read.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright.backends.cuda.memory.elements import Elements
from tilewright.backends.cuda.thread_builder import ThreadBuilder, vector
from tilewright.dtypes import DType, int32, int64, uint32, uint64
from tilewright.ir.core import Value
from tilewright.ir.layout import log2
from tilewright.ir.roots import Argument, Root


class Unshifted(NamedTuple):
    """For each vector, the words of two aligned ones, and how many of their bytes come before its own."""

    words: Value
    shifts: Value
    dtype: DType


def read_unaligned(elements: Elements, root: Root, places: Value, wanted: Value, width: int, fill: Value) -> Unshifted:
    """Start to read `width` elements at each place. Nothing waits for them until they are shifted."""
    emit, size, count = elements.emit, root.dtype.size, places.size
    wanted = emit.broadcast(wanted, places.shape)
    shifts = misalignment(emit, root, places, width)
    starts = emit.sub(places, emit.cast(shifts, int64))

    def in_vectors() -> list[Value]:
        pairs = emit.add(emit.repeated(starts, 2), emit.table([0, width] * count, int64))
        loaded = elements.load(root, pairs, emit.repeated(wanted, 2), width, fill)
        return [emit.repack(loaded, uint32), emit.mul(shifts, size)]

    def singly() -> list[Value]:
        each = emit.add(emit.repeated(places, width), emit.table([*range(width)] * count, int64))
        allowed = emit.and_(emit.repeated(wanted, width), _lies_in_span(elements, root, each, 1))
        vectors = emit.split(emit.repack(elements.load(root, each, allowed, 1, fill), uint32), count)
        return [emit.join([words for words in vectors for _ in range(2)]), emit.broadcast(emit.const(0), places.shape)]

    is_cut = emit.any(emit.and_(wanted, emit.not_(_lies_in_span(elements, root, starts, 2 * width))))
    words, nbytes = emit.branch(is_cut, singly, in_vectors)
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


def _lies_in_span(elements: Elements, root: Root, places: Value, length: int) -> Value:
    """Whether so many elements from each place lie between the tensor's lowest address and its highest."""
    emit = elements.emit
    dtype = int32 if elements.setting.memory_of(root.name).compact else int64
    lowest = highest = emit.const(0, dtype)
    for axis in range(root.ndim):
        last = emit.sub(emit.argument(Argument("shape", root.name, axis)), 1)
        reach = emit.cast(emit.mul(last, elements.stride(root, axis)), dtype)
        lowest, highest = emit.add(lowest, emit.minimum(reach, 0)), emit.add(highest, emit.maximum(reach, 0))
    places = emit.cast(places, dtype)
    return emit.and_(emit.le(lowest, places), emit.le(places, emit.sub(highest, length - 1)))
