"""The built-in element types, and other libraries' names for them."""

from __future__ import annotations

import functools
from typing import Annotated, Any, get_args, get_origin

import ml_dtypes
import numpy as np

from tilewright.dtypes.element import NAMED, DType, Field, Kind, define, in_c_layout


def _complex(part: DType) -> DType:
    name = f"complex{2 * part.bits}"
    return define(name, "complex", name, fields=(Field("real", part, 0), Field("imag", part, part.size)))


bool_ = define("bool", "bool", np.bool_)
int8, int16, int32, int64 = (define(f"int{bits}", "int", f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (define(f"uint{bits}", "uint", f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (define(f"float{bits}", "float", f"float{bits}") for bits in (16, 32, 64))
bfloat16 = define("bfloat16", "float", ml_dtypes.bfloat16)
float8_e4m3fn = define("float8_e4m3fn", "float", ml_dtypes.float8_e4m3fn)
float8_e5m2 = define("float8_e5m2", "float", ml_dtypes.float8_e5m2)
# A float32 rounded to 10 fraction bits. It exists only in kernels, as an operand of `@`.
tfloat32 = define("tfloat32", "float", np.float32)
complex64, complex128 = _complex(float32), _complex(float64)
int128 = in_c_layout("int128", "int128", {"low": uint64, "high": int64}, align=16)
uint128 = in_c_layout("uint128", "int128", {"low": uint64, "high": uint64}, align=16)
char = define("char", "char", "U1", fields=(Field("code", uint32, 0),))

SCALARS = (
    bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64,
    float8_e4m3fn, float8_e5m2, float16, bfloat16, float32, float64,
)  # fmt: skip
NUMBERS = (*SCALARS, complex64, complex128)
NAMED.update({dtype.name: dtype for dtype in (*NUMBERS, int128, uint128, char, tfloat32)})
_BY_NUMPY = {dtype.numpy: dtype for dtype in (*NUMBERS, char)}
_BY_PYTHON = {bool: bool_, int: int64, float: float32, complex: complex64}


def unsigned(size: int) -> DType:
    """The unsigned integer type of `size` bytes."""
    return NAMED[f"uint{8 * size}"]


def words_of(dtype: DType) -> tuple[DType, int]:
    """Return the unsigned type, and the count of it, in which a complex or composite element is moved."""
    word = unsigned(min(dtype.align, 8))
    return word, dtype.size // word.size


def as_dtype(spec: Any) -> DType:
    """Find the element type for one of ours, NumPy's or PyTorch's, for a name, or for a Python number type."""
    if isinstance(spec, DType):
        return spec
    if get_origin(spec) is Annotated:  # a type checker takes no call as an annotation, except in this
        return as_dtype(get_args(spec)[1])
    found = None
    if isinstance(spec, str) or type(spec).__module__ == "torch":
        found = NAMED.get(str(spec).removeprefix("torch."))
    elif isinstance(spec, type) and spec in _BY_PYTHON:
        found = _BY_PYTHON[spec]
    elif isinstance(spec, type | np.dtype):
        numpy = np.dtype(spec)
        found = _BY_NUMPY.get(numpy) if numpy.names is None else _structured(numpy)
    if found is None:
        raise TypeError(f"{spec!r} is not an element type; choose from {', '.join(NAMED)}, or make one with tw.types")
    return found


def _structured(numpy: Any) -> DType | None:
    # Metadata is only a hint, which anybody can write, so the layout must agree with it.
    found = numpy.metadata.get("tilewright") if numpy.metadata else None
    if found is None:
        found = _anonymous_struct(numpy)
    return found if isinstance(found, DType) and found.numpy == numpy else None


@functools.cache
def _anonymous_struct(numpy: Any) -> DType:
    def member(part: Any) -> DType:
        return functools.reduce(array_of, reversed(part.shape), as_dtype(part.base))

    return in_c_layout(
        f"struct({', '.join(numpy.names)})", "struct", {name: member(numpy[name]) for name in numpy.names}
    )


@functools.cache
def array_of(element: DType, count: int, align: int = 0) -> DType:
    """Define an array type, or with `align` a vector type."""
    kind: Kind = "vector" if align else "array"
    layout = (element.numpy.base, (count, *element.numpy.shape))
    return define(f"{kind}({element}, {count})", kind, layout, align or element.align, (Field("0", element, 0),), count)
