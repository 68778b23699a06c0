"""Operators and element-wise functions on tensors."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from typing import Any

import ml_dtypes

from tilewright import dtypes
from tilewright.dtypes import DType, float64
from tilewright.frontend.build import result_type
from tilewright.language.arithmetic import where
from tilewright.tensor_ops import mapping
from tilewright.tensor_ops.fusing.staging import Staging
from tilewright.tensor_ops.mapping import PREPARED, Function, as_operand, common_type, key_of, prepare
from tilewright.tensors.tensor import Tensor

_WHERE = inspect.unwrap(where)


def apply(function: Function, *operands: Any) -> Tensor:
    """Return a new tensor with `function` applied to each element of the operands."""
    if run := PREPARED.get((function, *map(key_of, operands))):
        return run(*operands)
    device = next(x for x in operands if isinstance(x, Tensor))._geometry.device
    is_where = function is _WHERE
    promoted = slice(1 if is_where else 0, None)  # the condition of `where` takes no part in promotion
    beside = mapping.widest_type(operands[promoted]) if any(isinstance(x, list | tuple) for x in operands) else None
    operands = tuple(_required(as_operand(x, device, beside), x) for x in operands)
    if is_where and not isinstance(operands[0], Tensor):
        operands = (bool(operands[0]), *operands[1:])
    key = (function, *map(key_of, operands))
    run = PREPARED.get(key) or prepare(key, mapping.into_new(function, operands, common_type(operands[promoted])))
    return run(*operands)


def binary(function: Function, a: Any, b: Any) -> Any:
    """`a op b`. The fast path reuses the launch that was prepared for two tensors of these geometries."""
    if a.__class__ is b.__class__ and (run := PREPARED.get((function, a._geometry, b._geometry))):
        return run(a, b)
    if function is operator.pow and type(b) in (int, float) and b == 2 and common_type((a, b)) is a.dtype:
        return apply(operator.mul, a, a)  # exact, as in a kernel
    if run := PREPARED.get((function, key_of(a), key_of(b))):
        return run(a, b)
    own = (a if isinstance(a, Tensor) else b)._geometry
    a, b = as_operand(a, own.device, own.dtype), as_operand(b, own.device, own.dtype)
    return NotImplemented if a is NotImplemented or b is NotImplemented else apply(function, a, b)


def update(function: Function, target: Tensor, other: Any) -> Any:
    """`target op= other`: computed in the promoted type, and converted back as `astype` does."""
    own = target._geometry
    is_wide = _needs_float64(own.dtype, other)
    other = as_operand(other, own.device, float64 if is_wide else own.dtype)
    if other is NotImplemented:
        return NotImplemented
    if isinstance(other, Tensor) and target._overlaps(other):
        other = other.copy()
    key = ("update", function, own, key_of(other), is_wide)
    run = PREPARED.get(key) or prepare(key, _stage_update(function, target, other, is_wide))
    return run(target, other, target)


def _needs_float64(dtype: DType, other: Any) -> bool:
    """Whether `dtype` would lose a Python number, or one in a list: make it infinite or zero, or drop its fraction."""
    if isinstance(other, list | tuple):
        return any(_needs_float64(dtype, item) for item in other)
    if type(other) not in (int, float, complex) or not dtypes.is_numeric(dtype):
        return False
    if type(other) is complex:
        return _needs_float64(dtype, other.real) or _needs_float64(dtype, other.imag)
    if dtype.is_integer or dtype is dtypes.bool_:
        return type(other) is float
    least, greatest = _float_range(dtype)
    return 0 < abs(other) <= least or greatest < abs(other) < math.inf


@functools.cache
def _float_range(dtype: DType) -> tuple[float, float]:
    """Return the greatest magnitude that rounds to zero, and the greatest that is finite."""
    limits = ml_dtypes.finfo(dtype.numpy)
    return float(limits.smallest_subnormal) / 2, float(limits.max)


def _stage_update(function: Function, target: Tensor, other: Any, is_wide: bool) -> Staging:
    working = dtypes.require_numeric(common_type((target, other)))
    if working.kind == "complex" and target.dtype.kind != "complex":
        raise TypeError(f"a {target.dtype} tensor cannot be updated in place with a complex number")
    if is_wide or (working.is_float and not target.dtype.is_float):
        working = dtypes.promote(working, float64)
    if function is operator.truediv and not working.is_float and working.kind != "complex":
        function = _divide_toward_zero
    else:
        result_type(function, (working, working))  # raises if the operator does not apply
    return mapping.in_place(_in_type(function, working), target, other, working)


@functools.cache
def _in_type(function: Function, dtype: DType) -> Function:
    return lambda a, b: function(a.astype(dtype), b.astype(mapping.part_type(dtype) if b.dtype.is_real else dtype))


def _divide_toward_zero(a: Any, b: Any) -> Any:
    floor = a // b
    return floor + ((a % b != 0) & (floor < 0))


def conj(x: Tensor) -> Tensor:
    return mapping.converted(_conjugate, x, dtypes.require_numeric(x.dtype))


def _conjugate(x: Any) -> Any:
    return x.conj()


def _required(operand: Any, given: Any) -> Any:
    if operand is NotImplemented:
        raise TypeError(f"expected a tensor or a number, not {type(given).__name__}")
    return operand
