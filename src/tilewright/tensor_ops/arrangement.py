"""Arranges the operands of an element-wise launch: few axes, in memory order, cut into pieces that suit them."""

from collections.abc import Sequence

from tilewright.language.functions import next_power_of_2
from tilewright.tensors.geometry import Shape

_PIECE_BYTES = 4096
_TRANSPOSING_SIDE = 64


def merged_axes(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """The same elements along as few axes as all operands' strides allow, ordered by the first operand's."""
    axes = [(size, steps) for size, steps in zip(shape, zip(*strides, strict=True), strict=True) if size != 1]
    merged: list[tuple[int, Shape]] = []
    for size, steps in sorted(axes, key=lambda axis: -abs(axis[1][0])):
        if merged and merged[-1][1] == tuple(step * size for step in steps):
            size *= merged.pop()[0]
        merged.append((size, steps))
    sizes, steps_by_axis = zip(*merged or [(1, (1,) * len(strides))], strict=True)
    return sizes, list(zip(*steps_by_axis, strict=True))


def piece_for(shape: Shape, strides: Sequence[Shape], itemsize: int) -> Shape:
    """A piece that is long along the last axis, or square where some operand runs along another."""
    last = len(shape) - 1
    fastest = [
        min((a for a in range(last + 1) if steps[a]), key=lambda a: abs(steps[a]), default=last) for steps in strides
    ]
    across = next((a for a, steps in zip(fastest, strides, strict=True) if a != last and steps[last]), None)
    piece, room = [1] * len(shape), _PIECE_BYTES // itemsize
    if across is not None:
        piece[across] = min(next_power_of_2(shape[across]), _TRANSPOSING_SIDE)
        room = _TRANSPOSING_SIDE**2 // piece[across]
    for axis in reversed(range(len(shape))):
        # The first axis takes whatever is left, so that small tensors do not each need a kernel of their own.
        wanted = room if axis == 0 else min(next_power_of_2(shape[axis]), room)
        piece[axis], room = piece[axis] * wanted, room // wanted
    return tuple(piece)
