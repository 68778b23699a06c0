"""`searchsorted`."""

from typing import Any

from tilewright.tensors.tensor import Tensor


def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
    raise NotImplementedError
