"""Turns each `continue` in a loop of products into a branch round the rest of the trip, which later passes know.

for k:                          for k:
    if skip(k):           ->        if not skip(k):
        continue                        acc += a(k) @ b(k)
    acc += a(k) @ b(k)
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tilewright.ir.core import Label, Op, Region, Value, types_of
from tilewright.ir.ops.control import Exit, For, If, escapes
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter


def continue_to_guards(program: Program) -> Program:
    loops = {loop for loop in program.body.find(For) if loop.body.find(Dot) and _only_skips(loop)}
    return _Guarder(loops).run(program) if loops else program


def _only_skips(loop: For) -> bool:
    """Whether trips may end early, and only by a `continue` that ends one side of a branch at the loop's top level."""
    early = [op for op in loop.body.ops[:-1] if escapes(op)]
    return (
        bool(early)
        and _target(loop.body) is loop.label
        and all(isinstance(op, If) and set(map(_target, op.regions)) == {op.label, loop.label} for op in early)
        and not any(escapes(inner) for op in early for side in op.regions for inner in side.ops[:-1])
    )


def _target(region: Region) -> Label | None:
    return last.target if isinstance(last := region.ops[-1], Exit) else None


class _Guarder(Rewriter):
    def __init__(self, loops: set[For]) -> None:
        super().__init__()
        self.loops = loops

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, For) or op not in self.loops:
            return super().rewrite(op, operands)
        with self.builder.inside(Region([Value(*param.type) for param in op.body.params])) as body:
            self.mapped.update(zip(op.body.params, body.params, strict=True))
            self.builder.exit(op.label, self._finish(op.body.ops))
        self.builder.location = op.location
        return self.builder.insert(op.with_operands(operands, [body]), types_of(op.results)).results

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
