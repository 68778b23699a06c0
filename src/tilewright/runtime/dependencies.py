"""Finds a graph's edges from the addresses that its nodes read and write, in time linear in the number of nodes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tilewright.runtime.intervals import IntervalMap

_MAX_DEPENDENCIES = 32  # of one access, before it is widened
_REMEMBERED = 4096  # nodes, among which implied edges are found


class Range(NamedTuple):
    low: int
    high: int
    writes: bool


class _Reader(NamedTuple):
    """A linked list, so that the two halves of a segment that is cut can share it."""

    node: int
    earlier: _Reader | None


class _Users(NamedTuple):
    """The last node that wrote some addresses, and the nodes that have read them since."""

    writer: int | None = None
    readers: _Reader | None = None

    def conflicting(self, *, writes: bool) -> Iterator[int]:
        """Yield the nodes that a new access must follow directly."""
        reader = self.readers if writes else None
        if reader is None and self.writer is not None:  # otherwise the readers follow the writer already
            yield self.writer
        while reader is not None:
            yield reader.node
            reader = reader.earlier


def dependencies(nodes: Iterable[Iterable[Range]]) -> Iterator[list[int]]:
    """For each node, yield the numbers of the earlier nodes whose accesses conflict with its own."""
    users: IntervalMap[_Users] = IntervalMap()
    for number, accesses in enumerate(nodes):
        ranges = [_widened_if_crowded(each, users) for each in accesses]
        earlier: set[int] = set()
        for low, high, writes in ranges:
            for segment in users.overlapping(low, high):
                earlier.update(segment.value.conflicting(writes=writes))
        yield sorted(earlier)
        for low, high, writes in sorted(ranges, key=lambda each: each.writes):
            if writes:
                users.assign(low, high, _Users(writer=number))
                continue
            for start, end, old in users.pieces(low, high):
                writer, readers = old or _Users()
                users.assign(start, end, _Users(writer, _Reader(number, readers)))


def without_implied(edges: Iterable[Sequence[int]]) -> Iterator[list[int]]:
    """Drop each edge that a path of others implies, unless it spans very many nodes."""
    ancestors: deque[int] = deque(maxlen=_REMEMBERED)  # for each recent node, bit i is the node i + 1 before it
    for number, after in enumerate(edges):
        kept, reached = [], 0
        for earlier in sorted(after, reverse=True):
            if (distance := number - earlier) > _REMEMBERED:
                kept.append(earlier)
            elif not reached >> (distance - 1) & 1:
                kept.append(earlier)
                reached |= (ancestors[-distance] << 1 | 1) << (distance - 1)
        ancestors.append(reached & ((1 << _REMEMBERED) - 1))
        yield kept[::-1]


def _widened_if_crowded(access: Range, users: IntervalMap[_Users]) -> Range:
    """Bound the number of edges: treat an access with many conflicts as a write, so later nodes wait only for it."""
    met = users.overlapping(access.low, access.high)
    conflicts = sum(1 for segment in met for _ in segment.value.conflicting(writes=access.writes))
    if len(met) + conflicts <= _MAX_DEPENDENCIES:
        return access
    return Range(min(access.low, met[0].low), max(access.high, met[-1].high), writes=True)
