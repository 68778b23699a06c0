"""Keeps what lies past an edge, or is masked, out of the gradients.

Such an element has a zero gradient, and may have any slope: a row of padding has an infinite `rsqrt`. So in the chain
rule zero wins over infinity and NaN. That costs a select, which is left out where both factors are sure to be finite.
"""

from __future__ import annotations

import math

from tilewright.ir.core import Op, Value
from tilewright.ir.ops.memory import Gather, Load
from tilewright.ir.ops.tiles import Arange, Dot, Rearrangement, Reduce, Slice, Take
from tilewright.ir.ops.values import Cast, Const, LaunchArgument
from tilewright.language import functions
from tilewright.language.arithmetic import where
from tilewright.language.tile import Tile
from tilewright.transforms.gradients.writing import current_builder

_KEEP_FINITE = frozenset([
    "add", "sub", "mul", "mul_unfused", "fma", "neg", "abs", "minimum", "maximum", "at_least", "at_most", "where",
    "mul_unless_zero", "sin", "cos", "tanh", "atan", "erf", "erfc", "detach", "floor", "ceil", "trunc", "rint",
])  # fmt: skip


def times(gradient: Tile, slope: Tile | int) -> Tile:
    if not isinstance(slope, Tile):
        return gradient if slope == 1 else -gradient if slope == -1 else gradient * slope
    match is_finite(gradient._value), is_finite(slope._value, trusts_inputs=False):
        case True, True:
            return gradient * slope
        case True, False:
            return functions.elementwise("mul_unless_zero", gradient, slope)
        case False, True:
            return functions.elementwise("mul_unless_zero", slope, gradient)
    return functions.elementwise("mul_unless_either_zero", gradient, slope)


def as_factor(operand: Tile) -> Tile:
    """An operand of `@` that a zero gradient keeps out of the sums."""
    return operand if is_finite(operand._value) else where(functions.isfinite(operand), operand, 0)


def is_finite(value: Value, *, trusts_inputs: bool = True) -> bool:
    """Whether it is, in padding too, unless a product overflows. A mask may be there to hide an input's NaN."""
    known, seen, pending = current_builder().finite[trusts_inputs], set(), [value]
    while pending:
        value = pending.pop()
        if value.dtype.is_float and value not in known and value not in seen:
            if (sources := _sources(value.op, trusts_inputs)) is None:
                return False
            seen.add(value)
            pending += sources
    known.update(seen)
    return True


def _sources(op: Op, trusts_inputs: bool) -> list[Value] | None:
    """The values that must be finite for its result to be, or None if that is not enough."""
    match op:
        case Const():
            return [] if math.isfinite(op.constant) else None
        case Load() | Gather():
            return [op.fill] if trusts_inputs and not op.root.writable else None
        case Reduce():
            return op.tiles if all(inner.kind in _KEEP_FINITE for inner in op.combine.ops[:-1]) else None
        case Cast() | Rearrangement() | Slice() | Take() | Dot() | Arange() | LaunchArgument():
            return op.operands
    return op.operands if op.kind in _KEEP_FINITE else None
