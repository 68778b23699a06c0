"""Moves the integer divisions that a loop of products repeats, such as `tile // columns`, ahead of it.

NVRTC leaves a division by a run-time value where it is. Two of them take a producer longer than the trip's product.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir.core import Op, Value
from tilewright.ir.ops.control import AnyLoop
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.ops.values import Const, LaunchArgument, Pointwise
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter

_DIVISIONS = ("floordiv", "mod", "cdiv")  # which give a result for any operands, so they may run needlessly


def hoist_divisions(program: Program) -> Program:
    loops = (loop for loop in program.body.find(AnyLoop) if loop.body.find(Dot))
    hoisted = {loop: found for loop in loops if (found := _invariant_divisions(loop))}
    return _Hoister(hoisted).run(program) if hoisted else program


def _invariant_divisions(loop: AnyLoop) -> list[Op]:
    """In order, with the operations of the loop that they need."""
    ops = list(loop.body.walk())
    varying = {param for op in loop.walk() for region in op.regions for param in region.params}
    invariant = []
    for op in ops:
        is_scalar = isinstance(op, Pointwise | Const | LaunchArgument) and not op.result.shape
        if is_scalar and varying.isdisjoint(op.operands):
            invariant.append(op)
        else:
            varying.update(op.results)
    wanted = {op for op in invariant if op.kind in _DIVISIONS and op.operands[1].constant is None}
    for op in reversed(invariant):
        if op in wanted:
            wanted.update(operand.op for operand in op.operands)
    return [op for op in invariant if op in wanted]


class _Hoister(Rewriter):
    """The builder then shares each hoisted operation with its copy in the loop."""

    def __init__(self, hoisted: dict[AnyLoop, list[Op]]) -> None:
        super().__init__()
        self.hoisted = hoisted

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, AnyLoop):
            self.inline(self.hoisted.get(op, []))
        return super().rewrite(op, operands)
