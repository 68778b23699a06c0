"""`concatenate` and `stack`."""

from typing import Any

from tilewright.tensors.tensor import Tensor


def concatenate(tensors: Any, axis: int | None) -> Tensor:
    raise NotImplementedError


def stack(tensors: Any, axis: int) -> Tensor:
    raise NotImplementedError
