"""Computes an index that a loop moves on by a fixed step, as in `offsets += BK`, from the trip's number instead.

A later trip's address is then known without running the trips before it, so its tile can be fetched ahead.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dtypes import unsigned
from tilewright.ir.core import Op, Value
from tilewright.ir.ops.control import Exit, For
from tilewright.ir.ops.memory import Gather, Load
from tilewright.ir.ops.values import Apply
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter, downstream, upstream


def expand_inductions(program: Program) -> Program:
    """Only for values that go into an address."""
    steps = {loop: found for loop in program.body.find(For) if (found := _steps_of(loop))}
    return _Expander(steps).run(program) if steps else program


def _steps_of(loop: For) -> dict[Value, Apply]:
    """Map each such carried value to the addition or subtraction that moves it on."""
    exits = [op for op in loop.body.find(Exit) if op.target is loop.label]
    if exits != loop.body.ops[-1:]:
        return {}
    varying = downstream(loop.body, loop.body.params)
    found = {}
    for carried, passed in zip(loop.carried, exits[0].values, strict=True):
        op = passed.op
        if not (carried.dtype.is_integer and isinstance(op, Apply) and op.kind in ("add", "sub")):
            continue
        source, step = op.inputs
        behind = upstream(loop.body, [step])
        is_fixed = step not in loop.body.params and not any(x in varying or x.effects or x.regions for x in behind)
        reads = (inner for x in downstream(loop.body, [carried]) for inner in x.walk())
        if source is carried and is_fixed and any(isinstance(read, Load | Gather) for read in reads):
            found[carried] = op
    return found


class _Expander(Rewriter):
    def __init__(self, steps: dict[For, dict[Value, Apply]]) -> None:
        super().__init__()
        self.steps = steps

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, For) or op not in self.steps:
            return super().rewrite(op, operands)
        return self.rebuild(op, operands, lambda: self._trip(op))

    def _trip(self, loop: For) -> None:
        builder, trip = self.builder, self._trip_number(loop)
        for carried, advance in self.steps[loop].items():
            step = advance.inputs[1]
            behind = upstream(loop.body, [step])
            self.inline([op for op in loop.body.ops if op in behind])
            moved = builder.mul(builder.cast(trip, carried.dtype), self.mapped[step])
            initial = self.mapped[loop.initial[loop.carried.index(carried)]]
            self.mapped[carried] = builder.apply(advance.kind, initial, moved)
        self.inline(loop.body.ops)

    def _trip_number(self, loop: For) -> Value:
        builder, index, start = self.builder, self.mapped[loop.index], self.mapped[loop.start]
        distance = builder.sub(index, start) if loop.step > 0 else builder.sub(start, index)
        return builder.floordiv(builder.cast(distance, unsigned(index.dtype.size)), abs(loop.step))
