"""The table behind `partition(shape, splits=)`, which says where each piece lies along axis 0.

Segment s has the slots from `offsets[s] // size + s` on, which is room enough and needs no running sum. The slots that
are left over hold empty pieces.
"""

from __future__ import annotations

from typing import Any

from tilewright.dtypes import int64
from tilewright.language.arithmetic import where
from tilewright.language.atomics import Atomic
from tilewright.language.checks import refuse_if
from tilewright.language.functions import cdiv, clz, minimum
from tilewright.language.shapes import stack
from tilewright.language.views import SPLIT_COLUMNS, In, Out, block_index
from tilewright.launch.decorators import kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops.arrays import empty
from tilewright.tensor_ops.creation import arange, zeros
from tilewright.tensor_ops.index_vectors import index_vector
from tilewright.tensors import foreign
from tilewright.tensors.tensor import Tensor

_BLOCK = 256
_RULE = "Offsets ascend from 0 to the tensor's number of rows, or with `rows`, to the number of indices."
_IF_SHORT = f"{_RULE} To leave the later rows alone, pass tw.segments(offsets, padded=True)."
_PACKING = "They must ascend from 0 to the number of rows that they divide."


def _count_ordered(offsets: In, first: Any, length: int | None, is_padded: bool, name: str = "") -> Any:
    """Count the valid offsets among a block of them, and report one that is not. With no `length`, any end will do."""
    own, previous = (offsets.load(first - shift, _BLOCK).astype(int64) for shift in (0, 1))
    number, last = first + arange(_BLOCK), offsets.shape[0] - 1
    in_order = (previous <= own) & ((number > 0) | (own == 0))
    if length is not None:
        in_order &= (own <= length) & ((number < last) | (own == length) | is_padded)
    wrong = (number <= last) & ~in_order
    if wrong.any():
        place = first + wrong.argmax()
        offset, before = (where(number == place, x, 0).sum() for x in (own, previous))
        _report(place, offset.astype(offsets.dtype), before, length, name)
    return ((number <= last) & in_order).sum()


def _report(place: Any, offset: Any, before: Any, length: int | None, name: str) -> None:
    """Say what is wrong with an offset. The first of these that holds is reported.

    The `name` is that of an operation's argument, whose caller has made no partition.
    """
    subject, rule, if_short = (f"`{name}`", _PACKING, _PACKING) if name else ("the offsets", _RULE, _IF_SHORT)
    entry, signed = f"entry {place} of {subject} is {offset}", offset.astype(int64)
    refuse_if((place == 0) & (signed != 0), "entry", f"{subject} start at {offset}, not 0", rule)
    refuse_if(signed < 0, "entry", f"{entry}, which is out of range", rule)
    refuse_if(signed < before, "entry", f"{entry}, which is less than the {before} before it", rule)
    if length is not None:
        refuse_if(signed > length, "entry", f"{entry}, which is past the end, {length}", rule)
        refuse_if(signed < length, "entry", f"{subject} end at {offset}, not {length}", if_short)


@kernel
def _copy(copy: Out, offsets: In) -> None:
    copy.store(offsets.load_like(copy).astype(int64))
    _count_ordered(offsets, copy.offset[0], None, False)


@kernel
def _copy_if_ordered(copy: Out, offsets: In, length: int, NAME: Const) -> None:
    valid = int64(0)
    for first in range(0, offsets.shape[0], _BLOCK):
        valid += _count_ordered(offsets, first, length, False, NAME)
    copy.store(where(valid == offsets.shape[0], offsets.load_like(copy), 0))


@kernel
def _check(ordered: Atomic, offsets: In, length: int, IS_PADDED: Const, NAME: Const) -> None:
    ordered.add(0, _count_ordered(offsets, block_index()[0] * _BLOCK, length, IS_PADDED, NAME))


@kernel
def _lay_out(table: Out, offsets: In, ordered: In, length: int, size: int, IS_PADDED: Const, NAME: Const) -> None:
    """Each slot finds its segment by binary search, and then its piece within that.

    The table is all zeros unless all the offsets are `ordered`. With None for that, each block checks them itself.
    """
    slot = table.offset[0] + arange(_BLOCK)
    segments = offsets.shape[0] - 1
    valid = _count_ordered(offsets, 0, length, IS_PADDED, NAME) if ordered is None else ordered[0]

    def offset(segment: Any) -> Any:
        return offsets.gather(segment.clip(0, segments)).astype(int64)

    segment = zeros(_BLOCK, int64)
    for bit in range(63 - clz(segments), -1, -1):
        further = segment + (1 << bit)
        segment = where((further < segments) & (offset(further) // size + further <= slot), further, segment)
    index = slot - (offset(segment) // size + segment)
    start = offset(segment) + index * size
    extent = minimum(offset(segment + 1) - start, size)
    inside = (start >= 0) & (start <= length - extent)  # even if another library has just changed the offsets
    exists = (index >= 0) & (extent >= 0) & inside
    entries = stack((where(exists, start, 0), where(exists, extent, 0), segment + 1, where(exists, index, 0)), 1)
    table.store(where(valid == segments + 1, entries, 0))


def checked_offsets(offsets: Any) -> Tensor:
    with foreign.on_their_stream([offsets]):
        given = _offsets(offsets, "offsets", None)
        copy = zeros(given.shape[0], int64, str(given.device))
        _copy(copy.partition(_BLOCK), given)
    return copy


def offsets_or_zeros(offsets: Any, length: int, name: str) -> Any:
    """Copy and check an operation's argument that divides `length` rows, which it only reads."""
    copy = empty(offsets)
    _copy_if_ordered(foreign.partition(copy, _BLOCK), offsets, length, name)
    return copy


def piece_table(
    splits: Any, length: int, size: int | None, is_padded: bool, device: str, beside: Any, name: str = ""
) -> Tensor:
    with foreign.on_their_stream([beside]):
        offsets = _offsets(splits, name or "splits", device)
        step = length + 1 if size is None else size
        slots, ordered = length // step + offsets.shape[0] - 1, None
        if offsets.shape[0] > _BLOCK or not slots:
            ordered = zeros(1, int64, device)
            _check.using(grid=cdiv(offsets.shape[0], _BLOCK))(ordered, offsets, length, is_padded, name)
        table = zeros((slots, len(SPLIT_COLUMNS)), int64, device)
        _lay_out(table.partition((_BLOCK, len(SPLIT_COLUMNS))), offsets, ordered, length, step, is_padded, name)
    return table


def _offsets(given: Any, name: str, device: str | None) -> Any:
    offsets = index_vector(given, name, device)
    if not offsets.shape[0]:
        raise ValueError(f"`{name}` must have at least one entry")
    return offsets
