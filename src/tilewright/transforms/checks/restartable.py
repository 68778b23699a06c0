"""Finds the stretches of a thread kernel that a thread may abandon at any point, and then run again from the start.

Such a stretch tells no other thread anything, and reads nothing that it writes, except a local array that it first
clears. So the second run reads what the first did, and writes the same things in the same places.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from tilewright.ir.core import Effect, Op, Region
from tilewright.ir.ops.faults import Fallible, Faulted
from tilewright.ir.ops.memory import Allocate, Read, Write
from tilewright.ir.roots import Root

_MAX_OPS = 2000  # since a stretch is compiled twice
Memory = frozenset[Hashable]


class _Footprint(NamedTuple):
    read: Memory = frozenset()  # but for what was cleared before
    written: Memory = frozenset()
    cleared: Memory = frozenset()  # on every path
    size: int = 0
    shares: str = ""  # what of it other threads would notice twice, or wait for

    def then(self, later: _Footprint) -> _Footprint:
        return _Footprint(
            self.read | (later.read - self.cleared),
            self.written | later.written,
            self.cleared | later.cleared,
            self.size + later.size,
            self.shares or later.shares,
        )

    @property
    def obstacle(self) -> str:
        if self.shares:
            return f"has {self.shares}"
        if not self.read.isdisjoint(self.written):
            return "reads an array that it writes"
        return "is too long to compile twice" if self.size > _MAX_OPS else ""


def obstacle_in(loop: Op) -> str:
    """Say why a loop cannot be restarted."""
    return _footprint(loop).obstacle


def stretches(region: Region) -> Iterator[Sequence[Op]]:
    """The longest ones, at any depth, that end with a loop that has a check."""
    run: list[Op] = []
    total = _Footprint()
    for op in region.ops:
        own = _footprint(op)
        total = total.then(own)
        if not total.obstacle:
            run.append(op)
            continue
        yield from _trimmed(run)
        run, total = ([], _Footprint()) if own.obstacle else ([op], own)
        if not run:
            for inner in op.regions:
                yield from stretches(inner)
    yield from _trimmed(run)


def _trimmed(run: list[Op]) -> Iterator[Sequence[Op]]:
    ends = [at for at, op in enumerate(run) if any(x.is_loop and x.regions[0].find(Fallible) for x in op.walk())]
    if ends:
        yield run[: ends[-1] + 1]


def _shared_by(op: Op) -> str:
    if isinstance(op, Allocate):
        return "" if op.root.space == "local" else "a `tw.shared`"
    if isinstance(op, Read | Write):
        return "an atomic or unchecked access" if op.root.scope or (op.root.unchecked and op.root.writable) else ""
    if isinstance(op, Faulted):
        return "a `while` that several threads must leave together" if op.voters > 1 else ""
    is_private = isinstance(op, Fallible) or op.effects in (Effect.NONE, Effect.CONTROL)
    return "" if is_private else "an atomic, a group operation or a `print`"


def _footprint(op: Op) -> _Footprint:
    total = _Footprint(size=1, shares=_shared_by(op))
    if isinstance(op, Read | Write | Allocate):
        memory = frozenset([_identity(op.root)])
        if isinstance(op, Read):
            return total._replace(read=memory)
        return total._replace(written=memory, cleared=memory if isinstance(op, Allocate) else frozenset())
    for region in op.regions:
        inside = _Footprint()
        for inner in region.ops:
            inside = inside.then(_footprint(inner))
        total = total.then(inside._replace(cleared=frozenset()))
    return total


def _identity(root: Root) -> Hashable:
    """Shared arrays count as one, since scratch arrays overlap."""
    if root.array is None:
        return "tensor", root.name
    return "shared" if root.space == "shared" else root.array
