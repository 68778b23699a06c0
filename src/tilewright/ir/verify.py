"""Checks that a program is well formed, so that a faulty pass stops at once."""

from tilewright.errors import InternalError
from tilewright.ir.builder import types_of
from tilewright.ir.core import Op, Region, Value
from tilewright.ir.operations import OPERATIONS, Level
from tilewright.ir.program import Program


def verify(program: Program, level: Level) -> None:
    _verify_region(program.body, set(), {}, level)


def _verify_region(region: Region, visible: set[Value], targets: dict[object, list[Value]], level: Level) -> None:
    defined = list(region.params)
    visible.update(defined)
    for op in region.ops:
        _verify_op(op, visible, targets, level)
        _require(op.kind != "exit" or op is region.ops[-1], op, "is not last in its region")
        if op.regions:
            targets[op.attrs["label"]] = _expected_at_exit(op)
            for inner in op.regions:
                _require(bool(inner.ops) and _never_falls_through(inner.ops[-1]), op, "has a region with no exit")
                _verify_region(inner, visible, targets, level)
            del targets[op.attrs["label"]]
        defined += op.results
        visible.update(op.results)
    visible.difference_update(defined)


def _verify_op(op: Op, visible: set[Value], targets: dict[object, list[Value]], level: Level) -> None:
    _require(op.kind in OPERATIONS, op, "is unknown")
    row = OPERATIONS[op.kind]
    names = row.operands.split()
    variadic = "*" in row.operands
    _require(row.level in (level, "both"), op, f"does not belong in a {level} program")
    _require(len(op.args) >= len(names) - 1 if variadic else len(op.args) == len(names), op, "has the wrong operands")
    _require(set(op.attrs) == set(row.attrs.split()), op, "has the wrong attributes")
    _require(visible.issuperset(op.args), op, "uses a value outside the branch or loop that made it")
    _require(row.rule(op), op, "is ill typed")
    if op.kind == "exit":
        _require(op.attrs["target"] in targets, op, "leaves an operation that does not enclose it")
        _require(types_of(op.args) == types_of(targets[op.attrs["target"]]), op, "passes the wrong types")
    if op.is_loop:
        _require(types_of(op.initial) == types_of(op.carried), op, "starts with the wrong types")


def _expected_at_exit(op: Op) -> list[Value]:
    if op.kind in ("reduce", "scan"):
        return op.regions[0].params[: len(op.args)]
    return op.slots


def _never_falls_through(op: Op) -> bool:
    if op.kind in ("exit", "loop"):
        return True
    label = op.attrs.get("label")
    return op.kind in ("if", "scope") and all(inner.attrs.get("target") is not label for inner in op.walk())


def _require(condition: bool, op: Op, problem: str) -> None:
    if not condition:
        raise InternalError(f"the compiler made a `{op.kind}` that {problem}", op.location)
