"""Creation functions, except those that convert other objects."""

from __future__ import annotations

import numbers
import operator
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import dtypes
from tilewright.array_api import kernels
from tilewright.array_api.conversion import asarray
from tilewright.tensors.tensor import Tensor

__all__ = [
    "arange", "empty", "empty_like", "eye", "full", "full_like", "linspace", "meshgrid", "ones", "ones_like", "tril",
    "triu", "zeros", "zeros_like",
]  # fmt: skip


def arange(start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None) -> Tensor:
    """`start`, `start + step`, ... up to `stop`: int64 for integers, and else float32."""
    start, stop, step = map(_number, (0, start, step) if stop is None else (start, stop, step))
    is_inexact = dtype is not None and dtypes.as_dtype(dtype).kind in ("float", "complex")
    if is_inexact and max(abs(start), abs(stop)) >= 2**63:  # beyond what integers count in
        start = float(start)
    return tw.arange(start, stop, step, dtype, device)


def empty(shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor to be overwritten. Until then it reads as zeros."""
    return tw.empty(shape, dtype, device)


def empty_like(x: Tensor, /, *, dtype: Any = None, device: Any = None) -> Tensor:
    """`empty`, with the shape of `x`, and by default its type and device."""
    return tw.empty_like(x, dtype, device)


def eye(n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None) -> Tensor:
    """A matrix with ones at (i, i + k)."""
    out = tw.zeros((n_rows, n_rows if n_cols is None else n_cols), dtype, device)
    k = operator.index(k)
    corner = out[max(-k, 0) :, max(k, 0) :]
    if corner.size:
        corner._borrow((min(corner.shape),), (sum(out.strides),))[...] = True
    return out


def full(shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor filled with `fill_value`, whose kind chooses among bool, int64, float32 and complex64 by default."""
    if dtype is None:
        dtype = getattr(fill_value, "dtype", dtypes.python_kind(fill_value))
    if device is None and isinstance(fill_value, Tensor):
        device = fill_value.device
    return tw.full(shape, fill_value, dtype, device)


def full_like(x: Tensor, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """`full`, with the shape of `x`, and by default its type and device."""
    return tw.full_like(x, fill_value, dtype, device)


def linspace(
    start: Any, stop: Any, /, num: int, *, dtype: Any = None, device: Any = None, endpoint: bool = True
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, which may be complex."""
    start, stop = _number(start), _number(stop)
    if not isinstance(start, complex) and not isinstance(stop, complex):
        return tw.linspace(float(start), float(stop), num, dtype, device, endpoint=endpoint)
    out = tw.empty(operator.index(num), complex if dtype is None else dtype, device)
    if out.dtype.kind != "complex":
        raise TypeError(f"complex ends need a complex type, not {out.dtype}")
    for part, first, last in (out.real, start.real, stop.real), (out.imag, start.imag, stop.imag):
        part[...] = linspace(first, last, num, dtype=part.dtype, device=device, endpoint=endpoint)
    return out


def meshgrid(*arrays: Tensor, indexing: str = "xy") -> list[Tensor]:
    """Each vector repeated along the axes of the others. "xy" swaps the first two axes, and "ij" does not."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f'indexing must be "xy" or "ij", not {indexing!r}')
    vectors = [asarray(x).reshape(-1) for x in arrays]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = tuple(vectors[axis].size for axis in axes)
    lines = [x[(..., *[None] * (len(axes) - 1 - axis))] for x, axis in zip(vectors, axes, strict=True)]
    return [line.broadcast_to(shape).copy() for line in lines]


def ones(shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor of ones, of float32 by default."""
    return tw.ones(shape, dtype, device)


def ones_like(x: Tensor, /, *, dtype: Any = None, device: Any = None) -> Tensor:
    """`ones`, with the shape of `x`, and by default its type and device."""
    return tw.ones_like(x, dtype, device)


def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """A copy of each matrix, with zeros above diagonal `k`."""
    return kernels.keep_lower(*_with_diagonal(asarray(x), k))


def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """A copy of each matrix, with zeros below diagonal `k`."""
    return kernels.keep_upper(*_with_diagonal(asarray(x), k))


def _with_diagonal(x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x`, each element's column, and the column in which each row meets diagonal `k`."""
    if x.ndim < 2:
        raise ValueError(f"a triangle needs at least two axes, and this tensor has shape {x.shape}")
    rows, columns = x.shape[-2:]
    k = min(max(operator.index(k), -rows), columns)
    return x, tw.arange(columns, device=x.device), tw.arange(k, k + rows, device=x.device)[:, None]


def zeros(shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor of zeros, of float32 by default."""
    return tw.zeros(shape, dtype, device)


def zeros_like(x: Tensor, /, *, dtype: Any = None, device: Any = None) -> Tensor:
    """`zeros`, with the shape of `x`, and by default its type and device."""
    return tw.zeros_like(x, dtype, device)


def _number(x: Any) -> Any:
    """Libraries pass tensors with no axes, and NumPy's scalars, where the standard says a number."""
    number = x.item() if isinstance(x, Tensor | np.generic | np.ndarray) else x
    if not isinstance(number, numbers.Complex):
        raise TypeError(f"expected a number, not {type(x).__name__}")
    return number
