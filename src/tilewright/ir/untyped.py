"""Untyped floats: those that come from literals, `float` parameters and integers alone.

The frontend builds them in float32. Once the whole kernel is known, `widen` makes those float64 that flow into a
float64 value or store, by data or by control.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import DType, float32, float64
from tilewright.ir.builder import Builder
from tilewright.ir.core import Label, Op, Region, Shape, Value
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.evaluate import EVALUATORS
from tilewright.ir.ops.control import AnyLoop, Control, Exit, Structured
from tilewright.ir.ops.memory import MemoryAccess
from tilewright.ir.ops.tiles import Broadcast, Combining, Dot, Rearrangement, Slice, Take
from tilewright.ir.ops.values import Apply, Asm, Bitcast, Cast, Const, LaunchArgument
from tilewright.ir.rewrite import needed

_KEEPING_THE_TYPE = (Apply, Rearrangement, Slice, Take, Dot)


class UntypedBuilder(Builder):
    """A builder that remembers where untyped floats start. It shares no value, since each may end in another type."""

    def __init__(self, region: Region) -> None:
        super().__init__(region, share=False)
        self.exact: dict[Value, Any] = {}  # each untyped constant, in float64
        self.conversions: set[Value] = set()  # from an integer or a weak scalar
        self.weak: set[Value] = set()  # run-time Python floats, which hold 64 bits and are not of type float64
        self.collective: dict[Value, int] = {}  # the floats that group operations give, numbered in order
        self.received: dict[Value, Value] = {}  # for each of those, the typed float32 that came from another thread
        self.beside_float64: set[Value] = set()  # those of them that the operation combined with a float64

    def untyped_const(self, number: Any) -> Value:
        value = self.const(number, float32)
        self.exact[value] = np.asarray(number, np.float64)
        return value

    def untyped_cast(self, value: Value) -> Value:
        if isinstance(value.op, Broadcast) and not value.op.source.shape:
            return self.broadcast(self.untyped_cast(value.op.source), value.shape)
        if value.constant is not None:
            return self.untyped_const(value.constant)
        converted = self.result(Cast(value), float32, value.shape)
        self.conversions.add(converted)
        return converted

    def typed(self, value: Value) -> Value:
        """Return the same float32 value, which now stays float32 wherever it flows."""
        if isinstance(value.op, Broadcast) and not value.op.source.shape:
            return self.broadcast(self.typed(value.op.source), value.shape)
        if isinstance(value.op, Const):
            return self.table(value.op.value, float32)
        return self.result(Cast(value), float32, value.shape)

    def collective_result(self, result: Value, operand: Value, number: int, meets_float64: bool) -> Value:
        """Make a group operation's `result` as untyped as its `operand`, through a select that later folds away."""
        linked = self.result(Apply("where", [self.true(), result, operand]), float32)
        self.received[linked] = result
        self.collective[linked] = number
        if meets_float64:
            self.beside_float64.add(linked)
        return linked

    def shared(self, op: Op, dtype: DType, shape: Shape = ()) -> Value:
        """Untyped constants are folded in both precisions."""
        result = super().shared(op, dtype, shape)
        if not isinstance(result.op, Const) or dtype not in (float32, float64):
            return result
        floats = [operand for operand in op.operands if operand.dtype.is_float]
        if not floats or any(operand not in self.exact for operand in floats):
            return result
        wide_op = op.with_operands(op.operands)
        wide_op.add_result(float64)
        arrays = [self.exact.get(x, x.op.value)[None] for x in op.operands if isinstance(x.op, Const)]
        with np.errstate(all="ignore"):
            exact = EVALUATORS[op.kind](wide_op, *arrays)[0]
        if dtype is float64:
            return self.table(exact, float64)
        self.exact[result] = np.asarray(exact)
        return result


class Widening(NamedTuple):
    """What reaches a float64. If any group operation does, the frontend must run again and move it as 64 bits."""

    parameters: frozenset[str]
    collectives: frozenset[int]


