"""What `astype` means. NumPy leaves much of this undefined, and rounds twice on the way to the narrow floats."""

import numbers
from typing import Any

import numpy as np

from tilewright import wording
from tilewright.dtypes.element import DType
from tilewright.dtypes.promotion import is_numeric
from tilewright.dtypes.scalars import as_dtype, bool_, float8_e4m3fn, float32, float64, tfloat32

_E4M3_MAX = 448
_FLOAT64_LACKS = 64 - 53  # bits of a 64-bit integer
_TFLOAT32_LACKS = 23 - 10  # fraction bits of a float32


def require_convertible(source: DType, target: DType) -> None:
    if source is not target and not (is_numeric(source) and is_numeric(target)):
        raise TypeError(f"{source} does not convert to {target}")
    if source.kind == "complex" and target.kind not in ("complex", "bool"):
        raise TypeError(f"{source} does not convert to {target}, which would drop a part; take .real, .imag or abs()")


def convert(array: Any, target: DType) -> Any:
    """Convert a NumPy array or scalar: integers wrap, floats round once, and float to integer saturates."""
    array = np.asarray(array)
    if array.dtype == target.numpy and target is not tfloat32:
        return array
    if array.dtype.kind in "biu" and target.is_integer:
        return array.astype(target.numpy)  # the common case, without the cost of the general one
    source = as_dtype(array.dtype)
    require_convertible(source, target)
    with np.errstate(all="ignore"):
        if source.is_float and source.size < 4:
            array = array.astype(np.float32)
            source = float32
        if target is bool_:
            return np.asarray(array != 0)
        if target.is_integer:
            return _saturate(array, target) if source.is_float else array.astype(target.numpy)
        if target in (float32, float64) or target.kind == "complex":
            return array.astype(target.numpy)
        single = array.astype(np.float32, copy=False) if source is float32 or source.size < 4 else _round_to_odd(array)
        if target is tfloat32:
            return _round_to_tfloat32(single)
        if target is float8_e4m3fn:
            single = np.asarray(np.clip(single, -_E4M3_MAX, _E4M3_MAX))
        return single.astype(target.numpy)


def literal(value: Any, dtype: DType) -> Any:
    """Convert a number to a NumPy scalar of `dtype`. A Python integer must fit."""
    if type(value) is float and (dtype is float64 or (dtype is float32 and -3e38 < value < 3e38)):
        return dtype.numpy.type(value)  # the common case, without the cost of the general one
    if isinstance(value, np.generic):
        return convert(value, dtype)[()]
    if isinstance(value, complex):
        return convert(np.complex128(value), dtype)[()]
    if not isinstance(value, int | numbers.Real):  # the second is slow to ask
        raise TypeError(f"expected a number to make {wording.a(dtype)}, not {type(value).__name__}")
    if isinstance(value, int) and dtype.is_integer:
        low, high = dtype.limits
        if not low <= value <= high:
            raise ValueError(f"{value} does not fit in {dtype}, which holds {low} to {high}")
        return dtype.numpy.type(value)
    exact = np.int64(value) if isinstance(value, int) and abs(value) < 2**63 else np.float64(float(value))
    return convert(exact, dtype)[()]


def _saturate(array: Any, target: DType) -> Any:
    low, high = target.limits
    array = array.astype(np.float64)
    above = array >= float(high + 1)
    inside = np.where(above | np.isnan(array), 0, np.maximum(array, float(low))).astype(target.numpy)
    return np.where(above, target.numpy.type(high), inside)


def _round_to_odd(array: Any) -> Any:
    """Round to float32 toward zero, and set the last bit if inexact, so that a second rounding is still right."""
    if array.dtype.kind in "iu" and array.itemsize == 8:
        is_inexact = array % 2**_FLOAT64_LACKS != 0
        sticky = ((array >> _FLOAT64_LACKS) | is_inexact) << _FLOAT64_LACKS
        array = np.where(np.abs(array.astype(np.float64)) >= 2.0**53, sticky, array)
    double = array.astype(np.float64)
    single = double.astype(np.float32)
    rounded_away = np.abs(single) > np.abs(double)
    is_inexact = (single != double) & ~np.isnan(double)
    toward_zero = single.view(np.uint32) - rounded_away
    return np.asarray(toward_zero | is_inexact).view(np.float32)


def _round_to_tfloat32(single: Any) -> Any:
    """Round to nearest even."""
    bits = single.view(np.uint32)
    is_odd = (bits >> _TFLOAT32_LACKS) & 1
    below_half = 2 ** (_TFLOAT32_LACKS - 1) - 1
    kept = (bits + below_half + is_odd) >> _TFLOAT32_LACKS
    rounded = np.asarray(kept << _TFLOAT32_LACKS).view(np.float32)
    return np.where(np.isnan(single), np.float32("nan"), rounded)
