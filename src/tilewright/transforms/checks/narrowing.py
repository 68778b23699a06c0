"""Computes in 32 bits what a hopeful copy's checks keep small, and drops the tests that cannot fail.

Both rest on `induction`. So the copy first tests that the tensors are short, and before a loop that it starts small.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

from tilewright.dtypes import int32, int64, unsigned
from tilewright.ir.builder import Builder
from tilewright.ir.core import Label, Op, Region, Type, Value
from tilewright.ir.ops.control import AnyLoop, Control, Exit, For, If, Loop, Scope
from tilewright.ir.ops.values import Apply, LaunchArgument
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter
from tilewright.safety.bounds.intervals import within
from tilewright.safety.bounds.specialise import WIDTH_MATTERS
from tilewright.transforms.checks.induction import SMALL, Induction, induce, range_test


def leave_unless(builder: Builder, condition: Value, target: Label) -> None:
    if condition.constant is not True:
        label, sides = Label(), (Region(), Region())
        for side, to in zip(sides, (label, target), strict=True):
            with builder.inside(side):
                builder.exit(to)
        builder.insert(If(condition, *sides, label))


def _are_short(builder: Builder, program: Program) -> Value:
    """Whether every length is small that the program reads, or that gives its grid."""
    read = (op.which for op in program.body.find(LaunchArgument) if op.which.kind == "shape")
    cut = (x.length(i) for x in program.roots.values() for i, size in enumerate(x.piece or ()) if size)
    lengths = map(builder.argument, dict.fromkeys([*read, *cut]))
    return builder.le(functools.reduce(builder.or_, lengths, builder.const(0, int64)), SMALL[1])


def narrow(program: Program, hopeful: Collection[Scope], trip_tests: Mapping[Value, Loop]) -> Program:
    ranges = induce(program, hopeful)
    needless = ranges.passing | {test.op for test, loop in trip_tests.items() if loop in ranges.ending}
    return _Narrower(program, hopeful, ranges, needless).run(program)


class _Narrower(Rewriter):
    """A narrow value is mapped to a cast of its 32 bits, which the builder undoes for each narrow user."""

    def __init__(self, program: Program, hopeful: Collection[Scope], ranges: Induction, needless: set[Op]) -> None:
        super().__init__()
        self.program, self.hopeful, self.ranges, self.needless = program, hopeful, ranges, needless
        self._restart: Label | None = None  # inside a hopeful copy
        self._slots: dict[Label, list[Type]] = {}

    def _is_narrow(self, value: Value) -> bool:
        return value.dtype is int64 and within(self.ranges.found.get(value, int64.limits), int32.limits)

    def _narrowed_type(self, value: Value) -> Type:
        return (int32, ()) if self._is_narrow(value) else value.type

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        builder = self.builder
        if isinstance(op, Scope) and op in self.hopeful:
            with builder.inside(Region()) as body:
                leave_unless(builder, _are_short(builder, self.program), op.label)  # itself in 64 bits
                self._restart = op.label
                self.inline(op.body.ops)
                self._restart = None
            return builder.insert(Scope(body, op.label)).results
        if self._restart is None:
            return super().rewrite(op, operands)
        if isinstance(op, Exit) and op.target in self._slots:
            cast = (builder.cast(x, dtype) for x, (dtype, _) in zip(operands, self._slots[op.target], strict=True))
            return builder.exit(op.target, list(cast)).results
        if isinstance(op, Control):
            return self._control(op, operands, self._restart)
        if op in self.needless:
            return [builder.true()]
        if isinstance(op, Apply):
            return [builder.cast(self._within(op) or self._apply(op, operands), op.result.dtype)]
        return super().rewrite(op, operands)

    def _apply(self, op: Apply, operands: list[Value]) -> Value:
        wide = [value for value in (*op.inputs, op.result) if value.dtype is int64]
        if all(map(self._is_narrow, wide)) and op.kind not in WIDTH_MATTERS:
            operands = [self.builder.cast(x, int32) if x.dtype is int64 else x for x in operands]
        return self.builder.apply(op.kind, *operands)

    def _within(self, op: Apply) -> Value | None:
        """`0 <= index and index < limit` is one unsigned comparison, if the limit is not negative."""
        builder = self.builder
        if not (pair := range_test(op)) or pair[0].dtype is not int64 or self.ranges.of(pair[1])[0] < 0:
            return None
        dtype = int32 if all(map(self._is_narrow, pair)) else int64
        return builder.lt(*(builder.cast(builder.cast(self.mapped[x], dtype), unsigned(dtype.size)) for x in pair))

    def _control(self, op: Control, operands: list[Value], restart: Label) -> list[Value]:
        builder = self.builder
        slots = self._slots[op.label] = [self._narrowed_type(slot) for slot in op.slots]
        params: list[Type] = []
        if isinstance(op, AnyLoop):
            for carried, initial in zip(op.carried, op.initial, strict=True):
                if carried in self.ranges.tested:
                    distance = builder.cast(builder.sub(self.mapped[initial], SMALL[0]), unsigned(8))
                    leave_unless(builder, builder.le(distance, SMALL[1] - SMALL[0]), restart)
            bounds = [x.type for x in op.deciding]
            if isinstance(op, For) and all(map(self._is_narrow, op.deciding)) and abs(op.step) < 2**31:
                bounds = [(int32, ())] * 2
            operands = [builder.cast(x, dtype) for x, (dtype, _) in zip(operands, [*bounds, *slots], strict=True)]
            params = [*bounds[:1], *slots]
        regions = []
        for region in op.regions:
            with builder.inside(Region([Value(*kind) for kind in params])) as copy:
                self._widen(region.params, copy.params)
                self.inline(region.ops)
            regions.append(copy)
        builder.location = op.location
        results = builder.insert(op.with_operands(operands, regions), slots[: len(op.results)]).results
        return [builder.cast(new, old.dtype) for new, old in zip(results, op.results, strict=True)]

    def _widen(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        self.mapped.update({x: self.builder.cast(y, x.dtype) for x, y in zip(old, new, strict=True)})
