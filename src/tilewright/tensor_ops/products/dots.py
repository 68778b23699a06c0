"""Sums of products that are too thin for a GEMM's tiles: dot products, a matrix by a vector, many tiny matrices.

Memory limits these, so a tile follows the operands' strides along any number of axes, and nothing is copied.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.dtypes import DType, accumulator, complex128
from tilewright.language.arithmetic import where
from tilewright.language.functions import cdiv, next_power_of_2
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops.creation import arange, zeros
from tilewright.tensor_ops.products.factors import Allocate, Array, Launch, restrided, viewed
from tilewright.tensors.foreign import partition
from tilewright.tensors.geometry import Geometry, Shape, row_major_strides

_TILE_BYTES = 16 * 1024
_UNROLLED_TERMS = 16
_ENOUGH_BLOCKS = 1024
_MIN_TRIPS = 8  # for each block, before a sum is worth splitting
_RUN_COST, _LONG_RUN = 64, 512  # in bytes: what starting a contiguous run costs, and beyond which length none gains


class _Tiling(NamedTuple):
    """Axes are numbered as the result's are, which has those that are summed too."""

    sides: Shape
    summed: tuple[int, ...]  # the first of them counts the result's partial sums
    axes: tuple[tuple[int, ...], ...]  # that each operand has
    unrolled: Shape | None  # the lengths of the summed axes, if the loop over them is unrolled
    dtype: DType


@kernel
def _dots(out: Out, a: In, b: In, trips: int, TILING: Const) -> None:
    sides, summed, axes, unrolled, dtype = TILING
    counts = unrolled or [cdiv(a.shape[axes[0].index(axis)], sides[axis]) for axis in summed]

    def start(axis: int, trip: Any) -> Any:
        if axis not in summed:
            return out.offset[axis]
        place = summed.index(axis)
        number = trip // math.prod(counts[place + 1 :])
        return (number % counts[place] if place else number) * sides[axis]

    def factor(x: In, own: tuple[int, ...], trip: Any) -> Any:
        tile = x.load(tuple(start(axis, trip) for axis in own), tuple(sides[axis] for axis in own))
        return tile.reshape(tuple(side if axis in own else 1 for axis, side in enumerate(sides))).astype(dtype)

    def term(trip: Any) -> Any:
        return factor(a, axes[0], trip) if b is None else factor(a, axes[0], trip) * factor(b, axes[1], trip)

    total, part = zeros(sides, dtype), out.offset[summed[0]]
    if unrolled:
        total += sum([term(trip) for trip in range(math.prod(unrolled))])
    else:
        for trip in range(part * trips, min((part + 1) * trips, math.prod(counts))):
            total += term(trip)
    result = total.sum(summed, keepdims=True)
    if dtype is complex128:  # `out` is then `_as_real`, or each part would be stored on its own
        result = where(arange(2) == 0, result.real[..., None], result.imag[..., None])
    out.store(result.astype(out.dtype))


# `prepare_dots` shares out the sums, among more blocks than a split would.
_fetching_ahead, _loading_directly = _dots.using(split=1), _dots.using(split=1, stages=1, warps=8)


