"""Matrix products. Operands come from shared memory, except a left one that is already where tensor cores want it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.dtypes import DType
from tilewright.ir.core import Op, Shape, Value
from tilewright.ir.ops.engines import SharedOperand, WgmmaGroup, WgmmaStep
from tilewright.lowering.emitter import Emitter, Held
from tilewright.lowering.engines import STEP_BYTES
from tilewright.lowering.layouts import Layout, axis_bits, dealt, log2, span, without
from tilewright.lowering.plan import Plan
from tilewright.lowering.shared import SharedTile, read_shared, swizzle_bytes, swizzled, write_shared
from tilewright.lowering.streams import SWIZZLE_REPEAT

_PROMOTED_STEPS = 4  # of 32 values of K each
_FMA_DEPTH_BITS = 2  # each trip of the FMA loop takes four values of K


class Staged(NamedTuple):
    """A matrix in the swizzled arrangement, contiguous along axis `inner`."""

    tile: SharedTile
    shape: Shape
    inner: int


class Product:
    """One `dot`, whose result has `layout`."""

    def __init__(self, emit: Emitter, plan: Plan, dot: Op, layout: Layout) -> None:
        self.emit, self.engine, self.layout, self.dtype = emit, plan.engines[dot], layout, plan.operand_type(dot)
        self.sides, self.order = plan.sides(dot), (1, 0) if dot in plan.swapped else (0, 1)
        self.m, self.n, self.left_k, self.right_k, self.to_left, self.to_right = self.sides
        self.shapes = [dot.args[i].shape for i in self.order]
        self.k_axes = [len(shape) - 1 - i for i, shape in zip(self.order, self.shapes, strict=True)]
        self.word_bits = log2(max(4 // self.dtype.size, 1))  # K's bits within one 32-bit register
        self.step_bits = log2(STEP_BYTES // self.dtype.size)
        self.is_promoted = dot in plan.promoted
        self.from_zero = dot.args[2].op.kind == "broadcast" and dot.args[2].op.args[0].constant == 0
        self.used_scratch = False

    def multiply(self, operands: Sequence[Held | Staged], addend: Value) -> Value:
        """With wgmma the result is still in flight, and must pass through a wait, unless it `is_promoted`."""
        left, right = (self._widened(operands[i]) for i in self.order)
        in_place = (
            isinstance(left, Held) and self.engine != "fma" and left.layout.threads == self._left_fragment().threads
        )
        staged = self._stage([None if in_place else left, right])
        first, second = staged[0] or left, staged[1]
        assert second is not None
        if self.engine == "fma":
            assert isinstance(first, Staged)
            return self._by_fma(first.tile, second.tile, addend)
        return (self._by_wgmma if self.engine == "wgmma" else self._by_mma)(first, second, addend)

    def _widened(self, operand: Held | Staged) -> Held | Staged:
        if isinstance(operand, Staged) and operand.tile.dtype is not self.dtype:
            bits = axis_bits(operand.shape)
            layout = dealt([*bits[operand.inner], *bits[1 - operand.inner]], 8, log2(self.emit.threads))
            operand = Held(read_shared(self.emit, operand.tile, layout), layout)
        if isinstance(operand, Held):
            return Held(self.emit.cast(operand.registers, self.dtype), operand.layout)
        return operand

    def _stage(self, operands: Sequence[Held | Staged | None]) -> list[Staged | None]:
        emit = self.emit
        sizes = [
            _padded_bytes(shape, self.dtype) * isinstance(x, Held)
            for x, shape in zip(operands, self.shapes, strict=True)
        ]
        base = emit.scratch(sum(sizes)) if any(sizes) else None
        results = []
        for side, (operand, shape) in enumerate(zip(operands, self.shapes, strict=True)):
            if isinstance(operand, Held):
                assert base is not None
                inner = self._inner_axis(operand.layout, side)
                tile = SharedTile(emit.add(base, sum(sizes[:side])), self.dtype, swizzled(shape, inner, self.dtype))
                write_shared(emit, tile, operand)
                operand = Staged(tile, shape, inner)
            results.append(operand)
        self.used_scratch = base is not None
        if base is not None:
            if self.engine == "wgmma":
                emit.emit("proxy_fence")
            emit.barrier()
        return results

    def _inner_axis(self, layout: Layout, side: int) -> int:
        """Keep contiguous the axis along which threads hold runs, if the engine can read it so."""
        shape = self.shapes[side]
        k_axis = self.k_axes[side]
        other = 2 * len(shape) - 3 - k_axis
        transposable = self.engine == "fma" or (self.dtype.size == 2 and shape[other] >= 16)
        lowest = axis_bits(shape)[other][:1]
        runs_along_other = lowest in (list(layout.registers[:1]), list(layout.lanes[:1]))
        return other if transposable and lowest and runs_along_other else k_axis

    def _left_fragment(self) -> Layout:
        return self.sides.left_fragment(self.layout, self.dtype)

    def _left_registers(self, left: Held) -> Value:
        return self.emit.renamed(left, self.sides.left_fragment(self.layout, self.dtype, whole=True).registers)

    def _by_mma(self, left: Held | Staged, right: Staged, total: Value) -> Value:
        emit, k, p = self.emit, self.right_k, self.word_bits
        columns, lanes = self.layout.through(self.to_right), [self.to_right[bit] for bit in self.n[:3]]
        fragment = Layout.of([*k[:p], k[p + 2], *columns.registers[1:]], [k[p], k[p + 1], *lanes, *columns.warps])
        outer = self.layout.registers[2:]
        which = [Layout.of([bit for bit in outer if bit in axis], ()).find(outer) for axis in (self.m, self.n)]
        steps = 1 << len(k) - self.step_bits
        for step in range(steps):
            if isinstance(left, Held):
                a = emit.split(self._left_registers(left), steps)[step]
            else:
                a = self._read_step(left.tile, self._left_fragment(), self.left_k[self.step_bits :], emit.const(step))
            b = self._read_step(right.tile, fragment, k[self.step_bits :], emit.const(step))
            total = emit.value(
                "mma", [a, b, total], total.dtype, total.shape, fragments=tuple(zip(*which, strict=True))
            )
        return total

    def _read_step(self, tile: SharedTile, layout: Layout, bits: Sequence[int], step: Value) -> Value:
        images = [tile.places[bit] for bit in bits]
        moved = self.emit.linear(step, images), functools.reduce(operator.or_, images, 0)
        return read_shared(self.emit, tile, layout, moved)

    def _by_wgmma(self, left: Held | Staged, right: Staged, total: Value) -> Value:
        emit, registers = self.emit, self.layout.registers
        column_bits = min(len(without(self.n, self.layout.warps)), 7 if self.is_promoted else 8)
        outer = registers[column_bits - 1 :]  # the register bits that choose an instruction
        k_steps = range(1 << len(self.left_k) - self.step_bits)
        right_start, right_outer, right_k = self._offsets(right, self.to_right, outer, self.right_k)
        if isinstance(left, Held):
            fragment = self._left_fragment()
            left_start = self._left_registers(left)
            left_outer = fragment.find(self.to_left.get(bit, 0) for bit in outer)
            left_k = [fragment.count * step for step in k_steps]
        else:
            left_start, left_outer, left_k = self._offsets(left, self.to_left, outer, self.left_k)
        steps = tuple(
            WgmmaStep(i << column_bits - 1, left_outer[i] + left_k[step], right_outer[i] + right_k[step])
            for step in k_steps
            for i in range(1 << len(outer))
        )
        described = None if isinstance(left, Held) else self._describe(left, self.k_axes[0])
        product = WgmmaGroup(
            self.dtype, 1 << column_bits, described, self._describe(right, self.k_axes[1]), steps, self.from_zero
        )
        if self.is_promoted:
            return self._promote(product, [left_start, right_start], total)
        return emit.value("wgmma", [total, left_start, right_start], total.dtype, total.shape, product=product)

    def _promote(self, product: WgmmaGroup, operands: list[Value], total: Value) -> Value:
        """Tensor cores add float8 products in about 14 bits, so they get only a short run of K at a time."""
        emit, size = self.emit, product.columns // 2
        sums, zeros = emit.split(total, total.size // size), emit.broadcast(emit.const(0, total.dtype), (size,))
        for i in range(len(sums)):
            own = [step._replace(accumulator=0) for step in product.steps if step.accumulator == i * size]
            for start in range(0, len(own), _PROMOTED_STEPS):
                short = product._replace(steps=tuple(own[start : start + _PROMOTED_STEPS]), from_zero=True)
                flying = emit.value("wgmma", [zeros, *operands], total.dtype, (size,), product=short)
                sums[i] = emit.add(sums[i], emit.value("wgmma_wait", [flying], total.dtype, (size,), pending=0))
        return emit.join(sums)

    def _offsets(
        self, staged: Staged, bits: dict[int, int], outer: Sequence[int], k: Sequence[int]
    ) -> tuple[Value, list[int], list[int]]:
        """This warpgroup's address, then byte offsets for each instruction and each step. They cross whole swizzles."""
        emit, places = self.emit, staged.tile.places
        group = emit.linear(emit.shr(emit.warp, 2), [places.get(bits.get(bit, 0), 0) for bit in self.layout.warps[2:]])
        instructions = span(places.get(bits.get(bit, 0), 0) for bit in outer)
        return emit.add(staged.tile.base, group), instructions, span(places[bit] for bit in k[self.step_bits :])

    def _describe(self, staged: Staged, k_axis: int) -> SharedOperand:
        width = swizzle_bytes(staged.shape, staged.inner, self.dtype)
        return SharedOperand(staged.inner != k_axis, width, width * staged.shape[1 - staged.inner])

    def _by_fma(self, left: SharedTile, right: SharedTile, initial: Value) -> Value:
        emit, depth = self.emit, min(_FMA_DEPTH_BITS, len(self.left_k))

        def factors(tile: SharedTile, bits: dict[int, int], k: list[int], trip: Value) -> list[Value]:
            own = self.layout.through(bits)
            read = self._read_step(tile, Layout.of([*own.registers, *k[:depth]], own.threads), k[depth:], trip)
            spread = [bits.get(bit, 0) for bit in self.layout.registers]
            return [
                emit.renamed(Held(part, own), spread) for part in emit.split(emit.cast(read, initial.dtype), 1 << depth)
            ]

        def body(trip: Value, total: Value) -> list[Value]:
            rows, columns = (
                factors(left, self.to_left, self.left_k, trip),
                factors(right, self.to_right, self.right_k, trip),
            )
            for a, b in zip(rows, columns, strict=True):
                total = emit.apply("fma", a, b, total) if total.dtype.is_float else emit.add(emit.mul(a, b), total)
            return [total]

        return emit.count(emit.const(0), emit.const(1 << len(self.left_k) - depth), [initial], body)[0]


def _padded_bytes(shape: Shape, dtype: DType) -> int:
    return max(functools.reduce(operator.mul, shape) * dtype.size, SWIZZLE_REPEAT)
