"""The standard's element-wise functions that the language lacks, or defines otherwise."""

from __future__ import annotations

import math
from typing import Any

from tilewright import dtypes
from tilewright.language import conversions, functions, operands, packing
from tilewright.language.arithmetic import where
from tilewright.language.dispatch import elementwise_on_tensors
from tilewright.language.float_parts import float_type, in_wide, rounded


@elementwise_on_tensors
def square(x: Any) -> Any:
    return x * x


@elementwise_on_tensors
def reciprocal(x: Any) -> Any:
    return functions.elementwise("div", 1, x)


@elementwise_on_tensors
def signbit(x: Any) -> Any:
    dtype = float_type(x)
    bits = packing.reinterpret(conversions.astype(x, dtype), dtypes.unsigned(dtype.size))
    return bits >> dtype.bits - 1 != 0


@elementwise_on_tensors
def logaddexp(x1: Any, x2: Any) -> Any:
    dtype = float_type(x1, x2)
    a, b = (in_wide(conversions.promoted(x, dtype)) for x in (x1, x2))
    # The difference of equal infinities would be NaN.
    excess = where(a == b, math.log(2), functions.log1p(functions.exp(-abs(a - b))))
    return rounded(functions.maximum(a, b) + excess, dtype)


@elementwise_on_tensors
def logical_not(x: Any) -> Any:
    return ~_truth(x)


@elementwise_on_tensors
def logical_and(x1: Any, x2: Any) -> Any:
    return _truth(x1) & _truth(x2)


@elementwise_on_tensors
def logical_or(x1: Any, x2: Any) -> Any:
    return _truth(x1) | _truth(x2)


@elementwise_on_tensors
def logical_xor(x1: Any, x2: Any) -> Any:
    return _truth(x1) ^ _truth(x2)


def _truth(x: Any) -> Any:
    return conversions.astype(x, dtypes.bool_)


def clip(x: Any, low: Any, high: Any) -> Any:
    """Unlike `tw.clip`, this keeps the type of `x`, and takes an integer bound that the type cannot hold."""
    if isinstance(getattr(x, "dtype", None), dtypes.DType) and x.dtype.is_integer:
        low, high = _within(x.dtype, low), _within(x.dtype, high)
    if low is None:
        return +x if high is None else _at_most(x, high)
    return _at_least(x, low) if high is None else _between(x, low, high)


def _within(dtype: dtypes.DType, bound: Any) -> Any:
    """Bring a bound into an integer type if it has no common type with that, as a uint64 has none with a signed one."""
    least, greatest = dtype.limits
    if isinstance(bound, int):
        return min(max(bound, least), greatest)
    own = getattr(bound, "dtype", None)
    if isinstance(own, dtypes.DType) and dtypes.uint64 in (own, dtype) and "int" in (own.kind, dtype.kind):
        return functions.clip(bound, 0, min(greatest, own.limits[1])).astype(dtype)
    return bound


@elementwise_on_tensors
def _at_least(x: Any, low: Any) -> Any:
    return conversions.promoted(functions.maximum(x, low), operands.common_type(x))


@elementwise_on_tensors
def _at_most(x: Any, high: Any) -> Any:
    return conversions.promoted(functions.minimum(x, high), operands.common_type(x))


@elementwise_on_tensors
def _between(x: Any, low: Any, high: Any) -> Any:
    return conversions.promoted(functions.clip(x, low, high), operands.common_type(x))
