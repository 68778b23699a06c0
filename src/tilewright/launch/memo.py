"""Dictionaries of bounded size."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

Remembered = TypeVar("Remembered")
_ADMITTED = 8  # of this many new entries, a full table takes one


def remember(table: dict[Any, Remembered], key: Any, value: Remembered, limit: int) -> Remembered:
    """Add an entry, in place of the oldest if there are `limit` already."""
    while len(table) >= limit and key not in table:
        table.pop(next(iter(table), None), None)
    table[key] = value
    return value


def admissions() -> Iterator[bool]:
    """Whether a full table takes each new entry. If it took all, a loop over more than it holds would find none."""
    return itertools.cycle([True, *[False] * (_ADMITTED - 1)])
