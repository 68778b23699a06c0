"""Operations on tiles that touch no memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.dtypes import int32, int64
from tilewright.ir.core import Label, Level, Op, Region, Shape, Value, operation
from tilewright.ir.ops.control import Structured
from tilewright.ir.ops.rules import are_integers, are_scalars, fit, multiply_as_they_are


@operation("stepped", Level.TILE)
class Stepped(Op):
    """Gives `value`, and tells the proofs that it is one of `range(start, stop, step)`."""

    value: Value
    start: Value
    stop: Value
    step: Value

    def is_well_typed(self) -> bool:
        return are_integers(*self.operands) and self.result.type == self.value.type


@operation("block_index", Level.TILED)
class BlockIndex(Op):
    axis: int

    def is_well_typed(self) -> bool:
        return self.axis >= 0 and are_scalars(int64, self.result)


@operation("arange", Level.TILED)
class Arange(Op):
    def is_well_typed(self) -> bool:
        return self.result.dtype.is_integer and len(self.result.shape) == 1


class Rearrangement(Op):
    """An operation that keeps every element of `source`, and only changes its index or repeats it."""

    source: Value


@operation("broadcast", Level.TILED)
class Broadcast(Rearrangement):
    """Repeats a scalar, or a tile of the result's rank along its axes of length 1."""

    source: Value

    def is_well_typed(self) -> bool:
        old, new = self.source.shape, self.result.shape
        fits = not old or (len(old) == len(new) and all(a in (1, b) for a, b in zip(old, new, strict=True)))
        return fits and self.result.dtype is self.source.dtype


@operation("reshape", Level.TILED)
class Reshape(Rearrangement):
    source: Value

    def is_well_typed(self) -> bool:
        return (self.result.dtype, self.result.size) == (self.source.dtype, self.source.size)


@operation("permute", Level.TILED)
class Permute(Rearrangement):
    """Axis `i` of the result is axis `order[i]` of `source`."""

    source: Value
    order: tuple[int, ...]

    def is_well_typed(self) -> bool:
        if sorted(self.order) != list(range(len(self.source.shape))):
            return False
        return self.result.type == (self.source.dtype, tuple(self.source.shape[axis] for axis in self.order))


@operation("slice", Level.TILED)
class Slice(Op):
    """Along each axis, the elements `start`, `start + step` and so on. The result's shape says how many."""

    source: Value
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def is_well_typed(self) -> bool:
        ranks = {len(self.source.shape), len(self.result.shape), len(self.starts), len(self.steps)}
        if len(ranks) != 1 or self.result.dtype is not self.source.dtype:
            return False
        axes = zip(self.starts, self.steps, self.result.shape, self.source.shape, strict=True)
        return all(0 <= start < size and 0 <= start + (count - 1) * step < size for start, step, count, size in axes)


@operation("take", Level.TILED)
class Take(Op):
    """The elements of `source` at an int32 index for each of its axes. An index out of range gives any element."""

    source: Value
    indices: list[Value]

    def is_well_typed(self) -> bool:
        located = len(self.indices) == len(self.source.shape) > 0 and all(x.dtype is int32 for x in self.indices)
        return located and fit(self.result.shape, *self.indices) and self.result.dtype is self.source.dtype


class Combining(Structured):
    """`combine` takes an element of each tile, then a later one of each, and exits with their combination."""

    tiles: list[Value]
    combine: Region

    @property
    def slots(self) -> Sequence[Value]:
        return self.combine.params[: len(self.tiles)]

    def _combines_its_tiles(self) -> bool:
        dtypes = [tile.dtype for tile in self.tiles]
        takes, gives = ([value.dtype for value in values] for values in (self.combine.params, self.results))
        return takes == 2 * dtypes and gives == dtypes and len({tile.shape for tile in self.tiles}) == 1


@operation("reduce", Level.TILED)
class Reduce(Combining):
    """The results keep `axes`, with length 1. Unless it is `commutative`, elements combine in row-major order."""

    tiles: list[Value]
    combine: Region
    label: Label
    axes: tuple[int, ...]
    commutative: bool

    def is_well_typed(self) -> bool:
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.tiles[0].shape))
        has_axes = all(0 <= axis < len(kept) for axis in self.axes)
        return self._combines_its_tiles() and has_axes and self.result.shape == kept


@operation("scan", Level.TILED)
class Scan(Combining):
    """An inclusive scan along `axis`."""

    tiles: list[Value]
    combine: Region
    label: Label
    axis: int

    def is_well_typed(self) -> bool:
        shape = self.tiles[0].shape
        return self._combines_its_tiles() and 0 <= self.axis < len(shape) and self.result.shape == shape


@operation("dot", Level.TILE)
class Dot(Op):
    """`accumulator + left @ right`, or if it `subtracts`, `accumulator - left @ right`."""

    left: Value
    right: Value
    accumulator: Value
    subtracts: bool = False
    sizes: Shape = ()  # if it is padded, the result's real sizes, and then how much of K to multiply

    @property
    def real_sizes(self) -> Shape:
        return self.sizes or (*self.result.shape, self.left.shape[-1])

    @property
    def real_bytes(self) -> int:
        """Of the result."""
        return math.prod(self.real_sizes[:-1]) * self.result.dtype.size

    def is_well_typed(self) -> bool:
        return is_product(self.left, self.right, self.accumulator) and self.result.type == self.accumulator.type


def is_product(left: Value, right: Value, accumulator: Value) -> bool:
    if len(left.shape) < 2 or len(right.shape) < 2:
        return False
    *batch, rows, depth = left.shape
    *right_batch, right_depth, columns = right.shape
    fits = (batch, depth) == (right_batch, right_depth) and accumulator.shape == (*batch, rows, columns)
    return fits and multiply_as_they_are(left, right)


def is_zeros(tile: Value) -> bool:
    return isinstance(tile.op, Broadcast) and tile.op.source.constant == 0
