"""`einsum` and `tensordot`."""

from typing import Any

from tilewright.tensors.tensor import Tensor


def einsum(subscripts: Any, *operands: Any) -> Tensor:
    raise NotImplementedError


def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    raise NotImplementedError
