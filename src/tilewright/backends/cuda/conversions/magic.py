"""Turns a field into a float with a magic number.

From 2**f to 2**(f + 1), a float with f bits of fraction counts in ones. So a field that is written into the fraction of
2**f gives 2**f more than the field, and one subtraction leaves the integer, rounded once as any conversion is.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from tilewright.backends.cuda.conversions.fields import Field
from tilewright.backends.cuda.conversions.packed import pairs_in_low_bytes, shifted_pairs
from tilewright.backends.cuda.thread_builder import ThreadBuilder
from tilewright.dtypes import DType, bfloat16, float16, float32, uint16, uint32, unsigned
from tilewright.dtypes.conversions import convert
from tilewright.ir.core import Value
from tilewright.ir.ops.threads import Join, LoadGlobal, LoadShared, Pick
from tilewright.ir.ops.values import Bitcast

FRACTION_BITS = {bfloat16: 7, float16: 10, float32: 23}
_LARGEST_POWER = {bfloat16: 2.0**127, float16: 2.0**15}
_BOTH_HALVES = 0x10001
_ALL_BYTES = 0x01010101
# Selectors of `permute_bytes`, one for each word that a packed word becomes.
_BYTES_TO_WORDS = (0x7650, 0x7651, 0x7652, 0x7653)
_BYTES_TO_HALVES = (0x4140, 0x4342)


def bits_of(number: float, dtype: DType) -> int | None:
    """The bits of this number as a float of this type, if it is exactly one."""
    rounded = convert(np.array(float(number)), dtype)
    return int(rounded.view(unsigned(dtype.size).numpy)) if float(rounded) == number else None


def as_float32(emit: ThreadBuilder, field: Field) -> Value | None:
    magic, bias = _magic_and_bias(field, float32)
    if field.bits > FRACTION_BITS[float32] or bits_of(bias, float32) is None:
        return None
    if _bytes_together(field.source) == 4:
        # Mask a whole word at once, and then move each byte of it under the magic number's upper three.
        exponent = _magic(float32)
        masks = (bits * _ALL_BYTES for bits in (field.mask, magic - exponent))
        biased = _spread(emit, emit.apply("and_xor", pack(emit, field.source, 4), *masks), exponent, _BYTES_TO_WORDS)
    elif field.is_masked or field.bits < field.source.dtype.bits < 32:
        biased = emit.apply("and_xor", emit.cast(field.source, uint32), field.mask, magic)
    else:
        return None  # with no mask to share an instruction with, this would take more of them
    return emit.sub(emit.bitcast(biased, float32), float(bias))


def as_pairs(emit: ThreadBuilder, field: Field, dtype: DType) -> Value | None:
    """Convert to a 16-bit float, with two neighbours in each word."""
    if field.bits == FRACTION_BITS[dtype] + 1:
        return _as_pairs_with_top_bit(emit, field, dtype)
    magic, bias = _magic_and_bias(field, dtype)
    subtrahend = constant_pair(emit, bias, dtype)
    if field.bits > FRACTION_BITS[dtype] or subtrahend is None:
        return None
    biased = emit.apply("and_xor", _low_bits(emit, field), field.mask * _BOTH_HALVES, magic * _BOTH_HALVES)
    return biased if bias == 0 else emit.apply(f"sub_{dtype}x2", biased, subtrahend)


def free_offset(field: Field, dtype: DType) -> int:
    """The offset with which `as_pairs` has no constant to take off at the end."""
    if field.bits > FRACTION_BITS[dtype]:
        return 0 if field.is_signed else -(1 << FRACTION_BITS[dtype])
    return _magic_and_bias(field._replace(offset=0), dtype)[1]


def _as_pairs_with_top_bit(emit: ThreadBuilder, field: Field, dtype: DType) -> Value | None:
    """For one bit more than the fraction holds, as from int8 to bfloat16.

    That bit falls on the exponent's lowest, and doubles a second magic number, which is subtracted in place of a
    constant. It then counts as negative, so an unsigned field has it flipped, and its weight added afterwards.
    """
    top = 1 << FRACTION_BITS[dtype]
    flip = 0 if field.is_signed else top
    rest = constant_pair(emit, field.offset + flip, dtype)
    magic = _magic(dtype)
    if rest is None or magic & top:  # in float16 that bit is set already
        return None
    words = _low_bits(emit, field)
    low = emit.apply("and_xor", words, (field.mask - top) * _BOTH_HALVES, magic * _BOTH_HALVES)
    high = emit.apply("and_xor", words, top * _BOTH_HALVES, (magic | flip) * _BOTH_HALVES)
    signed = emit.apply(f"sub_{dtype}x2", low, high)
    return signed if rest.constant == 0 else emit.apply(f"add_{dtype}x2", signed, rest)


def in_first_binade(emit: ThreadBuilder, integers: Value, offset: int, dtype: DType) -> Value:
    """Pairs of `integers + offset`, which lie from 2**f to 2**(f + 1)."""
    rest = (_magic(dtype) + offset - (1 << FRACTION_BITS[dtype])) * _BOTH_HALVES
    return emit.add(_as_halves(emit, integers), rest)


def as_subnormals(emit: ThreadBuilder, field: Field, zeros: Value, factor: float, dtype: DType) -> Value | None:
    """Pairs of `(field - zeros) * factor`, for a small power of two, and fields and zero points of up to 8 bits.

    Read as a float, a byte counts in the least subnormal number. So a field needs no magic number, nor to be shifted to
    the bottom of its byte, and one multiply-add does the rest.
    """
    least = float(np.array(1, np.uint16).view(dtype.numpy))
    unit = constant_pair(emit, -factor / least, dtype) if least <= factor <= least * _LARGEST_POWER[dtype] else None
    if unit is None or math.frexp(factor)[0] != 0.5 or field.is_signed or field.offset or field.bits > 8:
        return None
    words, heights = pairs_in_low_bytes(emit, field) or (_low_bits(emit, field), [0] * (field.source.size // 2))
    masks = [(field.mask << height) * _BOTH_HALVES for height in heights]
    multipliers = [(bits_of(factor / least / 2**height, dtype) or 0) * _BOTH_HALVES for height in heights]
    mask, multiplier = (emit.join([emit.const(each, uint32) for each in table]) for table in (masks, multipliers))
    addends = emit.apply(f"mul_{dtype}x2", _as_halves(emit, zeros), unit)
    return emit.apply(f"fma_{dtype}x2", emit.and_(words, mask), multiplier, addends)


def _as_halves(emit: ThreadBuilder, integers: Value) -> Value:
    """Each two in a word, by a multiply-add, which spares the integer unit."""
    low, high = (emit.cast(emit.pick(integers, range(i, integers.size, 2)), uint32) for i in range(2))
    return emit.mul(low, _BOTH_HALVES) if low is high else emit.add(low, emit.mul(high, 1 << 16))


def constant_pair(emit: ThreadBuilder, number: float, dtype: DType) -> Value | None:
    bits = bits_of(number, dtype)
    return None if bits is None else emit.const(bits * _BOTH_HALVES, uint32)


def pack(emit: ThreadBuilder, elements: Value, count: int = 2) -> Value:
    """Join each `count` neighbours in a word. NVRTC sees where that only undoes the splitting of one."""
    dtype = elements.dtype
    widened = emit.cast(emit.bitcast(elements, unsigned(dtype.size)), uint32)
    parts = (emit.shl(emit.pick(widened, range(i, elements.size, count)), i * dtype.bits) for i in range(count))
    return functools.reduce(emit.or_, parts)


def unpack(emit: ThreadBuilder, words: Value, dtype: DType) -> Value:
    halves = [emit.cast(part, uint16) for part in (words, emit.shr(words, 16))]
    return emit.bitcast(_interleave(emit, halves), dtype)


def _interleave(emit: ThreadBuilder, parts: list[Value]) -> Value:
    size = parts[0].size
    return emit.pick(emit.join(parts), [part * size + i for i in range(size) for part in range(len(parts))])


def _spread(emit: ThreadBuilder, words: Value, filling: int, selectors: tuple[int, ...]) -> Value:
    return _interleave(emit, [emit.apply("permute_bytes", words, filling, selector) for selector in selectors])


def _bytes_together(value: Value) -> int:
    """How many neighbours of a vector of bytes were loaded into one register: 4, 2 or 1. Only speed depends on it."""
    op = value.op
    if value.dtype.size != 1:
        return 1
    if isinstance(op, LoadGlobal | LoadShared):
        return min(op.width, 4)
    if isinstance(op, Bitcast | Join):
        return min(map(_bytes_together, op.operands))
    if isinstance(op, Pick):
        for count in (4, 2):
            runs = tuple(first + i for first in op.registers[::count] if first % count == 0 for i in range(count))
            if runs == op.registers and count <= _bytes_together(op.source):
                return count
    return 1


def _low_bits(emit: ThreadBuilder, field: Field) -> Value:
    """Words whose halves each have one element's field at the bottom, and anything above it."""
    if (pairs := shifted_pairs(emit, field)) is not None:
        return pairs
    count = _bytes_together(field.source)
    if count == 1:
        return pack(emit, emit.cast(field.source, uint16))
    return _spread(emit, pack(emit, field.source, count), 0, _BYTES_TO_HALVES[: count // 2])


def _magic(dtype: DType) -> int:
    bits = bits_of(1 << FRACTION_BITS[dtype], dtype)
    assert bits is not None
    return bits


def _magic_and_bias(field: Field, dtype: DType) -> tuple[int, int]:
    """What to XOR the field with, and what to subtract then. Flipping a sign bit adds its weight."""
    sign = 1 << (field.bits - 1) if field.is_signed else 0
    return _magic(dtype) | sign, (1 << FRACTION_BITS[dtype]) + sign - field.offset
