"""Plans the contraction of two operands: which labels become the axes of a GEMM, and whether a copy pays.

One run of labels is M, one is N, and one or two are K. All other labels of the result are the batch, along which an
operand that lacks them repeats. Costs are in bytes of memory traffic that take as long on an H100.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.dtypes import DType, accumulator
from tilewright.language.functions import cdiv
from tilewright.tensor_ops.products.dots import prepare_dots
from tilewright.tensor_ops.products.factors import Allocate, Array, Factor, Label, Launch, Run, Space
from tilewright.tensor_ops.products.gemm_tiles import least_side
from tilewright.tensor_ops.products.gemm_variants import prepare_products
from tilewright.tensors.geometry import Geometry

_MIN_SIDE, _MAX_SIDE, _MAX_DEPTH = 16, 128, 32  # of a GEMM's tiles
_SMALL_VOLUME = 1 << 20  # multiply-adds, below which the GEMM serves all shapes, since it has fewer variants
_SECTOR_BYTES, _SHORT_ROW_BYTES = 32, 256
_LAUNCH, _COPIED_BYTE, _CACHED_BYTE = 1e7, 2.5, 0.4
_MULTIPLY_ADD, _ON_TENSOR_CORES = 0.1, 0.006
_SLOW_OPERAND = 2  # how much longer a product takes if an operand's elements lie apart, or are not both complex
_MEMORY_TAKEN = 1.08  # a copy must gain this much besides its own time
_DISORDER = 1.03  # what is given for a result whose last axis is its fastest


class Pair(NamedTuple):
    """No label has a length under 2."""

    a: Factor
    b: Factor
    space: Space
    kept: tuple[Label, ...]  # the result lies in this order where that costs nothing
    summed: tuple[Label, ...]
    dtype: DType  # that the operands promote to
    is_row_major: bool = False  # whether it must lie so
    may_copy: tuple[bool, bool] = (True, True)

    def own(self, x: Factor, other: Factor) -> list[Label]:
        """The result's labels along which only `x` changes."""
        return [label for label in self.kept if x.stride((label,)) and not other.stride((label,))]

    def runs(self, labels: Sequence[Label], a: Factor, b: Factor) -> list[Run]:
        """Merge some of the result's labels, and keep the runs in its order."""
        fixed = [self.space.dense(self.dtype, self.kept)] if self.is_row_major else []
        return sorted(self.space.runs(labels, *fixed, a, b), key=self.place)

    def place(self, run: Run) -> int:
        return max(map(self.kept.index, run), default=-1)

    def result(self, runs: Sequence[Run], dtype: DType) -> Factor:
        labels = self.kept if self.is_row_major else [*itertools.chain(*runs)]
        return self.space.dense(dtype, labels)


class Step(NamedTuple):
    """A planned contraction of two operands, or of one and None."""

    result: Factor
    size: int
    launch: Launch
    copies: tuple[Step | None, Step | None] = (None, None)  # that come first, for each operand
    is_swapped: bool = False

    def run(self, allocate: Allocate, a: Array, b: Array = None) -> Array:
        """Give the result's memory, as a vector of the library of `a`."""
        c, (of_a, of_b) = allocate(a, (self.size,), self.result.dtype), self.copies
        a, b = of_a.run(allocate, a) if of_a else a, of_b.run(allocate, b) if of_b else b
        self.launch(c, b if self.is_swapped else a, a if self.is_swapped else b, allocate)
        return c


class _Arrangement(NamedTuple):
    left: Factor
    right: Factor
    m: Run
    n: Run
    k: Run
    is_swapped: bool


def product_type(dtype: DType) -> DType:
    """Floats keep their type, and bools and narrow integers give int32."""
    return dtype if dtype.is_float else accumulator(dtype)


def plan_pair(pair: Pair, parts: int | None = None) -> Step:
    """See `prepare_gemm` for `parts`."""
    if parts is None and _is_thin(pair):
        return plan_dots(pair, product_type(pair.dtype))
    _, chosen = min(_timed_arrangements(pair), key=lambda timed: timed[0])
    left, right, m, n, k, is_swapped = chosen
    space = pair.space
    batch = pair.runs([label for label in pair.kept if label not in m + n], left, right)
    outer = space.runs([label for label in pair.summed if label not in k], left, right)
    # M goes among the batch if that puts the result in order, unless its rows are short and should follow each other.
    rows = sorted([*batch, m], key=pair.place)
    if tuple(itertools.chain(*rows, n)) != pair.kept or space.length(n) * pair.dtype.size < _SHORT_ROW_BYTES:
        rows = [*batch, m]
    result = pair.result([*rows, n], product_type(pair.dtype))

    def operand(x: Factor, *matrix: Run) -> Geometry:
        return space.view(x, [*(run if x.stride(run) else () for run in batch), *outer, *matrix])

    views = space.view(result, [*batch, m, n]), operand(left, m, k), operand(right, k, n)
    a, b = (right, left) if is_swapped else (left, right)
    copies = None if a is pair.a else plan_sum(space, pair.a, a), None if b is pair.b else plan_sum(space, pair.b, b)
    return Step(result, space.length(pair.kept), prepare_products(*views, pair.dtype, parts), copies, is_swapped)


def _uses_tensor_cores(dtype: DType) -> bool:
    return dtype.size == 1 or (dtype.size == 2 and dtype.is_float)


