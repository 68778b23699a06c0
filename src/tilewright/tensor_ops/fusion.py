"""`tw.fuse`."""

from typing import Any

from tilewright.tensors.tensor import Tensor


def fuse(fn: Any) -> Tensor:
    raise NotImplementedError
