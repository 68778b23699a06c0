"""Brings two neighbours that the program shifts out of packed words into the halves of one word, as for 4-bit weights.

Shifting each by itself and then joining them takes three instructions of the integer unit, which runs at half rate.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.backends.cuda.conversions.fields import Field
from tilewright.backends.cuda.thread_builder import ThreadBuilder
from tilewright.dtypes import int32, uint32
from tilewright.ir.core import Value
from tilewright.ir.evaluate import EVALUATORS, expand
from tilewright.ir.ops.threads import Hardware, Join, Pick
from tilewright.ir.ops.values import Const, Pointwise
from tilewright.ir.threads import BLOCK

_ZEROS_ABOVE = 0x4440  # as a selector of `permute_bytes`, when its second word is 0
_SECOND_WORD = 4


class _Fields(NamedTuple):
    """The first or the second of each pair: the word that it lies in, and its lowest bit there."""

    words: Value
    positions: Value
    known: np.ndarray  # the positions, with a row for each thread


def shifted_pairs(emit: ThreadBuilder, field: Field) -> Value | None:
    """Words whose halves each have one element's field at the bottom, if the shifts follow from the thread's number."""
    found = _unshifted(emit, field)
    if found is None:
        return None
    low, high = found
    distances = np.unique(high.known - low.known)
    distance = int(distances[0]) if len(distances) == 1 and low.words is high.words else 0
    if distance == 16:
        return emit.shr(low.words, low.positions)
    if any((each.known % 8 + field.bits > 8).any() for each in found):
        return None

    low_byte, high_byte = (emit.shr(each.positions, 3) for each in found)
    if distance > 0 and (low.known // 8 == high.known // 8).all():
        # A multiplication, which another unit does, puts a copy of the byte where its second field starts at bit 16.
        byte = emit.apply("permute_bytes", low.words, 0, emit.or_(low_byte, _ZEROS_ABOVE))
        pairs = emit.mul(byte, 1 + (1 << (16 - distance)))
    elif (low.known % 8 == high.known % 8).all():
        selectors = emit.or_(low_byte, emit.shl(emit.or_(high_byte, _SECOND_WORD), 8))
        pairs = emit.apply("permute_bytes", low.words, high.words, selectors)
    else:
        return None
    return emit.shr(pairs, emit.and_(low.positions, 7)) if (low.known % 8).any() else pairs


def pairs_in_low_bytes(emit: ThreadBuilder, field: Field) -> tuple[Value, list[int]] | None:
    """Words whose halves each have one element's field in their low byte, and for each word, how far up it lies.

    Fields that share a byte then share a shift.
    """
    found = _unshifted(emit, field)
    if found is None:
        return None
    low, high = found
    heights = low.known % 8
    if low.words is not high.words or (high.known - low.known != 16).any() or (heights != heights[0]).any():
        return None
    if (heights + field.bits > 8).any():
        return None
    return emit.shr(low.words, emit.and_(low.positions, 24)), heights[0].tolist()


def _unshifted(emit: ThreadBuilder, field: Field) -> list[_Fields] | None:
    """Look through `words >> n`, and through `words << m >> n`, which extends a sign."""
    source = field.source
    registers = source.op.registers if isinstance(source.op, Pick) else range(source.size)
    source = source.op.source if isinstance(source.op, Pick) else source
    if source.op.kind != "shr" or source.dtype.size > 4:
        return None
    words, right = source.op.operands
    words, left = words.op.operands if words.op.kind == "shl" else (words, emit.const(0, right.dtype))
    rights, lefts = _in_each_thread(right), _in_each_thread(left)
    if rights is None or lefts is None:
        return None
    rights, lefts = (
        np.broadcast_to(expand(each, 1), (BLOCK, source.size)).astype(np.int64) for each in (rights, lefts)
    )
    if ((lefts < 0) | (lefts > rights) | (rights > source.dtype.bits - field.bits)).any():
        return None

    def of(chosen: list[int]) -> _Fields:
        shifts = (emit.cast(emit.pick(each, chosen), int32) for each in (right, left))
        positions = emit.cast(emit.sub(*shifts), uint32)
        return _Fields(emit.cast(emit.pick(words, chosen), uint32), positions, (rights - lefts)[:, chosen])

    return [of(list(registers[0::2])), of(list(registers[1::2]))]


def _in_each_thread(value: Value) -> np.ndarray | None:
    """The value in each thread that a block can have, if it depends on nothing else."""
    known: dict[Value, np.ndarray | None] = {}

    def evaluate(value: Value) -> np.ndarray | None:
        op = value.op
        if isinstance(op, Hardware) and op.register == "thread":
            return np.arange(BLOCK, dtype=value.dtype.numpy)
        if value not in known and isinstance(op, Const | Pointwise | Pick | Join):
            operands = [evaluate(operand) for operand in op.operands]
            known[value] = None if any(x is None for x in operands) else EVALUATORS[op.kind](op, *operands)
        return known.get(value)

    with np.errstate(all="ignore"):
        return evaluate(value)
