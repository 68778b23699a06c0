"""Allocates an operator's results for a tracer. These take PyTorch's tensors alone, whose sizes may be symbolic."""

from __future__ import annotations

import sys
from typing import Any

from tilewright.ops.arrays import Array


def like(x: Array, *unused: Any) -> Array:
    """A contiguous tensor like the first argument."""
    return x.new_empty(x.shape)


def int64() -> Any:
    return sys.modules["torch"].int64


def wide(x: Array) -> Any:
    """The type that statistics of `x` are kept in."""
    return x.dtype if x.dtype.itemsize == 8 else sys.modules["torch"].float32


def along(x: Array, axis: int, length: int | None = None, dtype: Any = None) -> Array:
    """A tensor like `x` that is contiguous once `axis`, which may get another `length`, is swapped with the last."""
    *outer, own = x.transpose(axis, -1).shape
    return x.new_empty((*outer, own if length is None else length), dtype=dtype).transpose(axis, -1)
