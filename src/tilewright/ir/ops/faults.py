"""Checks and printing, before they are lowered. `site` and `message` index the program's lists."""

from __future__ import annotations

from tilewright.ir.core import Effect, Level, Op, Shape, Value, operation
from tilewright.ir.ops.rules import are_flags, are_integers, fit, is_mask

TRIPS_BETWEEN_POLLS = 64  # a thread's `faulted` is false in all other trips of its loop. The race proof relies on it.


class Fallible(Op):
    """An operation that may report a fault."""

    site: int


@operation("check", Level.TILED, Effect.REPORTS)
class Check(Fallible):
    """Gives whether 0 <= index < limit, and reports where it is `active` and that is false."""

    index: Value
    limit: Value
    active: Value
    site: int

    def is_well_typed(self) -> bool:
        shape = self.result.shape
        compares = self.index.dtype.is_integer and self.limit.dtype is self.index.dtype
        return (
            compares
            and fit(shape, self.index, self.limit)
            and is_mask(self.active, shape)
            and is_mask(self.result, shape)
        )


@operation("require", Level.TILED, Effect.REPORTS)
class Require(Fallible):
    """Reports `first` and `second` unless `condition` holds. `shown` are the bits of an assert's run-time values."""

    condition: Value
    first: Value
    second: Value
    shown: list[Value]
    site: int

    def is_well_typed(self) -> bool:
        return are_flags(self.condition) and are_integers(self.first, self.second, *self.shown)


@operation("faulted", Level.TILED, Effect.READS)
class Faulted(Op):
    """Whether a `while` loop should give up. In a thread kernel, groups of `voters` threads decide together.

    The frontend leaves `voters` at 0, and the proof of uniformity fills it in.
    """

    voters: int

    def is_well_typed(self) -> bool:
        return are_flags(self.result)


@operation("print", Level.TILED, Effect.REPORTS)
class Print(Op):
    """Prints a message, with one of `values` for each of its fields."""

    values: list[Value]
    message: int
    shapes: tuple[Shape, ...] = ()  # the real ones, if any value is padded

    def is_well_typed(self) -> bool:
        return self.message >= 0 and not self.results
