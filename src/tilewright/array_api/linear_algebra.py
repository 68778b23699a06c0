"""The linear algebra of the standard's core. Products have the promoted type of their operands, however narrow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright import dtypes
from tilewright.array_api import kernels
from tilewright.array_api.conversion import asarray
from tilewright.array_api.manipulation import moveaxis
from tilewright.tensors.tensor import Tensor

__all__ = ["matmul", "matrix_transpose", "tensordot", "vecdot"]


def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    """`x1 @ x2`, in the operands' promoted type."""
    x1, x2 = asarray(x1), asarray(x2)
    return _in_promoted_type(x1 @ x2, x1, x2)


def matrix_transpose(x: Tensor, /) -> Tensor:
    """The view with its last two axes swapped."""
    return asarray(x).mT


def tensordot(x1: Tensor, x2: Tensor, /, *, axes: Any = 2) -> Tensor:
    """The sum of products over the last `axes` axes of `x1` and the first of `x2`, or over two sequences of axes."""
    x1, x2 = asarray(x1), asarray(x2)
    if isinstance(axes, Sequence):
        axes = [tuple(side) if isinstance(side, Sequence) else side for side in axes]
    return _in_promoted_type(tw.tensordot(x1, x2, axes), x1, x2)


def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The sum of `conj(x1) * x2` along `axis`. The other axes broadcast."""
    x1, x2 = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    if x1.shape[-1] != x2.shape[-1]:
        raise ValueError(f"vectors of lengths {x1.shape[-1]} and {x2.shape[-1]} have no dot product")
    working = dtypes.accumulator(dtypes.promote(x1.dtype, x2.dtype))
    return _in_promoted_type(kernels.dot(x1, x2, working), x1, x2)


def _in_promoted_type(product: Tensor, x1: Tensor, x2: Tensor) -> Tensor:
    return asarray(product, dtype=dtypes.promote(x1.dtype, x2.dtype))
