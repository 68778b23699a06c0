"""Products by `mma.sync`, which takes both operands from registers, a step of K at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tilewright.backends.cuda.memory.shared import read_part
from tilewright.backends.cuda.mma.fragments import Sides, Staged, padded
from tilewright.backends.cuda.thread_builder import Held, ThreadBuilder
from tilewright.dtypes import float64
from tilewright.ir.core import Value
from tilewright.ir.layout import LANE_BITS, Layout, is_padding, log2, span, without
from tilewright.ir.ops.engines import Mma
from tilewright.ir.ops.scheduled import Product


def multiply(emit: ThreadBuilder, op: Product, left: Held | Staged, right: Staged, accumulator: Held) -> Value:
    sides, (total, layout), instruction = Sides.of(op), accumulator, op.mma.instruction
    assert instruction is not None
    left_steps, right_steps = sides.left_k[sides.step_bits :], sides.right_k[sides.step_bits :]
    steps = 1 << len(left_steps)
    # The result's first registers are one instruction's, in which a 0 repeats what too short a side lacks. The others
    # pick a left fragment and a right one.
    own_bits = [padded(sides.n)[0], [*sides.m[3:], 0][0]][: log2(instruction[0] * instruction[1]) - LANE_BITS]
    outer, lacks_lower_rows = without(layout.registers, own_bits), own_bits[1:] == [0]
    operands = sides.to_left, sides.to_right
    rows, columns = (Layout.of([bit for bit in outer if bit in own], ()).find(outer) for own in operands)
    is_real = (not is_padding(index, op.result.shape, op.real_sizes[:-1]) for index in span(outer))
    fragments = tuple((row, column) if real else None for row, column, real in zip(rows, columns, is_real, strict=True))
    if sides.dtype is float64 and isinstance(left, Staged):
        left, right = _spread_over_banks(left, sides.left_k), _spread_over_banks(right, sides.right_k)

    # The instruction has no sign. Negating a float64 operand is free, and for the other types c - p is -(p - c).
    negates_left = op.subtracts and sides.dtype is float64
    negates_total = op.subtracts and not negates_left and not op.mma.promoted
    if negates_total:
        total = emit.apply("neg", total)
    total = emit.renamed(Held(total, layout), [*own_bits, *outer])
    rights = _right_fragments(emit, right, _right_fragment(sides, layout), right_steps)
    for step in range(sides.steps):
        if isinstance(left, Held):
            a = emit.split(emit.renamed(left, sides.left_fragment(layout, whole=True).registers), steps)[step]
        else:
            a = read_part(emit, left.tile, sides.left_fragment(layout), left_steps, emit.const(step))
        b = next(rights)
        if lacks_lower_rows:
            a = emit.join([word for word in emit.split(a, a.size >> sides.word_bits) for _ in range(2)])
        if negates_left:
            a = emit.apply("neg", a)
        if op.mma.promoted:  # tensor cores may add float8 products in about 14 bits, so each step starts from zero
            zeros = emit.broadcast(emit.const(0, total.dtype), total.shape)
            part = emit.result(Mma(a, b, zeros, fragments, instruction), *total.type)
            total = emit.apply("sub" if op.subtracts else "add", total, part)
        else:
            total = emit.result(Mma(a, b, total, fragments, instruction), *total.type)
    total = emit.pick(total, span(1 << i for i, bit in enumerate([*own_bits, *outer]) if bit))
    return emit.sub(0, total) if negates_total else total  # unlike a negation, this leaves an exact zero positive


def _right_fragments(emit: ThreadBuilder, right: Staged, fragment: Layout, steps: Sequence[int]) -> Iterator[Value]:
    """That of each step in turn. Steps whose elements share vectors are read together."""
    together = list(itertools.takewhile(right.tile.contiguous_bits.__contains__, steps))
    layout, rest = Layout.of([*fragment.registers, *together], fragment.threads), steps[len(together) :]
    for number in range(1 << len(rest)):
        yield from emit.split(read_part(emit, right.tile, layout, rest, emit.const(number)), 1 << len(together))


def _right_fragment(sides: Sides, result: Layout) -> Layout:
    k, word, columns = sides.right_k, sides.word_bits, result.through(sides.to_right)
    lanes = [k[word], k[word + 1], *padded([sides.to_right[bit] for bit in sides.n])]
    registers = [*k[:word], *k[word + 2 : sides.step_bits], *without(columns.registers, lanes)]
    return Layout.of(registers, [*lanes, *columns.warps])


def _spread_over_banks(operand: Staged, k: Sequence[int]) -> Staged:
    """The same float64 operand with K in another order, which leaves the sum alone if both operands take it.

    Half a warp reads four values of K in each of four rows, and in the swizzle 0, 1, 2 and 3 share their banks in
    pairs. The values 0, 3, 12 and 15 share none, whichever axis is contiguous; nor do 0, 3, 4 and 7, if K is 8.
    """
    if len(k) < 3:
        return operand
    old = operand.tile.places
    fourth = old[k[3]] if len(k) > 3 else 0
    new = {k[0]: old[k[0]] ^ old[k[1]], k[1]: old[k[2]] ^ fourth, k[2]: old[k[1]]}
    return operand._replace(tile=operand.tile._replace(places=old | new))
