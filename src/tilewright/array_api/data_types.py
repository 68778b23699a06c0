"""Data type functions."""

from __future__ import annotations

import dataclasses
from typing import Any

import ml_dtypes
import numpy as np

from tilewright import dtypes
from tilewright.array_api.conversion import asarray
from tilewright.dtypes import DType
from tilewright.tensors.tensor import Tensor

__all__ = ["astype", "can_cast", "finfo", "iinfo", "isdtype", "result_type"]

_KINDS = {
    "bool": ("bool",),
    "signed integer": ("int",),
    "unsigned integer": ("uint",),
    "integral": ("int", "uint"),
    "real floating": ("float",),
    "complex floating": ("complex",),
    "numeric": ("int", "uint", "float", "complex"),
}
_FAMILIES = {"bool": "bool", "int": "integer", "uint": "integer", "float": "floating", "complex": "floating"}


@dataclasses.dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclasses.dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def astype(x: Tensor, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """`x` converted as `Tensor.astype` does. Without `copy`, it is `x` itself if that has the type and the device."""
    return asarray(asarray(x), dtype=dtypes.storable(dtype), device=device, copy=copy or None)


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether the standard promotes the two types to `to`. It never promotes bools, integers and floats together."""
    source, target = _type_of(from_), dtypes.as_dtype(to)
    if _FAMILIES.get(source.kind) != _FAMILIES.get(target.kind):
        return False
    try:
        return dtypes.promote(source, target) is target
    except TypeError:
        return False


def finfo(type: Any, /) -> FloatInfo:
    """The `bits`, `eps`, `max`, `min`, `smallest_normal` and `dtype` of a float type, or of a complex one's parts."""
    dtype = _type_of(type)
    if dtype.kind == "complex":
        dtype = dtype.fields[0].dtype
    if not dtype.is_float:
        raise ValueError(f"finfo needs a float or complex type, not {dtype}")
    info = ml_dtypes.finfo(dtypes.storable(dtype).numpy)
    return FloatInfo(dtype.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """The `bits`, `max`, `min` and `dtype` of an integer type."""
    dtype = _type_of(type)
    if not dtype.is_integer:
        raise ValueError(f"iinfo needs an integer type, not {dtype}")
    least, greatest = dtype.limits
    return IntegerInfo(dtype.bits, greatest, least, dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of `kind`: a type, a name such as "integral" or "real floating", or a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return dtypes.as_dtype(dtype) is dtypes.as_dtype(kind)
    if kind not in _KINDS:
        raise ValueError(f"{kind!r} is not a kind of type; choose from {', '.join(map(repr, _KINDS))}")
    return dtypes.as_dtype(dtype).kind in _KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The type that these tensors, types and Python numbers promote to."""
    numbers = [x for x in arrays_and_dtypes if _is_python_number(x)]
    typed = [_type_of(x) for x in arrays_and_dtypes if not _is_python_number(x)]
    if not typed:
        raise ValueError("result_type needs at least one tensor or type")
    return dtypes.promote_all(typed, numbers)


def _is_python_number(x: Any) -> bool:
    return isinstance(x, int | float | complex) and not isinstance(x, np.generic)


def _type_of(x: Any) -> DType:
    is_type = isinstance(x, DType | type)
    return dtypes.as_dtype(x if is_type else getattr(x, "dtype", x))
