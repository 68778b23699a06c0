"""The reverse of element-wise operations, from the derivatives in their table."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from tilewright.errors import CompileError
from tilewright.ir.core import Op
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.ops.values import Apply, Cast
from tilewright.language import functions, shapes
from tilewright.language.arithmetic import where
from tilewright.language.tile import Tile
from tilewright.transforms.gradients.finiteness import times
from tilewright.transforms.gradients.writing import wide

_ASYMPTOTIC = (691 / 32760, 1 / 132, 1 / 240, 1 / 252, 1 / 120, 1 / 12)  # of digamma's series in 1 / x**2, last first
_SHIFT = 10  # from here on, that series is exact in float64


def pull_back(op: Op, operands: Sequence[Tile], result: Tile, gradient: Tile) -> Sequence[Tile | None]:
    """Give each operand's gradient, in the result's shape, or None where it is zero."""
    if isinstance(op, Cast):
        return [gradient.astype(wide(op.source.dtype))]
    if not isinstance(op, Apply):
        advice = "Compute it with arithmetic, or with tw.copysign, tw.ldexp or tw.frexp on float32 or float64."
        raise CompileError("a float that is made from another's bits cannot be differentiated", advice, op.location)
    if op.kind == "where":
        return [None, where(operands[0], gradient, 0), where(operands[0], 0, gradient)]
    derivative = ELEMENTWISE[op.kind].derivative
    assert derivative is not None
    slopes = derivative(_Functions(), result, *operands)
    slopes = slopes if len(operands) > 1 else [slopes]
    return [times(gradient, slope) if isinstance(slope, Tile) or slope else None for slope in slopes]


class _Functions:
    """What a derivative may call: every row of the table, and these."""

    where, sign = staticmethod(where), staticmethod(functions.sign)

    def __getattr__(self, row: str) -> Any:
        return functools.partial(functions.elementwise, row)

    def ones_like(self, x: Tile) -> Tile:
        return shapes.ones((), x.dtype)

    def digamma(self, x: Tile) -> Tile:
        is_reflected = x < 0.5
        z = where(is_reflected, 1 - x, x)
        far = z + _SHIFT
        tail: Any = 0
        for coefficient in _ASYMPTOTIC:
            tail = (coefficient - tail) / (far * far)
        psi = functions.log(far) - 0.5 / far - tail - sum(1 / (z + i) for i in range(_SHIFT))
        return where(is_reflected, psi - math.pi / functions.tan(math.pi * (x - functions.rint(x))), psi)
