"""Untyped floats: those that come from literals, `float` parameters and integers alone.

The frontend builds them in float32. Once the whole kernel is known, `widen` makes those float64 that flow into a
float64 value or store, by data or by control.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import DType, float32, float64
from tilewright.ir.builder import Builder
from tilewright.ir.core import Op, Region, Shape, Value
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.evaluate import EVALUATORS
from tilewright.ir.ops.values import Cast
from tilewright.ir.program import ACCESSES
from tilewright.ir.rewrite import needed

_COMBINING = ("reduce", "scan")
_KEEPING_THE_TYPE = (*ELEMENTWISE, "broadcast", "reshape", "permute", "slice", "dot")


class UntypedBuilder(Builder):
    """A builder that remembers where untyped floats start. It shares no value, since each may end in another type."""

    def __init__(self, region: Region) -> None:
        super().__init__(region, share=False)
        self.exact: dict[Value, Any] = {}  # each untyped constant, in float64
        self.conversions: set[Value] = set()  # from an integer or a weak scalar
        self.weak: set[Value] = set()  # run-time Python floats, which hold 64 bits and are not of type float64
        self.collective: dict[Value, int] = {}  # the floats that group operations give, numbered in order
        self.beside_float64: set[Value] = set()  # those of them that the operation combined with a float64

    def untyped_const(self, number: Any) -> Value:
        value = self.const(number, float32)
        self.exact[value] = np.asarray(number, np.float64)
        return value

    def untyped_cast(self, value: Value) -> Value:
        if value.op.kind == "broadcast" and not value.op.args[0].shape:
            return self.broadcast(self.untyped_cast(value.op.args[0]), value.shape)
        if value.constant is not None:
            return self.untyped_const(value.constant)
        self.conversions.add(converted := self.value("cast", [value], float32, value.shape))
        return converted

    def typed(self, value: Value) -> Value:
        """The same float32 value, which now stays float32 wherever it flows."""
        if value.op.kind == "broadcast" and not value.op.args[0].shape:
            return self.broadcast(self.typed(value.op.args[0]), value.shape)
        if value.op.kind == "const":
            return self.table(value.op.attrs["value"], float32)
        return self.value("cast", [value], float32, value.shape)

    def collective_result(self, result: Value, operand: Value, number: int, meets_float64: bool) -> Value:
        """`result`, as untyped as the `operand` that it came from by way of other threads."""
        linked = self.value("where", [self.true(), result, operand], float32)
        self.collective[linked] = number
        if meets_float64:
            self.beside_float64.add(linked)
        return linked

    def shared(self, op: Op, dtype: DType, shape: Shape = ()) -> Value:
        """Untyped constants are folded in both precisions."""
        args = op.operands
        result, floats = super().shared(op, dtype, shape), [arg for arg in args if arg.dtype.is_float]
        is_folded = result.op.kind == "const" and dtype in (float32, float64)
        if not is_folded or not floats or any(arg not in self.exact for arg in floats):
            return result
        twin = op.with_operands(args)
        twin.add_result(float64)
        with np.errstate(all="ignore"):
            exact = EVALUATORS[op.kind](twin, *(self.exact.get(arg, arg.op.attrs["value"])[None] for arg in args))[0]
        if dtype is float64:
            return self.table(exact, float64)
        self.exact[result] = np.asarray(exact)
        return result


class Widening(NamedTuple):
    """`collectives` must first travel as float64, so if there are any, the program is to be built again."""

    parameters: frozenset[str]
    collectives: frozenset[int]


def widen(body: Region, builder: UntypedBuilder) -> Widening:
    """Change the program in place, and say which scalar parameters reach a float64."""
    roots = {op for op in body.walk() if _has_typed_float64(op, builder)}
    if not roots:
        return Widening(frozenset(), frozenset())
    untyped = _find_untyped(body, builder)

    def operands(op: Op) -> list[Value]:
        return [arg for arg in op.args if not arg.dtype.is_float or arg.dtype is float64 or arg in untyped]

    ops, reached = needed(body, roots.__contains__, operands)
    for op in ops:  # values that must have one type
        if op.kind in _COMBINING:
            reached.update(op.results, op.regions[0].params)
        elif op.is_loop:
            reached.update(result for result, slot in zip(op.results, op.carried, strict=False) if slot in reached)
    wide = reached & untyped
    travelling = wide | (builder.beside_float64 & untyped)
    collectives = frozenset(number for value, number in builder.collective.items() if value in travelling)
    if not collectives:
        _retype(body, wide, builder)
    parameters = (value.op.attrs["which"] for value in reached if value.op.kind == "argument")
    return Widening(frozenset(which.name for which in parameters if which.kind == "scalar"), collectives)


def _has_typed_float64(op: Op, builder: UntypedBuilder) -> bool:
    if op.kind in (*ACCESSES, "bitcast", "asm") and any(arg.dtype is float64 for arg in op.args):
        return True
    computed = op.results if op.args and not op.regions else ()
    return any(value.dtype is float64 and value not in builder.weak for value in computed)


def _flows(body: Region) -> Iterator[tuple[Value, Value]]:
    """Each pair of values of which the second has the type of the first."""
    slots: dict[object, list[list[Value]]] = {}
    for op in body.walk():
        if op.kind == "exit":
            passed, targets = op.args, slots[op.attrs["target"]]
        elif op.regions:
            params = op.regions[0].params
            alike = [params[: len(op.args)], params[len(op.args) :]] if op.kind in _COMBINING else [op.slots]
            slots[op.attrs["label"]] = targets = [*alike, op.results]
            passed = op.args if op.kind in _COMBINING else op.initial if op.is_loop else []
        else:
            yield from ((arg, op.result) for arg in op.args if op.kind in _KEEPING_THE_TYPE)
            continue
        yield from (pair for values in targets for pair in zip(passed, values, strict=False))


def _find_untyped(body: Region, builder: UntypedBuilder) -> set[Value]:
    """All that no typed float flows into."""
    later: dict[Value, list[Value]] = {}
    for source, target in _flows(body):
        is_bypassed = target in builder.collective and source is target.op.args[1]
        if source.dtype is target.dtype is float32 and not is_bypassed:
            later.setdefault(source, []).append(target)
    untyped = {target for targets in later.values() for target in targets} | {*builder.exact, *builder.conversions}
    typed = [source for source in later if source not in untyped]
    while typed:
        reached = untyped.intersection(later.get(typed.pop(), ()))
        untyped -= reached
        typed += reached
    return untyped


def _retype(body: Region, wide: set[Value], builder: UntypedBuilder) -> None:
    """A use that stays float32 gets the wide value rounded."""
    for value in wide:
        value.dtype = float64
        if value in builder.exact:
            value.op.value = builder.exact[value]
    slots: dict[object, list[Value]] = {}

    def takes_wide(op: Op, position: int) -> bool:
        if op.kind == "exit":
            return slots[op.attrs["target"]][position] in wide
        if op.regions:
            return slots[op.attrs["label"]][position - len(op.deciding)] in wide
        if op.kind == "cast":
            return op.result.dtype is not float32
        if op.kind in ELEMENTWISE and ELEMENTWISE[op.kind].predicate:
            return wide.issuperset(op.args)
        return not wide.isdisjoint(op.results)

    def visit(region: Region) -> None:
        ops, region.ops = region.ops, []
        for op in ops:
            if op.regions:
                slots[op.attrs["label"]] = op.slots
            for position, arg in enumerate(op.args):
                if arg in wide and not takes_wide(op, position):
                    region.ops.append(rounding := Cast(arg))
                    rounding.location = op.location
                    rounded = rounding.add_result(float32, arg.shape)
                    op.set_operands([*op.operands[:position], rounded, *op.operands[position + 1 :]])
            region.ops.append(op)
            for inner in op.regions:
                visit(inner)

    visit(body)
