"""Sorting."""

from typing import Any

from tilewright.tensors.tensor import Tensor


def sort(x: Any, axis: int | None, descending: bool) -> Tensor:
    raise NotImplementedError


def argsort(x: Any, axis: int | None, descending: bool) -> Tensor:
    raise NotImplementedError
