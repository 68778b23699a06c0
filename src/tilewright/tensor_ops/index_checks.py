"""Finds the indices that are out of range, and those that a later one repeats.

A kernel that meets a bad index does not fault, which would damage what it writes. It notes the index in `findings`,
which has an entry for each index array, and the host raises. An index of 0 is never bad, so 0 means none.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.dtypes import bool_, int64, uint32, uint64
from tilewright.language.atomics import Atomic
from tilewright.language.checks import refuse_if
from tilewright.language.functions import cdiv, minimum, next_power_of_2
from tilewright.language.groups import this_block
from tilewright.language.shapes import arange
from tilewright.language.views import In, block_index
from tilewright.launch.decorators import kernel, thread_kernel
from tilewright.launch.signature import Const
from tilewright.runtime.recording import is_recording
from tilewright.tensor_ops.index_arrays import (
    as_arguments,
    element,
    flattest,
    from_arguments,
    from_start,
    shape_carrier,
    size_of,
)
from tilewright.tensor_ops.rows import home_slot
from tilewright.tensors.geometry import Shape
from tilewright.tensors.tensor import Tensor, allocate
from tilewright.tensors.views import out_of_range

_MOST_POSITIONS, _MOST_ENTRIES = 1 << 20, 1 << 24  # in one hash table, so that it stays in the L2 cache
_PIECE, _WARPS, _THREADS = 1024, 4, 256
_BITS_FOR_EACH_INDEX = 64  # up to which a bitmap is no larger than the indices


class IndexedAxis(NamedTuple):
    number: int  # as the user counts
    size: int
    stride: int
    index: Tensor


def note_if_bad(findings: Atomic, which: int, index: Any, is_inside: Any) -> None:
    findings.max(which, index.astype(uint64), mask=~is_inside)


def _position(entry: Any, axes: In, indices: Sequence[Any]) -> Any:
    """The row-major number, among the indexed axes, of the element that an entry of the indices names."""
    position = 0
    for index, size in zip(indices, axes.shape[:-1], strict=True):
        position = position * size + from_start(element(index, entry), size)[0]
    return position


@kernel
def _survey(findings: Atomic, axes: In, first: In, second: In, third: In, others: In, ORDER: Const) -> None:
    indices = from_arguments(first, second, third, others, axes.ndim - 1)
    entries = block_index()[0] * _PIECE + arange(_PIECE)
    for which, index in enumerate(indices):
        given = element(index, entries)
        note_if_bad(findings, which, given, from_start(given, axes.shape[which])[1])
    if ORDER:
        descends = _position(entries, axes, indices) <= _position(entries - 1, axes, indices)
        findings.store(len(indices), 1, mask=(descends & (entries > 0) & (entries < size_of(first))).any())


@kernel
def _claim_bits(has_repeats: Atomic, bitmap: Atomic, axes: In, first: In, second: In, third: In, others: In) -> None:
    if not has_repeats.load(0):  # many equal indices would queue up for one word
        entries = block_index()[0] * _PIECE + arange(_PIECE)
        position = _position(entries, axes, from_arguments(first, second, third, others, axes.ndim - 1))
        word, bit = position >> 5, uint32(1) << (position & 31).astype(uint32)
        old = bitmap.or_(word, bit, mask=(entries < size_of(first)) & (word >= 0) & (word < bitmap.shape[0]))
        has_repeats.store(0, True, mask=(old & bit != 0).any())


@thread_kernel(threads=_THREADS)
def _mark_superseded(
    marks: Atomic, slots: Atomic, axes: In, first: In, second: In, third: In, others: In, bits: int, entry_bits: int
) -> None:
    """A slot of the hash table has a position, and below that the greatest entry that names it.

    The greatest entries are taken first, so that most repeats only have to look.
    """
    entry = marks.shape[0] - 1 - (block_index()[0] * _THREADS + this_block().rank)
    position = _position(entry, axes, from_arguments(first, second, third, others, axes.ndim - 1))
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
            marks.store((minimum(found, own) ^ key).astype(int64), True)
            return


@thread_kernel(threads=1)
def _fault(findings: Atomic, which: int, axis: int, size: int, TYPE: Const) -> None:
    index = findings.exchange(which, 0).astype(TYPE)
    refuse_if(index != 0, "entry", f"index {index} is out of range for axis {axis}, which has size {size}", "")


def new_findings(axes: Sequence[IndexedAxis]) -> Tensor:
    """The entry after those of the arrays says whether the indices ever fail to ascend."""
    return allocate((len(axes) + 1,), uint64, axes[0].index._geometry.device)


def _arguments(axes: Sequence[IndexedAxis], shape: Shape) -> tuple[Any, ...]:
    sizes = shape_carrier(tuple(axis.size for axis in axes), axes[0].index._geometry.device)
    return sizes, *as_arguments(flattest([axis.index for axis in axes], shape))


def survey(axes: Sequence[IndexedAxis], shape: Shape, *, order: bool = False) -> Tensor:
    """Give the findings for indices that broadcast to `shape`."""
    findings = new_findings(axes)
    _survey.using(warps=_WARPS, grid=cdiv(math.prod(shape), _PIECE))(findings, *_arguments(axes, shape), order)
    return findings


def raise_if_bad(findings: Tensor, axes: Sequence[IndexedAxis]) -> bool:
    """Wait, and raise for a bad index. Return whether the indices may fail to ascend.

    A graph cannot wait, so it gets launches that fault instead, which damages `findings`.
    """
    types = [uint64 if axis.index.dtype is uint64 else int64 for axis in axes]
    if is_recording(findings._geometry.device):
        for which, axis in enumerate(axes):
            _fault.using(grid=1)(findings, which, axis.number, axis.size, types[which])
        return True
    found = findings.numpy()
    for which, axis in enumerate(axes):
        if found[which]:
            raise out_of_range(found[which].astype(types[which].numpy), axis.number, axis.size)
    return bool(found[-1])


def _limit(axes: Sequence[IndexedAxis]) -> int:
    return math.prod(axis.size for axis in axes)


def may_repeat(axes: Sequence[IndexedAxis], shape: Shape) -> bool:
    """Rule out repeats among many indices, if a bitmap is a cheap way to. It waits."""
    count, limit = math.prod(shape), _limit(axes)
    if count <= _MOST_POSITIONS or not count <= limit <= _BITS_FOR_EACH_INDEX * count:
        return True
    device = axes[0].index._geometry.device
    has_repeats, bitmap = allocate((1,), bool_, device), allocate((cdiv(limit, 32),), uint32, device)
    _claim_bits.using(warps=_WARPS, grid=cdiv(count, _PIECE))(has_repeats, bitmap, *_arguments(axes, shape))
    return bool(has_repeats)


def chunk_size(axes: Sequence[IndexedAxis]) -> int:
    """The most entries that `superseded` takes."""
    return _MOST_ENTRIES if _limit(axes) <= _MOST_POSITIONS else _MOST_POSITIONS


def superseded(axes: Sequence[IndexedAxis], shape: Shape) -> Tensor:
    """Mark each entry of the indices that a later one repeats."""
    count, device = math.prod(shape), axes[0].index._geometry.device
    bits, entry_bits = next_power_of_2(min(count, _limit(axes))).bit_length(), (chunk_size(axes) - 1).bit_length()
    marks, slots = allocate(shape, bool_, device), allocate((1 << bits,), uint64, device)
    launch = _mark_superseded.using(grid=cdiv(count, _THREADS))
    launch(*flattest([marks], shape), slots, *_arguments(axes, shape), bits, entry_bits)
    return marks
