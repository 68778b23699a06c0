"""Products by `wgmma`, which reads its right operand from shared memory, and its left from there or from registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.backends.cuda.memory.shared import swizzle_bytes
from tilewright.backends.cuda.mma.fragments import STEP_BYTES, Sides, Staged
from tilewright.backends.cuda.thread_builder import Held, ThreadBuilder
from tilewright.ir.core import Value
from tilewright.ir.layout import Layout, log2, span, without
from tilewright.ir.ops.engines import SharedOperand, Wgmma, WgmmaGroup, WgmmaStep, WgmmaWait
from tilewright.ir.ops.scheduled import Product
from tilewright.ir.ops.tiles import is_zeros

_MAX_COLUMNS, _MAX_PROMOTED_COLUMNS = 256, 128
PROMOTED_DEPTH = 128  # the longest run of K that tensor cores may add up by themselves, in float8
_PROMOTED_STEPS = PROMOTED_DEPTH // STEP_BYTES


class _Operand(NamedTuple):
    """The registers or this warpgroup's address, and from there an offset for each instruction and each step of K."""

    start: Value
    instructions: list[int]
    steps: list[int]
    described: SharedOperand | None = None


def multiply(emit: ThreadBuilder, op: Product, left: Held | Staged, right: Staged, accumulator: Held) -> Value:
    """The result is still in flight, unless the product is promoted."""
    sides, (total, layout) = Sides.of(op), accumulator
    most = _MAX_PROMOTED_COLUMNS if op.mma.promoted else _MAX_COLUMNS
    columns = min(1 << len(without(sides.n, layout.warps)), most)
    registers_each = columns // 2
    outer = layout.registers[log2(registers_each) :]  # the register bits that choose an instruction
    last = len(op.result.shape) - 1
    left_k_axis, right_k_axis = (last - 1, last) if op.mma.swapped else (last, last - 1)

    b = _in_shared(emit, right, layout, sides.to_right, outer, right_k_axis, sides.right_k[sides.step_bits :])
    if isinstance(left, Held):
        a = _in_registers(emit, left, sides, layout, outer)
    else:
        a = _in_shared(emit, left, layout, sides.to_left, outer, left_k_axis, sides.left_k[sides.step_bits :])
    steps = tuple(
        WgmmaStep(i * registers_each, a.instructions[i] + left_step, b.instructions[i] + right_step)
        for left_step, right_step in zip(a.steps, b.steps, strict=True)
        for i in range(1 << len(outer))
    )
    assert b.described is not None
    from_zero = is_zeros(op.accumulator) and not op.subtracts  # 0 - 0 is not -0
    group = WgmmaGroup(op.mma.dtype, columns, a.described, b.described, steps, from_zero, op.subtracts)
    if op.mma.promoted:
        return _promoted(emit, group, a.start, b.start, total)
    return emit.result(Wgmma(total, a.start, b.start, group), *total.type)


def _in_registers(emit: ThreadBuilder, left: Held, sides: Sides, layout: Layout, outer: Sequence[int]) -> _Operand:
    fragment, whole = sides.left_fragment(layout), sides.left_fragment(layout, whole=True)
    instructions = fragment.find(sides.to_left.get(bit, 0) for bit in outer)
    return _Operand(emit.renamed(left, whole.registers), instructions, list(range(0, whole.count, fragment.count)))


def _in_shared(
    emit: ThreadBuilder,
    operand: Staged,
    layout: Layout,
    bits: dict[int, int],
    outer: Sequence[int],
    k_axis: int,
    k_steps: Sequence[int],
) -> _Operand:
    """`bits` maps the result's index bits to the operand's. Offsets are in bytes, and cross whole swizzles."""
    tile = operand.tile

    def places(result_bits: Sequence[int]) -> list[int]:
        return [tile.places.get(bits.get(bit, 0), 0) for bit in result_bits]

    warpgroup = emit.shr(emit.warp, 2)
    start = emit.add(tile.base, emit.linear(warpgroup, places(layout.warps[2:])))
    width = swizzle_bytes(operand.shape, operand.inner, tile.dtype)
    box_rows = math.prod(operand.shape) // operand.shape[operand.inner]  # of the whole batch
    described = SharedOperand(operand.inner != k_axis, width, box_stride=width * box_rows)
    return _Operand(start, span(places(outer)), span(tile.places[bit] for bit in k_steps), described)


def _promoted(emit: ThreadBuilder, group: WgmmaGroup, left: Value, right: Value, total: Value) -> Value:
    """Tensor cores add float8 products in about 14 bits, so they get only a short run of K at a time."""
    size = group.columns // 2
    sums = emit.split(total, total.size // size)
    zeros = emit.broadcast(emit.const(0, total.dtype), (size,))
    for i in range(len(sums)):
        own = [step._replace(accumulator=0) for step in group.steps if step.accumulator == i * size]
        for start in range(0, len(own), _PROMOTED_STEPS):
            short = group._replace(steps=tuple(own[start : start + _PROMOTED_STEPS]), from_zero=True)
            in_flight = emit.result(Wgmma(zeros, left, right, short), *zeros.type)
            partial = emit.result(WgmmaWait([in_flight], pending=0), *zeros.type)
            sums[i] = partial if group.from_zero and not start else emit.add(sums[i], partial)
    return emit.join(sums)
