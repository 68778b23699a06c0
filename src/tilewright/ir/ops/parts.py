"""The operations of a kernel whose loop is split among blocks. Each block runs one part of a piece's trips."""

from __future__ import annotations

import math
from typing import Any

from tilewright.dtypes import DType, bool_, uint32
from tilewright.ir.core import Effect, Level, Op, Shape, Value, operation, types_of
from tilewright.ir.ops.rules import are_flags, are_scalars


@operation("part_index", Level.SCHEDULED)
class PartIndex(Op):
    """Which part of its piece this block runs. Part 0 is the owner's."""

    def is_well_typed(self) -> bool:
        return are_scalars(uint32, self.result)


@operation("part_count", Level.SCHEDULED)
class PartCount(Op):
    """How many blocks the tile scheduler gives this piece."""

    def is_well_typed(self) -> bool:
        return are_scalars(uint32, self.result)


@operation("combine_parts", Level.SCHEDULED, Effect.READS | Effect.WRITES | Effect.SYNCHRONIZES)
class CombineParts(Op):
    """Combines the `sums` of a piece's first `parts` parts in their order, each by the function that `kinds` names.

    It gives the totals, and then a flag, which is set in just one of those blocks. In others the totals mean nothing.
    """

    parts: Value
    sums: list[Value]
    kinds: tuple[str, ...]
    sizes: tuple[Shape, ...]  # of each sum, without padding

    def is_well_typed(self) -> bool:
        *totals, finishes = self.results
        return are_scalars(uint32, self.parts) and are_flags(finishes) and types_of(totals) == types_of(self.sums)


def identity(kind: str, dtype: DType) -> Any:
    """The number that changes no other, not even the sign of a zero."""
    if dtype.is_float:
        return {"add": -0.0, "minimum": math.inf, "maximum": -math.inf}[kind]
    low, high = (False, True) if dtype is bool_ else dtype.limits
    ones = -1 if dtype.kind == "int" else high
    return {"add": 0, "or": 0, "xor": 0, "and": ones, "minimum": high, "maximum": low}[kind]
