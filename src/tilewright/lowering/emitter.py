"""Builds the code of one thread: its registers, its place in the block, barriers and shared memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.dtypes import bool_, int32, int64, uint32, uint64, unsigned
from tilewright.ir.builder import Builder
from tilewright.ir.core import Region, Shape, Value
from tilewright.ir.ops.values import Const
from tilewright.ir.threads import WARP
from tilewright.lowering.layouts import LANE_BITS, Layout, span
from tilewright.lowering.streams import SWIZZLE_REPEAT

WARP_SCRATCH_BYTES = 2048


class Held(NamedTuple):
    """One thread's share of a tile."""

    registers: Value
    layout: Layout


def vector(count: int) -> Shape:
    return (count,) if count > 1 else ()


def is_narrow(value: Value) -> bool:
    """Whether an int64 scalar surely fits in 32 bits."""
    if value.constant is not None:
        return bool(abs(value.constant) < 2**31)
    return value.op.kind == "cast" and value.op.args[0].dtype is int32


class Emitter(Builder):
    """`threads` work on one piece. A block may hold several such groups, each one warp, or a copy warp besides."""

    def __init__(self, threads: int, pieces_per_block: int, fixed_bytes: int) -> None:
        super().__init__(Region())
        self.threads, self.pieces_per_block = threads, pieces_per_block
        self.hardware_thread = self.value("hardware", (), int32, register="thread")
        self.warp = self.value("hardware", (), int32, register="warp")
        self.thread = self.and_(self.hardware_thread, threads - 1)
        self.loop_depth = 0
        self.barriers = 0
        self.before_barrier: Callable[[], None] = lambda: None
        self._fixed_bytes, self._scratch_bytes, self._warp_bytes = fixed_bytes, 0, 0
        self._late: list[tuple[Value, Callable[[], int]]] = []

    def broadcast(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.pick(value, [0] * shape[0])

    def pick(self, value: Value, registers: Sequence[int]) -> Value:
        if value.op.kind == "pick":
            value, registers = value.op.args[0], [value.op.attrs["registers"][i] for i in registers]
        registers = tuple(registers) if value.shape else (0,) * len(registers)
        if registers == tuple(range(value.size)):
            return value
        return self.pure("pick", [value], value.dtype, vector(len(registers)), registers=registers)

    def join(self, values: Sequence[Value]) -> Value:
        if len(values) == 1:
            return values[0]
        return self.pure("join", values, values[0].dtype, (sum(value.size for value in values),))

    def split(self, value: Value, parts: int) -> list[Value]:
        size = value.size // parts
        return [self.pick(value, range(i * size, (i + 1) * size)) for i in range(parts)]

    def renamed(self, held: Held, bits: Sequence[int]) -> Value:
        """The registers in the order that `bits` give. Bits that it lacks repeat it, and those left out are 0."""
        return self.pick(held.registers, held.layout.find(bits))

    def linear(self, number: Value, images: Sequence[int]) -> Value:
        """The linear map that takes bit i of `number` to `images[i]`."""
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

    def coordinate_parts(self, layout: Layout, bits: Sequence[int]) -> tuple[Value, list[int]]:
        """The number that these index bits make: the thread's part of it, and each register's."""
        weight = {bit: 1 << i for i, bit in enumerate(bits)}
        own = self.linear(self.thread, [weight.get(bit, 0) for bit in layout.threads])
        return own, span(weight.get(bit, 0) for bit in layout.registers)

    def coordinates(self, layout: Layout, bits: Sequence[int]) -> Value:
        own, registers = self.coordinate_parts(layout, bits)
        return self.broadcast(self.add(own, self.table(registers)), vector(layout.count))

    def in_range(self, index: Value, limit: Value) -> Value:
        """Whether 0 <= index < limit, in one comparison, which has 32 bits if the operands came from that many."""
        narrow = all(is_narrow(x) for x in (index, limit))
        signed, dtype = (int32, uint32) if narrow else (int64, uint64)
        index, limit = self.cast(index, signed), self.maximum(self.cast(limit, signed), 0)
        return self.lt(self.cast(index, dtype), self.cast(limit, dtype))

    def raw_bits(self, value: Value) -> Value:
        return self.cast(value if value.dtype is bool_ else self.bitcast(value, unsigned(value.dtype.size)), uint64)

    def known_uniform(self, value: Value) -> Value:
        """Tell ptxas that a warp agrees on `value`, so that what follows from it can use the uniform registers."""
        return self.value("known_uniform", [value], value.dtype)

    def is_owner(self, copies: int) -> Value:
        """Whether this is the one thread, of those that hold the same elements, that writes them."""
        return self.eq(self.and_(self.thread, copies), 0)

    def barrier(self, threads: int | None = None) -> None:
        if threads is None:
            self.before_barrier()
        self.emit("barrier", threads=threads or self.threads)
        self.barriers += threads is None

    def scratch(self, nbytes: int) -> Value:
        """Shared memory for the whole piece, safe to write. It is valid until the next call."""
        if self._scratch_bytes or self.loop_depth:
            self.barrier()
        self._scratch_bytes = max(self._scratch_bytes, -(-nbytes // SWIZZLE_REPEAT) * SWIZZLE_REPEAT)
        if self.pieces_per_block == 1:
            return self.const(self._fixed_bytes)
        return self.add(self.mul(self.warp, self._later(lambda: self._scratch_bytes)), self._fixed_bytes)

    def warp_scratch(self, nbytes: int) -> Value:
        """The same for one warp, which needs no block-wide barrier."""
        self.barrier(WARP)
        self._warp_bytes = max(self._warp_bytes, nbytes, 16)
        start = self._later(lambda: self._fixed_bytes + self._scratch_bytes * self.pieces_per_block)
        return self.add(start, self.mul(self.warp, self._later(lambda: self._warp_bytes)))

    def finish(self) -> int:
        """Settle the places in shared memory, and give its size."""
        for value, compute in self._late:
            value.op.__class__, value.op.value = Const, np.asarray(compute(), np.int32)
        per_piece = self._scratch_bytes + self._warp_bytes * (self.threads >> LANE_BITS)
        return self._fixed_bytes + per_piece * self.pieces_per_block

    def _later(self, compute: Callable[[], int]) -> Value:
        self._late.append((self.value("launch_faulted", (), int32), compute))
        return self._late[-1][0]
