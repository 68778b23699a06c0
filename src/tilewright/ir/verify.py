"""Checks that a program is well formed, so that a faulty pass stops at once."""

from collections.abc import Sequence

from tilewright.errors import InternalError
from tilewright.ir.core import Label, Level, Op, Region, Value, types_of
from tilewright.ir.ops.control import Exit, If, Loop, Scope, Structured
from tilewright.ir.program import Program

Targets = dict[Label, Sequence[Value]]  # the enclosing operations, with what an exit to each must pass


def verify(program: Program, level: Level) -> None:
    _verify_region(program.body, set(), {}, level)


def _verify_region(region: Region, visible: set[Value], targets: Targets, level: Level) -> None:
    defined = list(region.params)
    visible.update(defined)
    for op in region.ops:
        _verify_op(op, visible, level)
        if isinstance(op, Exit):
            _require(op is region.ops[-1], op, "is not last in its region")
            _require(op.target in targets, op, "leaves an operation that does not enclose it")
            _require(types_of(op.values) == types_of(targets[op.target]), op, "passes the wrong types")
        elif isinstance(op, Structured):
            targets[op.label] = op.slots
            for inner in op.regions:
                _require(bool(inner.ops) and _never_falls_through(inner.ops[-1]), op, "has a region with no exit")
                _verify_region(inner, visible, targets, level)
            del targets[op.label]
        defined += op.results
        visible.update(op.results)
    visible.difference_update(defined)


def _verify_op(op: Op, visible: set[Value], level: Level) -> None:
    if level not in op.level:
        _require(False, op, f"does not belong in a {str(level.name).lower()} program")
    _require(visible.issuperset(op.operands), op, "uses a value outside the branch or loop that made it")
    _require(op.is_well_typed(), op, "is ill typed")


def _never_falls_through(op: Op) -> bool:
    if isinstance(op, If | Scope):
        return not any(isinstance(inner, Exit) and inner.target is op.label for inner in op.walk())
    return isinstance(op, Exit | Loop)


def _require(condition: bool, op: Op, problem: str) -> None:
    if not condition:
        raise InternalError(f"the compiler made a `{op.kind}` that {problem}", op.location)
