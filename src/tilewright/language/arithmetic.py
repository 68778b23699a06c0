"""The typing rules of element-wise operations on real numbers, and `where`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType, bool_, float32, float64
from tilewright.hints import TileOrTensor
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.language import composite, conversions, operands, trace
from tilewright.language.dispatch import elementwise_on_tensors
from tilewright.language.tile import Tile
from tilewright.language.vectors import componentwise

_ON_BOOLS = {"add": "or", "mul": "and"}
_KEEP_INTEGERS = ("floor", "ceil", "trunc", "rint")


def apply(name: str, dtype: DType, xs: tuple[Any, ...]) -> Any:
    """Apply a row of the element-wise table to operands whose common type is the real `dtype`."""
    name, dtype = _operation_type(name, dtype)
    if name in _KEEP_INTEGERS and not dtype.is_float:
        return xs[0]
    builder = trace.current().builder
    weak = all(map(operands.is_weak, xs))
    working = float64 if weak else dtypes.widened(dtype)
    shape = operands.common_shape(*map(operands.shape_of, xs))
    # Narrow floats are computed in float32, but their operands take the narrow type first, as in NumPy.
    values = [builder.cast(operands.to_value(x, working if weak else dtype), working) for x in xs]
    result = builder.apply(name, *(builder.broadcast(value, shape) for value in values))
    if ELEMENTWISE[name].predicate:
        return Tile(result)
    return operands.weak_scalar(result) if weak else Tile(builder.cast(result, dtype))


def _operation_type(name: str, dtype: DType) -> tuple[str, DType]:
    """Choose the row that serves `name` on operands of this common type, and the type that they are converted to."""
    row = ELEMENTWISE[name]
    if dtype is dtypes.tfloat32:
        dtype = float32
    if row.accepts(dtypes.widened(dtype)) or name in _KEEP_INTEGERS:
        return name, dtype
    if dtype is bool_ and name in _ON_BOOLS:
        return _ON_BOOLS[name], dtype
    if dtype is bool_ and name in ("sub", "neg"):
        raise TypeError("`-` does not apply to bools; use `^` or `~`, or convert with astype")
    if dtype is bool_ and row.accepts(dtypes.int8):
        return name, dtypes.int8
    if row.accepts(float32):
        return name, trace.floats()
    raise TypeError(f"`{name}` applies to integers, not to {dtype}")


def on_literals(name: str, xs: tuple[Any, ...]) -> Any:
    """Compute on Python numbers now, as the device would, and give a Python number."""
    name, dtype = _operation_type(name, operands.common_type(*xs))
    if name in _KEEP_INTEGERS and not dtype.is_float:
        return xs[0]
    with np.errstate(all="ignore"):
        arrays = [np.array([dtypes.literal(x, float64 if dtype.is_float else dtype)]) for x in xs]
        return ELEMENTWISE[name].numpy(*arrays).item()


def detach(x: Tile) -> Tile:
    builder = trace.current().builder
    if x._weak:
        return x
    leaves = (builder.apply("detach", leaf) if leaf.dtype.is_float else leaf for leaf in composite.values_of(x))
    return composite.from_values(x.dtype, x.shape, leaves)


def is_infinite(x: Tile) -> Tile:
    is_finite = x * 0 == 0
    return ~(is_finite | (x != x))


@elementwise_on_tensors
@componentwise
def where(condition: Any, a: Any, b: Any) -> TileOrTensor:
    """`a` where `condition` holds, and `b` elsewhere."""
    builder = trace.current().builder
    dtype = operands.common_type(a, b)
    shape = operands.common_shape(*map(operands.shape_of, (condition, a, b)))
    chooser = operands.to_value(conversions.astype(condition, bool_), bool_, shape)
    sides = (composite.values_of(conversions.promoted(x, dtype).broadcast_to(shape)) for x in (a, b))
    return composite.from_values(dtype, shape, (builder.where(chooser, x, y) for x, y in zip(*sides, strict=True)))
