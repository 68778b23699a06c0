"""Variances."""

from typing import Any

from tilewright.tensors.tensor import Tensor


def var(x: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    raise NotImplementedError


def std(x: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    raise NotImplementedError
