"""The alignment analysis: what divides each integer, and along which index bits a tile is constant or counts up.

It lets neighbouring elements of an access move in one instruction. Wrapping keeps every one of these facts.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.backends.cuda.setting import Setting
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.layout import inverted, log2
from tilewright.ir.ops.control import AnyLoop, Control, Exit, For
from tilewright.ir.ops.faults import Check
from tilewright.ir.ops.memory import Gather
from tilewright.ir.ops.scheduled import ConvertLayout
from tilewright.ir.ops.tiles import Arange, Rearrangement
from tilewright.ir.ops.values import Apply, Cast, Const, LaunchArgument, Pointwise
from tilewright.ir.projections import source_bits

_MAX_FACTOR = 16
_ALL_BITS = -1


class Facts(NamedTuple):
    """What holds for every element of an integer or bool value."""

    factor: int = 1  # a power of two that divides it
    constant: int = 0  # a mask of the index bits that it does not depend on
    counting: tuple[int, ...] = ()  # the index bits that are its own lowest bits, and affect none of its others

    def constant_along(self, bits: Sequence[int]) -> tuple[int, ...]:
        """As many of the first of `bits` as it does not depend on."""
        return tuple(itertools.takewhile(self.constant.__and__, bits))

    def aligned_along(self, bits: Sequence[int]) -> tuple[int, ...]:
        """The same, and only so many that it is a multiple of the length of a run along them."""
        return self.constant_along(bits)[: log2(self.factor)]

    def meet(self, other: Facts) -> Facts:
        """What holds for a value that may be either."""
        agreed = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(self.counting, other.counting, strict=False))
        return Facts(min(self.factor, other.factor), self.constant & other.constant, tuple(bit for bit, _ in agreed))


class Alignment:
    """A carried value is taken to keep what it starts with, and the body is walked again until that is true."""

    def __init__(self, setting: Setting, body: Region, max_factor: int = _MAX_FACTOR) -> None:
        self._setting, self._max_factor = setting, max_factor
        self._facts: dict[Value, Facts] = {}
        self._controls: dict[Label, Control] = {}
        self._settled = False
        while not self._settled:
            self._settled = True
            for op in body.walk():
                self._visit(op)

    def of(self, value: Value) -> Facts:
        facts = self._facts.get(value, Facts())
        return facts if value.shape else Facts(facts.factor, _ALL_BITS)

    def factor(self, value: Value) -> int:
        return self.of(value).factor

    def _visit(self, op: Op) -> None:
        if isinstance(op, Control):
            self._controls[op.label] = op
            if isinstance(op, For):
                self._facts[op.index] = Facts(math.gcd(self.factor(op.start), op.step))
            if isinstance(op, AnyLoop):
                self._assign(op, op.initial)
        elif isinstance(op, Exit) and op.target in self._controls:
            self._assign(self._controls[op.target], op.values)
        elif len(op.results) == 1 and _is_followed(op.result):
            facts = self._compute(op)
            self._facts[op.result] = facts._replace(factor=math.gcd(facts.factor, self._max_factor))

    def _assign(self, op: Control, values: Sequence[Value]) -> None:
        for i, (slot, value) in enumerate(zip(op.slots, values, strict=True)):
            if _is_followed(slot):
                known = self._facts.get(slot)
                facts = self.of(value) if known is None else self.of(slot).meet(self.of(value))
                self._settled &= not op.is_loop or known in (None, facts)
                self._facts.update(dict.fromkeys([slot, *op.results[i : i + 1]], facts))

    def _compute(self, op: Op) -> Facts:
        match op:
            case Const():
                return Facts(int(op.constant))
            case LaunchArgument(which=which) if which.kind == "shape":
                memory = self._setting.memory_of(which.name)
                return Facts(memory.alignment if memory.whole and memory.order[0] == which.axis else 1)
            case LaunchArgument(which=which) if which.kind == "scalar" and which.name in self._setting.multiples:
                return Facts(_MAX_FACTOR)
            case Arange():
                return Facts(counting=tuple(1 << i for i in range(min(log2(op.result.size), op.result.dtype.bits - 1))))
            case ConvertLayout(tile=tile):
                return self.of(tile)
            case Rearrangement():
                return self._rearranged(op)
            case Cast(source=source) if source.dtype.is_integer and op.result.dtype.is_integer:
                facts = self.of(source)
                return facts._replace(counting=facts.counting[: op.result.dtype.bits - 1])
            case Check():
                inside = self._below(op.index, op.limit).constant
                return Facts(constant=inside & self.of(op.active).constant)
            case Apply():
                return self._applied(op)
            case Pointwise():
                return Facts(constant=self._constant_in_all(op.operands))
            case Gather() if not op.root.writable:
                return Facts(constant=self._constant_in_all(op.operands))
        return Facts()

    def _constant_in_all(self, values: Sequence[Value]) -> int:
        return functools.reduce(int.__and__, (self.of(value).constant for value in values), _ALL_BITS)

    def _rearranged(self, op: Rearrangement) -> Facts:
        source, bits = self.of(op.source), source_bits(op) if op.source.shape else {}
        varying = sum(bit for bit, old in bits.items() if not source.constant & old)
        return Facts(source.factor, ~varying, tuple(map(inverted(bits).__getitem__, source.counting)))

    def _below(self, value: Value, limit: Value) -> Facts:
        """An aligned run lies all below an aligned limit, or not at all."""
        runs = self.of(limit).aligned_along(self.of(value).counting)
        return Facts(constant=self._constant_in_all([value, limit]) | sum(runs))

    def _is_positive(self, value: Value) -> bool:
        """A constant, or a length of a tensor that TMA could describe, since those have no empty axis."""
        match value.op:
            case Cast(source=source) if value.dtype.is_integer and value.dtype.size >= 4 and source.constant is None:
                return self._is_positive(source)
            case LaunchArgument(which=which) if which.kind == "shape":
                return self._setting.memory_of(which.name).describable
        return value.constant is not None and value.constant > 0

    def _applied(self, op: Apply) -> Facts:
        constant, inputs = self._constant_in_all(op.inputs), [self.of(value) for value in op.inputs]
        number = op.inputs[-1].constant
        match op.kind, inputs:
            case "add", [a, b]:
                counting = b.aligned_along(a.counting) or a.aligned_along(b.counting)
                return Facts(min(a.factor, b.factor), constant, counting)
            case "sub", [a, b]:
                return Facts(min(a.factor, b.factor), constant, b.aligned_along(a.counting))
            case "neg" | "minimum" | "maximum", _:
                return Facts(min(each.factor for each in inputs), constant)
            case "where", [condition, a, b]:
                either = a.meet(b)
                return Facts(either.factor, constant, condition.constant_along(either.counting))
            case "mul", [a, b]:
                return Facts(a.factor * b.factor, constant)
            case "and", [a, b] if number is not None and number > 0 and (number + 1).bit_count() == 1:
                kept = number.bit_length()
                return Facts(a.factor, constant | sum(a.counting[kept:]), a.counting[:kept])
            case "and", [a, b]:
                return Facts(max(a.factor, b.factor), constant)
            case "mod", [a, b] if self._is_positive(op.inputs[1]):
                return Facts(min(a.factor, b.factor), constant, b.aligned_along(a.counting))
            case "floordiv", [a, b] if self._is_positive(op.inputs[1]):
                return Facts(1, constant | sum(b.aligned_along(a.counting)))
            case "shl", [a, _] if number is not None and 0 <= number < 64:
                return Facts(a.factor << number, constant)
            case "shr", [a, _] if number is not None and 0 <= number < op.result.dtype.bits:
                return Facts(1, constant | sum(a.counting[:number]), a.counting[number:])
            case "lt", _:
                return self._below(*op.inputs)
            case "le", _:
                return self._below(*reversed(op.inputs))
        return Facts(constant=constant)


def _is_followed(value: Value) -> bool:
    return value.dtype.is_integer or value.dtype.kind == "bool"
