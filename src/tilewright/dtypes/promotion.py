"""The type that an operation on mixed operands computes in."""

import numpy as np

from tilewright.dtypes.scalars import DType, as_dtype, bool_, float16, float32, int32, int64, tfloat32

_RANK = {"bool": 0, "int": 1, "uint": 1, "float": 2}


def promote(a: DType, b: DType) -> DType:
    """The common type of two typed operands."""
    if a is b:
        return a
    if _RANK[a.kind] != _RANK[b.kind]:
        return a if _RANK[a.kind] > _RANK[b.kind] else b
    if a.is_float:
        if a.size == b.size:
            return float16 if a.size == 1 else float32
        wider = a if a.size > b.size else b
        return float32 if wider is tfloat32 else wider
    common = np.promote_types(a.numpy, b.numpy)
    if common.kind == "f":
        raise TypeError(f"no integer type holds both {a} and {b}; convert one of them with astype")
    return as_dtype(common)


def promote_weak(typed: DType | None, weak: type) -> DType:
    """The common type of a typed operand, if there is one, and a Python `bool`, `int` or `float`."""
    alone = {bool: bool_, int: int64, float: float32}[weak]
    return typed if typed is not None and _RANK[typed.kind] >= _RANK[alone.kind] else alone


def can_store(source: DType, target: DType) -> bool:
    """Whether a store converts by itself: within a kind, or up a kind."""
    return _RANK[source.kind] <= _RANK[target.kind]


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is carried out in, before its result is rounded."""
    return float32 if dtype.is_float and dtype.size <= 4 else dtype


def accumulator(dtype: DType) -> DType:
    """The type of a sum, a product or a matrix product."""
    return int32 if not dtype.is_float and dtype.size < 4 else widened(dtype)
