"""`scaled_matmul`."""

from __future__ import annotations

import math
import numbers
import sys
from typing import Any

import tilewright as tw
from tilewright.ops.arrays import Array, name_of
from tilewright.ops.declaration import declare, public
from tilewright.ops.kernels import scaled_matmul as kernels


def _allocate(a: Array, b: Array, a_scales: Array, b_scales: Array, factor: float, dtype: str) -> Array:
    return a.new_empty((a.shape[0], b.shape[1]), dtype=getattr(sys.modules["torch"], dtype))


_SCALED = declare(
    "scaled_matmul(Tensor a, Tensor b, Tensor? a_scale, Tensor? b_scale, float factor, str dtype) -> Tensor",
    kernels.scaled_matmul,
    _allocate,
    kernels.check_scaled_matmul,
)


@public
def scaled_matmul(
    a: Array, b: Array, a_scale: Array | float, b_scale: Array | float, *, dtype: Any = tw.bfloat16
) -> Array:
    """`(a * a_scale) @ (b * b_scale)` in `dtype`, for float8 `a` of shape (M, K) and `b` of shape (K, N).

    A scale's shape says what it covers: a whole matrix, a row of `a` or a column of `b`, 128 elements of one of those,
    or a block of 128 by 128. It is fastest if both matrices are contiguous along K, as `weights.T` is.
    """
    if a_scale is None or b_scale is None:
        raise TypeError("a scale of ops.scaled_matmul must be a number or a tensor, not None")
    tensors = [None if isinstance(x, numbers.Real) else x for x in (a_scale, b_scale)]
    factor = math.prod([float(x) for x in (a_scale, b_scale) if isinstance(x, numbers.Real)], start=1.0)
    return _SCALED.call(a, b, *tensors, factor, name_of(dtype))
