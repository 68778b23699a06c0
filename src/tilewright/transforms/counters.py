"""Turns `while k < n: ...; k += step` into a `for`, whose later trips are known ahead.

Only a loop that reads tiles, and that nothing else ends. A counter is taken not to wrap on its way to `n`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir.core import Op, Region, Value, types_of
from tilewright.ir.ops.control import Exit, For, If, Loop, Scope, escapes
from tilewright.ir.ops.memory import Gather, Load, View
from tilewright.ir.ops.values import Apply, Const, LaunchArgument, Pointwise
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter, downstream


class _Counted(NamedTuple):
    loop: Loop
    test: If
    counter: Value
    stop: Value
    step: int


def count_while_loops(program: Program) -> Program:
    counted = {scope: found for scope in program.body.find(Scope) if (found := _as_counted(scope))}
    return _Counter(counted).run(program) if counted else program


def _as_counted(scope: Scope) -> _Counted | None:
    loop = scope.body.ops[0]
    if not isinstance(loop, Loop) or not any(isinstance(op, Load | Gather) and op.result.shape for op in loop.walk()):
        return None
    *body, last = loop.body.ops
    early = [op for op in body if escapes(op)]
    if len(early) != 1 or not isinstance(test := early[0], If):
        return None
    if not isinstance(last, Exit) or last.target is not loop.label:
        return None
    match test.condition.op, test.then.ops, test.otherwise.ops:
        case Apply(kind="lt", inputs=[counter, stop]), [Exit() as going_on], [Exit() as leaving]:
            if (going_on.target, leaving.target) != (test.label, scope.label) or going_on.values:
                return None
        case _:
            return None
    if counter not in loop.carried or not counter.dtype.is_integer or counter.dtype.size < 4 or stop in loop.carried:
        return None
    head, varying = body[: body.index(test)], downstream(loop.body, loop.carried)
    is_fixed = all(op is test.condition.op or (_is_repeatable(op) and op not in varying) for op in head)
    if not is_fixed or test.condition in leaving.values:
        return None
    match last.values[loop.carried.index(counter)].op:
        case Apply(kind="add", inputs=[source, step]) if source is counter and (step.constant or 0) > 0:
            return _Counted(loop, test, counter, stop, step.constant)
    return None


def _is_repeatable(op: Op) -> bool:
    return isinstance(op, Pointwise | Const | LaunchArgument | View) or (
        isinstance(op, Gather) and not op.root.writable
    )


class _Counter(Rewriter):
    def __init__(self, counted: dict[Scope, _Counted]) -> None:
        super().__init__()
        self.counted = counted

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, Scope) or op not in self.counted:
            return super().rewrite(op, operands)
        builder, (loop, test, counter, stop, step) = self.builder, self.counted[op]
        at, initial = loop.body.ops.index(test), [self.mapped[value] for value in loop.initial]
        self.inline([inner for inner in loop.body.ops[:at] if inner is not test.condition.op])
        start = initial[loop.carried.index(counter)]
        with builder.inside(Region([Value(*value.type) for value in (start, *initial)])) as body:
            index, *carried = body.params
            self.mapped.update(zip(loop.carried, carried, strict=True))
            self.mapped.update({counter: index, test.condition: builder.true()})
            self.inline(loop.body.ops[at + 1 :])
        builder.location = loop.location
        counting = builder.insert(For(start, self.mapped[stop], initial, body, loop.label, step), types_of(initial))
        self.mapped.update(zip(loop.carried, counting.results, strict=True))
        return [self.mapped[value] for value in test.otherwise.ops[0].operands]
