"""The elements that a mask selects."""

from typing import Any

from tilewright.tensors.tensor import Tensor


def nonzero(x: Any) -> tuple[Tensor, ...]:
    raise NotImplementedError
