"""Finds how few bits an integer of thread IR really has, from its type and from the arithmetic that made it."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tilewright.ir.core import Op, Region, Value
from tilewright.ir.ops.threads import Join, Pick
from tilewright.ir.ops.values import Apply, Cast, Const
from tilewright.safety.bounds.intervals import RULES, Interval, hull, within


class Field(NamedTuple):
    """An integer that equals `(source & mask) + offset`. If the field is signed, its top bit counts as negative."""

    source: Value
    mask: int
    is_signed: bool
    offset: int
    is_masked: bool = False  # whether the program applies the mask, which is otherwise only what the range allows

    @property
    def bits(self) -> int:
        return self.mask.bit_length()


class Ranges:
    """The interval of each integer. What is loaded, or carried by a loop or a branch, may be anything of its type."""

    def __init__(self, body: Region) -> None:
        self._known: dict[Value, Interval] = {}  # only for results that cannot have wrapped
        for op in body.walk():
            if len(op.results) == 1 and op.result.dtype.is_integer:
                interval = self._unwrapped(op)
                if interval is not None and within(interval, op.result.dtype.limits):
                    self._known[op.result] = interval

    def of(self, value: Value) -> Interval:
        return self._known.get(value, value.dtype.limits)

    def never_wraps(self, value: Value) -> bool:
        return value in self._known

    def magnitude(self, value: Value) -> int:
        return max(map(abs, self.of(value)))

    def field(self, value: Value) -> Field:
        """Take off the constants that were added last, and a mask, since a conversion applies both for nothing."""
        offset = 0
        while value in self._known:
            op = value.op
            if isinstance(op, Cast):
                value = op.source
            elif op.kind in ("add", "sub") and op.operands[1].constant is not None:
                value, term = op.operands
                offset += term.constant if op.kind == "add" else -term.constant
            else:
                break
        if value.op.kind == "and":
            source, mask = value.op.operands
            if mask.constant is not None and mask.constant >= 0:
                return Field(source, mask.constant, False, offset, is_masked=True)
        low, high = self.of(value)
        bits = high.bit_length() if low >= 0 else max(~low, high).bit_length() + 1
        return Field(value, 2**bits - 1, low < 0, offset)

    def _unwrapped(self, op: Op) -> Interval | None:
        if isinstance(op, Const):
            return int(op.value.min()), int(op.value.max())
        operands = op.operands[1:] if op.kind == "where" else op.operands
        if not all(operand.dtype.is_integer for operand in operands):
            return None
        if isinstance(op, Cast | Pick | Join) or op.kind == "where":
            return functools.reduce(hull, map(self.of, operands))
        if isinstance(op, Apply) and op.kind in RULES:
            return RULES[op.kind](*map(self.of, operands))
        return None
