"""Reductions of tensors along any axes.

Each pass reduces one run of axes that the strides let merge. When there are few results and long rows, a pass leaves
several partial results for each, so that the whole GPU has work, and a further pass combines those.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.axes import axis_number
from tilewright.dtypes import DType, int64
from tilewright.language import reductions as on_tiles
from tilewright.language.functions import cdiv, maximum, minimum, next_power_of_2
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops.arrangement import merged_axes
from tilewright.tensor_ops.creation import arange, full
from tilewright.tensors.geometry import Shape, integers, row_major_strides
from tilewright.tensors.tensor import Tensor, allocate

_TILE_ELEMENTS = 4096
_ENOUGH_BLOCKS = 2048
_MIN_TRIPS = 8  # for each block, before a row is worth splitting


class _Rule(NamedTuple):
    combine: Callable[[Any, Any], Any]
    fold: Callable[..., Any]
    identity: Any  # or None for an end of the type's range


_RULES = {
    "sum": _Rule(operator.add, on_tiles.sum, 0),
    "mean": _Rule(operator.add, on_tiles.sum, 0),
    "prod": _Rule(operator.mul, on_tiles.prod, 1),
    "any": _Rule(operator.or_, on_tiles.any, 0),
    "all": _Rule(operator.and_, on_tiles.all, 1),
    "min": _Rule(minimum, on_tiles.min, None),
    "max": _Rule(maximum, on_tiles.max, None),
}


@kernel
def _fold(out: Out, x: In, trips: int, divisor: float, LENGTH: Const, RULE: Const, WORKING: Const, MEAN: Const) -> None:
    *rows, part = out.offset
    shape = (*out.shape[:-1], LENGTH)
    total = full(shape, RULE.identity, WORKING)
    for trip in range(part * trips, min((part + 1) * trips, cdiv(x.shape[-1], LENGTH))):
        total = RULE.combine(total, x.load((*rows, trip * LENGTH), shape, fill=RULE.identity).astype(WORKING))
    result = RULE.fold(total, -1, keepdims=True)
    out.store((result / divisor if MEAN else result).astype(out.dtype))


_fold_unsplit = _fold.using(split=1)  # each pass has already shared out the rows


@kernel
def _locate(best: Out, at: Out, x: In, places: In, trips: int, LENGTH: Const, BETTER: Const, WORST: Const) -> None:
    """Find each row's extreme and its position. `places` has the positions that an earlier pass found, if any."""

    def first(a: Any, b: Any) -> Any:
        return on_tiles.first_extreme(BETTER, a, b)

    *rows, part = best.offset
    shape = (*best.shape[:-1], LENGTH)
    nowhere = 2**63 - 1
    found = full(shape, WORST, x.dtype), full(shape, nowhere, int64)
    for trip in range(part * trips, min((part + 1) * trips, cdiv(x.shape[-1], LENGTH))):
        offset = (*rows, trip * LENGTH)
        where_from = offset[-1] + arange(LENGTH) if places is None else places.load(offset, shape, fill=nowhere)
        found = first(found, (x.load(offset, shape, fill=WORST), where_from))
    value, place = on_tiles.reduce(first, found, -1, keepdims=True)
    best.store(value)
    at.store(place)


