"""Computes in 32 bits what a hopeful copy's checks keep small, such as the two ends of a binary search.

Each carried integer is supposed small, until some trip might make it large. Where one may not start small, the copy
tests that before the loop. It also tests that the tensors are short.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from tilewright.dtypes import int32, int64, unsigned
from tilewright.ir.builder import Builder
from tilewright.ir.core import Label, Op, Region, Type, Value
from tilewright.ir.ops.control import AnyLoop, Control, Exit, For, If, Loop, Scope
from tilewright.ir.ops.memory import Read, Write
from tilewright.ir.ops.values import Apply, LaunchArgument
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.roots import Argument
from tilewright.safety.bounds.intervals import Interval, are_disjoint, within
from tilewright.safety.bounds.ranges import Ranges, any_launch

_SMALL = -(2**30), 2**30 - 1  # so that the sum of two fits in 32 bits
_KEEPS_MAGNITUDE = ("add", "sub", "cast", "minimum", "maximum", "where", "shr", "floordiv", "mul")
_WIDTH_MATTERS = ("popcount", "clz")


def leave_unless(builder: Builder, condition: Value, target: Label) -> None:
    if condition.constant is not True:
        label, sides = Label(), (Region(), Region())
        for side, to in zip(sides, (label, target), strict=True):
            with builder.inside(side):
                builder.exit(to)
        builder.insert(If(condition, *sides, label))


def are_short(builder: Builder, program: Program) -> Value:
    """Whether every length is small that the program reads, or that gives its grid."""
    read = (op.which for op in program.body.find(LaunchArgument) if op.which.kind == "shape")
    cut = (Argument("shape", x.name, i) for x in program.roots.values() for i, size in enumerate(x.piece or ()) if size)
    lengths = map(builder.argument, dict.fromkeys([*read, *cut]))
    return builder.le(functools.reduce(builder.or_, lengths, builder.const(0, int64)), _SMALL[1])


def _if_short(which: Argument) -> Interval | None:
    return (0, _SMALL[1]) if which.kind == "shape" else any_launch(which)


def narrow(program: Program, hopeful: Collection[Scope]) -> Program:
    loops = [loop for copy in hopeful for loop in copy.body.find(AnyLoop)]
    small = {value for loop in loops for value in loop.carried if value.dtype is int64}
    indices = _indices(program.body)
    while True:
        ranges = _Supposing(program, small, indices)
        if not ranges.refuted:
            return _Narrower(hopeful, ranges).run(program)
        small -= ranges.refuted


def _indices(body: Region) -> set[Value]:
    """The values that are about as large as some index, and so are worth testing for being small."""
    sources: dict[Value, list[Value]] = {}
    targets = {op.label: op for op in body.find(Control)}
    for jump in body.find(Exit):
        target = targets[jump.target]
        for at, value in enumerate(jump.values):
            sources.setdefault(target.slots[at], []).append(value)
    for loop in body.find(AnyLoop):
        for carried, initial in zip(loop.carried, loop.initial, strict=True):
            sources.setdefault(carried, []).append(initial)
        sources.update({result: [carried] for result, carried in zip(loop.results, loop.carried, strict=False)})
    pending = [x for op in body.walk() if isinstance(op, Read | Write) for x in op.coordinates]
    found = set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.op.operands if value.op.kind in _KEEPS_MAGNITUDE else sources.get(value, [])
    return found


class _Supposing(Ranges):
    """The ranges, if the `small` carried values are so at the start of each trip. They hold only if none is refuted."""

    longest = _SMALL[1]

    def __init__(self, program: Program, small: set[Value], indices: set[Value]) -> None:
        self._small, self._indices = small, indices
        self.refuted: set[Value] = set()
        self.tested: set[Value] = set()  # those that may not start small
        super().__init__(program, _if_short, ())

    def _on_loop(self, op: Loop) -> bool:
        self._suppose(op)
        super()._on_loop(op)
        self._confirm(op)
        return False

    def _on_for(self, op: For) -> None:
        self._suppose(op)
        super()._on_for(op)
        self._confirm(op)
        self.found.update(
            {x: _SMALL for x, carried in zip(op.results, op.carried, strict=True) if carried in self._small}
        )

    def _suppose(self, loop: AnyLoop) -> None:
        for carried, initial in zip(loop.carried, loop.initial, strict=True):
            if carried in self._small:
                self.found[carried] = _SMALL
                if not within(self.of(initial), _SMALL):
                    is_likely = carried in self._indices and not are_disjoint(self.of(initial), _SMALL)
                    (self.tested if is_likely else self.refuted).add(carried)

    def _confirm(self, loop: AnyLoop) -> None:
        for carried, passed in zip(loop.carried, self._exit_ranges.get(loop.label, ()), strict=False):
            if carried in self._small and passed and not within(passed, _SMALL):
                self.refuted.add(carried)


class _Narrower(Rewriter):
    """A narrow value is mapped to a cast of its 32 bits, which the builder undoes for each narrow user."""

    def __init__(self, hopeful: Collection[Scope], ranges: _Supposing) -> None:
        super().__init__()
        self.hopeful, self.ranges = hopeful, ranges
        self._restart: Label | None = None  # inside a hopeful copy
        self._slots: dict[Label, list[Type]] = {}

    def _is_narrow(self, value: Value) -> bool:
        return value.dtype is int64 and within(self.ranges.found.get(value, int64.limits), int32.limits)

    def _narrowed_type(self, value: Value) -> Type:
        return (int32, ()) if self._is_narrow(value) else value.type

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        builder = self.builder
        if isinstance(op, Scope) and op in self.hopeful:
            self._restart = op.label
            results = super().rewrite(op, operands)
            self._restart = None
            return results
        if self._restart is None:
            return super().rewrite(op, operands)
        if isinstance(op, Exit) and op.target in self._slots:
            cast = (builder.cast(x, dtype) for x, (dtype, _) in zip(operands, self._slots[op.target], strict=True))
            return builder.exit(op.target, list(cast)).results
        if isinstance(op, Control):
            return self._control(op, operands, self._restart)
        if isinstance(op, Apply):
            return [builder.cast(self._within(op) or self._apply(op, operands), op.result.dtype)]
        return super().rewrite(op, operands)

    def _apply(self, op: Apply, operands: list[Value]) -> Value:
        wide = [value for value in (*op.inputs, op.result) if value.dtype is int64]
        if all(map(self._is_narrow, wide)) and op.kind not in _WIDTH_MATTERS:
            operands = [self.builder.cast(x, int32) if x.dtype is int64 else x for x in operands]
        return self.builder.apply(op.kind, *operands)

    def _within(self, op: Apply) -> Value | None:
        """`0 <= index and index < limit` is one unsigned comparison, if the limit is not negative."""
        builder = self.builder
        match op.kind, *(x.op for x in op.inputs):
            case "and", Apply(kind="le", inputs=[zero, index]), Apply(kind="lt", inputs=[same, limit]):
                if zero.constant == 0 and same is index and index.dtype is int64 and self.ranges.of(limit)[0] >= 0:
                    dtype = int32 if self._is_narrow(index) and self._is_narrow(limit) else int64
                    pair = (builder.cast(self.mapped[x], dtype) for x in (index, limit))
                    return builder.lt(*(builder.cast(x, unsigned(dtype.size)) for x in pair))
        return None

    def _control(self, op: Control, operands: list[Value], restart: Label) -> list[Value]:
        builder = self.builder
        slots = self._slots[op.label] = [self._narrowed_type(slot) for slot in op.slots]
        params: list[Type] = []
        if isinstance(op, AnyLoop):
            for carried, initial in zip(op.carried, op.initial, strict=True):
                if carried in self.ranges.tested:
                    distance = builder.cast(builder.sub(self.mapped[initial], _SMALL[0]), unsigned(8))
                    leave_unless(builder, builder.le(distance, _SMALL[1] - _SMALL[0]), restart)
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
