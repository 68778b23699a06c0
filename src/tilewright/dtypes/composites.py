"""Composite element types: `tw.types`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
import sys
from collections.abc import Sequence
from types import FunctionType
from typing import Any, dataclass_transform

from tilewright.dtypes.element import DType, Field, define, give_methods, in_c_layout
from tilewright.dtypes.scalars import array_of, as_dtype, tfloat32

SCOPES = ("block", "device", "system")
_MAX_BYTES = 1 << 30
_NEVER_CALLED = ("__init__", "__new__", "__post_init__", "__getattr__", "__setattr__")


def storable(spec: Any) -> DType:
    """Like `as_dtype`, but refuse a type that memory cannot hold."""
    dtype = as_dtype(spec)
    if dtype is tfloat32:
        raise TypeError("tfloat32 exists only in kernels; keep the values in float32")
    return dtype


def vector(dtype: Any, n: int) -> DType:
    """`n` numbers, from 1 to 4, with the size and alignment of CUDA's `float4` and its like."""
    element = storable(dtype)
    n = operator.index(n)
    if not element.is_real:
        raise TypeError(f"a vector holds real numbers, not {element}; use tw.types.array")
    if not 1 <= n <= 4:
        raise ValueError(f"a vector has 1, 2, 3 or 4 elements, not {n}; use tw.types.array")
    return array_of(element, n, element.size if n == 3 else min(n * element.size, 16))


def common_length(vectors: Sequence[DType]) -> int:
    """The number of components that these vector types must share."""
    first, *others = vectors
    for other in others:
        if other.count != first.count:
            raise TypeError(f"{first} and {other} have different lengths")
    return first.count


def array(dtype: Any, n: int) -> DType:
    """`n` elements of any type, aligned as one is. `n` may be 0."""
    element = storable(dtype)
    n = operator.index(n)
    if not 0 <= n * max(element.size, 1) <= _MAX_BYTES:
        raise ValueError(f"an array type holds from 0 to 2**30 bytes, so it cannot have {n} elements")
    return array_of(element, n)


def tuple(*dtypes: Any) -> DType:
    """Unnamed members of several types. Its bytes can never be reinterpreted."""
    return _tuple_of(*map(storable, dtypes))


@functools.cache
def _tuple_of(*members: DType) -> DType:
    name = f"tuple({', '.join(map(str, members))})"
    return in_c_layout(name, "tuple", {f"f{i}": member for i, member in enumerate(members)})


@dataclass_transform()
def struct(cls: type | None = None, *, align: int | None = None) -> Any:
    """Make an element type, in C's layout, of a class of annotated fields. `align` raises its alignment.

    Kernels can use the class's methods, properties and operators.
    """
    if align is not None and (not 0 < operator.index(align) <= _MAX_BYTES or align & (align - 1)):
        raise ValueError(f"an alignment must be a power of two, not {align}")
    scope = dict(sys._getframe(1).f_locals)

    def make(cls: type) -> DType:
        if not isinstance(cls, type) or cls.__bases__ != (object,):
            raise TypeError("@tw.types.struct needs a plain class, with no base class")
        annotations = inspect.get_annotations(cls, locals=scope, eval_str=True)
        _check_methods(cls, annotations)
        members = {name: storable(annotation) for name, annotation in annotations.items()}
        dtype = in_c_layout(cls.__name__, "struct", members, align or 1)
        give_methods(dtype, cls)
        return dtype

    return make if cls is None else make(cls)


def _check_methods(cls: type, fields: dict[str, Any]) -> None:
    public = {name: member for name, member in vars(cls).items() if not name.startswith("_")}
    for name, member in public.items():
        if name in fields or not isinstance(member, FunctionType | staticmethod | classmethod | property):
            message = "a struct holds only annotated fields, with no values, and methods and properties"
            raise TypeError(f"{message}, but has `{name}`")
        if isinstance(member, staticmethod | classmethod) and hasattr(DType, name):
            raise TypeError(f"every element type has `{name}`, so a static or class method needs another name")
    for name in _NEVER_CALLED:
        is_generated = name == "__init__" and dataclasses.is_dataclass(cls)
        if public and name in vars(cls) and not is_generated:
            raise TypeError(f"a struct is made of its fields alone, so `{name}` would never run; write another method")


def atomic(dtype: Any, scope: str = "device") -> DType:
    """An element that only atomic operations touch. `scope` is "block", "device" or "system"."""
    element = storable(dtype)
    if scope not in SCOPES:
        raise ValueError(f"{scope!r} is not a scope; choose from {', '.join(map(repr, SCOPES))}")
    if element.size != element.align or element.size not in (1, 2, 4, 8) or element.has_atomic:
        raise TypeError(
            f"{element} cannot be atomic: that needs a plain type of 1, 2, 4 or 8 bytes, aligned to its size"
        )
    return _atomic_of(element, scope)


def scope_of(dtype: DType) -> str:
    return next(scope for scope in SCOPES if _atomic_of(dtype.fields[0].dtype, scope) is dtype)


@functools.cache
def _atomic_of(element: DType, scope: str) -> DType:
    return define(
        f"atomic({element}, {scope!r})", "atomic", element.numpy, element.align, (Field("value", element, 0),)
    )
