"""Operators and element-wise functions on tensors."""

from __future__ import annotations

import functools
import inspect
import operator
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType, float64
from tilewright.frontend.build import result_type
from tilewright.language.arithmetic import where
from tilewright.tensor_ops import mapping
from tilewright.tensor_ops.mapping import PREPARED, Function, as_operand, common_type, key_of
from tilewright.tensors.operators import OPERATIONS
from tilewright.tensors.tensor import Tensor

_WHERE = inspect.unwrap(where)


def apply(function: Function, *operands: Any) -> Tensor:
    """A new tensor of `function` at each element."""
    device = next(x for x in operands if isinstance(x, Tensor))._geometry.device
    operands = tuple(_required(as_operand(x, device), x) for x in operands)
    choosing = function is _WHERE  # the one function whose first operand takes no part in promotion
    if choosing and not isinstance(operands[0], Tensor):
        operands = (bool(operands[0]), *operands[1:])
    key = (function, *map(key_of, operands))
    return mapping.into_new(
        key, operands, lambda: mapping.compute(function, operands, common_type(operands[choosing:]))
    )


def binary(function: Function, a: Any, b: Any) -> Any:
    if a.__class__ is b.__class__ and (prepared := PREPARED.get((function, a._geometry, b._geometry))):
        if (out := prepared.launch_into_new((a, b))) is not None:
            return out
    elif function is operator.pow and type(b) in (int, float) and b == 2 and common_type((a, b)) is a.dtype:
        return apply(operator.mul, a, a)  # exact, as in a kernel
    device = (a if isinstance(a, Tensor) else b)._geometry.device
    a, b = as_operand(a, device), as_operand(b, device)
    return NotImplemented if a is NotImplemented or b is NotImplemented else apply(function, a, b)


def update(function: Function, target: Tensor, other: Any) -> Any:
    """`target op= other`: computed in the promoted type, and converted back as `astype` does."""
    other = as_operand(other, target._geometry.device)
    if other is NotImplemented:
        return NotImplemented
    if isinstance(other, Tensor) and target._overlaps(other):
        other = other.copy()
    key = ("update", function, target._geometry, key_of(other))
    mapping.into(target, key, (other,), lambda: _prepare_update(function, target, other))
    return target


def _prepare_update(function: Function, target: Tensor, other: Any) -> mapping.Prepared:
    working = dtypes.require_numeric(common_type((target, other)))
    if working.kind == "complex" and target.dtype.kind != "complex":
        raise TypeError(f"a {target.dtype} tensor cannot be updated in place with a complex number")
    if working.is_float and not target.dtype.is_float:
        working = float64
    if function is operator.truediv and not working.is_float and working.kind != "complex":
        function = _divide_toward_zero
    else:
        result_type(function, (working, working))  # raises if the operator does not apply
    return mapping.prepare(_in_type(function, working), target, (other,), working, update=True)


@functools.cache
def _in_type(function: Function, dtype: DType) -> Function:
    return lambda a, b: function(a.astype(dtype), b.astype(dtype))


def _divide_toward_zero(a: Any, b: Any) -> Any:
    floor = a // b
    return floor + ((a % b != 0) & (floor < 0))


def _conjugate(x: Any) -> Any:
    return x.conj()


def _required(operand: Any, given: Any) -> Any:
    if operand is NotImplemented:
        raise TypeError(f"expected a tensor or a number, not {type(given).__name__}")
    return operand


OPERATIONS.update(map=apply, operator=binary, update=update)
OPERATIONS["conj"] = lambda x: mapping.converted(_conjugate, x, dtypes.require_numeric(x.dtype))
