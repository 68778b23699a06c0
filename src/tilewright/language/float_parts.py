"""Element-wise functions of how a float is represented: its exponent, its fraction and its neighbours."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType, float32, float64, int64, uint64
from tilewright.hints import TileOrTensor
from tilewright.language import conversions, functions, operands, packing
from tilewright.language.arithmetic import where
from tilewright.language.dispatch import elementwise_on_tensors
from tilewright.language.functions import elementwise
from tilewright.language.tile import Tile
from tilewright.language.vectors import componentwise
from tilewright.on_host import OnHost

_MAX_SCALING = 4096  # takes any float64 to zero or to infinity


def float_type(*xs: Any) -> DType:
    """The type in which real numbers meet, or if they are integers an untyped float."""
    dtype = dtypes.require_numeric(operands.common_type(*xs, 1.0))
    if not dtype.is_real:
        raise TypeError("this applies to real numbers, not to complex ones")
    return float32 if dtype is dtypes.tfloat32 else dtype


def in_wide(x: Any) -> Any:
    """Convert to a float of at least 32 bits. A Python float stays one."""
    dtype = dtypes.widened(float_type(x))
    return x * 1.0 if operands.is_weak(x) else conversions.promoted(x, dtype)


def rounded(result: Any, dtype: DType) -> Any:
    """Undo `in_wide`."""
    return result if dtypes.widened(dtype) is dtype else conversions.promoted(result, dtype)


def ldexp(x: Any, n: Any) -> TileOrTensor:
    """x * 2**n for an integer n, rounded once."""
    if isinstance(n, int | np.integer):
        n = min(max(int(n), -_MAX_SCALING), _MAX_SCALING)
        # Beside a tensor a Python number would take its type, which may be too narrow.
        return _times_power(x, np.float32(n) if isinstance(x, OnHost) else n)
    return _times_any_power(x, n)


@elementwise_on_tensors
@componentwise
def _times_any_power(x: Any, n: Any) -> Any:
    dtype = operands.common_type(n)
    if not dtype.is_integer and dtype is not dtypes.bool_:
        raise TypeError(f"the exponent of `ldexp` must be an integer, not {dtype}")
    n = conversions.promoted(n, dtype if dtype.size >= 4 else dtypes.int32)
    return _times_power(x, functions.clip(n, None if n.dtype.kind == "uint" else -_MAX_SCALING, _MAX_SCALING))


@elementwise_on_tensors
@componentwise
def _times_power(x: Any, n: Any) -> Any:
    return rounded(elementwise("ldexp", in_wide(x), n), float_type(x))


def frexp(x: Any) -> tuple[TileOrTensor, TileOrTensor]:
    """(m, e) with x = m * 2**e, 0.5 <= abs(m) < 1 and e an int64. Zeros, infinities and NaN give (x, 0)."""
    return _mantissa(x), _exponent(x)


@elementwise_on_tensors
@componentwise
def _mantissa(x: Any) -> Any:
    return rounded(elementwise("mantissa", in_wide(x)), float_type(x))


@elementwise_on_tensors
@componentwise
def _exponent(x: Any) -> Any:
    exponent = elementwise("exponent", in_wide(x))
    return exponent.astype(int64) if isinstance(exponent, Tile) else int(exponent)


def modf(x: Any) -> tuple[TileOrTensor, TileOrTensor]:
    """The fraction and the whole part, as floats with the sign of `x`."""
    return _fraction(x), _whole(x)


@elementwise_on_tensors
@componentwise
def _whole(x: Any) -> Any:
    return rounded(functions.trunc(in_wide(x)), float_type(x))


@elementwise_on_tensors
@componentwise
def _fraction(x: Any) -> Any:
    return rounded(elementwise("fraction", in_wide(x)), float_type(x))


@elementwise_on_tensors
@componentwise
def nextafter(x: Any, y: Any) -> TileOrTensor:
    """The next float after `x`, in the direction of `y`."""
    dtype = float_type(x, y)
    return elementwise("nextafter", x, y) if dtypes.widened(dtype) is dtype else stepped(x, y, 1)


@componentwise
def stepped(x: Any, y: Any, steps: Any) -> Tile:
    """Go so many floats from `x` toward `y`, and no further than `y`."""
    dtype = float64 if operands.is_weak(x) and operands.is_weak(y) else float_type(x, y)
    x, y = conversions.promoted(x, dtype), conversions.promoted(y, dtype)
    word, sign = dtypes.unsigned(dtype.size), 1 << dtype.bits - 1
    # Among floats of one sign, the order of the bits is that of the sizes.
    start, end = (packing.reinterpret(each, word).astype(uint64) for each in (x, y))
    size, goal = start & sign - 1, end & sign - 1
    count = conversions.astype(functions.maximum(steps, 0), uint64)
    crosses = (start ^ end) >= sign
    distance = where(crosses, size + goal, functions.maximum(size, goal) - functions.minimum(size, goal))
    inward = where(count <= size, start - count, (end & sign) | (count - size))
    bits = where(count < distance, where(crosses | (goal < size), inward, start + count), end)
    moved = where((x != x) | (y != y), math.nan, packing.reinterpret(bits.astype(word), dtype))
    return where(count == 0, x, moved)


@componentwise
def ulp(x: Any) -> Any:
    """The distance to the next float of greater size, or from the greatest to the one before it."""
    size = abs(rounded(in_wide(x), float_type(x)))
    up, down = nextafter(size, math.inf) - size, size - nextafter(size, 0.0)
    return where((up > 0) & (up < math.inf), up, down)
