"""Turns `break`, `continue` and `return` into branches, so that every region has one end and can be run backward.

A loop that could be left early carries a flag, which makes any later trips do nothing. Where it can, a copy that
computes only the way out runs first, and shortens the loop to the trips that are taken. That copy keeps its jumps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from tilewright.dtypes import bool_
from tilewright.ir.core import Label, Op, Region, Value, types_of
from tilewright.ir.ops.control import Control, Exit, For, If, Scope, escapes
from tilewright.ir.ops.faults import Check, Print
from tilewright.ir.ops.memory import Gather, Load, Store
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter, relabel


class _Jump(NamedTuple):
    is_taken: Value
    values: list[Value]


_Outcome = dict[Label, _Jump]  # where control may go after some operations; exactly one is taken


def without_jumps(program: Program) -> Program:
    """It also drops printing, and loads each tile of an input once, so that its gradient is stored once."""
    return _Structurer(program).run(program)


class _Structurer(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.slots = {op.label: types_of(op.slots) for op in program.body.find(Control)}

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, Print):
            return []
        if isinstance(op, Load | Gather) and not op.root.writable:
            return [self.builder.shared(op.with_operands(operands), *op.result.type)]
        if isinstance(op, Check):  # of two that are alike, the first reports any fault
            key = op.kind, *operands
            return [self.builder.recall(key) or self.builder.remember(key, super().rewrite(op, operands)[0])]
        if isinstance(op, Control):
            return self._control(op)[op.label].values
        return super().rewrite(op, operands)

    def _finish(self, ops: Sequence[Op]) -> _Outcome:
        """Copy the operations of a region up to its end."""
        at = next(at for at, op in enumerate(ops) if escapes(op))
        self.inline(ops[:at])
        op, rest = ops[at], ops[at + 1 :]
        self.builder.location = op.location
        if isinstance(op, Exit):
            return {op.target: _Jump(self.builder.true(), [self.mapped[value] for value in op.values])}
        assert isinstance(op, Control)
        if isinstance(op, If) and sum(_rejoins(side, op.label) for side in op.regions) == 1:
            # The rest goes into that side, where the proofs still know the condition.
            sides = (lambda side=side: self._go_on(op, self._finish(side.ops), rest) for side in op.regions)
            return self._branch(self.mapped[op.condition], *sides)
        return self._go_on(op, self._control(op), rest)

    def _go_on(self, op: Control, outcome: _Outcome, rest: Sequence[Op]) -> _Outcome:
        """Run what follows `op`, if control gets there."""
        if (own := outcome.pop(op.label, None)) is None:
            return outcome
        self.mapped.update(zip(op.results, own.values, strict=True))
        finish = partial(self._finish, rest)
        return self._branch(own.is_taken, finish, lambda: outcome) if outcome else finish()

    def _control(self, op: Control) -> _Outcome:
        if isinstance(op, If):
            return self._branch(self.mapped[op.condition], *(partial(self._finish, side.ops) for side in op.regions))
        return self._loop(op) if isinstance(op, For) else self._finish(op.regions[0].ops)

    def _branch(self, condition: Value, *sides: Callable[[], _Outcome]) -> _Outcome:
        builder, label, location = self.builder, Label(), self.builder.location
        if condition.constant is not None:
            return sides[0 if condition.constant else 1]()
        regions, outcomes = [Region(), Region()], []
        for region, side in zip(regions, sides, strict=True):
            with builder.inside(region):
                outcomes.append(side())
        targets = [target for target in self.slots if any(target in outcome for outcome in outcomes)]
        builder.location = location
        for region, outcome in zip(regions, outcomes, strict=True):
            with builder.inside(region):
                packed = builder.exit(label, self._packed(outcome, targets)).values
        branch = builder.insert(If(condition, regions[0], regions[1], label), types_of(packed))
        return self._unpacked(branch.results, targets)

    def _loop(self, loop: For) -> _Outcome:
        builder, leaving = self.builder, {loop.label, *escapes(loop)}
        targets = [target for target in self.slots if target in leaving]

        def trip(index: Value, *packed: Value) -> list[Value]:
            so_far = self._unpacked(packed, targets)
            goes_on, carried = so_far[loop.label]
            self.mapped.update(zip(loop.body.params, [index, *carried], strict=True))
            outcome = self._branch(goes_on, partial(self._finish, loop.body.ops), lambda: so_far)
            builder.location = loop.location
            return self._packed(outcome, targets)

        start, stop, *initial = (self.mapped[value] for value in loop.operands)
        if len(targets) > 1 and not any(op.root.writable for op in loop.body.walk() if isinstance(op, Load | Gather)):
            stop = _TripCounter(self, loop).stop()
        packed = self._packed({loop.label: _Jump(builder.true(), initial)}, targets)
        return self._unpacked(builder.count(start, stop, packed, trip, loop.step), targets)

    def _packed(self, outcome: _Outcome, targets: list[Label]) -> list[Value]:
        """As plain values, with zeros for a jump that is not taken. A sole target needs no flag."""
        builder, packed = self.builder, []
        for target in targets:
            zeros = (builder.broadcast(builder.const(0, dtype), shape) for dtype, shape in self.slots[target])
            is_taken, values = outcome.get(target) or (builder.const(False, bool_), list(zeros))
            packed += [is_taken, *values] if len(targets) > 1 else values
        return packed

    def _unpacked(self, packed: Sequence[Value], targets: list[Label]) -> _Outcome:
        values, outcome = iter(packed), {}
        for target in targets:
            is_taken = next(values) if len(targets) > 1 else self.builder.true()
            outcome[target] = _Jump(is_taken, list(islice(values, len(self.slots[target]))))
        return outcome


class _TripCounter(Rewriter):
    """Runs a loop without its stores, to find the bound with which it would end after the trip that leaves it."""

    def __init__(self, outer: Rewriter, loop: For) -> None:
        super().__init__(outer.builder)
        self.mapped, self.loop, self.leaving, self.label = dict(outer.mapped), loop, escapes(loop), Label()

    def stop(self) -> Value:
        with self.builder.inside(Region()) as body:
            self.inline([self.loop])
            self.builder.exit(self.label, [self.mapped[self.loop.stop]])
        relabel(body, {self.label: self.label})
        return self.builder.result(Scope(body, self.label), self.loop.index.dtype)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, Exit) and op.target in self.leaving:
            past = self.builder.apply("add" if self.loop.step > 0 else "sub", self.mapped[self.loop.index], 1)
            self.builder.exit(self.label, [past])
            return []
        return [] if isinstance(op, Store | Print) else super().rewrite(op, operands)


def _rejoins(side: Region, label: Label) -> bool:
    return any(jump.target is label for jump in side.find(Exit))
