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
    is_private: bool = True

    def then(self, later: _Footprint) -> _Footprint:
        return _Footprint(
            self.read | (later.read - self.cleared),
            self.written | later.written,
            self.cleared | later.cleared,
            self.size + later.size,
            self.is_private and later.is_private,
        )

    @property
    def is_restartable(self) -> bool:
        return self.is_private and self.read.isdisjoint(self.written) and self.size <= _MAX_OPS


def stretches(region: Region) -> Iterator[Sequence[Op]]:
    """The longest ones, at any depth, that end with a loop that has a check."""
    run: list[Op] = []
    total = _Footprint()
    for op in region.ops:
        own = _footprint(op)
        total = total.then(own)
        if total.is_restartable:
            run.append(op)
            continue
        yield from _trimmed(run)
        run, total = ([op], own) if own.is_restartable else ([], _Footprint())
        if not run:
            for inner in op.regions:
                yield from stretches(inner)
    yield from _trimmed(run)


def _trimmed(run: list[Op]) -> Iterator[Sequence[Op]]:
    ends = [at for at, op in enumerate(run) if any(x.is_loop and x.regions[0].find(Fallible) for x in op.walk())]
    if ends:
        yield run[: ends[-1] + 1]


def _footprint(op: Op) -> _Footprint:
    if isinstance(op, Read | Write | Allocate):
        root = op.root
        memory = frozenset([_identity(root)])
        if isinstance(op, Allocate):
            return _Footprint(written=memory, cleared=memory, size=1, is_private=root.space == "local")
        is_private = not root.scope and not (root.unchecked and root.writable)
        read, written = (memory, frozenset()) if isinstance(op, Read) else (frozenset(), memory)
        return _Footprint(read, written, size=1, is_private=is_private)
    if isinstance(op, Faulted):
        return _Footprint(size=1, is_private=op.voters <= 1)
    total = _Footprint(size=1, is_private=isinstance(op, Fallible) or op.effects in (Effect.NONE, Effect.CONTROL))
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
