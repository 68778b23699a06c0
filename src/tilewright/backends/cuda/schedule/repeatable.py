"""What the code that fetches ahead repeats of a kernel, and who then reports the checks in it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from tilewright.backends.cuda.remarks import Refusal
from tilewright.ir.core import Op
from tilewright.ir.ops.faults import Check, Fallible, Faulted, Require
from tilewright.ir.ops.memory import Atomic, Gather, Load
from tilewright.ir.ops.tiles import Arange, Rearrangement
from tilewright.ir.ops.values import Asm, Pointwise
from tilewright.ir.program import Program, may_wait
from tilewright.ir.rewrite import needed

_IN_ANY_LAYOUT = (Arange, Pointwise, Rearrangement, Check, Load, Gather)


class Reporting(NamedTuple):
    """The sites that are reported as their tiles are fetched, and those of them that the computing code then skips."""

    ahead: frozenset[int] = frozenset()
    skipped: frozenset[int] = frozenset()


def why_not_repeatable(program: Program, read: Op, fetched: Collection[Op]) -> Refusal | None:
    """All that leads to a read must come out the same when it is computed again, earlier and in other threads."""
    ops = _leading_to(program, [read]) - {read}
    if not ops.isdisjoint(fetched) or not _can_repeat(program, [read]):
        return Refusal("whether or where it loads depends on what the block computes")
    if any(isinstance(op, Faulted) for op in ops):
        sites = program.body.find(Fallible)
        has_tiles = any(value.shape for site in sites for value in site.results)
        if has_tiles or not _can_repeat(program, sites) or any(map(may_wait, program.body.walk())):
            return Refusal("its `while` loop ends at a fault, which only the computing warps can see")
    return None


def choose_reporting(program: Program, reads: Collection[Op]) -> Reporting:
    """Checks of index tiles, or of indices that a loop reads, would stall the computing warps, so they move.

    An `assert` may be there to explain such a fault, so then it must be able to move with them.
    """
    if not reads:
        return Reporting()
    ops = _leading_to(program, reads)
    if any(isinstance(op, Faulted) for op in ops):
        return Reporting(ahead=program.checks)
    checks, looped = [op for op in ops if isinstance(op, Check)], program.body.looped()
    behind = _leading_to(program, checks)
    is_costly = any(op.result.shape for op in checks) or any(isinstance(op, Gather) for op in behind & looped)
    asserts = program.body.find(Require)
    if not is_costly or program.body.find(Faulted) or not _can_repeat(program, asserts):
        return Reporting()
    moved = frozenset(op.site for op in checks)
    return Reporting(moved | {op.site for op in asserts}, moved)


def _leading_to(program: Program, roots: Iterable[Op]) -> set[Op]:
    return needed(program.body, set(roots).__contains__)[0]


def _can_repeat(program: Program, roots: Collection[Op]) -> bool:
    """Tiles must be such that each thread can compute any of their elements by itself."""
    ops, values = needed(program.body, set(roots).__contains__)
    for op in ops:
        if isinstance(op, Atomic | Asm) or (isinstance(op, Load | Gather) and op.root.writable):
            return False
        if isinstance(op, _IN_ANY_LAYOUT) and not op.result.shape and any(value.shape for value in op.operands):
            return False
    return all(isinstance(value.op, _IN_ANY_LAYOUT) for value in values if value.shape)
