"""Utility functions."""

from __future__ import annotations

import operator

import tilewright as tw
from tilewright.array_api.conversion import asarray
from tilewright.array_api.data_types import result_type
from tilewright.array_api.indexing import along
from tilewright.axes import Axes, axis_number
from tilewright.tensors.tensor import Tensor

__all__ = ["all", "any", "diff"]


def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element along `axis` is true."""
    return asarray(x).all(axis, keepdims=keepdims)


def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether any element along `axis` is true."""
    return asarray(x).any(axis, keepdims=keepdims)


def diff(
    x: Tensor, /, *, axis: int = -1, n: int = 1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """The differences of neighbours along `axis`, taken `n` times, after `prepend` and `append` are joined on."""
    x = asarray(x)
    axis = axis_number(axis, x.ndim)
    if operator.index(n) < 0:
        raise ValueError(f"the order of a difference cannot be negative, and is {n}")
    parts = [_as_edge(part, x, axis) for part in (prepend, x, append) if part is not None]
    out = tw.concatenate(parts, axis) if len(parts) > 1 or not n else x
    difference = operator.ne if out.dtype is tw.bool else operator.sub
    for _ in range(min(n, out.shape[axis] + 1)):
        out = difference(out[along(axis, slice(1, None))], out[along(axis, slice(-1))])
    return out


def _as_edge(part: Tensor | complex, x: Tensor, axis: int) -> Tensor:
    """A single value stands for a whole slice, as in NumPy."""
    if not isinstance(part, Tensor):
        part = asarray(part, dtype=result_type(x, part) if type(part) in (int, float) else None, device=x.device)
    return part if part.ndim else part.broadcast_to((*x.shape[:axis], 1, *x.shape[axis + 1 :]))
