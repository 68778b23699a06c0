"""Text with run-time values in it, and `print`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.diagnostics import Message, Printed
from tilewright.errors import CompileError
from tilewright.ir.ops.faults import Print
from tilewright.language import composite, trace
from tilewright.language.tile import Composite, Tile


class Field(NamedTuple):
    """A run-time value in a text, with its format."""

    tile: Tile
    spec: str = ""


Part = str | Field


@dataclass(frozen=True)
class Text:
    """An f-string with run-time values in it."""

    parts: tuple[Part, ...]


def text_of(x: Any, spec: str = "", *, quoted: bool = False) -> list[Part]:
    """Format `x` as Python would, leaving a field for each run-time value."""
    if isinstance(x, Text):
        return list(x.parts)
    if isinstance(x, Composite):
        return [x.dtype.name, *text_of(tuple(composite.parts_of(x).values()))]
    if isinstance(x, Tile):
        if spec and x.shape:
            raise CompileError("only a scalar takes a format")
        format(1.0 if x.dtype.is_float else 1, spec)  # a bad format fails now, not when the line is printed
        return [Field(x, spec)]
    if type(x) is tuple:
        items = _joined(", ", [text_of(item, quoted=True) for item in x])
        return ["(", *items, ",)" if len(x) == 1 else ")"]
    return [repr(x) if quoted else format(x, spec)]


def tiles_in(parts: Sequence[Part]) -> list[Tile]:
    return [part.tile for part in parts if isinstance(part, Field)]


def message_of(parts: Sequence[Part]) -> Message:
    """Make the template that the host fills in with what the device reports."""
    return Message(tuple(part if isinstance(part, str) else _placeholder(part) for part in parts))


def print_(*items: Any, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
    tracing = trace.current()
    parts = [*_joined(str(sep), [text_of(item) for item in items]), str(end)]
    tracing.program.messages.append(message_of(parts))
    values = [tile._value for tile in tiles_in(parts)]
    tracing.builder.insert(Print(values, message=len(tracing.program.messages) - 1))


def _placeholder(field: Field) -> Printed:
    return Printed(field.tile._value.dtype, field.tile.shape, field.spec)


def _joined(separator: str, texts: list[list[Part]]) -> list[Part]:
    parts: list[Part] = []
    for i, text in enumerate(texts):
        if i > 0:
            parts.append(separator)
        parts += text
    return parts
