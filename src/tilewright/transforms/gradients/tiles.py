"""The reverse of rearrangements, slices and products."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dtypes import bfloat16
from tilewright.ir.core import Op, Shape
from tilewright.ir.ops.tiles import Broadcast, Dot, Permute, Slice
from tilewright.language import shapes
from tilewright.language.arithmetic import where
from tilewright.language.tile import Tile
from tilewright.transforms.gradients.finiteness import as_factor


def pull_back(op: Op, operands: Sequence[Tile], gradient: Tile) -> list[Tile]:
    """Give each operand's gradient."""
    if isinstance(op, Dot):
        return _of_product(op, operands[0], operands[1], gradient)
    shape = op.operands[0].shape
    match op:
        case Broadcast():
            return [summed_to(gradient, shape)]
        case Permute():
            return [gradient.permute([op.order.index(axis) for axis in range(len(shape))])]
        case Slice():
            for axis, size in enumerate(shape):
                gradient = _spread(gradient, axis, size, op.starts[axis], op.steps[axis])
    return [gradient.reshape(shape)]


def summed_to(gradient: Tile, shape: Shape) -> Tile:
    """Undo a broadcast from `shape`."""
    if not shape:
        return gradient.sum()
    return gradient.sum(tuple(axis for axis, size in enumerate(shape) if size < gradient.shape[axis]), keepdims=True)


def _spread(part: Tile, axis: int, size: int, start: int, step: int) -> Tile:
    """Put a slice back in its place along one axis, among zeros."""
    count, before, after = part.shape[axis], part.shape[:axis], part.shape[axis + 1 :]
    whole = (*before, size, *after)
    if step < 0:
        part = shapes.sliced(part, (*[slice(None)] * axis, slice(None, None, -1)))
        start, step = start + (count - 1) * step, -step
    if count == size:
        return part
    # One of several equal runs, or of several interleaved ones, needs no exchange between threads.
    if step == 1 and size % count == 0 and start % count == 0:
        is_own = shapes.positions((*before, size // count, count, *after), axis) == start // count
        return where(is_own, part.reshape(*before, 1, count, *after), 0).reshape(whole)
    if count * step == size:
        is_own = shapes.positions((*before, count, step, *after), axis + 1) == start
        return where(is_own, part.reshape(*before, count, 1, *after), 0).reshape(whole)
    distance = shapes.positions(whole, axis) - start
    is_own = (distance >= 0) & (distance < count * step) & (distance % step == 0)
    return where(is_own, shapes.taken(part, (distance // step).clip(0, count - 1), axis), 0)


def _of_product(dot: Dot, left: Tile, right: Tile, gradient: Tile) -> list[Tile]:
    """The gradient takes the operands' type, so that the same tensor cores multiply it. float8 has too little range."""
    dtype = bfloat16 if dot.left.dtype.size == 1 else dot.left.dtype
    narrow = (-gradient if dot.subtracts else gradient).astype(dtype)

    def transposed(operand: Tile) -> Tile:
        return as_factor(operand).astype(dtype).permute(*range(operand.ndim - 2), -1, -2)

    return [narrow @ transposed(right), transposed(left) @ narrow, gradient]
