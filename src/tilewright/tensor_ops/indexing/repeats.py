"""Finds the entries of an assignment's indices that a later one repeats, so that only the last is written.

A plain scatter can show that there are none, in a bitmap whose atomics hide behind its stores. Otherwise the indices
are taken a chunk at a time, which bounds the hash table, and a later chunk's assignment overwrites an earlier one's.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.dtypes import bool_, int64, uint32, uint64
from tilewright.language.atomics import Atomic
from tilewright.language.functions import cdiv, minimum, next_power_of_2
from tilewright.language.groups import this_block
from tilewright.language.views import In, block_index
from tilewright.launch.decorators import thread_kernel
from tilewright.tensor_ops.indexing.index_arrays import flattest, from_arguments
from tilewright.tensor_ops.indexing.index_checks import IndexedAxis, flat_arguments, position_of
from tilewright.tensor_ops.indexing.readback import read_later
from tilewright.tensor_ops.rows import home_slot
from tilewright.tensors.geometry import Shape
from tilewright.tensors.tensor import Tensor, allocate

_Chunk = tuple[slice, ...]
_MOST_POSITIONS, _MOST_ENTRIES = 1 << 20, 1 << 24  # in one hash table, so that it stays in the L2 cache
_THREADS = 256
_FEW = 1 << 16  # indices, for which a hash table is small, and quicker than another wait
_BITS_FOR_EACH_INDEX = 64  # up to which a bitmap is no larger than the indices


def claim(bitmap: Atomic, coordinates: Any, sizes: Any, mask: Any) -> None:
    """In a kernel, set the bits of some positions. The first word is set if one of them was set already."""
    position: Any = 0
    for place, size in zip(coordinates, sizes, strict=True):
        position = position * size + place
    word, bit = 1 + (position >> 5), uint32(1) << (position & 31).astype(uint32)
    old = bitmap.or_(word, bit, mask=mask & (word >= 0) & (word < bitmap.shape[0]))
    bitmap.store(0, 1, mask=(old & bit != 0).any())


@thread_kernel(threads=_THREADS)
def _mark_superseded(
    marks: Atomic, slots: Atomic, axes: In, first: In, second: In, third: In, others: In, bits: int, entry_bits: int
) -> None:
    """A slot of the hash table has a position, and below that the greatest entry that names it.

    The greatest entries are taken first, so that most repeats only have to look.
    """
    entry = marks.shape[0] - 1 - (block_index()[0] * _THREADS + this_block().rank)
    position = position_of(entry, axes, from_arguments(first, second, third, others, axes.ndim - 1))
    if entry < 0 or not 0 <= position < math.prod(axes.shape[:-1]):
        return
    key = (position + 1).astype(uint64) << uint64(entry_bits)
    own, home = key | entry.astype(uint64), home_slot(position, bits)
    for attempt in range(1 << bits):
        slot = (home + attempt) & ((1 << bits) - 1)
        found = slots.load(slot)
        if found == 0:
            found = slots.compare_exchange(slot, 0, own)
        if found == 0:
            return
        if (found ^ key) >> uint64(entry_bits) == 0:
            if found < own:
                found = slots.max(slot, own)
            earlier = (minimum(found, own) ^ key).astype(int64)
            marks.store(earlier, True, mask=0 <= earlier < marks.shape[0])  # it always is, but this proves it
            return


def _limit(axes: Sequence[IndexedAxis]) -> int:
    return math.prod(axis.size for axis in axes)


def new_bitmap(axes: Sequence[IndexedAxis], shape: Shape) -> Tensor | None:
    """Make a bitmap for `claim`, if that is a cheap way to rule out repeats."""
    count, limit = math.prod(shape), _limit(axes)
    if count <= _FEW or not count <= limit <= _BITS_FOR_EACH_INDEX * count:
        return None
    return allocate((1 + cdiv(limit, 32),), uint32, axes[0].array._geometry.device)


def has_repeats(bitmap: Tensor) -> bool:
    """Wait for the launch that claimed its bits."""
    return read_later(bitmap[:1])() != [0]


def in_chunks(axes: Sequence[IndexedAxis], shape: Shape) -> Iterator[tuple[_Chunk, list[IndexedAxis], Tensor]]:
    """Give each chunk in order, with its indices and the mask of its entries that a later one in it repeats."""
    device, limit = axes[0].array._geometry.device, _limit(axes)
    most = _MOST_ENTRIES if limit <= _MOST_POSITIONS else _MOST_POSITIONS
    bits = next_power_of_2(min(math.prod(shape), limit, most)).bit_length()
    slots = allocate((1 << bits,), uint64, device)
    whole = [axis.array.broadcast_to(shape) for axis in axes]
    for number, chunk in enumerate(_chunks(shape, most)):
        if number:
            slots[...] = 0
        some = [axis._replace(array=array[chunk]) for axis, array in zip(axes, whole, strict=True)]
        marks = allocate(some[0].array.shape, bool_, device)
        launch = _mark_superseded.using(grid=cdiv(marks.size, _THREADS))
        launch(*flattest([marks], marks.shape), slots, *flat_arguments(some, marks.shape), bits, most.bit_length() - 1)
        yield chunk, some, marks


def _chunks(shape: Shape, most: int) -> Iterator[_Chunk]:
    """Cut an array into parts of at most `most` elements, in row-major order. Axes of length 1 stay whole."""
    steps = [max(most // math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))]
    cuts = (
        [slice(start, start + step) for start in range(0, size, step)] if size > 1 else [slice(None)]
        for size, step in zip(shape, steps, strict=True)
    )
    return itertools.product(*cuts)
