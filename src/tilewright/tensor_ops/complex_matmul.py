"""Restates a complex product as one real product, with as many multiply-adds, whose operands can be fetched ahead.

A row of `a`, read as real numbers, is (re, im, re, im, ...), and so is a row of the result. The real parts multiply the
rows of `b`, and the imaginary parts those of `i * b`, so the right operand is a new matrix with both rows for each.
"""

from __future__ import annotations

from tilewright.dtypes import DType
from tilewright.language.arithmetic import where
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel
from tilewright.tensor_ops.copying import assign
from tilewright.tensor_ops.creation import arange
from tilewright.tensor_ops.gemm import Problem
from tilewright.tensors.tensor import Tensor, allocate

_MIN_SIDE = 64  # below this, writing the new matrix costs about what it saves
_PIECE = (16, 2, 64, 2)


def pays(problem: Problem) -> bool:
    return min(problem.m, problem.n, problem.k) >= _MIN_SIDE


def as_real_problem(problem: Problem, dtype: DType) -> Problem:
    """The real product whose result has the bytes of the complex one's, which is of type `dtype`."""
    real, m, n, k = dtype.fields[0].dtype, problem.m, problem.n, problem.k
    a, b = _without_repeats(problem.a), _without_repeats(problem.b)
    if a.dtype is not dtype or not a.can_reinterpret(real):
        a = _row_major_copy(a, dtype)
    if b.dtype is not dtype:
        b = _row_major_copy(b, dtype)
    batch = b.shape[:-2]
    rows = allocate((*batch, k, 2, n, 2), real, b._geometry.device)
    _write_row_pairs(rows.partition((1,) * len(batch) + _PIECE), b[..., None, :, None].reinterpret(real))
    right = rows.reshape(*batch, 2 * k, 2 * n)
    return Problem(a.reinterpret(real), right, problem.batch, m, 2 * n, 2 * k, (*problem.batch, m, 2 * n))


def _without_repeats(x: Tensor) -> Tensor:
    """Shorten each batch axis that only repeats a matrix to a length of 1, which serves the whole batch."""
    return x[tuple(slice(None if stride else 1) for stride in x.strides[:-2])]


def _row_major_copy(x: Tensor, dtype: DType) -> Tensor:
    copy = allocate(x.shape, dtype, x._geometry.device)
    assign(copy, x)
    return copy


@kernel
def _write_row_pairs(out: Out, b: In) -> None:
    """The last four axes are the row, whether it is multiplied by i, the column, and the part."""
    parts, is_first = b.load_like(out), arange(2) == 0
    swapped = parts[..., ::-1]
    times_i = where(is_first, -swapped, swapped)
    out.store(where(is_first[:, None, None], parts, times_i))
