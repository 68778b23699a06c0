"""Makes the hopeful copy of a restartable stretch, in which a check that fails only jumps to the original.

A `while` loop there does not ask whether other threads have failed. After many trips it leaves that to the original.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.dtypes import bool_
from tilewright.ir.builder import Builder
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.ops.control import AnyLoop, Exit, For, If, Loop, escapes
from tilewright.ir.ops.faults import Check, Faulted, Require
from tilewright.transforms.checks.grouping import grouped
from tilewright.transforms.checks.loop_copies import LoopCopier, may_copy
from tilewright.transforms.checks.loop_ranges import LoopRange, is_within, loop_range
from tilewright.transforms.checks.narrowing import leave_unless

MAX_TRIPS = 2**16  # few loops take more, and an endless one takes as many within a tenth of a second


class HopefulCopier(LoopCopier):
    def __init__(self, builder: Builder, mapped: dict[Value, Value]) -> None:
        super().__init__(builder)
        self.mapped, self.restart = mapped, Label()
        self.hoped_for: set[int] = set()  # the sites that only compare
        self.trip_tests: dict[Value, Loop] = {}
        self._untested: list[Value] = []  # whether each check of a group passes
        self._deferred: dict[Check, Label] = {}  # until that loop ends
        self._extra: dict[Label, Value] = {}  # a `for` loop's deferred checks so far, or a `while` loop's trips
        self._while_loops: list[tuple[Label, list[Value]]] = []  # each with the tests of its trips

    def inline(self, ops: Sequence[Op]) -> None:
        for group in grouped([op for op in ops if not (self._while_loops and _only_leaves_after_a_fault(op))]):
            super().inline(group)
            if self._untested:
                leave_unless(self.builder, functools.reduce(self.builder.and_, self._untested), self.restart)
                self._untested = []

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        builder = self.builder
        if isinstance(op, Loop):
            return self._count_trips(op, operands)
        if isinstance(op, Exit) and op.target in self._extra:
            return builder.exit(op.target, [*operands, self._extra[op.target]]).results
        if isinstance(op, Faulted) and self._while_loops:  # or else its loop is round the stretch
            label, tests = self._while_loops[-1]
            tests.append(builder.lt(self._extra[label], MAX_TRIPS))
            self._untested.append(tests[-1])
            return [builder.const(False, bool_)]
        if isinstance(op, Check | Require) and op not in self.settled:
            return self._hope(op, operands)
        return super().rewrite(op, operands)

    def _hope(self, op: Check | Require, operands: list[Value]) -> list[Value]:
        builder = self.builder
        self.hoped_for.add(op.site)
        if isinstance(op, Require):
            self._untested.append(operands[0])
            return []
        index, limit, active = operands
        inside = is_within(builder, index, limit)
        passes = builder.or_(builder.apply("not", active), inside)
        if loop := self._deferred.get(op):
            self._extra[loop] = builder.and_(self._extra[loop], passes)
            return [inside]
        self._untested.append(passes)
        return [builder.true() if active.constant else inside]

    def _count_trips(self, loop: Loop, operands: list[Value]) -> Sequence[Value]:
        builder = self.builder
        initial = [*operands, builder.const(0)]
        self._while_loops.append((loop.label, []))
        with builder.inside(Region([Value(*value.type) for value in initial])) as body:
            self.mapped.update(zip(loop.carried, body.params, strict=False))
            self.fill(loop, [builder.add(body.params[-1], 1)])
        builder.location = loop.location
        copy = builder.insert(Loop(initial, body, loop.label))
        self.trip_tests.update(dict.fromkeys(self._while_loops.pop()[1], copy))
        return []

    def versions_of(self, loop: For) -> Sequence[Value]:
        certain = _made_in_every_trip(loop)
        found = loop_range(loop, loop.body.find(Check) if may_copy(loop) else certain)
        if found is None or not set(found.chains) <= set(certain):
            return super().versions_of(loop)
        leave_unless(self.builder, self.test(found), self.restart)
        return self.copy_without(loop, found)

    def copy_without(self, loop: For, found: LoopRange | None, extra: Sequence[Value] = ()) -> Sequence[Value]:
        """An innermost loop tests its checks when it ends, so that the loads of several trips can be in flight."""
        checks = [op for op in loop.body.ops if isinstance(op, Check) and not (found and op in found.chains)]
        if not checks or escapes(loop) or any(op.is_loop for op in loop.body.walk()):
            return super().copy_without(loop, found)
        self._deferred = dict.fromkeys(checks, loop.label)
        *results, all_passed = super().copy_without(loop, found, [self.builder.true()])
        self._deferred = {}
        leave_unless(self.builder, all_passed, self.restart)
        return results

    def fill(self, loop: AnyLoop, extra: Sequence[Value]) -> None:
        self._extra.update(zip([loop.label], extra, strict=False))
        self.inline(loop.body.ops)
        self._extra.pop(loop.label, None)


def _only_leaves_after_a_fault(op: Op) -> bool:
    """Without that branch, a loop's trips can be tested together with its first checks."""
    if not isinstance(op, If) or not isinstance(op.condition.op, Faulted) or op.results:
        return False
    stay, *others = op.otherwise.ops
    return isinstance(stay, Exit) and stay.target is op.label and not others


def _made_in_every_trip(loop: For) -> list[Check]:
    """If one of these would fail at either end of the loop, the kernel has a fault."""
    if escapes(loop):
        return []
    checks = []
    for op in loop.body.ops:
        if escapes(op):
            break
        if isinstance(op, Check) and op.active.constant:
            checks.append(op)
    return checks
