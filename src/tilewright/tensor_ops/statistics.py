"""Variances, in two passes over memory: one for the mean, and one for the distances from it."""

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
    return _variance(x, float(count), max(count - float(ddof), 0.0), axes, bool(keepdims), is_root)


@fuse
def _variance(x: Any, count: float, freedom: float, axes: Const, keepdims: Const, is_root: Const) -> Any:
    is_inexact = x.dtype.kind in ("float", "complex")
    wide = x.astype(dtypes.float64 if not is_inexact else dtypes.float32 if x.dtype.size < 4 else x.dtype)
    distance = wide - wide.mean(axes, keepdims=True)
    # The distances would add up to zero but for the mean's rounding, whose share of their squares this takes out.
    drift = distance.sum(axes, keepdims=keepdims)
    squares = _squared(distance).sum(axes, keepdims=keepdims)
    variance = where(squares == math.inf, squares, maximum(squares - _squared(drift / count) * count, 0)) / freedom
    return (sqrt(variance) if is_root else variance).astype(x.real.dtype if is_inexact else dtypes.float32)


def _squared(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "complex" else x * x
