"""Converts values between types, and builds them from their parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import dtypes, wording
from tilewright.dtypes import DType, bool_, float32, host_data
from tilewright.errors import CompileError
from tilewright.hints import TileOrTensor
from tilewright.language import composite, operands, trace
from tilewright.language.dispatch import on_tensors
from tilewright.language.tile import Tile


@on_tensors
def astype(x: Any, dtype: Any) -> TileOrTensor:
    """Convert a tile, a tensor or a number to `dtype`."""
    return _typed(promoted(x, dtypes.as_dtype(dtype)))


def promoted(x: Any, dtype: DType) -> Tile:
    """Convert as an operation converts its operand: an untyped float stays untyped."""
    if dtype.is_real and operands.common_type(x).is_real:
        return Tile(operands.to_value(x, dtype))
    return _convert_composite(x, dtype)


def to_tile(x: Any) -> Tile:
    """Give a Python number a type of its own."""
    return promoted(x, operands.common_type(x))


def to_stored(x: Any, dtype: DType, what: str) -> Tile:
    """Convert as a store converts. The literal 0 fits every type, and 1 fits bool too."""
    source = operands.common_type(x)
    literal_fits = type(x) is int and (x == 0 or (x == 1 and dtype is bool_))
    if not dtypes.can_store(source, dtype) and not literal_fits:
        message = f"{what} is {source}, which does not convert to {dtype} by itself"
        raise CompileError(message, "Convert it with astype.")
    return promoted(x, dtype)


def construct(dtype: DType, *values: Any, **named: Any) -> Tile:
    """Implement the call of a type in a kernel."""
    is_opaque = dtype.kind in ("char", "int128")
    takes_one_value = is_opaque or dtypes.is_numeric(dtype)
    if not values and not named:
        return astype(0, dtype)
    if takes_one_value and len(values) == 1 and not named:
        (value,) = values
        if is_opaque and not isinstance(value, Tile):
            return constant(dtype(value), dtype)
        return astype(value, dtype)
    if takes_one_value and dtype.kind != "complex":
        raise TypeError(f"{wording.a(dtype)} is made from one value")
    return _typed(from_parts(dtype, host_data.bind(dtype, values, named)))


def from_parts(dtype: DType, values: Sequence[Any]) -> Tile:
    parts = []
    for part, value in zip(dtype.parts, values, strict=True):
        if isinstance(value, tuple):
            parts.append(construct(part.dtype, *value))
        else:
            parts.append(to_stored(value, part.dtype, f"`{part.name}`"))
    shape = operands.common_shape(*(part.shape for part in parts))
    return composite.assemble(dtype, shape, [leaf for part in parts for leaf in part._leaves])


def constant(value: Any, dtype: DType) -> Tile:
    """Make a scalar from a value on the host."""
    raw = host_data.to_array(value, dtype)[0].tobytes()
    numbers = [np.frombuffer(raw, leaf.numpy, 1, offset)[0] for leaf, offset in composite.leaf_layout(dtype)]
    return composite.assemble(dtype, (), [to_tile(number) for number in numbers])


def _typed(tile: Tile) -> Tile:
    """Pin the float32 leaves, so that they stay float32 wherever they flow."""
    builder = trace.current().builder
    values = composite.values_of(tile)
    if all(value.dtype is not float32 for value in values):
        return tile
    pinned = (builder.typed(value) if value.dtype is float32 else value for value in values)
    return composite.from_values(tile.dtype, tile.shape, pinned)


def _convert_composite(x: Any, dtype: DType) -> Tile:
    """Convert where either type has parts. The number 0 stands for any type's zeros."""
    if dtype.kind == "vector":
        source = operands.common_type(x)
        if source.is_real or (source.kind == "vector" and source.count == dtype.count):
            components = (x,) * dtype.count if source.is_real else x._leaves
            converted = [promoted(component, dtype.fields[0].dtype) for component in components]
            return composite.assemble(dtype, operands.shape_of(x), converted)
    if not isinstance(x, Tile):
        if type(x) is int and x == 0:
            return composite.assemble(dtype, (), [promoted(0, leaf) for leaf, _ in composite.leaf_layout(dtype)])
        if dtype.kind == "complex" and operands.is_weak(x):
            return from_parts(dtype, (x.real, x.imag))
        x = constant(x, dtype if dtype.kind == "complex" else operands.common_type(x))
    if operands.is_vector(x) and dtype.is_real:
        raise TypeError(f"{x.dtype} does not convert to {dtype}; name a vector type, or convert one component")
    dtypes.require_convertible(x.dtype, dtype)
    if x.dtype is dtype:
        return x
    if dtype is bool_:
        return x != 0
    real_and_imag = (x, 0) if x.dtype.is_real else x._leaves
    return composite.assemble(dtype, x.shape, [promoted(part, dtype.fields[0].dtype) for part in real_and_imag])
