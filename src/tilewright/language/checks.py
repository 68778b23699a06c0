"""Run-time checks and asserts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.diagnostics import SiteKind
from tilewright.dtypes import bool_, int64, unsigned
from tilewright.errors import BoundsError, describe
from tilewright.ir.core import Region, Value
from tilewright.ir.ops.faults import Check, Require
from tilewright.ir.ops.groups import Collective
from tilewright.ir.ops.memory import MemoryAccess
from tilewright.language import operands, printing, trace
from tilewright.language.printing import Field, Part, Text
from tilewright.language.tile import Tile

_MAX_SHOWN = 16  # run-time numbers in an assert's message; `abi.REPORT_ROW` has room for them
_MAX_ABRIDGED = 3  # elements shown of a tile that does not fit


class CertainFaultError(Exception):
    """Carries out of the frontend, unchanged, the exception of a fault that every launch would meet."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def in_range(index: Tile, limit: Any, message: str, active: Any = True, advice: str = "") -> Tile:
    """Whether 0 <= index < limit. Where it is not, and `active` holds, the launch raises a BoundsError."""
    tracing = trace.current()
    if tracing.fusing and index.shape:
        active = active & tracing.fusing.real_among(index)
    shape = operands.common_shape(index.shape, operands.shape_of(active))
    check = Check(
        index=operands.to_value(index, int64, shape),
        limit=operands.to_value(limit, int64, shape),
        active=operands.to_value(active, bool_, shape),
        site=tracing.site("bounds", message, advice=advice),
    )
    return Tile(tracing.builder.result(check, bool_, shape))


def require(condition: Any, kind: SiteKind, message: str, first: Any = 0, second: Any = 0) -> None:
    """Raise at the launch unless `condition` holds. `message` is a format string for `first` and `second`."""
    if operands.known(condition) is True:
        return
    tracing = trace.current()
    check = Require(
        condition=operands.to_value(condition, bool_),
        first=operands.to_value(first, int64),
        second=operands.to_value(second, int64),
        shown=[],
        site=tracing.site(kind, message),
    )
    tracing.builder.insert(check)


def refuse_if(is_wrong: Any, kind: SiteKind, text: Text | str, advice: str) -> None:
    """Report a wrong entry among a partition's indices or offsets. `text` is an f-string of scalars."""
    tracing, parts = trace.current(), printing.text_of(text)
    builder = tracing.builder
    holds, zero = builder.apply("not", operands.to_value(is_wrong, bool_)), builder.const(0, int64)
    shown = [_bits(tile, 0) for tile in printing.tiles_in(parts)]
    builder.insert(Require(holds, zero, zero, shown, site=tracing.site(kind, "", printing.message_of(parts), advice)))


def assert_(condition: Any, make_text: Callable[[], Text], kind: SiteKind, *, reached: bool, advice: str = "") -> None:
    """Compile an `assert` or a `raise`, whose message is computed only where the condition fails.

    `reached` says that every block gets here: then what follows a constant failure need not even compile.
    """
    tracing = trace.current()
    builder = tracing.builder
    holds = operands.to_value(condition, bool_)
    parts: list[Part] = []

    def failed() -> list[Value]:
        with builder.inside(Region()) as region:
            parts.extend(_abridged(make_text().parts))
            numbers = [_bits(tile, i) for tile in printing.tiles_in(parts) for i in range(tile.size)]
        # The failing threads are alone here, so they cannot run a group operation.
        may_race = not tracing.messages_read and any(op.root.writable for op in region.find(MemoryAccess))
        if may_race or any(region.find(Collective)):
            parts[:] = [part if isinstance(part, str) else "?" for part in parts]
            return []
        builder.region.ops += region.ops
        return numbers

    def passed() -> list[Value]:
        return [builder.const(0, int64) for tile in printing.tiles_in(parts) for _ in range(tile.size)]

    shown = builder.branch(builder.apply("not", holds), failed, passed)
    message = printing.message_of(parts)
    if condition is False and reached:
        text = message.render_bits([number.constant for number in shown])
        if kind == "raise":
            raise CertainFaultError(BoundsError(text, advice, builder.location))
        raise CertainFaultError(AssertionError(describe(text, builder.location, advice)))
    zero = builder.const(0, int64)
    builder.insert(Require(holds, zero, zero, shown, site=tracing.site(kind, "", message, advice)))


def _abridged(parts: Sequence[Part]) -> Iterator[Part]:
    """Fit a message into a report: a tile that is too large for the room left shows its first few elements."""
    room = _MAX_SHOWN
    for part in parts:
        if isinstance(part, str):
            yield part
        elif part.tile.size <= room:
            room -= part.tile.size
            yield part
        elif not part.tile.shape:
            yield "..."
        else:
            count = min(room, _MAX_ABRIDGED)
            room -= count
            yield "["
            for i in range(count):
                yield Field(part.tile.reshape(-1)[i])
                yield " "
            yield "...]"


def _bits(tile: Tile, position: int) -> Value:
    """Give one element's bits as an int64."""
    builder = trace.current().builder
    value = (tile.reshape(-1)[position] if tile.shape else tile)._value
    if value.dtype.is_float:
        value = builder.bitcast(value, unsigned(value.dtype.size))
    return builder.cast(value, int64)
