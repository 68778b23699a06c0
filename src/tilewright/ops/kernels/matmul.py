"""`ops.matmul`: the GEMM that `@` uses, with chunked sums, and a GEMV."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import tilewright as tw
from tilewright.dtypes import promote, require_numeric
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, is_pytorch, reshaped, strides_of, swapped, wide
from tilewright.ops.kernels.sizes import rows_within, tile_size
from tilewright.ops.memo import remembered
from tilewright.runtime.devices import get_device
from tilewright.tensor_ops.products import gemm
from tilewright.tensor_ops.products.gemm import Problem
from tilewright.tensor_ops.products.gemm_costs import VECTOR_BYTES
from tilewright.tensor_ops.products.matmul import plan_matmul
from tilewright.tensor_ops.products.pairwise import product_type
from tilewright.tensors.geometry import geometry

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


def _gemv_operands(problem: Problem) -> tuple[Array, Array] | None:
    """Give the matrix and the vector, if that is the problem and the matrix is contiguous along K."""
    a, b, _, m, n, _, _ = problem
    if 1 not in (m, n) or problem.batches != 1:
        return None
    matrix, vector = (swapped(b, -2), a) if m == 1 else (a, b)
    if strides_of(matrix)[-1] != 1 or (m == 1 and _streams_faster_by_tma(matrix)):
        return None
    return matrix, vector


def _launch_gemv(problem: Problem, matrix: Array, vector: Array) -> Array:
    rows, k = problem.m * problem.n, problem.k
    y, depth = empty(matrix, (rows,)), min(tile_size(k), _GEMV_DEPTH)
    _gemv(tw.partition(y, rows_within(_GEMV_ELEMENTS, depth)), reshaped(matrix, rows, k), reshaped(vector, k), depth)
    return y


def result_type(a: Array, b: Array) -> tw.DType:
    return product_type(require_numeric(promote(dtype_of(a), dtype_of(b))))


def check_matmul(a: Array, b: Array, split_k: int | None) -> None:
    result_type(a, b)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[0 if b.ndim == 1 else -2]:
        raise ValueError(f"tensors of shapes {tuple(a.shape)} and {tuple(b.shape)} do not multiply")
    if split_k is not None and not split_k >= 1:
        raise ValueError(f"`split_k` must be positive, not {split_k}")


@remembered(
    lambda a, b, parts: (a.shape, b.shape, strides_of(a), strides_of(b), a.dtype, b.dtype, a.device, repr(parts))
)
def _route(a: Array, b: Array, split_k: int | None) -> Callable[[Array, Array], Array]:
    """Check the arguments, and return the function that multiplies any like them."""
    check_matmul(a, b, split_k)
    if dtype_of(a) is not dtype_of(b) or not dtype_of(a).is_float:
        return _as_the_operator(a, b, split_k)
    if a.ndim > 2 and b.ndim == 2 and _has_even_rows(a):  # one tall product wastes fewer rows than many short ones
        folded, shape = _route(as_rows(a), b, split_k), (*a.shape[:-1], b.shape[1])
        return lambda a, b: folded(as_rows(a), b).reshape(*shape)
    problem = Problem.of(a, b)
    if split_k is None and _gemv_operands(problem):
        return _by_gemv
    dtype, shape = dtype_of(a), (*problem.batch, problem.m, problem.n)
    prepared = gemm.prepare_gemm(problem, dtype, chunk=choose_chunk(dtype), parts=split_k)

    def directly(a: Array, b: Array) -> Array:
        prepared.launch(c := empty(a, shape), a, b, empty)
        return c

    def through_views(a: Array, b: Array) -> Array:
        problem = Problem.of(a, b)
        return directly(problem.a, problem.b).reshape(problem.result_shape)

    return directly if a.ndim == b.ndim > 1 else through_views


def _as_the_operator(a: Array, b: Array, split_k: int | None) -> Callable[[Array, Array], Array]:
    """All but floats of one type take the plan of `@`."""
    of_a, of_b = (geometry(get_device(x.device), dtype_of(x), tuple(x.shape), strides_of(x), 0, False) for x in (a, b))
    shape, dtype, step = plan_matmul(of_a, of_b, split_k)

    def multiply(a: Array, b: Array) -> Array:
        if any(is_pytorch(x) and x.is_conj() for x in (a, b)):
            a, b = (x.resolve_conj() if is_pytorch(x) else x for x in (a, b))
            return matmul(a, b, split_k)
        return empty(a, shape, dtype, zeroed=True) if step is None else step.run(empty, a, b).reshape(shape)

    return multiply


def _has_even_rows(x: Array) -> bool:
    """Whether all its rows are a matrix, with no copy."""
    axes = [(length, stride) for length, stride in zip(x.shape[:-1], strides_of(x), strict=False) if length != 1]
    return all(outer == length * stride for (_, outer), (length, stride) in itertools.pairwise(axes))


def _by_gemv(a: Array, b: Array) -> Array:
    problem = Problem.of(a, b)
    operands = _gemv_operands(problem)
    assert operands
    return _launch_gemv(problem, *operands).reshape(problem.result_shape)


def matmul(a: Array, b: Array, split_k: int | None = None) -> Array:
    return _route(a, b, split_k)(a, b)