def _is_thin(pair: Pair) -> bool:
    """Whether most of a GEMM's multiply-adds would go into padding."""
    a, b, length = pair.a, pair.b, pair.space.length
    sides = [length(labels) for labels in (pair.own(a, b), pair.own(b, a), pair.summed)]
    waste = math.prod(max(_MIN_SIDE / side, 1) for side in sides)
    most = 2 * _MIN_SIDE if _uses_tensor_cores(pair.dtype) and pair.summed else 4
    return waste >= most and waste * length(pair.kept + pair.summed) >= _SMALL_VOLUME


def plan_dots(pair: Pair, dtype: DType) -> Step:
    """Plan it with no GEMM, and a result of `dtype`."""
    space, a, b = pair.space, pair.a, pair.b
    kept, summed = pair.runs(pair.kept, a, b), space.runs(pair.summed, a, b) or [()]
    result = pair.result(kept, dtype)
    launch = prepare_dots(space.view(result, kept), space.view(a, kept + summed), space.view(b, kept + summed))
    return Step(result, space.length(pair.kept), launch)


def plan_sum(space: Space, x: Factor, result: Factor, summed: Sequence[Label] = ()) -> Step:
    """Plan a sum of one operand, which over no labels is a copy."""
    kept = space.runs(result.strides, result, x)
    launch = prepare_dots(space.view(result, kept), space.view(x, kept + (space.runs(summed, x) or [()])))
    return Step(result, space.length(result.strides), launch)


def _timed_arrangements(pair: Pair) -> Iterator[tuple[float, _Arrangement]]:
    space = pair.space
    for copies_a, copies_b in itertools.product(*((False, True)[: 1 + may] for may in pair.may_copy)):
        # K keeps the order that it has in the operand that stays, or else in the larger one.
        _, _, leader = max((not copies_a, space.nbytes(pair.a), 0), (not copies_b, space.nbytes(pair.b), 1))
        summed = (pair.a, pair.b)[leader].slowest_first(pair.summed)
        a = _regrouped(pair, pair.a, pair.b, summed) if copies_a else pair.a
        b = _regrouped(pair, pair.b, pair.a, summed) if copies_b else pair.b
        copying = sum(_LAUNCH + _COPIED_BYTE * space.nbytes(x) for x, does in ((a, copies_a), (b, copies_b)) if does)
        for arrangement in _arrangements(pair, a, b):
            yield copying + _cost(pair, arrangement) * _MEMORY_TAKEN ** (copies_a + copies_b), arrangement


def _regrouped(pair: Pair, x: Factor, other: Factor, summed: list[Label]) -> Factor:
    """A copy of `x` that is a batch of matrices. Its fastest label stays in the last axis, so as to copy in runs."""
    own = pair.own(x, other) if pair.is_row_major else x.slowest_first(pair.own(x, other))
    batch = [label for label in pair.kept if x.stride((label,)) and label not in own]
    fastest = x.slowest_first([*summed, *own])[-1:]
    labels = [*batch, *summed, *own] if fastest and fastest[0] in own else [*batch, *own, *summed]
    return pair.space.dense(pair.dtype if pair.dtype.kind == "complex" else x.dtype, labels)


def _arrangements(pair: Pair, a: Factor, b: Factor) -> Iterator[_Arrangement]:
    depths = pair.space.runs(pair.summed, a, b) or [()]
    if len(depths) > 2:
        return
    of_a, of_b = (pair.runs(pair.own(x, other), a, b) or [()] for x, other in ((a, b), (b, a)))
    for m, n, k in itertools.product(of_a, of_b, depths):
        yield _Arrangement(a, b, m, n, k, is_swapped=False)
        yield _Arrangement(b, a, n, m, k, is_swapped=True)


def _tile_side(length: int) -> int:
    sides = least_side(length, _MAX_SIDE), least_side(length, _MAX_SIDE // 2)
    return min(sides, key=lambda side: cdiv(length, side) * (side + _MIN_SIDE))


def _cost(pair: Pair, arrangement: _Arrangement) -> float:
    left, right, rows, columns, depth, _ = arrangement
    space, dtype = pair.space, pair.dtype
    is_in_order = pair.place(columns) == len(pair.kept) - 1
    if pair.is_row_major and columns and not is_in_order:
        return math.inf
    parts = 2 if dtype.kind == "complex" else 1
    m, n, k = parts * space.length(rows), parts * space.length(columns), space.length(depth)
    tile_m, tile_n, tile_k = _tile_side(m), _tile_side(n), least_side(k, _MAX_DEPTH)
    pieces = space.length(pair.kept) // space.length(rows + columns) * cdiv(m, tile_m) * cdiv(n, tile_n)
    steps = space.length(pair.summed) // k * cdiv(k, tile_k) * tile_k

    # A small tile reuses less of what it reads, and each piece takes a while to start and to store.
    each = _ON_TENSOR_CORES if _uses_tensor_cores(dtype) else _MULTIPLY_ADD
    multiplying = each * (tile_m * tile_n + _MIN_SIDE * (tile_m + tile_n)) * (steps + _MIN_SIDE)
    reading = 0.0
    for x, side, tile in ((left, rows, min(m, tile_m)), (right, columns, min(n, tile_n))):
        run = max((space.length(axis) for axis in (side, depth) if x.stride(axis) == 1), default=1)
        reading += _CACHED_BYTE * tile / parts * steps * max(x.dtype.size, _SECTOR_BYTES / run)
        if run == 1 or (parts == 2 and x.dtype is not dtype):
            multiplying *= _SLOW_OPERAND
    writing = space.length(pair.kept) * max(dtype.size, _SECTOR_BYTES / space.length(columns))
    return (pieces * (multiplying + reading) + writing) * (1 if is_in_order else _DISORDER)
