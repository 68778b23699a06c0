"""Structured control flow. An exit to a loop starts its next trip; an exit to anything else gives its results."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir.core import Effect, Label, Level, Op, Region, Value, operation, types_of
from tilewright.ir.ops.rules import are_flags, are_integers


class Structured(Op):
    """An operation that has regions."""

    label: Label

    @property
    def slots(self) -> Sequence[Value]:
        """What the exits to this operation assign."""
        return self.results


class Control(Structured):
    """An operation that decides whether, and how often, its regions run."""

    @property
    def deciding(self) -> list[Value]:
        """The operands that steer it: a condition, or a loop's bounds."""
        return []


class AnyLoop(Control):
    is_loop = True
    initial: list[Value]  # what the carried values start as
    body: Region

    @property
    def carried(self) -> list[Value]:
        """The carried values, as the body sees them."""
        return self.body.params

    @property
    def slots(self) -> Sequence[Value]:
        return self.carried


@operation("if", Level.ALL, Effect.CONTROL)
class If(Control):
    """`skips_block` marks the one by which a block with no work leaves, before the kernel's own code."""

    condition: Value
    then: Region
    otherwise: Region
    label: Label
    skips_block: bool = False

    @property
    def deciding(self) -> list[Value]:
        return [self.condition]

    def is_well_typed(self) -> bool:
        return are_flags(self.condition) and not self.then.params and not self.otherwise.params


@operation("for", Level.ALL, Effect.CONTROL)
class For(AnyLoop):
    """Counts as `range(start, stop, step)` does. Its results are the carried values after the last trip."""

    start: Value
    stop: Value
    initial: list[Value]
    body: Region
    label: Label
    step: int

    @property
    def index(self) -> Value:
        return self.body.params[0]

    @property
    def carried(self) -> list[Value]:
        return self.body.params[1:]

    @property
    def deciding(self) -> list[Value]:
        return [self.start, self.stop]

    @property
    def trips(self) -> int | None:
        """The number of trips, if the bounds are constants."""
        start, stop = self.start.constant, self.stop.constant
        return None if start is None or stop is None else max(-((start - stop) // self.step), 0)

    def is_well_typed(self) -> bool:
        counts = are_integers(self.index) and self.start.type == self.stop.type == self.index.type
        return counts and self.step != 0 and types_of(self.initial) == types_of(self.carried) == types_of(self.results)


@operation("loop", Level.ALL, Effect.CONTROL)
class Loop(AnyLoop):
    """Repeats until an exit leaves it for an operation outside."""

    initial: list[Value]
    body: Region
    label: Label

    def is_well_typed(self) -> bool:
        return types_of(self.initial) == types_of(self.carried) and not self.results


@operation("scope", Level.ALL, Effect.CONTROL)
class Scope(Control):
    """Runs its body once. It gives `break` and `return` something to exit to."""

    body: Region
    label: Label

    def is_well_typed(self) -> bool:
        return not self.body.params


@operation("exit", Level.ALL, Effect.CONTROL)
class Exit(Op):
    """Jumps to the enclosing operation that `target` names, and assigns `values` to its slots."""

    values: list[Value]
    target: Label

    def is_well_typed(self) -> bool:
        return not self.results  # the verifier compares `values` with the target's slots


def escapes(op: Op) -> set[Label]:
    """Find the enclosing operations that control may jump to from inside this one."""
    inner = list(op.walk())
    targets = {each.target for each in inner if isinstance(each, Exit)}
    return targets - {each.label for each in inner if isinstance(each, Structured)}
