"""Adds the launches of one stage of a fused function to a sequence.

When reductions have few results and long rows, a pass leaves several partial results for each, so that the whole GPU
has work, and a further pass combines those. Nothing is atomic, so every run adds in the same order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.language.functions import cdiv, next_power_of_2
from tilewright.launch.sequences import LaunchSequence, Variable, Viewed
from tilewright.tensor_ops.arrangement import merged_axes, piece_for, tile_for_reducing
from tilewright.tensor_ops.fusing.inlining import Wiring
from tilewright.tensor_ops.fusing.kernels import Fold, fold_tiles, map_tiles, spread
from tilewright.tensor_ops.fusing.reducers import Reducer
from tilewright.tensors.geometry import Shape, dense_like, row_major_strides

_TILE_ELEMENTS, _LEAST_TILE_ELEMENTS = 4096, 512
_ENOUGH_BLOCKS = 2048
_MIN_TRIPS = 8  # for each block, before a row is worth splitting
# The elements of a tile that go into each result. With no loop, they alone decide how many partial results there are.
_FOLDED_IN_A_LOOP, _FOLDED_AT_ONCE = 16, 64
_NO_WIRING = Wiring((), (), (), (), ())


class Elementwise(NamedTuple):
    """The element-wise work of a stage, over tensors that broadcast to `shape`."""

    name: str
    shape: Shape
    stores: Sequence[Variable]
    inputs: Sequence[Variable]
    scalars: Sequence[tuple[Any, Variable]] = ()  # each after its annotation
    function: Any = None
    constants: tuple[Any, ...] = ()
    wiring: Wiring = _NO_WIRING

    def strides(self) -> list[Shape]:
        return [x.example._broadcast_strides(self.shape) for x in (*self.stores, *self.inputs)]

    def itemsize(self) -> int:
        return max((x.example.dtype.size for x in (*self.stores, *self.inputs)), default=1)


class Folding(NamedTuple):
    """The reductions of a stage. `totals` take their results, or what the `ending` makes of those."""

    axes: Shape
    reducers: tuple[Reducer, ...]
    totals: Sequence[Variable]
    strides: Sequence[Shape]  # of the totals, which are 0 along the `axes`
    ending: Wiring | None


def add_map(sequence: LaunchSequence, work: Elementwise) -> None:
    shape, strides = merged_axes(work.shape, work.strides())
    piece = piece_for(shape, strides, max(work.itemsize(), 1))
    stores, inputs = _viewed(work, shape, strides, piece)
    chosen = spread(map_tiles, work.name, len(stores), len(inputs), tuple(kind for kind, _ in work.scalars))
    scalars = (scalar for _, scalar in work.scalars)
    sequence.launch(chosen, *stores, *inputs, *scalars, work.function, work.constants, work.wiring)


def add_folds(sequence: LaunchSequence, work: Elementwise, folding: Folding) -> None:
    count = math.prod(work.shape[axis] for axis in folding.axes)
    is_first = True
    while remaining := _add_pass(sequence, work, folding, count, is_first=is_first):
        (work, folding), is_first = remaining, False


class _Space(NamedTuple):
    """A pass's axes, merged and in memory order. `weights` count positions along the reduced `axes`."""

    shape: Shape
    axes: Shape
    weights: Shape
    strides: list[Shape]  # of the stores and the inputs
    totals: list[Shape]

    @staticmethod
    def of(work: Elementwise, folding: Folding, *, locates: bool) -> _Space:
        axes = folding.axes
        is_empty = any(work.shape[axis] == 0 for axis in axes)
        sizes = tuple(1 if is_empty and axis in axes else size for axis, size in enumerate(work.shape))
        strides = work.strides()
        varying = (
            steps for steps in strides if all(step or size == 1 for step, size in zip(steps, sizes, strict=True))
        )
        model = next(varying, row_major_strides(sizes))
        weight_of = dict(zip(axes, row_major_strides(tuple(sizes[axis] for axis in axes)), strict=True))
        weights = tuple(weight_of.get(axis, 0) if locates else 0 for axis in range(len(sizes)))
        shape, (_, weights, *merged) = merged_axes(sizes, [model, weights, *strides, *folding.strides])
        reduced = tuple(axis for axis, step in enumerate(merged[-1]) if not step)
        if not reduced:  # each result has one element, or none
            reduced, shape, weights = (len(shape),), (*shape, 0 if is_empty else 1), (*weights, 1)
            merged = [(*steps, 1) for steps in merged]
        return _Space(
            shape, reduced, tuple(weights[a] for a in reduced), merged[: len(strides)], merged[len(strides) :]
        )


