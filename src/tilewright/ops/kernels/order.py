"""The total order of `argmax`, `topk` and `sort`, in which NaN is the greatest."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw


def least(dtype: tw.DType) -> Any:
    if dtype.is_float:
        return -math.inf
    return -(2 ** (8 * dtype.size - 1)) if dtype.name.startswith("int") else 0


def greatest(dtype: tw.DType) -> Any:
    return math.nan if dtype.is_float else ~dtype(least(dtype))


def less(a: Any, b: Any) -> Any:
    return (a < b) | ((a == a) & (b != b))
