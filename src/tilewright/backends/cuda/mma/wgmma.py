"""Products by `wgmma`, which reads its right operand from shared memory, and its left from there or from registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.backends.cuda.memory.shared import compacted, swizzle_bytes
from tilewright.backends.cuda.mma.fragments import STEP_BYTES, Sides, Staged
from tilewright.backends.cuda.thread_builder import Held, ThreadBuilder
from tilewright.ir.core import Shape, Value
from tilewright.ir.layout import Layout, is_padding, log2, padded_shape, span, without
from tilewright.ir.ops.engines import SharedOperand, Wgmma, WgmmaGroup, WgmmaStep, WgmmaWait
from tilewright.ir.ops.scheduled import AsyncDot, Product
from tilewright.ir.ops.tiles import Dot, is_zeros
from tilewright.ir.resources import MmaChoice
from tilewright.ir.threads import WARPGROUP

ROWS = 64  # of each instruction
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
    held = 1 << len(without(sides.n, layout.warps))  # columns, in each warpgroup
    columns = _width(op.mma, op.real_sizes, held)
    registers_each = padded_shape((columns,))[0] // 2
    outer = layout.registers[log2(registers_each) :]  # the register bits that choose an instruction
    last = len(op.result.shape) - 1
    left_k_axis, right_k_axis = (last - 1, last) if op.mma.swapped else (last, last - 1)

    b = _in_shared(emit, right, layout, sides.to_right, outer, right_k_axis, sides.right_k[sides.step_bits :])
    if isinstance(left, Held):
        a = _in_registers(emit, left, sides, layout, outer)
    else:
        a = _in_shared(emit, left, layout, sides.to_left, outer, left_k_axis, sides.left_k[sides.step_bits :])
    part = op.part if isinstance(op, AsyncDot) else None
    steps = tuple(
        WgmmaStep(i * registers_each, a.instructions[i] + left_step, b.instructions[i] + right_step)
        for left_step, right_step in zip(a.steps[: sides.steps], b.steps, strict=False)
        for i, index in enumerate(span(outer))
        if not is_padding(index, op.result.shape, op.real_sizes[:-1]) and part in (None, i * op.mma.parts >> len(outer))
    )
    assert b.described is not None
    from_zero = is_zeros(op.accumulator) and not op.subtracts  # 0 - 0 is not -0
    left_dtype, right_dtype = (factor.dtype for factor in op.factors)
    other = None if right_dtype is left_dtype else right_dtype
    group = WgmmaGroup(left_dtype, columns, a.described, b.described, steps, from_zero, op.subtracts, other)
    if op.mma.promoted:
        return _promoted(emit, group, a.start, b.start, emit.split(total, 1 << len(outer)))
    return emit.result(Wgmma(total, a.start, b.start, group), *total.type)


def reads_only_real(dot: Dot, mma: MmaChoice, threads: int, *, is_left: bool) -> bool:
    """Whether it reads no more of an operand than `copied_shape`."""
    *batch, m, n = padded_shape(dot.real_sizes[:-1])
    if mma.engine != "wgmma" or mma.dtype is not dot.left.dtype or batch:
        return False
    side = -3 if is_left else -2
    if dot.real_sizes[side] == dot.result.shape[side + 1]:
        return True
    rows, columns = (n, m) if mma.swapped else (m, n)
    return is_left == mma.swapped and rows * WARPGROUP // ROWS >= threads and columns <= _widest(mma)


def _widest(mma: MmaChoice) -> int:
    return _MAX_PROMOTED_COLUMNS if mma.promoted or mma.parts > 1 else _MAX_COLUMNS


def _width(mma: MmaChoice, sizes: Shape, held: int) -> int:
    """The N of each instruction: just the real columns if one takes them all, and otherwise a power of two."""
    real, unit = sizes[-3 if mma.swapped else -2], 8 if mma.dtype.is_float else 16
    if real <= held <= _widest(mma):
        return min(-(-real // unit) * unit, held)
    return min(max(real & -real, ROWS), held, _widest(mma))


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

    def stored(offsets: list[int]) -> list[int]:
        return [compacted(offset, operand.shape, operand.inner, tile.dtype, operand.box_rows) for offset in offsets]

    start = emit.add(tile.base, emit.weighted(emit.shr(emit.warp, 2), stored(places(layout.warps[2:]))))
    width = swizzle_bytes(operand.shape, operand.inner, tile.dtype)
    box_rows = operand.box_rows or math.prod(operand.shape) // operand.shape[operand.inner]  # of the whole batch
    described = SharedOperand(operand.inner != k_axis, width, box_stride=width * box_rows)
    return _Operand(start, stored(span(places(outer))), stored(span(tile.places[bit] for bit in k_steps)), described)


def _promoted(emit: ThreadBuilder, group: WgmmaGroup, left: Value, right: Value, sums: list[Value]) -> Value:
    """Tensor cores add float8 products in about 14 bits, so they get only a short run of K at a time."""
    size = sums[0].size
    zeros = emit.broadcast(emit.const(0, sums[0].dtype), (size,))
    for i in range(len(sums)):
        own = [step._replace(accumulator=0) for step in group.steps if step.accumulator == i * size]
        for start in range(0, len(own), _PROMOTED_STEPS):
            short = group._replace(steps=tuple(own[start : start + _PROMOTED_STEPS]), from_zero=True)
            in_flight = emit.result(Wgmma(zeros, left, right, short), *zeros.type)
            partial = emit.result(WgmmaWait([in_flight], pending=0), *zeros.type)
            sums[i] = partial if group.from_zero and not start else emit.add(sums[i], partial)
    return emit.join(sums)
