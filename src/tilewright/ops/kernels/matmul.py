"""`ops.matmul`: the GEMM that `@` uses, with chunked sums, and a GEMV."""

from __future__ import annotations

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, dtype_of, empty, require, reshaped, strides_of, swapped, wide
from tilewright.ops.kernels.sizes import rows_within, tile_size
from tilewright.tensor_ops import gemm
from tilewright.tensor_ops.gemm import Problem
from tilewright.tensor_ops.gemm_costs import VECTOR_BYTES

_CHUNK_STEPS = 8
_GEMV_ELEMENTS = 2048  # of a tile
_GEMV_DEPTH = 512


def choose_chunk(dtype: tw.DType) -> int | None:
    """Sum in chunks where the result keeps all the accumulator's bits, and so would show a long chain's error."""
    return _CHUNK_STEPS if dtype.size >= 4 else None


@tw.kernel
def _gemv(y: tw.Out, w: tw.In, x: tw.In, BK: tw.Const) -> None:
    shape = (y.shape[0], BK)
    total = tw.zeros(shape, wide(w.dtype))
    for start in range(0, x.shape[0], BK):
        total += w.load((y.offset[0], start), shape).astype(total.dtype) * x.load(start, BK)
    y.store(total.sum(axis=1))


def _streams_faster_by_tma(matrix: Array) -> bool:
    """Then the GEMM's thinnest tiles are at least as fast."""
    is_aligned = dtype_of(matrix).size == 2 and strides_of(matrix)[-2] * 2 % VECTOR_BYTES == 0
    return is_aligned and tw.target_info(str(matrix.device))["wgmma"]


def _try_gemv(problem: Problem) -> Array | None:
    """Multiply one matrix by one vector, if that is the problem and the matrix is contiguous along K."""
    a, b, _, m, n, k, _ = problem
    if 1 not in (m, n) or problem.batches != 1:
        return None
    matrix, vector = (swapped(b, -2), a) if m == 1 else (a, b)
    if strides_of(matrix)[-1] != 1 or (m == 1 and _streams_faster_by_tma(matrix)):
        return None
    y = empty(a, (m * n,))
    depth = min(tile_size(k), _GEMV_DEPTH)
    _gemv(tw.partition(y, rows_within(_GEMV_ELEMENTS, depth)), reshaped(matrix, m * n, k), reshaped(vector, k), depth)
    return y


def check_matmul(a: Array, b: Array, split_k: int | None) -> None:
    arrays.require_floats(a=a, b=b)
    mismatch = f"tensors of shapes {tuple(a.shape)} and {tuple(b.shape)} do not multiply"
    require(a.ndim and b.ndim, mismatch)
    require(a.shape[-1] == b.shape[0 if b.ndim == 1 else -2], mismatch)
    require(split_k is None or split_k >= 1, f"`split_k` must be positive, not {split_k}")


def matmul(a: Array, b: Array, split_k: int | None = None) -> Array:
    check_matmul(a, b, split_k)
    problem = Problem.of(a, b)
    c = _try_gemv(problem) if split_k is None else None
    if c is None:
        c, dtype = empty(a, (*problem.batch, problem.m, problem.n)), dtype_of(a)
        gemm.launch_gemm(c, problem, dtype, empty, chunk=choose_chunk(dtype), parts=split_k)
    return c.reshape(problem.result_shape)
