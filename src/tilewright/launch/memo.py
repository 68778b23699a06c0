"""Dictionaries of bounded size."""

from typing import Any, TypeVar

Remembered = TypeVar("Remembered")


def remember(table: dict[Any, Remembered], key: Any, value: Remembered, limit: int) -> Remembered:
    """Add an entry, in place of the oldest if there are `limit` already."""
    while len(table) >= limit and key not in table:
        table.pop(next(iter(table), None), None)
    table[key] = value
    return value
