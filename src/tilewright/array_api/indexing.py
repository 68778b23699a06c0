"""Indexing functions."""

from __future__ import annotations

from typing import Any

import tilewright as tw
from tilewright.array_api.conversion import asarray
from tilewright.axes import axis_number
from tilewright.tensors.tensor import Tensor

__all__ = ["take", "take_along_axis"]


def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """A copy of the slices at `indices` along `axis`, which only a vector may omit."""
    x = asarray(x)
    indices = asarray(indices, device=None if isinstance(indices, Tensor) else x.device)
    if not indices.dtype.is_integer:
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    axis = required_axis(x, axis)
    picked = x[along(axis, indices)]
    return picked if indices.ndim else picked.copy()


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """The elements at `indices` along `axis`, for each position on the other axes."""
    return tw.take_along_axis(asarray(x), indices, axis)


def along(axis: int, entry: Any) -> tuple[Any, ...]:
    """The subscript that applies `entry` to `axis`, which is not negative."""
    return (*[slice(None)] * axis, entry)


def required_axis(x: Tensor, axis: int | None) -> int:
    if axis is None and x.ndim != 1:
        raise ValueError(f"`axis` must be given for a tensor of shape {x.shape}; only a vector may omit it")
    return axis_number(axis or 0, x.ndim)
