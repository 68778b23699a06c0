"""What the code that fetches ahead repeats of a kernel, and who then reports the checks in it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tilewright.backends.cuda.remarks import Refusal
from tilewright.ir.core import REGION_PARAMETER, Op
from tilewright.ir.ops.control import Exit, For, escapes
from tilewright.ir.ops.faults import Check, Fallible, Faulted, Require
from tilewright.ir.ops.memory import Atomic, Gather, Load
from tilewright.ir.ops.tiles import Arange, Dot, Rearrangement
from tilewright.ir.ops.values import Asm, Pointwise
from tilewright.ir.program import Program, may_wait
from tilewright.ir.rewrite import downstream, needed, upstream

_IN_ANY_LAYOUT = (Arange, Pointwise, Rearrangement, Check, Load, Gather)


class Reporting(NamedTuple):
    """The sites that are reported as their tiles are fetched, and those of them that the computing code then skips."""

    ahead: frozenset[int] = frozenset()
    moved: frozenset[int] = frozenset()


def why_not_repeatable(program: Program, read: Op, fetched: Collection[Op]) -> Refusal | None:
    """All that leads to a read must come out the same when it is computed again, earlier and in other threads."""
    ops, values = needed(program.body, {read}.__contains__)
    is_computed = any(isinstance(op, Dot) for op in ops)
    if not is_computed and any(value.shape and value.op is REGION_PARAMETER for value in values):
        return Refusal("its place depends on a tile that a loop carries; for indices, carry a scalar and add a range")
    if not (ops - {read}).isdisjoint(fetched) or not can_repeat(program, [read]):
        return Refusal("whether or where it loads depends on what the block computes")
    return None


def ends_at_fault(program: Program, reads: Iterable[Op]) -> bool:
    """Whether a `while` loop that gives up after a fault decides if any of these reads runs."""
    return any(isinstance(op, Faulted) for op in _leading_to(program, reads))


def why_not_in_producer(program: Program, read: Op) -> Refusal | None:
    """A producer leaves a `while` loop when the consumer does, and so must know of every fault that that knows of."""
    if ends_at_fault(program, [read]):
        sites = program.body.find(Fallible)
        has_tiles = any(value.shape for site in sites for value in site.results)
        if has_tiles or not can_repeat(program, sites) or any(map(may_wait, program.body.walk())):
            return Refusal("a `while` ends at a fault, and the producer cannot repeat every check; use a `for`")
    return None


def why_not_trips_ahead(read: Op, loops: Sequence[Op]) -> Refusal | None:
    """With no producer, a trip starts a later one's read, so that must follow from the later trip's number alone."""
    loop = loops[-1] if loops else None
    if not isinstance(loop, For):
        return Refusal("with no producer warps, a load must be in a `for`, or in a `while` that only counts")
    *body, last = loop.body.ops
    if read not in body:
        return Refusal("with no producer warps, a load must not be in a branch")
    if not isinstance(last, Exit) or escapes(loop) or any(map(escapes, body)):
        return Refusal("with no producer warps, no trip of the loop may end early")
    behind = upstream(loop.body, read.operands) | {read}
    if any(op.regions for op in behind) or behind & downstream(loop.body, loop.carried):
        return Refusal("with no producer warps, where it loads must follow from the trip's number, with no branch")
    return None


def choose_reporting(program: Program, reads: Collection[Op], has_producer: bool) -> Reporting:
    """Checks of index tiles, or of indices that a loop reads, would stall the computing warps, so they move.

    An `assert` may be there to explain such a fault, so then it must be able to move with them.
    """
    if not reads:
        return Reporting()
    if has_producer and ends_at_fault(program, reads):
        return Reporting(ahead=program.checks)
    checks, looped = [op for op in _leading_to(program, reads) if isinstance(op, Check)], program.body.looped()
    behind = _leading_to(program, checks)
    is_costly = any(op.result.shape for op in checks) or any(isinstance(op, Gather) for op in behind & looped)
    asserts = program.body.find(Require)
    asserts_follow = can_repeat(program, asserts) if has_producer else looped.isdisjoint(asserts)
    if not is_costly or program.body.find(Faulted) or not asserts_follow:
        return Reporting()
    moved = frozenset(op.site for op in checks)
    with_asserts = {op.site for op in _leading_to(program, asserts) if isinstance(op, Fallible)}
    return Reporting(moved | with_asserts, moved)


def _leading_to(program: Program, roots: Iterable[Op]) -> set[Op]:
    return needed(program.body, set(roots).__contains__)[0]


def can_repeat(program: Program, roots: Collection[Op]) -> bool:
    """Tiles must be such that each thread can compute any of their elements by itself."""
    ops, values = needed(program.body, set(roots).__contains__)
    for op in ops:
        if isinstance(op, Atomic | Asm) or (isinstance(op, Load | Gather) and op.root.writable):
            return False
        if isinstance(op, _IN_ANY_LAYOUT) and not op.result.shape and any(value.shape for value in op.operands):
            return False
    return all(isinstance(value.op, _IN_ANY_LAYOUT) for value in values if value.shape)
