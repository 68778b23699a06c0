"""Checks what a kernel passes (tiles, Python numbers, NumPy scalars), and turns it into IR values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright import axes, dtypes
from tilewright.dtypes import DType, composites
from tilewright.errors import CompileError
from tilewright.ir.core import Shape, Value
from tilewright.language import trace
from tilewright.language.tile import Composite, PythonInt, Tile
from tilewright.language.tile import is_number as is_number

MAX_TILE_ELEMENTS = 2**20
MAX_TILE_RANK = 20


def is_weak(x: Any) -> bool:
    """Whether `x` is a Python number, which takes the type of the other operand."""
    return x._weak if isinstance(x, Tile) else not isinstance(x, np.generic)


def is_vector(x: Any) -> bool:
    """Whether `x` is a vector, or a tile of them."""
    return isinstance(x, Composite) and x.dtype.kind == "vector"


def name_of(x: Any) -> str:
    """Describe `x` as an error message mentions it."""
    text = repr(x)
    return text if len(text) < 80 and "\n" not in text else f"a {type(x).__name__}"


def require_numbers(*xs: Any) -> None:
    for x in xs:
        if not is_number(x):
            # On the host this raises, because there the mistake is to call this at all.
            if trace.current().program.threads:
                advice = "Index it to read an element." if hasattr(x, "tiles") else ""
                raise CompileError(f"expected a number, not {name_of(x)}", advice)
            advice = "Read a tile from it first, with load_like, load, tiles or gather." if hasattr(x, "tiles") else ""
            raise CompileError(f"expected a tile or a number, not {name_of(x)}", advice)


def common_type(*xs: Any) -> DType:
    require_numbers(*xs)
    xs = tuple(0 if isinstance(x, PythonInt) else x for x in xs)
    typed = [dtypes.as_dtype(x.dtype) for x in xs if not is_weak(x)]
    weak = [x for x in xs if is_weak(x)]
    vectors = [dtype for dtype in typed if dtype.kind == "vector"]
    if not vectors:
        return dtypes.promote_all(typed, weak, trace.floats())
    components = [dtype.fields[0].dtype if dtype in vectors else dtype for dtype in typed]
    return composites.vector(dtypes.promote_all(components, weak, trace.floats()), composites.common_length(vectors))


def shape_of(x: Any) -> Shape:
    return x.shape if isinstance(x, Tile) else ()


def common_shape(*shapes: Shape) -> Shape:
    try:
        return tile_shape(np.broadcast_shapes(*shapes))
    except ValueError:
        raise CompileError(f"tiles of shapes {' and '.join(map(str, shapes))} do not broadcast together") from None


def to_value(x: Any, dtype: DType | None = None, shape: Shape | None = None) -> Value:
    """Convert `x` to `dtype`, and unless it is a scalar, broadcast it to `shape`."""
    require_numbers(x)
    builder = trace.current().builder
    if dtype is None:
        dtype = common_type(x)
    if not dtype.is_real:
        raise TypeError(f"expected a real number, not {name_of(x)}")
    is_untyped = dtype is dtypes.float32 and (is_weak(x) or not dtypes.as_dtype(x.dtype).is_float)
    if not isinstance(x, Tile):
        return builder.untyped_const(x) if is_untyped else builder.const(x, dtype)
    if isinstance(x, PythonInt) and dtype.is_integer and dtype is not dtypes.int64:
        trace.current().narrowed.add((x.formula, dtype))
    value = builder.untyped_cast(x._value) if is_untyped else builder.cast(x._value, dtype)
    return builder.broadcast(value, shape) if value.shape and shape is not None else value


def weak_scalar(value: Value) -> Tile:
    """Wrap a float64 value as a run-time Python float."""
    trace.current().builder.weak.add(value)
    return Tile(value, weak=True)


def to_index(x: Any, what: str = "an index") -> Tile:
    """Convert an integer scalar or tile to int64."""
    if not is_number(x) or not common_type(x).is_integer:
        raise CompileError(f"{what} must be an integer, not {name_of(x)}")
    return Tile(to_value(x, dtypes.int64))


def to_scalar_index(x: Any, what: str = "an index") -> Tile:
    if shape_of(x):
        raise CompileError(f"{what} must be a scalar, not {name_of(x)}")
    return to_index(x, what)


def to_mask(x: Any, shape: Shape) -> Value:
    if common_type(x) is not dtypes.bool_:
        raise CompileError(f"a mask must be bool, not {name_of(x)}", "Compare it, for example with `!= 0`.")
    if common_shape(shape_of(x), shape) != shape:
        raise CompileError(f"a mask of shape {shape_of(x)} does not broadcast to {shape}")
    return to_value(x, dtypes.bool_, shape)


def known(x: Any) -> Any:
    """Return the Python number that `x` is sure to be, or else `x`."""
    if isinstance(x, Tile):
        return x if not x.dtype.is_real or x._value.constant is None else x._value.constant
    return x.item() if isinstance(x, np.generic) else x


def constant_int(x: Any, what: str) -> int:
    number = known(x)
    if isinstance(number, Tile):
        advice = "Use a literal, a global, the partition's shape or a tw.Const parameter."
        raise CompileError(f"{what} must be a compile-time constant, not {number!r}", advice)
    if not isinstance(number, int):
        raise CompileError(f"{what} must be an integer, not {name_of(x)}")
    return int(number)


def as_tuple(x: Any) -> tuple[Any, ...]:
    return tuple(x) if isinstance(x, tuple | list) else (x,)


def tile_shape(shape: Any) -> Shape:
    sizes = tuple(constant_int(size, "a tile's size") for size in as_tuple(shape))
    if sizes and trace.current().program.threads:
        advice = "Index one element, make an array with tw.local or tw.shared, or move items with tw.coop."
        raise CompileError(f"a thread kernel has no tiles, and this one would have shape {sizes}", advice)
    if min(sizes, default=1) < 1:
        raise CompileError(f"a tile's sizes must be positive, not {sizes}")
    if math.prod(sizes) > MAX_TILE_ELEMENTS or len(sizes) > MAX_TILE_RANK:
        limit = f"{MAX_TILE_ELEMENTS} elements and {MAX_TILE_RANK} axes"
        raise CompileError(f"a tile of shape {sizes} is too large: the limit is {limit}", "Loop over smaller tiles.")
    return sizes


def axis_number(axis: Any, ndim: int) -> int:
    return axes.axis_number(constant_int(axis, "an axis"), ndim)


def axis_order(order: Any, ndim: int) -> tuple[int, ...]:
    return axes.axis_order([constant_int(axis, "an axis") for axis in as_tuple(order)], ndim)
