"""The table behind `partition(shape, rows=)`: a copy of the indices, which is all zeros unless they pass their check.

Each index is read once, so what is checked is what is copied. It then claims its row in a set, whose size is in
proportion to the number of indices: a hash table in one block's shared memory, a bitmap, or a hash table.
"""

from __future__ import annotations

from typing import Any

from tilewright.dtypes import int32, int64, uint32, uint64
from tilewright.dtypes.composites import atomic
from tilewright.ir.roots import ROW_BIAS
from tilewright.language.arithmetic import where
from tilewright.language.arrays import shared
from tilewright.language.atomics import Atomic
from tilewright.language.checks import refuse_if
from tilewright.language.functions import next_power_of_2
from tilewright.language.groups import this_block
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel, thread_kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops.creation import arange, zeros
from tilewright.tensor_ops.index_vectors import as_int64, index_vector
from tilewright.tensors import foreign
from tilewright.tensors.tensor import Tensor

_FEW, _MOST_IN_ONE_BLOCK = 256, 4096
_BITS_FOR_EACH_INDEX = 64  # up to which a bitmap is no larger than a hash table
_THREADS, _PIECE = 256, 1024
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_IF_OUTSIDE = "The bound is the tensor's number of rows, or the `limit` that tw.distinct was given."
_IF_REPEATED = (
    "Each row has one owner. Combine the values of equal indices first, as by summing them, "
    "or make the parameter a tw.Atomic, and index it in the kernel."
)


def home_slot(key: Any, bits: Any) -> Any:
    """Hash an integer to one of 2**bits slots."""
    mixed = key.astype(uint64) * _GOLDEN_RATIO
    return (((mixed ^ mixed >> 32) * _GOLDEN_RATIO) >> uint64(64 - bits)).astype(int64)


def _is_repeat(slots: Any, entry: Any, bits: Any) -> Any:
    """Add an entry to a hash table of 2**bits slots, which is at most half full. Say if it was there already."""
    home = home_slot(entry, bits)
    for attempt in range(1 << bits):
        found = slots.compare_exchange((home + attempt) & ((1 << bits) - 1), 0, entry)
        if found == 0 or found == entry:
            return found == entry
    return True


def _claim(row: Any, limit: int, slots: Any, bits: Any) -> tuple[Any, Any]:
    """Say whether an index is out of range, and whether it is a repeat."""
    is_outside = not -1 <= row < limit
    return is_outside, 0 <= row < limit and _is_repeat(slots, (row + ROW_BIAS).astype(slots.dtype), bits)


def _report(is_outside: Any, is_repeat: Any, index: Any, place: Any, limit: int) -> None:
    entry = f"the row index {index}, at entry {place},"
    refuse_if(is_outside, "entry", f"{entry} must be at least 0 and below {limit}, or -1 for no row", _IF_OUTSIDE)
    refuse_if(is_repeat, "repeat", f"{entry} is repeated at another entry", _IF_REPEATED)


@thread_kernel(threads=_FEW)
def _check_in_one_block(table: Out, indices: In, limit: int, BITS: Const) -> None:
    block, slots = this_block(), shared(1 << BITS, atomic(table.dtype, "block"))
    places = [block.rank + first for first in range(0, table.shape[0], block.size)]
    rows = [as_int64(indices[place]) if place < table.extent[0] else int64(-1) for place in places]
    is_wrong = False
    for place, row in zip(places, rows, strict=True):
        is_outside, is_repeat = _claim(row, limit, slots, BITS)
        index = indices.gather(place, mask=is_outside | is_repeat) if indices.dtype is uint64 else row  # unclipped
        _report(is_outside, is_repeat, index, place, limit)
        is_wrong |= is_outside or is_repeat
    if not block.any(is_wrong):
        for place, row in zip(places, rows, strict=True):
            if place < table.extent[0]:
                table[place] = (row + ROW_BIAS).astype(table.dtype)


def _entry(row: Any, is_outside: Any, table: Out) -> Any:
    """Even before the whole check has passed, no entry points outside the tensor."""
    return (where(is_outside, -1, row) + ROW_BIAS).astype(table.dtype)


def _note(wrong: Atomic, is_outside: Any, is_repeat: Any, place: Any) -> None:
    """Keep the places of an index that is out of range, and of a repeat. Each is one more, so that 0 means none."""
    wrong.store(0, place + 1, mask=is_outside)
    wrong.store(1, place + 1, mask=is_repeat)


@thread_kernel(threads=_THREADS)
def _check_by_hashing(table: Out, wrong: Atomic, slots: Atomic, indices: In, limit: int, bits: int) -> None:
    i = this_block().rank
    if i < table.extent[0]:
        row = as_int64(indices[place := table.offset[0] + i])
        is_outside, is_repeat = _claim(row, limit, slots, bits)
        table[i] = _entry(row, is_outside, table)
        _note(wrong, is_outside, is_repeat, place)


@kernel
def _check_by_bitmap(table: Out, wrong: Atomic, bitmap: Atomic, indices: In, limit: int) -> None:
    rows = where(table.valid, as_int64(indices.load_like(table)), -1)
    is_outside = (rows < -1) | (rows >= limit)
    table.store(_entry(rows, is_outside, table))
    bit = uint32(1) << (rows & 31).astype(uint32)
    is_repeat = bitmap.or_(rows >> 5, bit, mask=(rows >= 0) & ~is_outside) & bit != 0
    _note(wrong, is_outside, is_repeat, table.offset[0] + arange(_PIECE))


@kernel
def _clear_if_wrong(table: Out, wrong: In, indices: In, limit: int) -> None:
    """One block does it all, and reports last, since the simulator stops at a fault."""
    outside, repeat = wrong[0] - 1, wrong[1] - 1
    if outside != -1 or repeat != -1:
        pieces = table.tiles(_PIECE)
        for i in range(pieces.count[0]):
            pieces[i] = 0
        place = where(outside != -1, outside, repeat)
        _report(outside != -1, outside == -1, indices.load(place, 1)[0], place, limit)


def row_table(rows: Any, limit: int, device: str | None, beside: Any) -> Tensor:
    with foreign.on_their_stream([beside]):
        indices = index_vector(rows, "rows" if device else "indices", device)
        dtype = int32 if limit + ROW_BIAS < 2**31 else int64
        table = zeros(indices.shape[0], dtype, str(indices.device))
        if table.size > _MOST_IN_ONE_BLOCK:
            _check_many(table, indices, limit)
        elif table.size:
            capacity, threads = (_FEW, _FEW) if table.size <= _FEW else (_MOST_IN_ONE_BLOCK, 1024)
            _check_in_one_block.using(threads=threads)(table.partition(capacity), indices, limit, capacity.bit_length())
    return table


def _check_many(table: Tensor, indices: Any, limit: int) -> None:
    """The first launch cannot fail, so the table need not be zeroed for it."""
    count, device = table.size, table.device
    wrong = zeros(2, int64, device)
    if limit <= _BITS_FOR_EACH_INDEX * count:
        _check_by_bitmap(table.partition(_PIECE), wrong, zeros(limit // 32 + 1, uint32, device), indices, limit)
    else:
        bits = next_power_of_2(count).bit_length()
        slots = zeros(1 << bits, table.dtype, device)
        _check_by_hashing(table.partition(_THREADS), wrong, slots, indices, limit, bits)
    _clear_if_wrong(table.partition((None,)), wrong, indices, limit)