def prepare_dots(c: Geometry, *operands: Geometry) -> Launch:
    """`c` is the product of one operand or two, summed along their last axes: the one or more that `c` lacks."""
    if len(operands) == 1 and c.dtype.kind == "complex" and c.dtype is operands[0].dtype:
        return prepare_dots(*(_as_real(x, len(c.shape)) for x in (c, *operands)))
    kept, lengths, dtype = len(c.shape), operands[0].shape, accumulator(c.dtype)
    c = restrided(c, c.shape + (1,) * (len(lengths) - kept), c.strides + (0,) * (len(lengths) - kept))
    terms, repeats = math.prod(lengths[kept:]), any(0 in x.strides[:kept] for x in operands)
    is_unrolled = terms == 1 or (terms <= _UNROLLED_TERMS and repeats)
    free = kept if is_unrolled else len(lengths)
    sides = _choose_sides(c, operands, free, dtype)

    # Threads lie along a tile's last axes, so these should be the fastest in memory.
    largest = max([c, *operands] if is_unrolled else operands, key=lambda x: x.high - x.low)
    order = sorted(range(len(lengths)), key=lambda axis: -(abs(largest.strides[axis]) or math.inf))
    if growing := [axis for axis in order if axis < free and lengths[axis] > 1]:
        # The slowest axis takes whatever is left, so that small tensors do not each need a kernel of their own.
        sides[growing[0]] *= _TILE_BYTES // dtype.size // math.prod(sides)
    summed = tuple(place for place, axis in enumerate(order) if axis >= kept)
    axes = tuple(tuple(i for i, axis in enumerate(order) if axis >= kept or x.strides[axis]) for x in operands)
    views = [_with_axes(x, [order[i] for i in own]) for x, own in zip(operands, axes, strict=True)]
    unrolled = tuple(lengths[order[i]] for i in summed) if is_unrolled else None
    tiling = _Tiling(tuple(sides[axis] for axis in order), summed, axes, unrolled, dtype)
    piece = tuple(sides[axis] if axis < kept else 1 for axis in order)

    counts = [cdiv(length, side) for length, side in zip(lengths, sides, strict=True)]
    tiles, most_parts = math.prod(counts[kept:]), 1 if is_unrolled else cdiv(_ENOUGH_BLOCKS, math.prod(counts[:kept]))
    trips = max(cdiv(tiles, most_parts), _MIN_TRIPS)
    # A short loop gains more from many blocks at once, and a complex tile would be copied a part at a time.
    chosen = _loading_directly if tiles < _MIN_TRIPS or dtype.kind == "complex" else _fetching_ahead

    def writing(out: Geometry) -> Launch:
        out, cut = (_as_real(out, len(piece)), (*piece, 2)) if dtype is complex128 else (out, piece)

        def launch(c: Array, a: Array, b: Array, allocate: Allocate) -> None:
            right = None if b is None else viewed(b, views[1])
            chosen(partition(viewed(c, out), cut), viewed(a, views[0]), right, trips, tiling)

        return launch

    if trips >= tiles:
        return writing(_with_axes(c, order))
    c = _with_axes(c, [axis for axis in order if axis < kept])
    partials = partial_sums(c, cdiv(tiles, trips))
    shape, strides = list(partials.shape[1:]), list(partials.strides[1:])
    for place in summed:
        shape.insert(place, partials.shape[0] if place == summed[0] else 1)
        strides.insert(place, partials.strides[0])
    return in_parts(writing(restrided(partials, shape, strides)), c, partials)


def partial_sums(c: Geometry, parts: int) -> Geometry:
    """A temporary for so many partial sums of each element of `c`, along a new first axis."""
    shape = (parts, *c.shape)
    return restrided(c, shape, row_major_strides(shape), accumulator(c.dtype))


def in_parts(launch: Launch, c: Geometry, partials: Geometry) -> Launch:
    """Let `launch` write the `partial_sums` of `c`, and then add them up."""
    add_up = prepare_dots(c, _with_axes(partials, [*range(1, len(partials.shape)), 0]))

    def launch_both(c: Array, a: Array, b: Array, allocate: Allocate) -> None:
        sums = allocate(c, (partials.size,), partials.dtype)
        launch(sums, a, b, allocate)
        add_up(c, sums, None, allocate)

    return launch_both


def _as_real(x: Geometry, axis: int) -> Geometry:
    """With a new axis for the two parts, which then move in one vector."""
    shape, strides = list(x.shape), [2 * stride for stride in x.strides]
    shape.insert(axis, 2)
    strides.insert(axis, 1)
    return restrided(x, shape, strides, x.dtype.fields[0].dtype)


def _with_axes(x: Geometry, axes: Sequence[int]) -> Geometry:
    return restrided(x, (x.shape[axis] for axis in axes), (x.strides[axis] for axis in axes))


def _choose_sides(c: Geometry, operands: Sequence[Geometry], free: int, dtype: DType) -> list[int]:
    """Double one of the first `free` sides at a time: whichever then leaves the fewest bytes to move."""
    lengths = [next_power_of_2(length) for length in operands[0].shape]
    sides = [1] * len(lengths)

    def traffic(doubled: int) -> float:
        tile = [side << (axis == doubled) for axis, side in enumerate(sides)]
        tiles = math.prod(map(operator.floordiv, lengths, tile))
        pieces = math.prod(length // side for length, side, own in zip(lengths, tile, c.shape, strict=True) if own > 1)
        blocks = pieces if pieces >= min(_ENOUGH_BLOCKS, tiles // _MIN_TRIPS) else 4 * _ENOUGH_BLOCKS  # with partials
        return tiles * sum(_tile_cost(x, tile) for x in operands) + blocks * _tile_cost(c, tile)

    while math.prod(sides) * dtype.size < _TILE_BYTES:
        short = [axis for axis in reversed(range(free)) if sides[axis] < lengths[axis]]
        if not short:
            break
        sides[min(short, key=traffic)] *= 2
    return sides


def _tile_cost(x: Geometry, tile: Sequence[int]) -> float:
    axes = sorted(
        (abs(stride), min(side, length)) for stride, side, length in zip(x.strides, tile, x.shape, strict=True)
    )
    run = 1
    for stride, side in axes:
        if stride == run:
            run *= side
    nbytes = math.prod(side for stride, side in zip(x.strides, tile, strict=True) if stride) * x.dtype.size
    return nbytes * (1 + _RUN_COST / min(run * x.dtype.size, _LONG_RUN))
