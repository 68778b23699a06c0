"""Thread IR's registers, barriers, memory and reports.

A value of shape (n,) is n registers, and a scalar operand stands for all of them. An offset counts a tensor's elements,
and an address counts bytes of shared memory. Each one moves `width` consecutive registers.
"""

from __future__ import annotations

from typing import Literal

from tilewright.dtypes import int32, int64, uint32, uint64
from tilewright.ir.core import Effect, Level, Op, Value, operation
from tilewright.ir.ops.faults import Fallible
from tilewright.ir.ops.memory import MemoryAccess
from tilewright.ir.ops.rules import are_flags, are_integers, are_scalars, fit, is_mask
from tilewright.ir.roots import Root


@operation("hardware", Level.THREAD, Effect.READS)
class Hardware(Op):
    """A special register: the number of the thread, its warp or its block, or how many blocks there are."""

    register: Literal["thread", "warp", "block", "blocks"]

    def is_well_typed(self) -> bool:
        return are_integers(self.result)


@operation("pick", Level.THREAD)
class Pick(Op):
    """Some of the registers of `source`, in any order."""

    source: Value
    registers: tuple[int, ...]

    def is_well_typed(self) -> bool:
        fits = max(self.registers) < self.source.size and len(self.registers) == self.result.size
        return fits and self.result.dtype is self.source.dtype


@operation("join", Level.THREAD)
class Join(Op):
    """The registers of all the parts, one after another."""

    parts: list[Value]

    def is_well_typed(self) -> bool:
        fits = sum(part.size for part in self.parts) == self.result.size
        return fits and all(part.dtype is self.result.dtype for part in self.parts)


@operation("repack", Level.THREAD)
class Repack(Op):
    """The bytes of some elements as 32-bit words, or the reverse."""

    source: Value

    def is_well_typed(self) -> bool:
        return self.source.nbytes == self.result.nbytes and uint32 in (self.source.dtype, self.result.dtype)


@operation("variable", Level.THREAD, Effect.READS)
class Variable(Op):
    """A scalar that `set` may change."""

    initial: Value

    def is_well_typed(self) -> bool:
        return are_scalars(self.result.dtype, self.initial, self.result)


@operation("get", Level.THREAD, Effect.READS)
class Get(Op):
    variable: Value

    def is_well_typed(self) -> bool:
        return isinstance(self.variable.op, Variable) and self.result.type == self.variable.type


@operation("set", Level.THREAD, Effect.WRITES)
class Set(Op):
    variable: Value
    value: Value

    def is_well_typed(self) -> bool:
        return isinstance(self.variable.op, Variable) and self.value.type == self.variable.type


@operation("known_uniform", Level.SCHEDULED | Level.THREAD, Effect.READS)
class KnownUniform(Op):
    """Tells ptxas that a warp agrees on `value`, so that what follows from it can use the uniform registers."""

    value: Value

    def is_well_typed(self) -> bool:
        return are_scalars(self.value.dtype, self.value, self.result)


@operation("shuffle_xor", Level.THREAD, Effect.READS)
class ShuffleXor(Op):
    """The registers of the lane whose number differs in the bits of `mask`."""

    value: Value
    mask: int

    def is_well_typed(self) -> bool:
        return 0 <= self.mask < 32 and self.result.type == self.value.type


@operation("barrier", Level.SCHEDULED | Level.THREAD, Effect.SYNCHRONIZES)
class Barrier(Op):
    """Of a warp, or of the first `threads` threads of the block, or in scheduled IR of a piece's whole cluster."""

    threads: int

    def is_well_typed(self) -> bool:
        return self.threads > 0 and not self.results


@operation("barrier_any", Level.THREAD, Effect.SYNCHRONIZES)
class BarrierAny(Op):
    """A barrier that gives whether any of its threads has the flag."""

    flag: Value
    threads: int

    def is_well_typed(self) -> bool:
        return are_flags(self.flag, self.result)


def _moves(places: Value, mask: Value, values: Value, width: int) -> bool:
    return is_mask(mask, places.shape) and values.size in (1, places.size * width)


@operation("load_global", Level.THREAD, Effect.READS)
class LoadGlobal(MemoryAccess):
    offsets: Value
    mask: Value
    fill: Value
    root: Root
    width: int

    def is_well_typed(self) -> bool:
        typed = self.offsets.dtype is int64 and are_scalars(self.result.dtype, self.fill)
        return typed and _moves(self.offsets, self.mask, self.result, self.width)


