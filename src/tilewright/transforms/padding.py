"""Pads each axis of each tile to a power of two, which is all that layouts can describe.

Padding holds anything. What would let it show is masked here, or is given the real `sizes`. The code that only padding
needs is then dead, or is left out when the tile's registers are known.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.dtypes import DType, bool_, int32
from tilewright.ir.core import Label, Op, Region, Shape, Value
from tilewright.ir.layout import padded_shape
from tilewright.ir.ops.faults import Check, Print
from tilewright.ir.ops.memory import Atomic, Gather, Load, Store
from tilewright.ir.ops.tiles import Arange, Dot, Reduce, Reshape, Slice, Take
from tilewright.ir.ops.values import Apply, Asm
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter

_STEP_BYTES, _WIDEST_STEP = 32, 16  # along K, in one instruction; and in one trip of float64's, which they permute


def pad_tiles(program: Program) -> Program:
    shapes = {value.shape for op in program.body.walk() for value in op.results}
    if all(shape == padded_shape(shape) for shape in shapes):
        return program
    padder = _Padder()
    padded = padder.run(program)
    unpadded: dict[Shape, Shape] = {}
    for shape in shapes | padder.made:
        unpadded[padded_shape(shape)] = tuple(map(max, shape, unpadded.get(padded_shape(shape), shape)))
    return replace(padded, unpadded=unpadded)


def _sizes(shape: Shape) -> Shape:
    return () if shape == padded_shape(shape) else shape


class _Padder(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.made: set[Shape] = set()  # the real shapes of the tiles that masks are made of

    def type_of(self, value: Value) -> tuple[DType, Shape]:
        return value.dtype, padded_shape(value.shape)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not any(_sizes(value.shape) for value in (*op.operands, *op.results)):
            return super().rewrite(op, operands)
        match op:
            case Reshape() if not _keeps_padding_in_place(op.source.shape, op.result.shape):
                return [self._reshape(operands[0], op.source.shape, op.result.shape)]
            case Slice() if not _lies_in_padded_source(op):
                return [self._slice(op, operands[0])]
            case Reduce():
                return self._reduce(op, operands)
            case Dot():
                return [self._product(op, *operands)]
            case Asm():  # it may have effects, so padding repeats real elements
                operands = [self._repeat_edges(new, old.shape) for new, old in zip(operands, op.inputs, strict=True)]
            case Check() | Gather() | Atomic():
                at = 2 if isinstance(op, Check) else int(isinstance(op, Gather))
                operands[at] = self.builder.and_(operands[at], self._is_real(op.result.shape))
        results = super().rewrite(op, operands)
        copy = self.builder.region.ops[-1] if isinstance(op, Load | Store | Print) else None
        if isinstance(op, Load | Store) and isinstance(copy, Load | Store):
            copy.sizes = op.shape
        elif isinstance(op, Print) and isinstance(copy, Print):
            copy.shapes = tuple(value.shape for value in op.values)
        return results

    def _positions(self, shape: Shape, axis: int) -> Value:
        along = tuple(size if i == axis else 1 for i, size in enumerate(shape))
        self.made |= {along, (shape[axis],)}
        return self.builder.reshape(
            self.builder.shared(Arange(), int32, padded_shape((shape[axis],))), padded_shape(along)
        )

    def _is_real(self, shape: Shape, axes: Sequence[int] | None = None) -> Value:
        builder, padded = self.builder, padded_shape(shape)
        cut = [axis for axis in (range(len(shape)) if axes is None else axes) if shape[axis] != padded[axis]]
        masks = (builder.broadcast(builder.lt(self._positions(shape, axis), shape[axis]), padded) for axis in cut)
        return functools.reduce(builder.and_, masks, builder.true())

    def _take(self, source: Value, indices: Sequence[Value], shape: Shape) -> Value:
        spread = [self.builder.broadcast(index, padded_shape(shape)) for index in indices]
        return self.builder.shared(Take(source, spread), source.dtype, padded_shape(shape))

    def _repeat_edges(self, tile: Value, shape: Shape) -> Value:
        indices = [self.builder.minimum(self._positions(shape, axis), size - 1) for axis, size in enumerate(shape)]
        return self._take(tile, indices, shape) if shape else tile

    def _reshape(self, source: Value, old: Shape, new: Shape) -> Value:
        builder, flat, indices = self.builder, self.builder.const(0), []
        for axis, size in enumerate(new):
            flat = builder.add(
                builder.mul(flat, size), builder.broadcast(self._positions(new, axis), padded_shape(new))
            )
        for size in reversed(old):
            indices.append(builder.mod(flat, size))
            flat = builder.floordiv(flat, size)
        return self._take(source, indices[::-1], new)

    def _slice(self, op: Slice, source: Value) -> Value:
        builder, shape = self.builder, op.result.shape
        moves = (builder.mul(self._positions(shape, axis), step) for axis, step in enumerate(op.steps))
        return self._take(
            source, [builder.add(move, start) for move, start in zip(moves, op.starts, strict=True)], shape
        )

    def _product(self, op: Dot, left: Value, right: Value, accumulator: Value) -> Value:
        """Engines skip whole steps of K. Within the last, padding must be zero on both sides, as it may be NaN."""
        builder, rank, depth = self.builder, len(left.shape), op.left.shape[-1]
        step = _WIDEST_STEP if left.dtype.size == 8 else _STEP_BYTES // left.dtype.size
        whole = min(-(-depth // step) * step, left.shape[-1])
        if whole != depth:
            left = builder.where(self._is_real(op.left.shape, [rank - 1]), left, 0)
            right = builder.where(self._is_real(op.right.shape, [rank - 2]), right, 0)
        product = Dot(left, right, accumulator, op.subtracts, (*op.result.shape, whole))
        return builder.shared(product, *accumulator.type)

    def _reduce(self, op: Reduce, tiles: list[Value]) -> Sequence[Value]:
        builder, is_real = self.builder, self._is_real(op.tiles[0].shape, op.axes)
        if is_real.constant:
            return super().rewrite(op, tiles)
        if (identity := _identity(op)) is not None:
            return super().rewrite(op, [builder.where(is_real, tiles[0], identity)])
        # With no known identity, each element says whether it is real.
        label, count, dtypes = Label(), len(tiles), [*(tile.dtype for tile in tiles), bool_]
        with builder.inside(Region([Value(dtype) for dtype in 2 * dtypes])) as combine:
            (*earlier, has_earlier), (*later, has_later) = combine.params[: count + 1], combine.params[count + 1 :]
            self.mapped.update(zip(op.combine.params, [*earlier, *later], strict=True))
            self.inline(op.combine.ops[:-1])
            both = (self.mapped[value] for value in op.combine.ops[-1].operands)
            triples = zip(earlier, later, both, strict=True)
            chosen = [builder.where(has_later, builder.where(has_earlier, ab, b), a) for a, b, ab in triples]
            builder.exit(label, [*chosen, builder.or_(has_earlier, has_later)])
        builder.location = op.location
        reduce = Reduce([*tiles, is_real], combine, label, op.axes, op.commutative)
        return builder.insert(reduce, [(dtype, padded_shape(op.result.shape)) for dtype in dtypes]).results[:count]


def _identity(op: Reduce) -> Any:
    only, *rest = op.combine.ops
    if len(rest) != 1 or not isinstance(only, Apply) or only.inputs != op.combine.params:
        return None
    dtype = only.result.dtype
    if rest[0].operands != [only.result] or (dtype.is_float and dtype.size < 4):
        return None
    if dtype.is_float:
        return {"add": -0.0, "mul": 1.0, "minimum": math.inf, "maximum": -math.inf}.get(only.kind)
    if dtype is bool_:
        return {"and": True, "or": False}.get(only.kind)
    return {"add": 0, "mul": 1, "minimum": dtype.limits[1], "maximum": dtype.limits[0]}.get(only.kind)


def _keeps_padding_in_place(old: Shape, new: Shape) -> bool:
    """It does if each padded axis is the outermost of those that it is split into, or merged with."""

    def starts(shape: Shape) -> list[int]:
        outer = itertools.accumulate(shape, int.__mul__, initial=1)
        return [count for count, size in zip(outer, shape, strict=False) if size.bit_count() > 1]

    return starts(old) == starts(new)


def _lies_in_padded_source(op: Slice) -> bool:
    axes = zip(op.starts, op.steps, padded_shape(op.result.shape), padded_shape(op.source.shape), strict=True)
    return all(0 <= start + (count - 1) * step < size for start, step, count, size in axes)
