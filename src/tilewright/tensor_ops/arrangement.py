"""Arranges the operands of tensor arithmetic: few axes, in memory order, cut into pieces that suit them."""

import math
from collections.abc import Sequence

from tilewright.language.functions import next_power_of_2
from tilewright.tensors.geometry import Shape

_PIECE_BYTES = 4096
_TRANSPOSING_SIDE = 64
_COALESCED_RUN = 32


def merged_axes(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Reorder the axes by the first operand's strides, and merge neighbours wherever every operand's strides allow."""
    axes = [(size, steps) for size, steps in zip(shape, zip(*strides, strict=True), strict=True) if size != 1]
    merged: list[tuple[int, Shape]] = []
    for size, steps in sorted(axes, key=lambda axis: -abs(axis[1][0])):
        if merged and merged[-1][1] == tuple(step * size for step in steps):
            size *= merged.pop()[0]
        merged.append((size, steps))
    if not merged:  # a single element
        merged.append((1, (1,) * len(strides)))
    sizes, steps_by_axis = zip(*merged, strict=True)
    return sizes, list(zip(*steps_by_axis, strict=True))


def piece_for(shape: Shape, strides: Sequence[Shape], itemsize: int) -> Shape:
    """Choose a piece that is long along the last axis, or square if some operand is transposed."""
    last = len(shape) - 1
    across = _transposed_axis(strides, last)
    piece = [1] * len(shape)
    room = _PIECE_BYTES // itemsize
    if across is not None:
        piece[across] = min(next_power_of_2(shape[across]), _TRANSPOSING_SIDE)
        room = _TRANSPOSING_SIDE**2 // piece[across]
    for axis in reversed(range(len(shape))):
        # The first axis takes whatever is left, so that small tensors do not each need a kernel of their own.
        wanted = room if axis == 0 else min(next_power_of_2(shape[axis]), room)
        piece[axis] *= wanted
        room //= wanted
    return tuple(piece)


def _transposed_axis(strides: Sequence[Shape], last: int) -> int | None:
    """Return the fastest axis of the first transposed operand: one whose least non-zero stride is not its `last`."""
    for steps in strides:
        if steps[last]:
            _, fastest = min((abs(step), axis) for axis, step in enumerate(steps) if step)
            if fastest != last:
                return fastest
    return None


def tile_for_reducing(shape: Shape, strides: Sequence[Shape], axes: Shape, room: int, least: int) -> Shape:
    """Choose a tile of up to `room` elements that follows memory, with `least` along the reduced `axes` if it can."""
    tile = [1] * len(shape)

    def grow(axis: int, limit: int) -> None:
        tile[axis] = max(tile[axis], min(limit, tile[axis] * room // math.prod(tile)))

    whole = [next_power_of_2(size) for size in shape]
    last = len(shape) - 1
    for axis in (last, _transposed_axis(strides, last)):
        if axis is not None:
            grow(axis, min(whole[axis], _COALESCED_RUN))
    for axis in reversed(axes):
        grow(axis, min(whole[axis], least * tile[axis] // math.prod(tile[a] for a in axes)))
    for axis in reversed(range(len(shape))):
        grow(axis, whole[axis] if axis or shape[axis] == 1 else room)  # as in `piece_for`
    return tuple(tile)
