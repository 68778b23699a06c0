"""Which threads get to a place in a kernel, and how those that come by different paths merge."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import DType, bool_
from tilewright.ir.threads import BLOCK
from tilewright.safety.races import affine
from tilewright.safety.races.affine import Affine, Unknown

Guards = frozenset[tuple[Unknown, bool]]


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
        """Return the level of the conditions that narrowed `start` to this."""
        own = BLOCK if np.array_equal(self.mask, start.mask) else affine.level_of(self.mask)
        return min([own, *(guard.level for guard, _ in self.guards - start.guards)])


class Edge(NamedTuple):
    """Threads that jump somewhere, and the values that they pass."""

    reach: Reach
    values: list[Affine]


def join(edges: Sequence[Edge], entry: Reach, dtypes: Sequence[DType], *, escaped: bool) -> Edge | None:
    """Merge the edges into one. Unless some threads `escaped` to another place, all that entered are on it."""
    if not edges:
        return None
    if len(edges) == 1:
        return edges[0] if escaped else Edge(entry, edges[0].values)
    common = Reach(entry.mask, frozenset.intersection(*(edge.reach.guards for edge in edges)))
    level = min(edge.reach.level_beyond(common) for edge in edges)
    seen = edges[0].reach.mask
    values = edges[0].values
    for (mask, _), passed in edges[1:]:
        disjoint = not (seen & mask).any()
        values = [
            affine.by_thread(mask, new, old, dtype) if disjoint else affine.either(old, new, level, dtype)
            for old, new, dtype in zip(values, passed, dtypes, strict=True)
        ]
        seen = seen | mask
    for slot, dtype in enumerate(dtypes):
        if dtype is bool_:
            values[slot] = affine.one_of(values[slot], [(edge.reach.mask, edge.values[slot]) for edge in edges])
    if not escaped:
        return Edge(entry, values)
    deciding = functools.reduce(frozenset.union, (edge.reach.guards - common.guards for edge in edges))
    reach = Reach(seen, common.guards)
    if deciding:
        least_uniform = min((guard for guard, _ in deciding), key=lambda guard: guard.level)
        reach = reach.given(Unknown(level, location=least_uniform.location))
    return Edge(reach, values)
