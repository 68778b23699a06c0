"""Turns each `continue` in a loop of products into a branch round the rest of the trip, which later passes know.

Thus `if skip: continue` and the rest become `if not skip:` and the rest. So too a `return` that follows such a
loop, or a producer would have to know whether it is taken.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.ops.control import Exit, For, If, Scope, escapes
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter


def exits_to_guards(program: Program) -> Program:
    loops = [loop for loop in program.body.find(For) if loop.body.find(Dot)]
    scopes = [scope for scope in program.body.find(Scope) if _returns_after(scope, loops)]
    candidates: list[For | Scope] = [*loops, *scopes]
    chosen = {op for op in candidates if _only_skips(op.body, op.label)}
    return _Guarder(chosen).run(program) if chosen else program


def _returns_after(scope: Scope, loops: Collection[For]) -> bool:
    ops = scope.body.ops[:-1]
    return any(op in loops and any(map(escapes, ops[at + 1 :])) for at, op in enumerate(ops))


def _only_skips(body: Region, label: Label) -> bool:
    """Whether it may end early, and only by an exit that ends one side of a branch at its top level."""
    early = [op for op in body.ops[:-1] if escapes(op)]
    return (
        bool(early)
        and _target(body) is label
        and all(isinstance(op, If) and set(map(_target, op.regions)) == {op.label, label} for op in early)
        and not any(escapes(inner) for op in early for side in op.regions for inner in side.ops[:-1])
    )


def _target(region: Region) -> Label | None:
    return last.target if isinstance(last := region.ops[-1], Exit) else None


class _Guarder(Rewriter):
    def __init__(self, chosen: Collection[Op]) -> None:
        super().__init__()
        self.chosen = chosen

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, For | Scope) or op not in self.chosen:
            return super().rewrite(op, operands)
        if isinstance(op, Scope):
            return self._finish(op.body.ops)
        return self.rebuild(op, operands, lambda: self.builder.exit(op.label, self._finish(op.body.ops)))

    def _finish(self, ops: Sequence[Op]) -> list[Value]:
        """Copy operations up to an exit, and give its values."""
        at = next(at for at, op in enumerate(ops) if escapes(op))
        self.inline(ops[:at])
        leaving = ops[at]
        if not isinstance(leaving, If):
            return [self.mapped[value] for value in leaving.operands]
        sides = (partial(self._finish_side, leaving, side, ops[at + 1 :]) for side in leaving.regions)
        return self.builder.branch(self.mapped[leaving.condition], *sides)

    def _finish_side(self, branch: If, side: Region, rest: Sequence[Op]) -> list[Value]:
        values = self._finish(side.ops)
        if _target(side) is not branch.label:
            return values
        self.mapped.update(zip(branch.results, values, strict=True))
        return self._finish(rest)
