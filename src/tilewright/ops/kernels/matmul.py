"""`ops.matmul`: the GEMM that `@` uses, with split-K and chunked sums, and a GEMV."""

from __future__ import annotations

import math

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, dtype_of, empty, require, reshaped, strides_of, swapped, wide
from tilewright.ops.decorator import operation
from tilewright.ops.fallback import halvings, launch_first_that_fits
from tilewright.ops.kernels.rows import sum_of_rows
from tilewright.tensor_ops import gemm
from tilewright.tensor_ops.gemm import Problem, TileShape

_MIN_STEPS = 8  # along K, for each part of a split
_CHUNK_STEPS = 8
_GEMV_ELEMENTS = 2048  # of a tile
_GEMV_DEPTH = 512


def choose_tile(dtype: tw.DType, batches: int, m: int, n: int) -> TileShape:
    if dtype.size <= 2:
        candidates = [(128, 256), (128, 128), (64, 128)]
    elif dtype.size == 4:
        candidates = [(128, 128), (64, 64)]
    else:
        candidates = [(64, 64)]
    return gemm.choose_tile(candidates, gemm.DEPTH_BYTES // dtype.size, batches, m, n)


def choose_chunk(dtype: tw.DType) -> int | None:
    """Sum in chunks where the result keeps all the accumulator's bits, and so would show a long chain's error."""
    return _CHUNK_STEPS if dtype.size >= 4 else None


def _choose_split(pieces: int, steps: int) -> int:
    """Split K among as many blocks as fill the GPU, but leave each enough steps to pay for the second pass."""
    blocks = gemm.ENOUGH_PIECES * 4 // 3
    return max(min(blocks // max(pieces, 1), steps // _MIN_STEPS), 1)


def _split_k_gemm(problem: Problem, parts: int | None) -> Array:
    a, _, batch, m, n, k, result_shape = problem
    dtype = dtype_of(a)
    tile = choose_tile(dtype, problem.batches, m, n)
    steps = tw.cdiv(k, tile.k)
    if parts is None:
        parts = _choose_split(problem.batches * tw.cdiv(m, tile.m) * tw.cdiv(n, tile.n), steps)
    k_per_part = tw.cdiv(steps, parts) * tile.k
    c = empty(a, (parts, *batch, m, n), dtype if parts == 1 else wide(dtype))

    def launch(depth: int) -> None:
        fitted = TileShape(tile.m, tile.n, depth)
        gemm.launch_gemm(c, problem, fitted, wide(dtype), chunk=choose_chunk(dtype), k_per_part=k_per_part)

    launch_first_that_fits(launch, halvings(tile.k, gemm.MIN_SIDE), gemm.launch_gemm, a.device, dtype, tile)
    if parts == 1:
        return c
    return sum_of_rows(c.reshape(parts, math.prod(result_shape)), dtype)


@tw.kernel
def _gemv(y: tw.Out, w: tw.In, x: tw.In, BK: tw.Const) -> None:
    shape = (y.shape[0], BK)
    total = tw.zeros(shape, wide(w.dtype))
    for start in range(0, x.shape[0], BK):
        total += w.load((y.offset[0], start), shape).astype(total.dtype) * x.load(start, BK)
    y.store(total.sum(axis=1))


def _try_gemv(problem: Problem) -> Array | None:
    """Multiply one matrix by one vector, if that is the problem and the matrix is contiguous along K."""
    a, b, _, m, n, k, _ = problem
    if 1 not in (m, n) or problem.batches != 1:
        return None
    matrix, vector = (swapped(b, -2), a) if m == 1 else (a, b)
    if strides_of(matrix)[-1] != 1:
        return None
    y = empty(a, (m * n,))
    depth = min(tw.next_power_of_2(k), _GEMV_DEPTH)
    _gemv(tw.partition(y, _GEMV_ELEMENTS // depth), reshaped(matrix, m * n, k), reshaped(vector, k), depth)
    return y


@operation
def matmul(a: Array, b: Array, *, split_k: int | None = None) -> Array:
    """`a @ b`, with NumPy's rules for vectors and batches. `split_k` blocks share a sum; by default, if it pays."""
    arrays.require_floats(a=a, b=b)
    mismatch = f"tensors of shapes {tuple(a.shape)} and {tuple(b.shape)} do not multiply"
    require(a.ndim and b.ndim, mismatch)
    require(a.shape[-1] == b.shape[0 if b.ndim == 1 else -2], mismatch)
    require(split_k is None or split_k >= 1, f"`split_k` must be positive, not {split_k}")
    problem = Problem.of(a, b)
    c = _try_gemv(problem) if split_k is None else None
    if c is None:
        c = _split_k_gemm(problem, split_k)
    return c.reshape(problem.result_shape)