def widen(body: Region, builder: UntypedBuilder) -> Widening:
    """Change the program in place, and say which scalar parameters reach a float64."""
    roots = {op for op in body.walk() if _has_typed_float64(op, builder)}
    if not roots:
        return Widening(frozenset(), frozenset())
    untyped = _find_untyped(body, builder)

    def widenable_operands(op: Op) -> list[Value]:
        return [x for x in op.operands if not x.dtype.is_float or x.dtype is float64 or x in untyped]

    ops, reached = needed(body, roots.__contains__, widenable_operands)
    for op in ops:  # values that must have one type
        if isinstance(op, Combining):
            reached.update(op.results, op.combine.params)
        elif isinstance(op, AnyLoop):
            reached.update(result for result, slot in zip(op.results, op.carried, strict=False) if slot in reached)
    # An exponent becomes an integer, but must be that of the very float whose mantissa is used.
    reached.update(op.result for op in body.walk() if op.kind == "exponent" and op.operands[0] in reached)
    wide = reached & untyped
    moved_wide = wide | (builder.beside_float64 & untyped)
    collectives = frozenset(number for value, number in builder.collective.items() if value in moved_wide)
    if not collectives:
        _retype(body, wide, builder)
    arguments = (value.op.which for value in reached if isinstance(value.op, LaunchArgument))
    return Widening(frozenset(which.name for which in arguments if which.kind == "scalar"), collectives)


def _has_typed_float64(op: Op, builder: UntypedBuilder) -> bool:
    operands = op.operands
    if not operands or op.regions:
        return False
    if isinstance(op, (MemoryAccess, Bitcast, Asm)) and any(operand.dtype is float64 for operand in operands):
        return True
    return any(value.dtype is float64 and value not in builder.weak for value in op.results)


def _type_flows(body: Region) -> Iterator[tuple[Value, Value]]:
    """Yield each (source, target) pair in which the target takes its type from the source."""
    assigned: dict[Label, list[Sequence[Value]]] = {}  # the rows of values that an exit to each label defines
    for op in body.walk():
        if isinstance(op, _KEEPING_THE_TYPE):
            yield from ((operand, op.result) for operand in op.operands)
        elif isinstance(op, Exit):
            yield from _pairs(op.values, assigned[op.target])
        elif isinstance(op, Combining):
            count = len(op.tiles)
            assigned[op.label] = [op.combine.params[:count], op.combine.params[count:], op.results]
            yield from _pairs(op.tiles, assigned[op.label])
        elif isinstance(op, Structured):
            assigned[op.label] = [op.slots, op.results]
            if isinstance(op, AnyLoop):
                yield from _pairs(op.initial, assigned[op.label])


def _pairs(sources: Sequence[Value], rows: list[Sequence[Value]]) -> Iterator[tuple[Value, Value]]:
    for targets in rows:
        yield from zip(sources, targets, strict=False)


def _find_untyped(body: Region, builder: UntypedBuilder) -> set[Value]:
    """Find the float32 values that no typed float flows into."""
    successors: dict[Value, list[Value]] = {}
    for source, target in _type_flows(body):
        if source.dtype is target.dtype is float32 and source is not builder.received.get(target):
            successors.setdefault(source, []).append(target)
    untyped = {target for targets in successors.values() for target in targets} | {*builder.exact, *builder.conversions}
    typed = [source for source in successors if source not in untyped]
    while typed:
        reached = untyped.intersection(successors.get(typed.pop(), ()))
        untyped -= reached
        typed += reached
    return untyped


def _retype(body: Region, wide: set[Value], builder: UntypedBuilder) -> None:
    """Make the `wide` values float64, and round them again for each use that stays float32."""
    for value in wide:
        value.dtype = float64
        if isinstance(value.op, Const) and value in builder.exact:
            value.op.value = builder.exact[value]
    slots: dict[Label, Sequence[Value]] = {}

    def takes_wide(op: Op, position: int) -> bool:
        if isinstance(op, Exit):
            return slots[op.target][position] in wide
        if isinstance(op, Control):
            return op.slots[position - len(op.deciding)] in wide
        if isinstance(op, Combining):
            return op.slots[position] in wide
        if isinstance(op, Cast):
            return op.result.dtype is not float32
        if isinstance(op, Apply) and ELEMENTWISE[op.kind].predicate:
            return wide.issuperset(op.inputs)
        return not wide.isdisjoint(op.results)

    def visit(region: Region) -> None:
        ops = region.ops
        region.ops = []
        for op in ops:
            if isinstance(op, Structured):
                slots[op.label] = op.slots
            operands = op.operands
            for position, operand in enumerate(operands):
                if operand in wide and not takes_wide(op, position):
                    rounding = Cast(operand)
                    rounding.location = op.location
                    region.ops.append(rounding)
                    operands[position] = rounding.add_result(float32, operand.shape)
                    op.set_operands(operands)
            region.ops.append(op)
            for inner in op.regions:
                visit(inner)

    visit(body)
