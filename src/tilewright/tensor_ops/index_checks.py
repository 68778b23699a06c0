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

ENTRY_BITS = 20  # a hash table's slot has an entry's number in these, and its position in the others
_PIECE, _THREADS = 1024, 256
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
    superseded: Atomic, slots: Atomic, axes: In, first: In, second: In, third: In, others: In, bits: int
) -> None:
    """A slot keeps the greatest entry of its position. Those come first, so that most repeats only have to look."""
    entry = superseded.shape[0] - 1 - (block_index()[0] * _THREADS + this_block().rank)
    if entry >= 0:
        position = _position(entry, axes, from_arguments(first, second, third, others, axes.ndim - 1))
        key = (position + 1).astype(uint64) << ENTRY_BITS
        own, home = key | entry.astype(uint64), home_slot(position, bits)
        for attempt in range(1 << bits):
            slot = (home + attempt) & ((1 << bits) - 1)
            found = slots.load(slot)
            if found == 0:
                found = slots.compare_exchange(slot, 0, own)
            if found == 0:
                break
            if found ^ key < 1 << ENTRY_BITS:
                if found < own:
                    found = slots.max(slot, own)
                superseded.store((minimum(found, own) ^ key).astype(int64), True)
                break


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
    _survey.using(grid=cdiv(math.prod(shape), _PIECE))(findings, *_arguments(axes, shape), order)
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


def may_repeat(axes: Sequence[IndexedAxis], shape: Shape) -> bool:
    """Rule out repeats among many indices, if a bitmap is a cheap way to. It waits."""
    count, limit = math.prod(shape), math.prod(axis.size for axis in axes)
    if count < 1 << ENTRY_BITS or not count <= limit <= _BITS_FOR_EACH_INDEX * count:
        return True
    device = axes[0].index._geometry.device
    has_repeats, bitmap = allocate((1,), bool_, device), allocate((cdiv(limit, 32),), uint32, device)
    _claim_bits.using(grid=cdiv(count, _PIECE))(has_repeats, bitmap, *_arguments(axes, shape))
    return bool(has_repeats)


def superseded(axes: Sequence[IndexedAxis], shape: Shape) -> Tensor:
    """Mark each of at most 2**ENTRY_BITS entries that a later one repeats."""
    count, device = math.prod(shape), axes[0].index._geometry.device
    bits = next_power_of_2(count).bit_length()
    marks, slots = allocate((count,), bool_, device), allocate((1 << bits,), uint64, device)
    _mark_superseded.using(grid=cdiv(count, _THREADS))(marks, slots, *_arguments(axes, shape), bits)
    return marks.reshape(shape)
