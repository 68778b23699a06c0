"""Integer and mask subscripts."""

from typing import Any

from tilewright.tensors.tensor import Tensor


def read(x: Tensor, key: Any) -> Tensor:
    raise NotImplementedError


def write(x: Tensor, key: Any, value: Any) -> None:
    raise NotImplementedError


def take_along_axis(x: Any, indices: Any, axis: int | None) -> Tensor:
    raise NotImplementedError
