"""Each thread's items, and the arguments that the primitives have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.errors import CompileError
from tilewright.language import arrays, checks, composite, conversions, elements, operands, trace
from tilewright.language.collective import Team
from tilewright.language.groups import Group
from tilewright.language.tile import Tile
from tilewright.language.windows import View

MAX_ITEMS = 64


class Items(NamedTuple):
    """One thread's values. `flags` say which of them are valid, unless all are."""

    values: list[Tile]
    flags: list[Tile] | None = None

    @staticmethod
    def of(x: Any, what: str) -> Items:
        if isinstance(x, tuple) and x:
            dtype = operands.common_type(*x)
            found = Items([conversions.astype(value, dtype) for value in x])
        elif isinstance(x, View) and x._root.space == "local" and x.ndim == 1:
            item_count(x.shape[0])
            found = Items(*arrays.contents(x))
        else:
            advice = "Make one with tw.coop.load or tw.local."
            raise CompileError(f"`{what}` must be a local array with one axis, not {operands.name_of(x)}", advice)
        item_count(len(found.values))
        return found

    def require_valid(self, used: Sequence[Any] | None = None) -> list[Tile]:
        """Return the values, having checked those that are `used`, or else all."""
        for i, flag in enumerate(self.flags or ()):
            checks.require(flag if used is None else flag | ~used[i], "bounds", f"item {{0}} {elements.INVALID}", i)
        return self.values

    def as_array(self) -> Any:
        return arrays.holding((len(self.values),), self.values, self.flags)


def item_count(given: Any) -> int:
    count = operands.constant_int(given, "the number of items")
    if not 1 <= count <= MAX_ITEMS:
        raise CompileError(f"a thread has from 1 to {MAX_ITEMS} items, not {count}")
    return count


def team_of(group: Any, function: str) -> Team:
    """Check a primitive's first argument, and require that all its members make the call."""
    trace.of_threads(f"tw.coop.{function}")
    if not isinstance(group, Group):
        advice = "Pass tw.this_block(), tw.this_warp() or one of its group_by parts first."
        raise CompileError(f"tw.coop.{function} needs a group, not {operands.name_of(group)}", advice)
    team = group._team(f"tw.coop.{function}")
    team.agree(0, "")
    return team


def choice(given: Any, choices: Sequence[str], what: str) -> str:
    if not isinstance(given, str) or given not in choices:
        raise CompileError(f"{operands.name_of(given)} is not {what}", f"Choose from {', '.join(map(repr, choices))}.")
    return given


def branch(condition: Any, then: Callable[[], Sequence[Tile]], otherwise: Callable[[], Sequence[Tile]]) -> list[Tile]:
    """Emit a run-time `if` whose sides give values of the same types."""
    results: list[Tile] = []

    def side(build: Callable[[], Sequence[Tile]]) -> Any:
        results[:] = build()
        return [value for tile in results for value in composite.values_of(tile)]

    merged = trace.current().builder.branch(operands.to_value(condition), lambda: side(then), lambda: side(otherwise))
    remaining = iter(merged)
    return [composite.from_values(tile.dtype, (), remaining) for tile in results]
