"""Shared memory that group operations use for themselves. Each group has a row of 32-bit words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import int64, uint32
from tilewright.errors import CompileError
from tilewright.ir.ops.memory import Atomic
from tilewright.ir.roots import Root
from tilewright.ir.threads import WARP
from tilewright.language import arrays, elements, operands, trace, views
from tilewright.language.collective import Team
from tilewright.language.tile import Tile

_SMALL_WORDS = 64  # a call that needs no more gets memory of its own, which spares it a barrier
_VECTOR_WORDS = 4  # rows start on 16-byte boundaries
_BANKS = 32


class Storage(trace.KernelObject):
    """One scratch area, which every call that names it uses."""

    __slots__ = ("_label", "_roots")

    def __init__(self, label: str = "") -> None:
        self._label = label
        self._roots: dict[int, Root] = {}

    def __repr__(self) -> str:
        return "a tw.coop.storage()"


def storage() -> Storage:
    """A scratch area for several calls to share. Each call waits for its own group to be done with it."""
    trace.of_threads("tw.coop.storage")
    return Storage()


class Scratch:
    """At least `words` words for each group like `team`, safe to write.

    If the area may still be in use, the team waits first. For the user's storage, `waits` may name a wider group.
    """

    def __init__(self, team: Team, words: int, given: Any = None, waits: Team | None = None) -> None:
        tracing = trace.current()
        if given is not None and not isinstance(given, Storage):
            raise CompileError(f"`storage` must come from tw.coop.storage(), not be {operands.name_of(given)}")
        area = Storage("scratch") if given is None else given
        if given is None and words * team.groups > _SMALL_WORDS:
            area = tracing.scratch.setdefault(team.span, area)
        if area._roots or tracing.loops:
            waiting = team if given is None or waits is None else waits
            waiting.sync()
        if team.span not in area._roots:
            area._roots[team.span] = arrays.new_root("shared", (team.groups, 1), uint32)
        root = area._roots[team.span]
        assert root.array is not None
        root.array.sizes = team.groups, _pitch(max(words, root.array.sizes[1]), team)
        root.array.area = area
        root.array.label = area._label or "storage"
        self._view = views.whole(root)
        self._row = team.index

    def read(self, position: Any, count: int = 1, mask: Any = True) -> list[Tile]:
        return elements.read(self._view, [self._row, position], mask, count)

    def write(self, position: Any, words: Sequence[Tile], mask: Any = True) -> None:
        elements.write(self._view, [self._row, position], mask, words)

    def scatter(self, position: Tile, word: Tile) -> None:
        """Write where another thread may too. The position must be in the row."""
        builder = trace.current().builder
        coordinates = [operands.to_value(x, int64) for x in (self._row, position)]
        store = Atomic(builder.true(), word._value, word._value, coordinates, self._view._root, "store", "relaxed")
        builder.result(store, uint32)


def _pitch(words: int, team: Team) -> int:
    """Pad a row to whole vectors, and so that the groups of one warp start in different banks."""
    pitch = -(-words // _VECTOR_WORDS) * _VECTOR_WORDS
    if team.span < WARP and pitch % _BANKS == 0:
        pitch += max(team.span, _VECTOR_WORDS)
    return pitch
