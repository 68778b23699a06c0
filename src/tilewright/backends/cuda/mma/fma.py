"""Products by fused multiply-add, for exact types and small tiles."""

from __future__ import annotations

from tilewright.backends.cuda.memory.shared import read_part
from tilewright.backends.cuda.mma.fragments import Sides, Staged
from tilewright.backends.cuda.thread_builder import Held, ThreadBuilder
from tilewright.ir.core import Value
from tilewright.ir.layout import Layout, log2, without
from tilewright.ir.ops.scheduled import Product

# A trip takes 4 to 16 values of K, and about this many multiply-adds. Within it ptxas reads operands ahead of their
# use, and deals the sums out over the banks of the register file.
_TRIP_FMAS = 1024
_MIN_DEPTH, _MAX_DEPTH = 4, 16


def multiply(emit: ThreadBuilder, op: Product, left: Staged, right: Staged, accumulator: Held) -> Value:
    sides, layout, dtype = Sides.of(op), accumulator.layout, op.result.dtype
    depth = log2(min(max(_TRIP_FMAS // layout.count, _MIN_DEPTH), _MAX_DEPTH, sides.depth & -sides.depth))
    order = _serpentine(layout, sides)

    def factors(operand: Staged, bits: dict[int, int], k: list[int], trip: Value) -> list[Value]:
        """For each of a trip's values of K, the operand's element for each of the accumulator's registers."""
        own = layout.through(bits)
        read = read_part(emit, operand.tile, Layout.of([*own.registers, *k[:depth]], own.threads), k[depth:], trip)
        spread = [bits.get(bit, 0) for bit in layout.registers]
        parts = emit.split(emit.cast(read, dtype), 1 << depth)
        return [emit.pick(emit.renamed(Held(part, own), spread), order) for part in parts]

    def body(trip: Value, total: Value) -> list[Value]:
        rows = factors(left, sides.to_left, sides.left_k, trip)
        columns = factors(right, sides.to_right, sides.right_k, trip)
        for a, b in zip(rows, columns, strict=True):
            if op.subtracts:
                a = emit.apply("neg", a)
            total = emit.apply("fma", a, b, total) if dtype.is_float else emit.add(emit.mul(a, b), total)
        return [total]

    trips = sides.depth >> depth
    (total,) = emit.count(emit.const(0), emit.const(trips), [emit.pick(accumulator.registers, order)], body)
    return emit.pick(total, sorted(range(layout.count), key=order.__getitem__))


def _serpentine(layout: Layout, sides: Sides) -> list[int]:
    """A thread's sums, down one column and up the next.

    Neighbours then share a factor, which comes from the operand reuse cache and not from a bank of the register file.
    """
    rows = [bit for bit in layout.registers if bit in sides.m]
    by_column, height = layout.find([*rows, *without(layout.registers, rows)]), 1 << len(rows)
    columns = [by_column[first : first + height] for first in range(0, layout.count, height)]
    return [register for i, column in enumerate(columns) for register in (column[::-1] if i % 2 else column)]
