"""Reductions and scans over a group: within each thread, across a warp's lanes, then across warps. Order is kept."""

from __future__ import annotations

import functools
import math
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.errors import CompileError
from tilewright.ir.threads import BLOCK, WARP
from tilewright.language import arithmetic, conversions, functions, packing, trace
from tilewright.language.collective import Team, as_element, keeps_untyped
from tilewright.language.coop.items import Items, branch, choice, team_of
from tilewright.language.scratch import Scratch
from tilewright.language.tile import Tile
from tilewright.language.windows import View

_ROWS = {"sum": "add", "min": "minimum", "max": "maximum"}
_FEW_WARPS = 16  # each thread combines the totals of so many itself. More would take too many registers.


class _Operator:
    """Combines one call's values. A sum of narrow floats is kept in float32 until the end."""

    def __init__(self, op: Any, x: Any) -> None:
        self.is_items = isinstance(x, View)
        given = Items.of(x, "x").require_valid() if self.is_items else [as_element(x)]
        self.op = op
        self.dtype = given[0].dtype
        if isinstance(op, str):
            choice(op, tuple(_ROWS), "an operation; pass a function, or a name")
        if op == "sum" and _number_in(self.dtype) is dtypes.bool_:
            raise CompileError("a sum keeps its type, so it cannot count bools", "Convert them with .astype(tw.int32).")
        self.working = _widened(self.dtype) if op == "sum" else self.dtype
        self.values = [value.astype(self.working) for value in given]

    def __call__(self, a: Tile, b: Tile) -> Tile:
        if isinstance(self.op, str):
            return functions.elementwise(_ROWS[self.op], a, b)
        return self.convert(trace.current().call(self.op, a, b), "the combining function's result")

    def convert(self, x: Any, what: str) -> Tile:
        """Convert what the user gave to the working type."""
        if isinstance(x, tuple):
            return conversions.construct(self.working, *x)
        return conversions.to_stored(x, self.working, what)

    def identity(self) -> Tile:
        if not isinstance(self.op, str):
            raise CompileError("an exclusive scan with a function needs `initial`, which is its first result")
        if self.op == "sum":
            return conversions.astype(0, self.working)
        lowest, highest = _limits(_number_in(self.dtype))
        return conversions.astype(highest if self.op == "min" else lowest, self.working)


@keeps_untyped
def reduce(group: Any, x: Any, op: Any = "sum", *, storage: Any = None) -> Tile:
    """The group's values or items combined, in every member. `op` is "sum", "min", "max" or an associative function."""
    team = team_of(group, "reduce")
    combine = _Operator(op, x)
    lanes = team.warps if team.span == BLOCK else team
    is_ragged = team.span == BLOCK and team.size % WARP != 0
    total = _into_first_lane(lanes, combine, functools.reduce(combine, combine.values), team.rank, team.size, is_ragged)
    if team.span != BLOCK:
        total = team.shuffle(total, "index", 0) if team.size > 1 else total
    elif is_ragged or lanes.groups <= _FEW_WARPS:
        total = functools.reduce(combine, _from_each_warp(team, total, lanes.rank == 0, storage))
    else:
        total = _by_first_warp(team, combine, total, storage)
    return total.astype(combine.dtype)


def _by_first_warp(block: Team, combine: _Operator, total: Tile, storage: Any) -> Tile:
    """Give every thread the combination of what each warp's first lane holds."""
    warps, words = block.warps, packing.to_words(total)
    count, size = warps.groups, len(words)
    scratch = Scratch(block, (count + 1) * size, storage)
    scratch.write(warps.index * size, words, warps.rank == 0)
    block.sync()

    def combine_all() -> list[Tile]:
        part = packing.from_words(total.dtype, scratch.read(warps.rank * size, size, warps.rank < count))
        whole = _into_first_lane(warps, combine, part, warps.rank, count, count < WARP)
        scratch.write(count * size, packing.to_words(whole), warps.rank == 0)
        return []

    branch(warps.index == 0, combine_all, list)
    block.sync()
    return packing.from_words(total.dtype, scratch.read(count * size, size))


