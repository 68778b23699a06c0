"""Variances."""

import math
from typing import Any

from tilewright import dtypes
from tilewright.axes import Axes
from tilewright.language.functions import sqrt
from tilewright.tensors.tensor import Tensor


def var(x: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The sum of squared distances from the mean along `axis`, divided by their number less `ddof`."""
    return _spread(x, axis, ddof, keepdims, is_root=False)


def std(x: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    return _spread(x, axis, ddof, keepdims, is_root=True)


def _spread(x: Tensor, axis: Axes, ddof: float, keepdims: bool, *, is_root: bool) -> Tensor:
    final = x.real.dtype if x.dtype.kind in ("float", "complex") else dtypes.float32
    wide = x.astype(dtypes.promote(x.dtype, dtypes.float64))
    mean = wide.mean(axis, keepdims=True)
    count = x.size // mean.size if mean.size else 0
    variance = (abs(wide - mean) ** 2).sum(axis, keepdims=keepdims) / (max(count - ddof, 0) if count else math.nan)
    return (sqrt(variance) if is_root else variance).astype(final)
