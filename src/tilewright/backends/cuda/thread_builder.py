"""Builds thread IR: a thread's registers, its place in the block, and its barriers."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tilewright.dtypes import DType, bool_, int32, int64, uint32, uint64, unsigned
from tilewright.ir.builder import Builder, Operand
from tilewright.ir.core import Region, Shape, Value
from tilewright.ir.layout import Layout, axis_bits, is_padding, span
from tilewright.ir.ops.threads import Barrier, Get, Hardware, Join, KnownUniform, Pick, Repack, Set, Variable
from tilewright.ir.ops.values import Apply, Cast
from tilewright.ir.threads import WARP


class Held(NamedTuple):
    """One thread's share of a tile."""

    registers: Value
    layout: Layout


class _Coordinates(NamedTuple):
    """A thread's `own` part of them, which is at most `most`, and each register's."""

    own: Value
    most: int
    registers: list[int]


def vector(count: int) -> Shape:
    return (count,) if count > 1 else ()


def is_narrow(value: Value) -> bool:
    """Whether an int64 value surely fits in 32 bits."""
    if value.constant is not None:
        return bool(abs(value.constant) < 2**31)
    return isinstance(value.op, Cast) and value.op.source.dtype is int32


def in_range(builder: Builder, index: Value, limit: Value) -> Value:
    """Whether 0 <= index < limit, in one comparison, which has 32 bits if the operands came from that many."""
    if index.shape and not limit.shape and is_narrow(index) and not is_narrow(limit):  # narrow the limit once for all
        highest = builder.minimum(builder.maximum(limit, 0), 2**31)
        return builder.lt(builder.cast(builder.cast(index, int32), uint32), builder.cast(highest, uint32))
    signed, dtype = (int32, uint32) if is_narrow(index) and is_narrow(limit) else (int64, uint64)
    index = builder.cast(index, signed)
    limit = builder.maximum(builder.cast(limit, signed), 0)
    return builder.lt(builder.cast(index, dtype), builder.cast(limit, dtype))


def _known_floor(value: Value) -> int:
    """What a signed integer is at least, once it is clamped to 0."""
    op = value.op
    if isinstance(op, Cast) and op.source.dtype is int32 and value.dtype is int64:
        return _known_floor(op.source)
    if isinstance(op, Apply) and op.kind == "maximum":
        return max(map(_known_floor, op.inputs))
    return max(int(value.constant or 0), 0)