def _into_first_lane(lanes: Team, combine: _Operator, total: Tile, rank: Tile, count: int, is_ragged: bool) -> Tile:
    """Combine the lanes whose `rank` is below `count`."""
    for distance in _shuffle_distances(count):
        combined = combine(total, lanes.shuffle(total, "down", distance))
        total = arithmetic.where(rank + distance < count, combined, total) if is_ragged else combined
    return total


@keeps_untyped
def scan(
    group: Any, x: Any, op: Any = "sum", exclusive: bool = False, initial: Any = None, *, storage: Any = None
) -> Any:
    """Each value, or each blocked item, combined with `initial` and all before it. `exclusive` leaves its own out.

    `op` is as in `reduce`. A named one starts an exclusive scan at its identity, and a function needs `initial`.
    """
    team = team_of(group, "scan")
    combine = _Operator(op, x)
    exclusive = bool(exclusive)
    start = None
    if initial is not None:
        start = combine.convert(initial, "`initial`")
    elif exclusive:
        start = combine.identity()
    own = [combine.values[0]]
    for value in combine.values[1:]:
        own.append(combine(own[-1], value))
    before = _earlier_threads(team, combine, own[-1], storage)
    preceded = team.rank > 0
    if start is not None:
        before = arithmetic.where(preceded, combine(start, before), start)
        if exclusive:
            results = [before, *(combine(before, value) for value in own[:-1])]
        else:
            results = [combine(before, value) for value in own]
    else:
        results = [arithmetic.where(preceded, combine(before, value), value) for value in own]
    results = [result.astype(combine.dtype) for result in results]
    return Items(results).as_array() if combine.is_items else results[0]


def _earlier_threads(team: Team, combine: _Operator, total: Tile, storage: Any) -> Tile:
    """Combine the totals of all lower ranks. What rank 0 gets has no meaning."""
    lanes = team.warps if team.span == BLOCK else team
    for distance in _shuffle_distances(team.size):
        total = arithmetic.where(lanes.rank >= distance, combine(lanes.shuffle(total, "up", distance), total), total)
    before = lanes.shuffle(total, "up", 1) if team.size > 1 else total
    if team.size <= WARP:
        return before
    running, *later = _from_each_warp(team, total, (lanes.rank == WARP - 1) | (team.rank == team.size - 1), storage)
    earlier_warps = running
    for number, part in enumerate(later[:-1], 2):
        running = combine(running, part)
        earlier_warps = arithmetic.where(lanes.index == number, running, earlier_warps)
    with_warps = arithmetic.where(lanes.rank > 0, combine(earlier_warps, before), earlier_warps)
    return arithmetic.where(lanes.index > 0, with_warps, before)


def _from_each_warp(block: Team, value: Tile, is_writer: Tile, storage: Any) -> list[Tile]:
    """Give every thread the value of each warp's one writer."""
    words = packing.to_words(value)
    warps = block.warps
    scratch = Scratch(block, warps.groups * len(words), storage)
    scratch.write(warps.index * len(words), words, is_writer)
    block.sync()
    everything = scratch.read(0, warps.groups * len(words))
    return [packing.from_words(value.dtype, everything[i * len(words) :]) for i in range(warps.groups)]


def _shuffle_distances(count: int) -> list[int]:
    return [distance for distance in (1, 2, 4, 8, 16) if distance < count]


def _number_in(dtype: DType) -> DType:
    return dtype.fields[0].dtype if dtype.kind == "vector" else dtype


def _widened(dtype: DType) -> DType:
    number = dtypes.widened(_number_in(dtype))
    return dtypes.composites.vector(number, dtype.count) if dtype.kind == "vector" else number


def _limits(dtype: DType) -> tuple[Any, Any]:
    if not dtype.is_real:
        raise TypeError(f"{dtype} has no order")
    return (-math.inf, math.inf) if dtype.is_float else dtype.limits
