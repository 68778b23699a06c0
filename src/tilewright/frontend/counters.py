"""Finds the run-time values that would be constants if the loops around them were unrolled.

A loop unrolls to index a tuple or a tile with such a value: that costs nothing at run time, each item keeps its own
type, and a negative index counts from the end.
"""

from __future__ import annotations

from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.constants import contents
from tilewright.ir.core import Value
from tilewright.ir.ops.control import Exit, If, Scope
from tilewright.ir.ops.values import Const, Pointwise
from tilewright.language import composite, operands
from tilewright.language.tile import Tile


class UnrollingPreferredError(CompileError):
    """Asks the loops around a subscript to unroll. One that cannot is compiled again, with no counters."""


class Counters:
    """The indices of loops that can unroll, and the values that enter those loops as constants."""

    def __init__(self) -> None:
        self._values: set[Value] = set()

    def add(self, item: Any) -> None:
        self._values.update(_values_in(item))

    def decide(self, item: Any) -> bool:
        """Whether the numbers in `item` come from counters and constants alone."""
        return self._sources(item) is not None

    def prefer_unrolling(self, key: Any) -> None:
        """Raise if unrolling would make a constant of any run-time index in a subscript."""
        if any(self._sources(entry) for entry in operands.as_tuple(key) if isinstance(entry, Tile)):
            raise UnrollingPreferredError("this index must be a compile-time constant")

    def _sources(self, item: Any) -> set[Value] | None:
        """Find the counters that `item` is computed from, or None if it needs another run-time value."""
        pending = _values_in(item)
        seen = set()
        while pending:
            value = pending.pop()
            if value in seen:
                continue
            seen.add(value)
            if value in self._values:
                continue
            if isinstance(value.op, If | Scope):
                pending += [x for op in value.op.walk() if isinstance(op, If | Exit) for x in op.operands]
            elif isinstance(value.op, Pointwise | Const):
                pending += value.op.operands
            else:
                return None
        return seen & self._values


def _values_in(item: Any) -> list[Value]:
    return [value for x in contents(item) if isinstance(x, Tile) for value in composite.values_of(x)]