class ThreadBuilder(Builder):
    """`threads` work on one piece. A block may hold several such groups, each a warp or less, or a producer besides.

    If a piece is spread over several `blocks`, its threads are numbered across them.
    """

    def __init__(self, threads: int, blocks: int = 1) -> None:
        super().__init__(Region())
        self.threads = threads
        self._coordinates: dict[Value, _Coordinates] = {}
        self.hardware_thread = self.hardware("thread")
        self.warp = self.hardware("warp")
        self.thread = self.and_(self.hardware_thread, threads - 1)
        if blocks > 1:
            rank = self.and_(self.hardware("block"), blocks - 1)
            self.thread = self.or_(self.thread, self.mul(rank, threads))

    @property
    def group(self) -> Value:
        """Which of the block's pieces this thread works on."""
        return self.warp if self.threads == WARP else self.floordiv(self.hardware_thread, self.threads)

    def hardware(self, register: Literal["thread", "warp", "block", "blocks"], dtype: DType = int32) -> Value:
        return self.result(Hardware(register), dtype)

    def broadcast(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.pick(value, [0] * shape[0])

    def pick(self, value: Value, registers: Sequence[int]) -> Value:
        if isinstance(value.op, Pick):
            registers = [value.op.registers[i] for i in registers]
            value = value.op.source
        registers = tuple(registers) if value.shape else (0,) * len(registers)
        if registers == tuple(range(value.size)):
            return value
        return self.shared(Pick(value, registers), value.dtype, vector(len(registers)))

    def join(self, values: Sequence[Value]) -> Value:
        if len(values) == 1:
            return values[0]
        return self.shared(Join(list(values)), values[0].dtype, (sum(value.size for value in values),))

    def split(self, value: Value, parts: int) -> list[Value]:
        size = value.size // parts
        return [self.pick(value, range(i * size, (i + 1) * size)) for i in range(parts)]

    def repeated(self, value: Value, times: int) -> Value:
        """Each register so many times in a row."""
        return self.pick(value, [i // times for i in range(value.size * times)])

    def repack(self, value: Value, dtype: DType) -> Value:
        """Elements of up to 32 bits as uint32 words, or the reverse."""
        if isinstance(value.op, Repack):
            value = value.op.source
        return value if value.dtype is dtype else self.shared(Repack(value), dtype, vector(value.nbytes // dtype.size))

    def all(self, flags: Value) -> Value:
        return functools.reduce(self.and_, self.split(flags, flags.size))

    def not_(self, flags: Value) -> Value:
        return self.xor(flags, self.true())

    def renamed(self, held: Held, bits: Sequence[int]) -> Value:
        """The registers in the order that `bits` give. Bits that it lacks repeat it, and those left out are 0."""
        return self.pick(held.registers, held.layout.find(bits))

    def linear(self, number: Value, images: Sequence[int]) -> Value:
        """Apply the linear map that takes bit i of `number` to `images[i]`. Bits that move equally move together."""
        masks: dict[int, int] = defaultdict(int)
        for i, image in enumerate(images):
            for j in range(image.bit_length()):
                if image >> j & 1:
                    masks[j - i] |= 1 << i
        total = self.const(0)
        for shift, mask in masks.items():
            part = self.and_(number, mask)
            total = self.xor(total, self.shl(part, shift) if shift >= 0 else self.shr(part, -shift))
        return total

    def weighted(self, number: Value, weights: Sequence[int]) -> Value:
        """The sum of the weights of the bits that `number` has."""
        if all(a & b == 0 for a, b in itertools.combinations(weights, 2)) and all(w.bit_count() < 2 for w in weights):
            return self.linear(number, weights)
        terms = (self.mul(self.and_(self.shr(number, i), 1), weight) for i, weight in enumerate(weights))
        return functools.reduce(self.add, terms)

    def coordinate_parts(self, layout: Layout, bits: Sequence[int]) -> tuple[Value, list[int]]:
        """The number that these index bits make: the thread's part of it, and each register's."""
        weight = {bit: 1 << i for i, bit in enumerate(bits)}
        own = self.linear(self.thread, [weight.get(bit, 0) for bit in layout.threads])
        return own, span(weight.get(bit, 0) for bit in layout.registers)

    def coordinates(self, layout: Layout, bits: Sequence[int]) -> Value:
        own, registers = self.coordinate_parts(layout, bits)
        found = self.broadcast(self.add(own, self.table(registers)), vector(layout.count))
        if any(registers):
            most = sum(1 << i for i, bit in enumerate(bits) if bit in layout.threads)
            self._coordinates[found] = _Coordinates(own, most, registers)
        return found

    def apply(self, kind: str, *operands: Operand) -> Value:
        if kind == "lt" and isinstance(operands[0], Value) and (left := self._as_coordinates(operands[0])):
            limit = operands[1] if isinstance(operands[1], Value) else self.const(operands[1], operands[0].dtype)
            if not (limit := limit.op.source if isinstance(limit.op, Pick) else limit).shape and limit.constant is None:
                return self._are_below(left, limit)
        return super().apply(kind, *operands)

    def _as_coordinates(self, value: Value) -> _Coordinates | None:
        op = value.op
        if isinstance(op, Pick) and (found := self._as_coordinates(op.source)):
            return found._replace(registers=[found.registers[i] for i in op.registers])
        if isinstance(op, Cast) and value.dtype is int64:
            return self._as_coordinates(op.source)
        return self._coordinates.get(value)

    def _are_below(self, coordinates: _Coordinates, limit: Value) -> Value:
        """One 32-bit comparison with a constant for each register, or none where the limit is surely larger."""
        (own, most, registers), floor = coordinates, _known_floor(limit)
        clamped = self.cast(self.minimum(self.maximum(limit, 0), most + max(registers) + 1), int32)
        flags = super().apply("lt", self.table(registers), self.sub(clamped, own))
        return self._overridden(flags, [register + most < floor for register in registers], constant=True)

    def _overridden(self, flags: Value, chosen: list[bool], *, constant: bool) -> Value:
        if not any(chosen):
            return flags
        choices = self.join([self.broadcast(flags, vector(len(chosen))), self.const(constant, bool_)])
        return self.pick(choices, [len(chosen) if is_chosen else i for i, is_chosen in enumerate(chosen)])

    def lies_within(self, layout: Layout, shape: Shape, sizes: Shape) -> Value:
        """Whether each of a thread's elements of a tile lies within these sizes, if there are any."""
        inside = self.true()
        for bits, size in zip(axis_bits(shape), sizes or shape, strict=True):
            if size != 1 << len(bits):
                inside = self.and_(inside, self.lt(self.coordinates(layout, bits), size))
        return inside

    def without_padding(self, flags: Value, layout: Layout, shape: Shape, sizes: Shape) -> Value:
        """The flags, with a constant false for each register that holds padding in every thread."""
        dead = [is_padding(index, shape, sizes) for index in span(layout.registers)] if sizes else []
        return self._overridden(flags, dead, constant=False)

    def raw_bits(self, value: Value) -> Value:
        return self.cast(value if value.dtype is bool_ else self.bitcast(value, unsigned(value.dtype.size)), uint64)

    def known_uniform(self, value: Value) -> Value:
        return self.result(KnownUniform(value), value.dtype)

    def is_owner(self, copies: int) -> Value:
        """Whether this is the one thread, of those that hold the same elements, that writes them."""
        return self.eq(self.and_(self.thread, copies), 0)

    def barrier(self, threads: int | None = None) -> None:
        self.insert(Barrier(threads or self.threads))

    def variable(self, initial: Value) -> Value:
        return self.result(Variable(initial), initial.dtype)

    def get(self, variable: Value) -> Value:
        return self.result(Get(variable), variable.dtype)

    def set(self, variable: Value, value: Value) -> None:
        self.insert(Set(variable, value))
