"""Reductions of tensors along any axes."""

from __future__ import annotations

from typing import Any

from tilewright.tensor_ops.fusing.reducers import Reducer
from tilewright.tensor_ops.fusing.staging import Staging
from tilewright.tensor_ops.fusing.survey import Expression, Operand, Reduction, Survey
from tilewright.tensor_ops.mapping import PREPARED, prepare
from tilewright.tensors.geometry import integers
from tilewright.tensors.tensor import Tensor


def reduce(name: str, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    if axis is not None:
        axes = integers(axis, "an axis")
        axis = axes if isinstance(axis, tuple | list) else axes[0]
    key = (name, x._geometry, axis, bool(keepdims))
    return (PREPARED.get(key) or prepare(key, _stage(name, x, axis, bool(keepdims))))(x)


def _stage(name: str, x: Tensor, axis: Any, keepdims: bool) -> Staging:
    reducer = Reducer.of(name, x.dtype)
    reduction = Reduction(reducer, Expression(x.dtype, (0,), (0,), term=0), axis, keepdims)
    result = Expression(reducer.final, (1,), (1,), term=1)
    return Staging(Survey(None, (Operand("tile", x.dtype),), (result,), {1: reduction}), (x,), x._geometry.device)
