"""How the grids of a launch's outputs make one grid."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.axes import MAX_LENGTH
from tilewright.errors import InternalError

_FROM_THE_PARTITION = (
    ". Leave out `grid`, since one block runs for each piece. A grid-stride loop becomes a partition: "
    "for fewer blocks, make the pieces larger, and loop over each."
)


def common_grid(kernel: str, outputs: dict[str, tuple[int, ...]], given: Sequence[int] | None) -> tuple[int, ...]:
    """The first output's grid, with which the others must agree once all axes of length 1 are dropped."""
    grids = [(f"`{name}`", grid) for name, grid in outputs.items()]
    if given is not None:
        grids.append(("using(grid=...)", tuple(given)))
    if not grids:
        raise ValueError(f"`{kernel}` has no tw.Out to give its grid, so launch it as {kernel}.using(grid=...)(...)")
    (first, grid), *others = grids
    for name, other in others:
        if not _has_same_axes(other, grid) and _without_ones(other) != _without_ones(grid):
            advice = "" if name.startswith("`") else _FROM_THE_PARTITION
            raise ValueError(f"a launch has one grid, but {first} gives {grid} and {name} gives {other}{advice}")
    if math.prod(grid) > MAX_LENGTH:
        raise ValueError(f"the grid {grid} has more than 2**56 blocks")
    return grid


def grid_axes(own: Sequence[int], grid: Sequence[int]) -> tuple[int | None, ...]:
    """Match each axis of an output's `own` grid to one of the launch's, or to None. Give () if they are the same."""
    if own is grid or _has_same_axes(own, grid):
        return ()
    longer = (axis for axis, count in enumerate(grid) if count != 1)
    return tuple(None if count == 1 else next(longer) for count in own)


def require_matching(name: str, own: Sequence[int], axes: Sequence[int | None], grid: Sequence[int]) -> None:
    """An output's pieces, counted along these axes of the grid, must be one for each block."""
    counts = [1 if axis is None or axis >= len(grid) else grid[axis] for axis in axes]
    if list(own) != counts or any(count > 1 and axes.count(axis) != 1 for axis, count in enumerate(grid)):
        raise InternalError(f"`{name}` has {tuple(own)} pieces, which do not match the grid {tuple(grid)}")


def _has_same_axes(a: Sequence[int], b: Sequence[int]) -> bool:
    return _without_trailing_ones(a) == _without_trailing_ones(b)


def _without_ones(grid: Sequence[int]) -> list[int]:
    return [count for count in grid if count != 1]


def _without_trailing_ones(grid: Sequence[int]) -> list[int]:
    counts = list(grid)
    while counts and counts[-1] == 1:
        counts.pop()
    return counts
