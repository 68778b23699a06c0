"""The real scalar types."""

from __future__ import annotations

from typing import Any, Literal

import ml_dtypes
import numpy as np

Kind = Literal["bool", "int", "uint", "float"]


class DType:
    """An element type. Calling it makes a typed scalar: `tw.uint32(0)`."""

    __slots__ = ("align", "bits", "is_float", "is_integer", "kind", "name", "numpy", "size")
    name: str
    kind: Kind
    numpy: np.dtype[Any]
    size: int
    align: int
    bits: int
    is_float: bool
    is_integer: bool

    def __init__(self, name: str, kind: Kind, storage: Any) -> None:
        numpy = np.dtype(storage)
        fields = {"name": name, "kind": kind, "numpy": numpy, "size": numpy.itemsize, "align": numpy.itemsize}
        fields |= {"bits": 8 * numpy.itemsize, "is_float": kind == "float", "is_integer": kind in ("int", "uint")}
        for field, value in fields.items():
            object.__setattr__(self, field, value)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("element types cannot be changed")

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer or bool type."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1

    def __call__(self, value: Any = 0) -> Any:
        from tilewright.dtypes.conversions import literal

        return literal(value, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    def __repr__(self) -> str:
        return self.name


bool_ = DType("bool", "bool", np.bool_)
int8, int16, int32, int64 = (DType(f"int{bits}", "int", f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType(f"uint{bits}", "uint", f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (DType(f"float{bits}", "float", f"float{bits}") for bits in (16, 32, 64))
bfloat16 = DType("bfloat16", "float", ml_dtypes.bfloat16)
float8_e4m3fn = DType("float8_e4m3fn", "float", ml_dtypes.float8_e4m3fn)
float8_e5m2 = DType("float8_e5m2", "float", ml_dtypes.float8_e5m2)
# A float32 rounded to 10 fraction bits. It exists only in kernels, as an operand of `@`.
tfloat32 = DType("tfloat32", "float", np.float32)

SCALARS = (
    bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64,
    float8_e4m3fn, float8_e5m2, float16, bfloat16, float32, float64,
)  # fmt: skip
_BY_NAME = {dtype.name: dtype for dtype in (*SCALARS, tfloat32)}
_BY_NUMPY = {dtype.numpy: dtype for dtype in SCALARS}
_BY_PYTHON = {bool: bool_, int: int64, float: float32}


def unsigned(size: int) -> DType:
    """The unsigned integer type of `size` bytes."""
    return _BY_NAME[f"uint{8 * size}"]


def as_dtype(spec: Any) -> DType:
    """Our element type for one of ours, NumPy's or PyTorch's, for a name, or for `bool`, `int` or `float`."""
    if isinstance(spec, DType):
        return spec
    found = None
    if isinstance(spec, str) or type(spec).__module__ == "torch":
        found = _BY_NAME.get(str(spec).removeprefix("torch."))
    elif isinstance(spec, type) and spec in _BY_PYTHON:
        found = _BY_PYTHON[spec]
    elif isinstance(spec, type | np.dtype):
        found = _BY_NUMPY.get(np.dtype(spec))
    if found is None:
        raise TypeError(f"{spec!r} is not an element type; choose from {', '.join(map(str, SCALARS))}")
    return found
