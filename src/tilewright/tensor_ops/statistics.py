"""Variances, which stay accurate far from zero because they add up distances from a point among the data."""

import math
from typing import Any

from tilewright import dtypes
from tilewright.axes import Axes
from tilewright.language.arithmetic import where
from tilewright.language.functions import maximum, sqrt
from tilewright.launch.signature import Const
from tilewright.tensor_ops.fusing.reducers import reduced_axes
from tilewright.tensor_ops.fusion import fuse
from tilewright.tensors import foreign
from tilewright.tensors.tensor import Tensor


def var(x: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The sum of squared distances from the mean along `axis`, divided by their number less `ddof`.

    The result is real. Floats keep their type, and integers give float32.
    """
    return _spread(x, axis, ddof, keepdims, is_root=False)


def std(x: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    return _spread(x, axis, ddof, keepdims, is_root=True)


def _spread(x: Any, axis: Axes, ddof: float, keepdims: bool, *, is_root: bool) -> Tensor:
    if not foreign.is_array(x):
        raise TypeError(f"{'std' if is_root else 'var'} needs a tensor, not {type(x).__name__}")
    dtypes.require_numeric(dtypes.as_dtype(x.dtype))
    axes = reduced_axes(x.ndim, axis)
    count = math.prod(x.shape[a] for a in axes)
    options = float(count), max(count - float(ddof), 0.0), axes, bool(keepdims), is_root
    if count and dtypes.as_dtype(x.dtype).align <= 4:
        return _in_one_pass(x, x[(*(slice(1 if a in axes else None) for a in range(x.ndim)), ...)], *options)
    return _in_two_passes(x, *options)


@fuse
def _in_one_pass(x: Any, first: Any, count: float, freedom: float, axes: Const, keep: Const, is_root: Const) -> Any:
    """For numbers of up to 32 bits, float64 has bits to spare even if the first one lies far from the others."""
    return _about(x, _widened(first), count, freedom, axes, keep, is_root)


@fuse
def _in_two_passes(x: Any, count: float, freedom: float, axes: Const, keep: Const, is_root: Const) -> Any:
    return _about(x, _widened(x).mean(axes, keepdims=True), count, freedom, axes, keep, is_root)


def _about(x: Any, centre: Any, count: Any, freedom: Any, axes: Axes, keepdims: bool, is_root: bool) -> Any:
    distance = _widened(x) - centre
    squares = _squared(distance).sum(axes, keepdims=keepdims)
    off_centre = _squared(distance.mean(axes, keepdims=keepdims)) * count
    overflows = (squares == math.inf) & (x.dtype.align > 4)  # a narrower infinity was in the data
    variance = where(overflows, squares, maximum(squares - off_centre, 0)) / freedom
    final = x.real.dtype if x.dtype.kind in ("float", "complex") else dtypes.float32
    return (sqrt(variance) if is_root else variance).astype(final)


def _widened(x: Any) -> Any:
    return x.astype(dtypes.complex128 if x.dtype.kind == "complex" else dtypes.float64)


def _squared(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "complex" else x * x
