"""Scans."""

from typing import Any

from tilewright.tensors.tensor import Tensor


def cumsum(x: Any, axis: int | None) -> Tensor:
    raise NotImplementedError


def cumprod(x: Any, axis: int | None) -> Tensor:
    raise NotImplementedError
