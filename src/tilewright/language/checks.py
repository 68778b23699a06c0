"""Run-time checks, and `print`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.diagnostics import Message, Printed, Site
from tilewright.dtypes import bool_, int64, unsigned
from tilewright.errors import CompileError, describe
from tilewright.ir.core import Region, Value
from tilewright.ir.operations import GROUP_OPERATIONS
from tilewright.ir.program import ACCESSES
from tilewright.language import composite, operands, trace
from tilewright.language.tile import Composite, Tile

_MAX_SHOWN = 16  # run-time numbers in an assert's message; `cuda.abi.REPORT_ROW` has room for them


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


@dataclass(frozen=True)
class Text:
    """An f-string with run-time values in it: each part is a string, or a tile with its format."""

    parts: tuple[str | tuple[Tile, str], ...]


def assert_(condition: Any, make_text: Callable[[], Text], *, reached: bool) -> None:
    """The message is computed only where the condition fails.

    `reached` says that every block gets here: then what follows a constant failure need not even compile.
    """
    tracing = trace.current()
    parts: list[Any] = []
    builder, holds = tracing.builder, operands.to_value(condition, bool_)

    def failed() -> list[Value]:
        with builder.inside(Region()) as region:
            parts.extend(_within_a_report(make_text().parts))
            numbers = [_bits(part[0], i) for part in parts if not isinstance(part, str) for i in range(part[0].size)]
        barred = (*GROUP_OPERATIONS, *(() if tracing.messages_read else ACCESSES))  # the failing threads are alone
        if any(op.kind in barred for op in region.walk()):
            parts[:] = [part if isinstance(part, str) else "?" for part in parts]
            return []
        builder.region.ops += region.ops
        return numbers

    def passed() -> list[Value]:
        return [builder.const(0, int64) for part in parts if not isinstance(part, str) for _ in range(part[0].size)]

    shown = builder.branch(builder.apply("not", holds), failed, passed)
    message = _message_of(parts)
    if condition is False and reached:
        text = message.render_bits([number.constant for number in shown])
        raise CertainFaultError(AssertionError(describe(text, builder.location)))
    tracing.program.sites.append(Site("assert", "", builder.location, text=message))
    zero = builder.const(0, int64)
    builder.emit("require", [holds, zero, zero, *shown], site=len(tracing.program.sites) - 1)


def _within_a_report(parts: Sequence[Any]) -> Iterator[Any]:
    """A tile that does not fit in the numbers that are left shows its first few elements."""
    room = _MAX_SHOWN
    for part in parts:
        if isinstance(part, str):
            yield part
        elif part[0].size <= room:
            room -= part[0].size
            yield part
        else:
            first = [part[0].reshape(-1)[i] for i in range(min(room, 3))]
            room -= len(first)
            yield from ["[", *(each for x in first for each in ((x, ""), " ")), "...]"] if part[0].shape else ["..."]


def _bits(tile: Tile, position: int) -> Value:
    builder, value = trace.current().builder, (tile.reshape(-1)[position] if tile.shape else tile)._value
    return builder.cast(builder.bitcast(value, unsigned(value.dtype.size)) if value.dtype.is_float else value, int64)


def _message_of(parts: Sequence[Any]) -> Message:
    return Message(tuple(p if isinstance(p, str) else Printed(p[0]._value.dtype, p[0].shape, p[1]) for p in parts))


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
    tracing.program.messages.append(_message_of(parts))
    values = [part[0]._value for part in parts if not isinstance(part, str)]
    tracing.builder.emit("print", values, message=len(tracing.program.messages) - 1)
