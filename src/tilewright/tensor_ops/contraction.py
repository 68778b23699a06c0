"""`einsum` and `tensordot`."""

import math
import operator
from typing import Any

from tilewright.axes import axis_number
from tilewright.tensor_ops.matmul import matmul
from tilewright.tensors.geometry import Shape, integers
from tilewright.tensors.tensor import Tensor


def einsum(subscripts: Any, *operands: Any) -> Tensor:
    raise NotImplementedError


def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    """Sum the products over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes."""
    of_a, of_b = _paired_axes(axes, a.ndim, b.ndim)
    for i, j in zip(of_a, of_b, strict=True):
        if a.shape[i] != b.shape[j]:
            raise ValueError(f"tensordot cannot pair axis {i} of shape {a.shape} with axis {j} of shape {b.shape}")
    rows, columns = [i for i in range(a.ndim) if i not in of_a], [j for j in range(b.ndim) if j not in of_b]
    m, n, k = [a.shape[i] for i in rows], [b.shape[j] for j in columns], math.prod(a.shape[i] for i in of_a)
    left, right = a.permute(*rows, *of_a).reshape(math.prod(m), k), b.permute(*of_b, *columns).reshape(k, math.prod(n))
    return matmul(left, right).reshape((*m, *n))


def _paired_axes(axes: Any, left: int, right: int) -> tuple[Shape, Shape]:
    if not isinstance(axes, tuple | list):
        count = operator.index(axes)
        if not 0 <= count <= min(left, right):
            raise ValueError(f"tensordot cannot sum over {count} axes of tensors that have {left} and {right}")
        return tuple(range(left - count, left)), tuple(range(count))
    of_a, of_b = (
        tuple(axis_number(axis, rank) for axis in integers(side, "an axis"))
        for side, rank in zip(axes, (left, right), strict=True)
    )
    return of_a, of_b
