"""Products by `mma.sync`, which takes both operands from registers, a step of K at a time."""

from __future__ import annotations

from tilewright.backends.cuda.memory.shared import read_part
from tilewright.backends.cuda.mma.fragments import Sides, Staged
from tilewright.backends.cuda.thread_builder import Held, ThreadBuilder
from tilewright.ir.core import Value
from tilewright.ir.layout import Layout
from tilewright.ir.ops.engines import Mma
from tilewright.ir.ops.scheduled import Product


def multiply(emit: ThreadBuilder, op: Product, left: Held | Staged, right: Staged, accumulator: Held) -> Value:
    sides, (total, layout) = Sides.of(op), accumulator
    left_steps, right_steps = sides.left_k[sides.step_bits :], sides.right_k[sides.step_bits :]
    steps = 1 << len(left_steps)
    # Each four registers of the result are one instruction's. Its row picks a left fragment, and its column a right.
    outer = layout.registers[2:]
    rows, columns = (Layout.of([bit for bit in outer if bit in axis], ()).find(outer) for axis in (sides.m, sides.n))
    fragments = tuple(zip(rows, columns, strict=True))

    if op.subtracts:  # the instruction has no sign, and c - p is -(p - c)
        total = emit.apply("neg", total)
    for step in range(steps):
        if isinstance(left, Held):
            a = emit.split(emit.renamed(left, sides.left_fragment(layout, whole=True).registers), steps)[step]
        else:
            a = read_part(emit, left.tile, sides.left_fragment(layout), left_steps, emit.const(step))
        b = read_part(emit, right.tile, _right_fragment(sides, layout), right_steps, emit.const(step))
        total = emit.result(Mma(a, b, total, fragments), *total.type)
    return emit.sub(0, total) if op.subtracts else total  # unlike a negation, this leaves an exact zero positive


def _right_fragment(sides: Sides, result: Layout) -> Layout:
    k, word, columns = sides.right_k, sides.word_bits, result.through(sides.to_right)
    lanes = [k[word], k[word + 1], *(sides.to_right[bit] for bit in sides.n[:3])]
    return Layout.of([*k[:word], k[word + 2], *columns.registers[1:]], [*lanes, *columns.warps])
