"""What `kernel.explain` gives: text for a terminal, and the same with drawings for a notebook."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Sequence

from tilewright.launch.call import Call
from tilewright.launch.forms import Compiled, Form, Variant
from tilewright.launch.pictures import Picture

Section = tuple[str, Sequence[str]]  # a heading, and its lines


class Explanation(str):
    """A prompt shows it as it would be printed."""

    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def explanation(compiled: Compiled, form: Form, variant: Variant, call: Call, remarks: Sequence[str] = ()) -> str:
    lowered = variant.lowered
    pieces = f"{lowered.pieces_per_block} piece{'s' * (lowered.pieces_per_block > 1)}"
    resources = [
        f"grid {call.grid}; a block has {lowered.threads} threads and {pieces}",
        f"{variant.binary.registers} registers, {compiled.spills} bytes spilled, "
        f"{lowered.shared_bytes} bytes of shared memory",
    ]
    checks = dict.fromkeys(f"line {c.line}: {c.where:6}  {c.text}" for c in compiled.checks)
    outputs = [root for root in lowered.program.roots.values() if root.piece is not None]
    parts: list[Section | Picture] = [
        (f"{lowered.program.name} for {variant.target.name}", [*remarks, *resources]),
        *(Picture(root, call.geometries[root.name].shape) for root in outputs),
        ("checks", list(checks)),
        *(section for section in (_precisions(form), _rereadings(form)) if section[1]),
        ("shared memory" if lowered.program.threads else "layouts and pipeline", lowered.notes),
        ("ptxas", [line.strip() for line in compiled.log.splitlines() if line.strip()]),
    ]
    result = Explanation("\n".join(map(_as_text, parts)))
    result._html = f"<div>{''.join(map(_as_html, parts))}</div>"
    return result


def _precisions(form: Form) -> Section:
    return "float parameters", [f"`{name}` is {dtype}" for name, dtype in form.precisions.items()]


def _rereadings(form: Form) -> Section:
    places = (guard.location for guard in form.guards if not guard.holds())
    lines = (f"line {place.line}: {place.text[place.start : place.end]}" for place in places if place)
    return "each launch takes milliseconds to trace the kernel again, for a change in", [*dict.fromkeys(lines)]


def _as_text(part: Section | Picture) -> str:
    heading, lines = (part.title, part.lines()) if isinstance(part, Picture) else (part[0], part[1] or ["none"])
    return "\n".join([heading, *(textwrap.indent(line, "  ") for line in lines)])


def _as_html(part: Section | Picture) -> str:
    if isinstance(part, Picture):
        return f"<p><b>{html.escape(part.title)}</b></p>{part.svg()}"
    text = html.escape("\n".join(part[1]) or "none")
    heading = f"<summary><b>{html.escape(part[0])}</b></summary>"
    return f"<details{' open' * (part[0] != 'ptxas')}>{heading}<pre>{text}</pre></details>"
