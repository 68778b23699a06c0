"""Statistical functions. Sums and products of integers have 64 bits here, unlike those of `tw`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright import dtypes
from tilewright.array_api import kernels
from tilewright.array_api.conversion import asarray
from tilewright.array_api.indexing import required_axis
from tilewright.axes import Axes
from tilewright.dtypes import DType
from tilewright.tensor_ops.scanning import scans
from tilewright.tensors.geometry import integers
from tilewright.tensors.tensor import Tensor

__all__ = ["cumulative_prod", "cumulative_sum", "max", "mean", "min", "prod", "std", "sum", "var"]


def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running products along `axis`, in the type that `prod` gives. `include_initial` puts a one first."""
    return _scan(scans.cumprod, asarray(x), axis, dtype, 1 if include_initial else None)


def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running sums along `axis`, in the type that `sum` gives. `include_initial` puts a zero first."""
    return _scan(scans.cumsum, asarray(x), axis, dtype, 0 if include_initial else None)


def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The greatest element along `axis`, or NaN if there is one."""
    return asarray(x).max(axis, keepdims=keepdims)


def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean along `axis`, or NaN if there are no elements."""
    return asarray(x).mean(axis, keepdims=keepdims)


def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The least element along `axis`, or NaN if there is one."""
    return asarray(x).min(axis, keepdims=keepdims)


def prod(x: Tensor, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product along `axis`, of elements converted to `dtype`: by default int64, uint64, or a float's own type."""
    return _total(tw.prod, asarray(x), axis, dtype, keepdims)


def std(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    return _spread(tw.std, asarray(x), axis, correction, keepdims)


def sum(x: Tensor, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum along `axis`, of elements converted to `dtype`: by default int64, uint64, or a float's own type."""
    return _total(tw.sum, asarray(x), axis, dtype, keepdims)


def var(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The sum of squared deviations along `axis`, over their number less `correction`; NaN unless that is positive."""
    return _spread(tw.var, asarray(x), axis, correction, keepdims)


def _total_type(x: Tensor, dtype: Any) -> DType:
    if dtype is not None:
        return dtypes.storable(dtype)
    return {"bool": dtypes.int64, "int": dtypes.int64, "uint": dtypes.uint64}.get(x.dtype.kind, x.dtype)


def _total(reduce: Callable[..., Any], x: Tensor, axis: Axes, dtype: Any, keepdims: bool) -> Tensor:
    dtype = _total_type(x, dtype)
    if dtype is x.dtype:
        total = reduce(x, axis, keepdims=keepdims)
    else:
        axes = None if axis is None else integers(axis, "an axis")
        total = kernels.reduce_as(x, reduce, dtype, axes, bool(keepdims))
    return asarray(total, dtype=dtype)  # narrow integers are added up in int32, and wrap alike


def _scan(scan: Callable[..., Tensor], x: Tensor, axis: int | None, dtype: Any, initial: int | None) -> Tensor:
    if not x.ndim:
        x = x[None]
    axis = required_axis(x, axis)
    running = scan(x, axis, _total_type(x, dtype))
    if initial is None:
        return running
    first = tw.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), initial, running.dtype, x.device)
    return tw.concatenate([first, running], axis)


def _spread(measure: Callable[..., Tensor], x: Tensor, axis: Axes, correction: float, keepdims: bool) -> Tensor:
    out = measure(x, axis, ddof=correction, keepdims=keepdims)
    if out.size and x.size // out.size <= correction:
        out[...] = math.nan
    return out
