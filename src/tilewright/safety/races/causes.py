"""Finds what decides where and when a kernel's threads touch the memory that they share."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir.core import Op, Value
from tilewright.ir.ops.groups import Collective
from tilewright.ir.ops.memory import Atomic, Read, Write
from tilewright.ir.ops.values import LaunchArgument
from tilewright.ir.program import Program
from tilewright.ir.rewrite import needed
from tilewright.ir.roots import Argument
from tilewright.safety.races.accesses import can_race


def deciding_arguments(program: Program) -> list[Argument]:
    """List the integers of a launch, scalars and sizes, on which a race may depend."""
    _, values = needed(program.body, _matters, _placing)
    read = {op.which for op in program.body.find(LaunchArgument) if op.result in values and not _is_data(op)}
    grid = {Argument("grid", axis=axis) for axis in range(program.rank)}
    return sorted(read | grid)


def data_deciding(program: Program, *accesses: Op) -> Op | None:
    """Find the first load, or parameter that is no integer, that decides where or whether these accesses happen."""
    _, values = needed(program.body, accesses.__contains__, _placing)
    return next((op for op in program.body.walk() if _is_data(op) and not values.isdisjoint(op.results)), None)


def _is_data(op: Op) -> bool:
    if isinstance(op, LaunchArgument):
        return op.which.kind == "words" or op.result.dtype.is_float
    return isinstance(op, Read | Atomic)


def _matters(op: Op) -> bool:
    return isinstance(op, Collective) or (isinstance(op, Read | Write | Atomic) and can_race(op.root))


def _placing(op: Op) -> Sequence[Value]:
    """List an operation's operands, apart from what it stores."""
    return [op.mask, *op.coordinates] if isinstance(op, Write | Atomic) else op.operands