def _add_pass(
    sequence: LaunchSequence, work: Elementwise, folding: Folding, count: int, *, is_first: bool
) -> tuple[Elementwise, Folding] | None:
    """Add one launch, and return what remains to be reduced, if anything does."""
    reducers, totals = folding.reducers, folding.totals
    space = _Space.of(work, folding, locates=is_first and not all(reducer.fold for reducer in reducers))
    least = _FOLDED_AT_ONCE if work.stores else _FOLDED_IN_A_LOOP
    tile = tile_for_reducing(space.shape, space.strides, space.axes, _room(work, reducers), least)
    grid = [max(cdiv(size, step), 1) for size, step in zip(space.shape, tile, strict=True)]
    looped = max(space.axes, key=grid.__getitem__)
    others = math.prod(grid) // grid[looped]
    trips = 1 if work.stores else max(cdiv(grid[looped], max(_ENOUGH_BLOCKS // others, 1)), _MIN_TRIPS)
    grid[looped] = cdiv(grid[looped], trips)
    shape = tuple(grid[axis] if axis in space.axes else size for axis, size in enumerate(space.shape))
    piece = tuple(1 if axis in space.axes else size for axis, size in enumerate(tile))

    is_last = all(grid[axis] == 1 for axis in space.axes)
    if is_last:
        outs = [Viewed(total, shape, steps, piece) for total, steps in zip(totals, space.totals, strict=True)]
    else:
        device = totals[0].example._geometry.device
        dense = [dense_like(device, dtype, shape, None) for reducer in reducers for dtype in reducer.partial_types]
        outs = [Viewed(sequence.allocated(each), shape, each.strides, piece) for each in dense]
    stores, inputs = _viewed(work, space.shape, space.strides, tile)
    repeats = tuple(tuple(step == 0 for step in x.strides) for x in inputs)
    fold = Fold(reducers, tile, space.axes, looped, repeats, is_first, is_last, folding.ending if is_last else None)
    numbers = [trips, float(count), *(space.shape[axis] for axis in space.axes), *space.weights]
    kinds = (*(kind for kind, _ in work.scalars), *map(type, numbers))
    chosen = spread(fold_tiles, work.name, len(stores) + len(outs), len(inputs), kinds)
    scalars = (*(scalar for _, scalar in work.scalars), *numbers)
    sequence.launch(chosen, *stores, *outs, *inputs, *scalars, work.function, work.constants, work.wiring, fold)
    if is_last:
        return None
    combining = Elementwise("combine", shape, (), [out.tensor for out in outs])
    if folding.ending:
        combining = combining._replace(scalars=work.scalars, function=work.function, constants=work.constants)
    return combining, folding._replace(axes=space.axes, strides=space.totals)


def _room(work: Elementwise, reducers: Sequence[Reducer]) -> int:
    """The elements of a tile. They are fewer if they are wide, or if many tiles are held at once."""
    widest = max(work.itemsize(), *(reducer.working.size for reducer in reducers), 4)
    crowding = next_power_of_2(cdiv(len(work.inputs) + len(reducers), 3))
    return max(_TILE_ELEMENTS // next_power_of_2(widest // 4) // crowding, _LEAST_TILE_ELEMENTS)


def _viewed(work: Elementwise, shape: Shape, strides: list[Shape], piece: Shape) -> tuple[list[Viewed], list[Viewed]]:
    """View the stores and the inputs. An axis that an input repeats along gets length 1, and is read once."""
    stores = [Viewed(y, shape, steps, piece) for y, steps in zip(work.stores, strides, strict=False)]
    inputs = [
        Viewed(x, tuple(size if step else min(size, 1) for size, step in zip(shape, steps, strict=True)), steps)
        for x, steps in zip(work.inputs, strides[len(stores) :], strict=True)
    ]
    return stores, inputs
