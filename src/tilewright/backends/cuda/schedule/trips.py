"""A loop's trip, seen through the branches that may skip all of its products."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.ir.core import Op, Region, Value
from tilewright.ir.ops.control import Exit, For, If, escapes
from tilewright.ir.ops.scheduled import Product, WaitFull
from tilewright.ir.ops.tiles import Dot


class Guard(NamedTuple):
    """A branch that has all of a trip's products on one side, with the last operation of each side."""

    home: Region
    branch: If
    taken: Exit
    skipped: Exit

    @property
    def before(self) -> list[Op]:
        return self.home.ops[: self.home.ops.index(self.branch)]

    @property
    def is_negated(self) -> bool:
        return self.branch.then.ops[-1] is self.skipped


def guards_of(region: Region) -> tuple[list[Guard], Region]:
    """From the outermost, and the region that has the products: this one, or a side of the last guard."""
    found = [op for op in region.ops if _multiplies_or_waits(op)]
    if len(found) != 1 or not isinstance(branch := found[0], If):
        return [], region
    idle, busy = sorted(branch.regions, key=lambda side: any(map(_multiplies_or_waits, side.ops)))
    skipped, taken = idle.ops[-1], busy.ops[-1]
    if any(map(_multiplies_or_waits, idle.ops)) or not (isinstance(taken, Exit) and isinstance(skipped, Exit)):
        return [], region
    if escapes(branch):
        return [], region
    inner, run = guards_of(busy)
    return [Guard(region, branch, taken, skipped), *inner], run


def passed_on(loop: For, guards: list[Guard]) -> list[Value]:
    """What a trip that runs its products passes to the next. The trip must end with an exit to its loop."""
    passed = loop.body.ops[-1].operands
    for _, branch, taken, _ in guards:
        passed = [taken.values[branch.results.index(value)] if value.op is branch else value for value in passed]
    return passed


def skips_everything(loop: For, guards: list[Guard]) -> bool:
    """Whether a trip that skips its products does nothing else either, once it has decided to."""
    for depth, (home, branch, _, skipped) in enumerate(guards):
        idle = branch.then if guards[depth].is_negated else branch.otherwise
        if home.ops[-2] is not branch or len(idle.ops) > 1:
            return False
        for carried, value in zip(loop.carried, passed_on(loop, guards[:depth]), strict=True):
            if carried is not (skipped.values[branch.results.index(value)] if value.op is branch else value):
                return False
    return True


def _multiplies_or_waits(op: Op) -> bool:
    return any(isinstance(inner, Dot | Product | WaitFull) for inner in op.walk())
