"""Searching functions."""

from __future__ import annotations

from typing import Any

import tilewright as tw
from tilewright.array_api import kernels
from tilewright.array_api.conversion import asarray
from tilewright.axes import Axes
from tilewright.tensors.geometry import integers
from tilewright.tensors.tensor import Tensor

__all__ = ["argmax", "argmin", "count_nonzero", "nonzero", "searchsorted", "where"]


def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first NaN, or else of the first greatest element."""
    return asarray(x).argmax(axis, keepdims=keepdims)


def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first NaN, or else of the first least element."""
    return asarray(x).argmin(axis, keepdims=keepdims)


def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements along `axis` are not zero, as int64."""
    return kernels.count_nonzero(asarray(x), None if axis is None else integers(axis, "an axis"), bool(keepdims))


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """For each axis, the positions of the elements that are not zero, in row-major order. It waits for their count."""
    x = asarray(x)
    if not x.ndim:
        raise ValueError("nonzero needs a tensor with at least one axis")
    return tw.nonzero(x)


def searchsorted(x1: Tensor, x2: Tensor, /, *, side: str = "left", sorter: Tensor | None = None) -> Tensor:
    """Where each element of `x2` would go in the ascending vector `x1`, or `x1[sorter]`, on a `side` of its equals."""
    return tw.searchsorted(asarray(x1), x2, side, sorter)


def where(condition: Tensor, x1: Any, x2: Any, /) -> Tensor:
    """`x1` where `condition` is true, and `x2` elsewhere. Either may be a number."""
    if not any(isinstance(x, Tensor | tw.Tile) for x in (condition, x1, x2)):
        condition = asarray(condition)
    return tw.where(condition, x1, x2)
