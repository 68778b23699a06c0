"""Decides whether a loop's products may stay in flight from one trip into the next."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.backends.cuda.remarks import Refusal
from tilewright.backends.cuda.schedule.trips import Guard, guards_of
from tilewright.ir.core import Op, Region, Value
from tilewright.ir.ops.control import AnyLoop, Exit, For, escapes
from tilewright.ir.ops.scheduled import AsyncDot, Product, StageTile, SyncDot


class Overlap(NamedTuple):
    loop: For
    guards: list[Guard]  # from the outermost
    run: Region  # where the products are: the loop's body, or a side of the last guard
    totals: list[Value]  # the loop's results that they add to


def find_overlap(loop: AnyLoop, users: dict[Value, list[Op]]) -> Overlap | Refusal:
    if not isinstance(loop, For):
        return Refusal("it is a `while` loop")
    *body, last = loop.body.ops
    if not isinstance(last, Exit) or escapes(loop) or any(map(escapes, body)):
        return Refusal("a trip may end early")
    dots, (guards, run) = loop.body.find(Product), guards_of(loop.body)
    if any(dot not in run.ops for dot in dots):
        return Refusal(
            "a product is in an inner loop, or in a branch that lacks another of the trip's products or tiles"
        )
    if any(dot.mma.promoted for dot in dots):
        return Refusal("float8's partial sums are added up in float32")
    if any(isinstance(dot, SyncDot) for dot in dots):
        return Refusal("a product does not use wgmma")
    if any(not isinstance(x.op, StageTile) for dot in dots for x in dot.factors):
        return Refusal("threads load, convert or compute an operand, as for `astype`")
    chains = [_accumulation(old, new, guards, users) for old, new in zip(loop.carried, last.values, strict=True)]
    if sum(map(len, chains)) < len(dots):
        return Refusal("a trip does more with a result than add to it")
    return Overlap(loop, guards, run, [total for total, chain in zip(loop.results, chains, strict=True) if chain])


def _accumulation(carried: Value, passed: Value, guards: list[Guard], users: dict[Value, list[Op]]) -> list[AsyncDot]:
    """The products that make `passed` from `carried`, if nothing else uses any value on the way."""
    for _, branch, taken, skipped in guards:
        if passed.op is not branch or len(users[passed]) > 1:
            return []
        slot = branch.results.index(passed)
        if skipped.values[slot] is not carried:
            return []
        passed = taken.values[slot]
    chain: list[AsyncDot] = []
    while isinstance(dot := passed.op, AsyncDot) and len(users[passed]) == 1:
        chain.append(dot)
        passed = dot.accumulator
    is_whole = passed is carried and len(users[carried]) == 1 + len(guards)
    return chain if is_whole and len({dot.mma for dot in chain}) == 1 else []
