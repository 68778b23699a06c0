"""Puts `explain` of a fused function's kernels in the terms of that function, whose user never saw their source."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tilewright.launch.sequences import LaunchSequence, Variable, Viewed

_OUR_LINE = re.compile(r"(?m)^(  )line \d+: (.*?)(?:: `[^`]*`)?$")
_SECTION = re.compile(r"(?m)^(?=\w)")


def explain(sequence: LaunchSequence, labels: Mapping[str, str], target: str | None) -> str:
    """`labels` has what the user calls some of the sequence's variables."""
    launches = list(sequence.explained(target))
    parts = []
    for number, (text, arguments) in enumerate(launches, 1):
        named = {name: _label(x, labels) for name, x in arguments.items() if isinstance(x, Viewed | Variable)}
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Viewed)}
        reads, writes = (
            ", ".join(named[name] for name, x in tensors.items() if (x.piece is None) is is_input) or "nothing"
            for is_input in (True, False)
        )
        parts.append(f"launch {number} of {len(launches)} reads {reads}, and writes {writes}\n{_reworded(text, named)}")
    return "\n\n".join(parts)


def _label(argument: Any, labels: Mapping[str, str]) -> str:
    variable = argument.tensor if isinstance(argument, Viewed) else argument
    return labels.get(variable.name, "a temporary")


def _reworded(text: str, named: Mapping[str, str]) -> str:
    """Only the checks have lines of the user's. A scalar with no name is the kernel's own."""
    sections = (part if part.startswith("checks") else _OUR_LINE.sub(r"\1\2", part) for part in _SECTION.split(text))
    text = re.sub(r"`([xys]\d+)`", lambda found: named.get(found[1], "<own>"), "".join(sections))
    return re.sub(r"(?m)^float parameters\n(?! )", "", re.sub(r"(?m)^  <own>.*\n", "", text))