class _Pass(NamedTuple):
    """How to reduce the last axis of a tensor."""

    piece: Shape
    length: int  # of a tile, along the reduced axis
    trips: int  # the tiles that one block reduces
    shape: Shape  # of the result, whose last axis has the partial results

    @staticmethod
    def over(x: Tensor) -> _Pass:
        *rows, count = x.shape
        room = _TILE_ELEMENTS // max(x.dtype.size // 4, 1)
        piece = [1] * x.ndim
        # Fill the tile from the axis that is fastest in memory, but keep up to 16 elements for the reduced axis.
        for axis in sorted(range(x.ndim), key=lambda a: (x.shape[a] == 1, abs(x.strides[a]))):
            share = room
            if axis != len(rows) and piece[-1] == 1:
                share = max(room // min(next_power_of_2(count), 16), 1)
            wanted = max(next_power_of_2(x.shape[axis]), 32) if x.shape[axis] > 1 else 1
            piece[axis] = min(wanted, share)
            room //= piece[axis]
        blocks = math.prod(cdiv(size, step) for size, step in zip(rows, piece, strict=False))
        tiles = max(cdiv(count, piece[-1]), 1)
        trips = max(cdiv(tiles, max(_ENOUGH_BLOCKS // blocks, 1)), _MIN_TRIPS)
        return _Pass((*piece[:-1], 1), piece[-1], trips, (*rows, cdiv(tiles, trips)))


def reduce(name: str, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    dtypes.require_numeric(x.dtype)
    locating = name.startswith("arg")
    if locating and isinstance(axis, tuple | list):
        raise TypeError(f"{name} takes one axis or None, not {axis}")
    axes = sorted(range(x.ndim) if axis is None else (axis_number(a, x.ndim) for a in integers(axis, "an axis")))
    if len(set(axes)) != len(axes):
        raise ValueError(f"{axis} names an axis twice")
    kept = [a for a in range(x.ndim) if a not in axes]
    count = math.prod(x.shape[a] for a in axes)
    if name.endswith(("min", "max")):
        if x.dtype.kind == "complex":
            raise TypeError(f"{name} needs an order, and complex numbers have none")
        if count == 0:
            raise ValueError(f"{name} of no elements has no value")
    shape = tuple(1 if a in axes else size for a, size in enumerate(x.shape) if keepdims or a in kept)
    working, final = _types(name, x.dtype)
    if 0 in shape:
        return allocate(shape, final, x._geometry.device)

    rows, row_steps = _merged_in_order([(x.shape[a], x.strides[a]) for a in kept])
    if locating:  # positions count in row-major order, so these axes cannot be reordered
        x = x.reshape(-1) if len(axes) != 1 else x._borrow((*rows, count), (*row_steps, x.strides[axes[0]]))
        result = _position(name, x)
    else:
        sizes, (steps,) = merged_axes(tuple(x.shape[a] for a in axes), [tuple(x.strides[a] for a in axes)])
        if not count:
            sizes, steps = (0,), (1,)
        result = _total(name, x._borrow((*rows, *sizes), (*row_steps, *steps)), len(sizes), working, final, count)
    return result._view(shape, row_major_strides(shape))


def _total(name: str, x: Tensor, axes: int, working: DType, final: DType, count: int) -> Tensor:
    """Reduce the last `axes` axes."""
    rule = _RULES[name]
    if rule.identity is None:
        rule = rule._replace(identity=_extreme(x.dtype, low=name == "max"))
    while True:
        step = _Pass.over(x)
        is_axis_done = step.shape[-1] == 1
        if is_axis_done:
            axes -= 1
        out = allocate(step.shape, working if axes else final, x._geometry.device)
        is_mean = name == "mean" and not axes
        _fold_unsplit(out.partition(step.piece), x, step.trips, count, step.length, rule, working, is_mean)
        if not axes:
            return out
        x = out.reshape(step.shape[:-1]) if is_axis_done else out


def _position(name: str, x: Tensor) -> Tensor:
    better = operator.gt if name == "argmax" else operator.lt
    worst = _extreme(x.dtype, low=name == "argmax")
    places = None
    while places is None or x.shape[-1] > 1:
        step = _Pass.over(x)
        best, at = (allocate(step.shape, dtype, x._geometry.device) for dtype in (x.dtype, int64))
        _locate(best.partition(step.piece), at.partition(step.piece), x, places, step.trips, step.length, better, worst)
        x, places = best, at
    return places


def _types(name: str, dtype: DType) -> tuple[DType, DType]:
    """Return the type to accumulate in, and the result's."""
    inexact = dtype.is_float or dtype.kind == "complex"
    if name in ("any", "all"):
        return dtypes.bool_, dtypes.bool_
    if name in ("min", "max"):
        return dtypes.widened(dtype), dtype
    if name == "mean" and not inexact:
        return dtypes.float64, dtypes.float32
    if name.startswith("arg"):
        return dtype, int64
    return dtypes.accumulator(dtype), dtype if inexact else dtypes.accumulator(dtype)


def _extreme(dtype: DType, *, low: bool) -> Any:
    """Return the least or greatest value of `dtype`, converted to it because float8_e4m3fn has no infinity."""
    least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return dtype(least if low else greatest)


def _merged_in_order(axes: list[tuple[int, int]]) -> tuple[Shape, Shape]:
    """Merge neighbouring axes, each a size and a stride, without reordering them."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return tuple(size for size, _ in merged), tuple(stride for _, stride in merged)
