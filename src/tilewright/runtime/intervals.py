"""A map from ranges of addresses to values."""

from __future__ import annotations

import bisect
import operator
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item")


class Segment(NamedTuple, Generic[Item]):
    low: int
    high: int
    value: Item


class IntervalMap(Generic[Item]):
    """Its segments are sorted and never overlap, so a query costs only what it finds."""

    def __init__(self) -> None:
        self._segments: list[Segment[Item]] = []

    def overlapping(self, low: int, high: int) -> list[Segment[Item]]:
        """Return each segment that shares an address with the range, unclipped."""
        return self._segments[self._find(low, high)] if low < high else []

    def pieces(self, low: int, high: int) -> list[Segment[Item | None]]:
        """Cut the range where its segments end. A gap has the value None."""
        found: list[Segment[Item | None]] = []
        for segment in self.overlapping(low, high):
            if low < segment.low:
                found.append(Segment(low, segment.low, None))
            found.append(Segment(max(low, segment.low), min(high, segment.high), segment.value))
            low = segment.high
        return [*found, Segment(low, high, None)] if low < high else found

    def assign(self, low: int, high: int, value: Item | None) -> None:
        """Give the range a value, or with None leave it empty."""
        if low >= high:
            return
        where = self._find(low, high)
        old = self._segments[where]
        new = [] if value is None else [Segment(low, high, value)]
        before = [old[0]._replace(high=low)] if old and old[0].low < low else []
        after = [old[-1]._replace(low=high)] if old and old[-1].high > high else []
        self._segments[where] = [*before, *new, *after]

    def _find(self, low: int, high: int) -> slice:
        first = bisect.bisect_right(self._segments, low, key=operator.attrgetter("high"))
        return slice(first, bisect.bisect_left(self._segments, high, first, key=operator.attrgetter("low")))
