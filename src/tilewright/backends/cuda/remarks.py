"""What the passes have to say, for `explain`. Nothing is given up silently."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from tilewright.ir.core import Op
from tilewright.ir.ops.memory import MemoryAccess

_MAX_LIMITS = 3


class Refusal(NamedTuple):
    """What an analysis gives in place of a choice."""

    reason: str


class Cost(enum.IntEnum):
    """Roughly what a finding costs, which decides the order that `explain` gives them in."""

    NONE = 0  # the kernel runs at what the hardware allows
    PERCENTS = 1
    TENTHS = 2
    HALF = 3
    MOST = 4


class Remarks:
    def __init__(self) -> None:
        self._notes: dict[tuple[int | None, str], None] = {}
        self._limits: dict[str, Cost] = {}

    def note(self, op: Op | None, text: str) -> None:
        """Say what was done with an operation, or with the whole kernel, or why something was not."""
        if not is_hidden(op):
            self._notes[op.location.line if op and op.location else None, text] = None

    def limit(self, op: Op, cost: Cost, text: str) -> None:
        """Say that an operation limits the kernel's speed."""
        if op.location and not is_hidden(op):
            self._limits.setdefault(op.location.remark(text), cost)

    @property
    def notes(self) -> list[str]:
        """By line, and then those about the whole kernel."""
        placed = sorted(((line, text) for line, text in self._notes if line is not None), key=lambda note: note[0])
        return [f"line {line}: {text}" for line, text in placed] + [text for line, text in self._notes if line is None]

    @property
    def limits(self) -> list[str]:
        """The worst few. What the hardware allows is named only if nothing costs more than percents."""
        worst = sorted(self._limits, key=self._limits.__getitem__, reverse=True)
        free = [text for text in worst if self._limits[text] is Cost.NONE]
        costly = [text for text in worst if text not in free]
        if costly and self._limits[costly[0]] > Cost.PERCENTS:
            return costly[:_MAX_LIMITS]
        return [*free[:1], *costly][:_MAX_LIMITS]


def is_hidden(op: Op | None) -> bool:
    """Whether this looks up where a piece or a row lies, which the user neither wrote nor can change."""
    return isinstance(op, MemoryAccess) and op.root.is_listing


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(items: Iterable[object]) -> str:
    """Join distinct items as a sentence does: "a, b and c"."""
    *others, last = dict.fromkeys(map(str, items))
    return f"{', '.join(others)} and {last}" if others else last


def dimensions(*sizes: int) -> str:
    return "x".join(map(str, sizes))
