"""Run-time checks, and `print`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilewright.dtypes import bool_, int64
from tilewright.errors import CompileError, describe
from tilewright.ir.program import Message, Printed
from tilewright.language import composite, operands, trace
from tilewright.language.tile import Composite, Tile


def in_range(index: Tile, limit: Any, message: str, active: Any = True) -> Tile:
    """Whether 0 <= index < limit. Where it is not, and `active` holds, the launch raises a BoundsError."""
    tracing = trace.current()
    shape = operands.common_shape(index.shape, operands.shape_of(active))
    args = [operands.to_value(x, dtype, shape) for x, dtype in ((index, int64), (limit, int64), (active, bool_))]
    return Tile(tracing.builder.value("check", args, bool_, shape, site=tracing.site("bounds", message)))


def require(condition: Any, kind: str, message: str, first: Any = 0, second: Any = 0) -> None:
    if operands.known(condition) is not True:
        tracing = trace.current()
        args = [operands.to_value(condition, bool_), operands.to_value(first, int64), operands.to_value(second, int64)]
        tracing.builder.emit("require", args, site=tracing.site(kind, message))


class CertainFaultError(Exception):
    """Carries the exception of a fault that every launch would meet out of the frontend, as it is."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def assert_(condition: Any, text: str, *, reached: bool) -> None:
    """`reached` says that every block gets here: then what follows a constant failure need not even compile."""
    if condition is False and reached:
        raise CertainFaultError(AssertionError(describe(text, trace.current().builder.location)))
    require(condition, "assert", text.replace("{", "{{").replace("}", "}}"))


@dataclass(frozen=True)
class Text:
    """An f-string with run-time values in it: each part is a string, or a tile with its format."""

    parts: tuple[str | tuple[Tile, str], ...]


def text_of(x: Any, spec: str = "", *, quoted: bool = False) -> list[str | tuple[Tile, str]]:
    if isinstance(x, Text):
        return list(x.parts)
    if isinstance(x, Composite):
        return [x.dtype.name, *text_of(tuple(composite.parts_of(x).values()))]
    if isinstance(x, Tile):
        if spec and x.shape:
            raise CompileError("only a scalar takes a format")
        format(1.0 if x.dtype.is_float else 1, spec)  # a bad format fails now, not when the line is printed
        return [(x, spec)]
    if type(x) is tuple:
        items = [part for item in x for part in (", ", *text_of(item, quoted=True))]
        return ["(", *items[1:], ",)" if len(x) == 1 else ")"]
    return [repr(x) if quoted else format(x, spec)]


def print_(*items: Any, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
    tracing = trace.current()
    parts = [*[part for item in items for part in (str(sep), *text_of(item))][1:], str(end)]
    shown = [part if isinstance(part, str) else Printed(part[0]._value.dtype, part[0].shape, part[1]) for part in parts]
    tracing.program.messages.append(Message(tuple(shown)))
    values = [part[0]._value for part in parts if not isinstance(part, str)]
    tracing.builder.emit("print", values, message=len(tracing.program.messages) - 1)
