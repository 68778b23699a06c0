"""Which threads get to a place in a kernel, and what the walk over it records for the race proof."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import DType, bool_
from tilewright.errors import CompileError, Location
from tilewright.ir.core import Op
from tilewright.ir.threads import BLOCK
from tilewright.safety.bounds.intervals import Interval
from tilewright.safety.races import affine
from tilewright.safety.races.affine import Affine, Unknown

Guards = frozenset[tuple[Unknown, bool]]
WORK_LIMIT = 500_000


class WorkLimitError(CompileError):
    pass


class Budget:
    """A step is one operation followed for all threads, or about as much work in comparing accesses."""

    def __init__(self, location: Location | None) -> None:
        self._location, self._left = location, WORK_LIMIT

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            message = f"proving this kernel free of races takes more than the work limit of {WORK_LIMIT:,} steps"
            advice = "Shorten its constant loops, or index by range(rank, n, size), which needs no unrolling."
            raise WorkLimitError(message, advice, self._location)


class Reach(NamedTuple):
    """A thread is here exactly if it is in `mask`, and each of the `guards` has its outcome in that thread."""

    mask: Any
    guards: Guards = frozenset()

    @property
    def level(self) -> int:
        return min([affine.level_of(self.mask), *(guard.level for guard, _ in self.guards)])

    def among(self, threads: Any) -> Reach:
        return Reach(self.mask & threads, self.guards)

    def given(self, guard: Unknown, outcome: bool = True) -> Reach:
        return Reach(self.mask, self.guards | {(guard, outcome)})

    def level_beyond(self, start: Reach) -> int:
        """The level of what narrowed `start` to this."""
        own = BLOCK if np.array_equal(self.mask, start.mask) else affine.level_of(self.mask)
        return min([own, *(guard.level for guard, _ in self.guards - start.guards)])


class Edge(NamedTuple):
    """Threads that jump somewhere, and the values that they pass."""

    reach: Reach
    values: list[Affine]


class Touch(NamedTuple):
    """An access. `spans` bound the indices in `place` in all threads. Two `atomic` ones never race."""

    op: Op
    time: int
    reach: Reach
    place: list[Affine]
    spans: list[Interval]
    writes: bool
    atomic: bool


class Barrier(NamedTuple):
    """Groups of `size` that get here wait for each other, somewhere between two times."""

    start: int
    end: int
    size: int
    reach: Reach


def join(edges: Sequence[Edge], entry: Reach, dtypes: Sequence[DType], *, escaped: bool) -> Edge | None:
    """Where edges meet. Unless some threads `escaped` to another place, all that entered are there."""
    if len(edges) <= 1:
        return Edge(edges[0].reach if escaped else entry, edges[0].values) if edges else None
    common = Reach(entry.mask, frozenset.intersection(*(edge.reach.guards for edge in edges)))
    level = min(edge.reach.level_beyond(common) for edge in edges)
    seen, values = edges[0].reach.mask, edges[0].values
    for (mask, _), passed in edges[1:]:
        apart = not (seen & mask).any()
        values = [
            affine.by_thread(mask, new, old, dtype) if apart else affine.either(old, new, level, dtype)
            for old, new, dtype in zip(values, passed, dtypes, strict=True)
        ]
        seen = seen | mask
    for slot in (slot for slot, dtype in enumerate(dtypes) if dtype is bool_):
        values[slot] = affine.one_of(values[slot], [(edge.reach.mask, edge.values[slot]) for edge in edges])
    if not escaped:
        return Edge(entry, values)
    deciding = functools.reduce(frozenset.union, (edge.reach.guards - common.guards for edge in edges))
    reach = Reach(seen, common.guards)
    if deciding:
        reach = reach.given(Unknown(level, location=min((g for g, _ in deciding), key=lambda g: g.level).location))
    return Edge(reach, values)
