"""Reductions and scans over a group: within each thread, across a warp's lanes, then across warps. Order is kept."""

from __future__ import annotations

import functools
import math
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.errors import CompileError
from tilewright.ir.threads import BLOCK, WARP
from tilewright.language import arithmetic, collective, composite, operands, trace
from tilewright.language.collective import Team, as_element, keeps_untyped
from tilewright.language.coop.items import Items, choice, team_of
from tilewright.language.scratch import Scratch
from tilewright.language.tile import Tile
from tilewright.language.windows import View

_ROWS = {"sum": "add", "min": "minimum", "max": "maximum"}


class _Operator:
    """The combining of one call's values. A sum of narrow floats is kept in float32 until the end."""

    def __init__(self, op: Any, x: Any) -> None:
        self.is_items = isinstance(x, View)
        given = Items.of(x, "x").require_valid() if self.is_items else [as_element(x)]
        self.op, self.dtype = op, given[0].dtype
        if isinstance(op, str):
            choice(op, tuple(_ROWS), "an operation; pass a function, or a name")
        if op == "sum" and self.dtype is dtypes.bool_:
            raise CompileError("a sum keeps its type, so it cannot count bools", "Convert them with .astype(tw.int32).")
        self.working = dtypes.widened(self.dtype) if op == "sum" else self.dtype
        self.values = [value.astype(self.working) for value in given]

    def __call__(self, a: Tile, b: Tile) -> Tile:
        if isinstance(self.op, str):
            return arithmetic.elementwise(_ROWS[self.op], a, b)
        return self.admit(trace.current().call(self.op, a, b), "the combining function's result")

    def admit(self, x: Any, what: str) -> Tile:
        return (
            composite.construct(self.working, *x) if isinstance(x, tuple) else operands.to_stored(x, self.working, what)
        )

    def identity(self) -> Tile:
        if not isinstance(self.op, str):
            raise CompileError("an exclusive scan with a function needs `initial`, which is its first result")
        return arithmetic.astype(0 if self.op == "sum" else _limits(self.dtype)[self.op == "min"], self.working)


@keeps_untyped
def reduce(group: Any, x: Any, op: Any = "sum", *, storage: Any = None) -> Tile:
    """The group's values or items combined, in every member. `op` is "sum", "min", "max" or an associative function."""
    team, combine = team_of(group, "reduce"), _Operator(op, x)
    lanes = team.warps if team.span == BLOCK else team
    total, distance = functools.reduce(combine, combine.values), 1
    while distance < min(team.size, WARP):
        combined = combine(total, lanes.shuffle(total, "down", distance))
        is_ragged = team.span == BLOCK and team.size % WARP
        total = arithmetic.where(team.rank + distance < team.size, combined, total) if is_ragged else combined
        distance *= 2
    if team.span == BLOCK:
        total = functools.reduce(combine, _from_each_warp(team, total, lanes.rank == 0, storage))
    elif team.size > 1:
        total = team.shuffle(total, "index", 0)
    return total.astype(combine.dtype)


@keeps_untyped
def scan(
    group: Any, x: Any, op: Any = "sum", exclusive: bool = False, initial: Any = None, *, storage: Any = None
) -> Any:
    """Each value, or each blocked item, combined with `initial` and all before it. `exclusive` leaves its own out.

    `op` is as in `reduce`. A named one starts an exclusive scan at its identity, and a function needs `initial`.
    """
    team, combine, exclusive = team_of(group, "scan"), _Operator(op, x), bool(exclusive)
    start = combine.admit(initial, "`initial`") if initial is not None else combine.identity() if exclusive else None
    own = [combine.values[0]]
    for value in combine.values[1:]:
        own.append(combine(own[-1], value))
    before, preceded = _earlier_threads(team, combine, own[-1], storage), team.rank > 0
    if start is not None:
        before = arithmetic.where(preceded, combine(start, before), start)
        results = [before, *(combine(before, value) for value in own[: len(own) - exclusive])][-len(own) :]
    else:
        results = [arithmetic.where(preceded, combine(before, value), value) for value in own]
    results = [result.astype(combine.dtype) for result in results]
    return Items(results).as_array() if combine.is_items else results[0]


def _earlier_threads(team: Team, combine: _Operator, total: Tile, storage: Any) -> Tile:
    """The totals of all lower ranks, combined. Rank 0 gets something of no meaning."""
    lanes, distance = team.warps if team.span == BLOCK else team, 1
    while distance < min(team.size, WARP):
        total = arithmetic.where(lanes.rank >= distance, combine(lanes.shuffle(total, "up", distance), total), total)
        distance *= 2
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


def _from_each_warp(block: Team, value: Tile, speaks: Tile, storage: Any) -> list[Tile]:
    """The value of the one thread in each warp that `speaks`."""
    words, warps = collective.to_words(value), block.warps
    scratch = Scratch(block, warps.groups * len(words), storage)
    scratch.write(warps.index * len(words), words, speaks)
    block.sync()
    everything = scratch.read(0, warps.groups * len(words))
    return [collective.from_words(value.dtype, everything[i * len(words) :]) for i in range(warps.groups)]


def _limits(dtype: DType) -> tuple[Any, Any]:
    if not dtype.is_real:
        raise TypeError(f"{dtype} has no order")
    return (-math.inf, math.inf) if dtype.is_float else dtype.limits