@operation("store_global", Level.THREAD, Effect.WRITES)
class StoreGlobal(MemoryAccess):
    """Writes `values`, or atomically `adds` them."""

    offsets: Value
    mask: Value
    values: Value
    root: Root
    width: int
    adds: bool

    def is_well_typed(self) -> bool:
        typed = self.offsets.dtype is int64 and self.values.dtype.size == self.root.dtype.size
        return typed and _moves(self.offsets, self.mask, self.values, self.width)


@operation("load_shared", Level.THREAD, Effect.READS)
class LoadShared(Op):
    addresses: Value
    mask: Value
    width: int

    def is_well_typed(self) -> bool:
        return self.addresses.dtype is int32 and _moves(self.addresses, self.mask, self.result, self.width)


@operation("store_shared", Level.THREAD, Effect.WRITES)
class StoreShared(Op):
    addresses: Value
    mask: Value
    values: Value
    width: int

    def is_well_typed(self) -> bool:
        return self.addresses.dtype is int32 and _moves(self.addresses, self.mask, self.values, self.width)


@operation("store_cluster", Level.THREAD, Effect.WRITES)
class StoreCluster(Op):
    """A `store_shared` to every block of the cluster. Each one's mbarrier may count the bytes."""

    addresses: Value
    mask: Value
    values: Value
    counted_by: list[Value]  # one address, or none
    width: int

    def is_well_typed(self) -> bool:
        return self.addresses.dtype is int32 and _moves(self.addresses, self.mask, self.values, self.width)


def _moves_matrices(addresses: Value, values: Value, count: int) -> bool:
    return addresses.dtype is int32 and count in (1, 2, 4) and values.nbytes == 4 * count * addresses.size


@operation("load_matrices", Level.THREAD, Effect.READS)
class LoadMatrices(Op):
    """`ldmatrix`: each address gives a lane one word from each of `count` matrices."""

    addresses: Value
    count: int
    transposed: bool

    def is_well_typed(self) -> bool:
        return _moves_matrices(self.addresses, self.result, self.count)


@operation("store_matrices", Level.THREAD, Effect.WRITES)
class StoreMatrices(Op):
    """`stmatrix`, the counterpart of `load_matrices`."""

    addresses: Value
    values: Value
    count: int
    transposed: bool

    def is_well_typed(self) -> bool:
        return _moves_matrices(self.addresses, self.values, self.count)


@operation("load_local", Level.THREAD, Effect.READS)
class LoadLocal(MemoryAccess):
    index: Value
    mask: Value
    root: Root

    def is_well_typed(self) -> bool:
        return are_integers(self.index) and are_flags(self.mask) and are_scalars(self.root.dtype, self.result)


@operation("store_local", Level.THREAD, Effect.WRITES)
class StoreLocal(MemoryAccess):
    index: Value
    mask: Value
    value: Value
    root: Root

    def is_well_typed(self) -> bool:
        return are_integers(self.index) and are_flags(self.mask) and are_scalars(self.root.dtype, self.value)


@operation("update", Level.THREAD, Effect.READS | Effect.WRITES)
class Update(MemoryAccess):
    """An atomic instruction, at offsets in a tensor or at addresses in shared memory. It gives the old values."""

    places: Value
    mask: Value
    values: Value
    expected: Value
    root: Root
    operation: str
    order: str

    def is_well_typed(self) -> bool:
        shape = self.result.shape
        return is_mask(self.mask, shape) and fit(shape, *self.operands) and self.values.dtype is self.root.dtype


@operation("draw_number", Level.THREAD, Effect.READS | Effect.WRITES)
class DrawNumber(Op):
    """The launch's counter, which it increments. After `last` the counter returns to zero."""

    last: Value

    def is_well_typed(self) -> bool:
        return are_scalars(uint32, self.last, self.result)


@operation("launch_faulted", Level.THREAD, Effect.READS)
class LaunchFaulted(Op):
    """Whether any thread of the launch has reported a fault."""

    def is_well_typed(self) -> bool:
        return are_flags(self.result)


@operation("report", Level.THREAD, Effect.REPORTS)
class Report(Fallible):
    """If it has `failed`, tells the host of a fault in run `block` of the body, with `numbers` for the message."""

    failed: Value
    block: Value
    numbers: list[Value]
    site: int

    def is_well_typed(self) -> bool:
        return are_flags(self.failed) and len(self.numbers) >= 2 and are_integers(self.block, *self.numbers)


@operation("record", Level.THREAD, Effect.REPORTS)
class Record(Op):
    """Printed elements, with their positions in the block's print number `sequence`."""

    mask: Value
    block: Value
    sequence: Value
    positions: Value
    bits: Value
    message: int

    def is_well_typed(self) -> bool:
        named = is_mask(self.mask, self.positions.shape) and are_integers(self.block, self.sequence)
        return named and self.bits.type == (uint64, self.positions.shape)
