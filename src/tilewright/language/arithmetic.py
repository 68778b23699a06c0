"""The typing rules of element-wise operations and conversions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType, bool_, float32, float64
from tilewright.hints import TileOrTensor
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.language import complex_math, composite, operands, trace
from tilewright.language.dispatch import elementwise_on_tensors, on_tensors
from tilewright.language.tile import Tile

_ON_BOOLS = {"add": "or", "mul": "and"}
_KEEP_INTEGERS = ("floor", "ceil", "trunc", "rint")


def elementwise(name: str, *xs: Any) -> Any:
    """One row of the element-wise table, with promotion and broadcasting."""
    if all(isinstance(x, int | float) and operands.is_weak(x) for x in xs):
        return _on_literals(name, xs)
    dtype = dtypes.require_numeric(operands.common_type(*xs))
    if name == "pow" and type(xs[1]) in (int, float) and xs[1] == 2 and dtype is not bool_:
        return elementwise("mul", *[promoted(xs[0], dtype)] * 2)
    if dtype.kind == "complex":
        return complex_math.elementwise(name, dtype, xs)
    name, dtype = operation_type(name, dtype)
    if name in _KEEP_INTEGERS and not dtype.is_float:
        return xs[0]
    builder, row = trace.current().builder, ELEMENTWISE[name]
    weak = all(map(operands.is_weak, xs))
    working = float64 if weak else dtypes.widened(dtype)
    shape = operands.common_shape(*map(operands.shape_of, xs))
    # Narrow floats are computed in float32, but their operands take the narrow type first, as in NumPy.
    values = [builder.cast(operands.to_value(x, working if weak else dtype), working) for x in xs]
    result = builder.apply(name, *(builder.broadcast(value, shape) for value in values))
    if row.predicate:
        return Tile(result)
    return operands.weak_scalar(result) if weak else Tile(builder.cast(result, dtype))


def operation_type(name: str, dtype: DType) -> tuple[str, DType]:
    """The row that serves `name` on operands of this common type, and the type that they are converted to."""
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


def _on_literals(name: str, xs: tuple[Any, ...]) -> Any:
    name, dtype = operation_type(name, operands.common_type(*xs))
    if name in _KEEP_INTEGERS and not dtype.is_float:
        return xs[0]
    with np.errstate(all="ignore"):
        arrays = [np.array([dtypes.literal(x, float64 if dtype.is_float else dtype)]) for x in xs]
        return ELEMENTWISE[name].numpy(*arrays).item()


@elementwise_on_tensors
def where(condition: Any, a: Any, b: Any) -> TileOrTensor:
    """`a` where `condition` holds, and `b` elsewhere."""
    builder = trace.current().builder
    dtype, shape = operands.common_type(a, b), operands.common_shape(*map(operands.shape_of, (condition, a, b)))
    chooser = operands.to_value(astype(condition, bool_), bool_, shape)
    sides = (composite.values_of(promoted(x, dtype).broadcast_to(shape)) for x in (a, b))
    return composite.from_values(dtype, shape, (builder.where(chooser, x, y) for x, y in zip(*sides, strict=True)))


@on_tensors
def astype(x: Any, dtype: Any) -> TileOrTensor:
    """Convert a tile, a tensor or a number to `dtype`."""
    return typed(promoted(x, dtypes.as_dtype(dtype)))


def promoted(x: Any, dtype: DType) -> Tile:
    """The conversion that an operation makes of its operand, after which an untyped float is still untyped."""
    if dtype.is_real and operands.common_type(x).is_real:
        return Tile(operands.to_value(x, dtype))
    return composite.convert(x, dtype)


def typed(tile: Tile) -> Tile:
    """`tile`, whose float32 parts now stay float32 wherever they flow."""
    values, builder = composite.values_of(tile), trace.current().builder
    if all(value.dtype is not float32 for value in values):
        return tile
    parts = (builder.typed(value) if value.dtype is float32 else value for value in values)
    return composite.from_values(tile.dtype, tile.shape, parts)


@on_tensors
def reinterpret(x: Any, dtype: Any) -> TileOrTensor:
    """The bits of `x`, as another type of the same size."""
    tile, target = operands.to_tile(x), dtypes.as_dtype(dtype)
    if tile.dtype is target:
        return tile
    problem = f"cannot reinterpret {tile.dtype} as {target}"
    if tile.dtype.size != target.size:
        raise TypeError(f"{problem}: their sizes differ; astype converts")
    if not target.any_bits or target is dtypes.tfloat32:
        raise TypeError(f"{problem}: not every bit pattern is one; astype converts")
    if not tile.dtype.no_padding:
        raise TypeError(f"{problem}: that could expose padding")
    word = dtypes.unsigned(math.gcd(target.size, 8))
    return composite.decode(target, tile.shape, composite.encode(tile, word).__getitem__, word)
