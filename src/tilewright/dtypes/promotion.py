"""The type that an operation on mixed operands computes in."""

import functools
from collections.abc import Sequence

import numpy as np

from tilewright.dtypes.element import DType
from tilewright.dtypes.scalars import as_dtype, complex64, complex128, float16, float32, float64, int32, tfloat32

_RANK = {"bool": 0, "int": 1, "uint": 1, "float": 2, "complex": 3}


def is_numeric(dtype: DType) -> bool:
    return dtype.kind in _RANK


def require_numeric(dtype: DType) -> DType:
    if dtype.kind == "vector":
        advice = "in a kernel it has element-wise arithmetic, and Python's sum, min, max, any and all take its parts"
        raise TypeError(f"this does not apply to {dtype}; {advice}")
    if dtype.kind not in _RANK:
        if dtype.kind == "atomic":
            advice = "move it back with into_plain()"
        elif dtype.kind in ("int128", "char"):
            advice = "it can only be stored and copied"
        elif dtype.kind == "struct":
            advice = "compute with its fields, or for a kernel give its class an operator, such as __add__"
        else:
            advice = "compute with its parts"
        raise TypeError(f"there is no arithmetic on {dtype}; {advice}")
    return dtype


def _rank(dtype: DType) -> int:
    return _RANK[require_numeric(dtype).kind]


def promote(a: DType, b: DType) -> DType:
    """The common type of two typed operands."""
    if a is b:
        return a
    if max(_rank(a), _rank(b)) == _RANK["complex"]:
        return complex128 if {a, b} & {float64, complex128} else complex64
    if _rank(a) != _rank(b):
        return max(a, b, key=_rank)
    if a.is_float:
        if a.size == b.size:
            return float16 if a.size == 1 else float32
        wider = a if a.size > b.size else b
        return float32 if wider is tfloat32 else wider
    common = np.promote_types(a.numpy, b.numpy)
    if common.kind == "f":
        raise TypeError(f"no integer type holds both {a} and {b}; convert one of them with astype")
    return as_dtype(common)


def promote_all(typed: Sequence[DType], weak: Sequence[object], floats: DType = float32) -> DType:
    """The common type of some typed operands and some Python numbers, of which there is at least one in all.

    `floats` is the type of a Python float that meets no other float.
    """
    found = functools.reduce(promote, typed) if typed else None
    for number in weak:
        found = _promote_weak(found, python_kind(number), floats)
    assert found is not None
    return found


def _promote_weak(typed: DType | None, weak: type, floats: DType) -> DType:
    """The common type of a typed operand, if there is one, and a Python `bool`, `int`, `float` or `complex`."""
    alone = as_dtype(weak)
    if typed is not None and _rank(typed) >= _rank(alone):
        return typed
    if weak in (bool, int):
        return alone
    return promote(alone, typed if typed is not None and typed.is_float else floats)


def python_kind(number: object) -> type:
    """Which of Python's number types this is. A run-time weak scalar counts as a float."""
    return next((kind for kind in (bool, int, complex) if isinstance(number, kind)), float)


def can_store(source: DType, target: DType) -> bool:
    """Whether a store converts by itself: within a kind, or up a kind."""
    if source.kind == target.kind == "vector" and source.count == target.count:
        return can_store(source.fields[0].dtype, target.fields[0].dtype)
    return source is target or (is_numeric(source) and is_numeric(target) and _rank(source) <= _rank(target))


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is carried out in, before its result is rounded."""
    return float32 if dtype.is_float and dtype.size <= 4 else dtype


def accumulator(dtype: DType) -> DType:
    """The type of a sum, a product or a matrix product."""
    return int32 if _rank(dtype) < _RANK["float"] and dtype.size < 4 else widened(dtype)
