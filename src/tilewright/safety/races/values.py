"""What the walk over a thread kernel knows of each IR value, in all the block's threads at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.ir.core import Op, Value
from tilewright.ir.evaluate import EVALUATORS
from tilewright.ir.ops.groups import ThreadRank
from tilewright.ir.ops.values import Apply
from tilewright.ir.threads import BLOCK
from tilewright.safety.bounds.intervals import Interval
from tilewright.safety.bounds.ranges import Ranges
from tilewright.safety.races import affine, transfer
from tilewright.safety.races.affine import Affine
from tilewright.safety.races.budget import Budget
from tilewright.safety.races.reach import Reach

PURE_KINDS = frozenset({*EVALUATORS, "argument", "block_index", "thread_rank"})


class Values(dict[Value, Affine]):
    """Maps each IR value to its affine form in the current trip."""

    def __init__(self, threads: int, ranges: Ranges, budget: Budget) -> None:
        self._threads, self._ranges, self._budget = threads, ranges, budget
        # An operation that meets the same operands in another trip must give the same unknowns, so that they cancel.
        self._computed: dict[tuple[Any, ...], Affine] = {}

    def of(self, values: Sequence[Value]) -> list[Affine]:
        return [self[value] for value in values]

    def range_of(self, value: Value) -> Interval:
        return self._ranges.found.get(value) or value.dtype.limits

    def forget(self, values: Sequence[Value], level: int) -> None:
        """Make each value a new unknown, which is uniform in groups of `level` threads."""
        for value in values:
            self[value] = self._unknown(value, level)

    def compute(self, op: Op) -> None:
        """Define the result of one of the `PURE_KINDS`."""
        operands = self.of(op.operands)
        key = (op, *operands)
        result = self._computed.get(key)
        if result is None:
            result = self._computed[key] = self._only_value(op.result) or self._evaluate(op, operands)
        self[op.result] = result

    def assuming(self, reach: Reach, condition: Value, outcome: bool) -> Reach:
        """Narrow `reach` to the threads in which `condition` has this outcome."""
        value = self[condition]
        op = condition.op
        reach = reach.among(value.may_be(outcome))
        if not (reach.mask & value.may_be(not outcome)).any():
            return reach
        self._budget.spend(1)
        if isinstance(op, Apply) and op.kind == "not":
            return self.assuming(reach, op.inputs[0], not outcome)
        if isinstance(op, Apply) and op.kind == ("and" if outcome else "or"):
            left, right = op.inputs
            return self.assuming(self.assuming(reach, left, outcome), right, outcome)
        (guard,) = value.terms
        if guard.location is None:
            guard.location = op.location
        return reach.given(guard, outcome)

    def _only_value(self, value: Value) -> Affine | None:
        """This is how a launch's own integers come in, and the extents that follow from them."""
        low, high = self._ranges.found.get(value, (0, 1))
        return Affine(np.array([low], value.dtype.numpy)) if low == high else None

    def _evaluate(self, op: Op, operands: list[Affine]) -> Affine:
        if op.kind in EVALUATORS:
            return transfer.evaluate(op, operands, self._bounds(op.result), exact=op.result in self._ranges.exact)
        if isinstance(op, ThreadRank):
            return Affine(np.arange(self._threads, dtype=np.int32))
        return self._unknown(op.result, BLOCK)

    def _unknown(self, value: Value, level: int) -> Affine:
        return affine.unknown(level, self._bounds(value), value.op.location)

    def _bounds(self, value: Value) -> Interval | None:
        return None if value.dtype.is_float else self.range_of(value)
