"""Launches a batch of products on the plain GEMM, or on one that does three things more.

That one takes a K of two axes that do not merge, shares a long sum among the whole GPU, and multiplies complex numbers.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from tilewright.dtypes import DType, accumulator
from tilewright.language.functions import cdiv
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel
from tilewright.launch.kernel import Kernel
from tilewright.launch.signature import Const
from tilewright.launch.targets import multiprocessors_of
from tilewright.tensor_ops.products import complex_matmul, gemm
from tilewright.tensor_ops.products.dots import in_parts, partial_sums
from tilewright.tensor_ops.products.factors import Allocate, Array, Launch, viewed
from tilewright.tensor_ops.products.gemm import Gemm, Problem
from tilewright.tensor_ops.products.gemm_tiles import MOST_PARTS, Tile, least_side
from tilewright.tensors.geometry import Geometry

_LARGE_SIDE = 128
_SMALL_RESULT, _SMALL_BLOCKS = 32 * 32, 4  # elements; so many blocks of such pieces share a multiprocessor
_MIN_DEPTH = 1024  # of each part of a sum


class _Form(NamedTuple):
    tile: Tile
    dtype: DType  # of the sums
    is_shared: bool  # whether the result's first axis counts partial sums, of so many trips each
    has_outer_k: bool  # an axis of both operands, just before their last two
    along_k: tuple[bool, bool] | None  # for complex operands, whether each is contiguous along K


@kernel
def _wide_gemm(c: Out, a: In, b: In, trips: int, FORM: Const) -> None:
    (BM, BN, BK, _), dtype, is_shared, has_outer_k, along_k = FORM
    *batch, i, j = c.index[is_shared:]
    a_along_k, b_along_k = along_k or (True, False)
    # A complex operand has its parts along its last axis, so there a side is twice as long, or else half.
    a_tile = (BM // 2, 2 * BK) if along_k else (BM, BK)
    b_tile = (BN // 2, 2 * BK)
    inner = cdiv(a.shape[-1], a_tile[1]) if a_along_k else cdiv(a.shape[-2], BK)
    steps = inner * a.shape[-3] if has_outer_k else inner

    def load(x: In, step: Any, index: Any, side: int, tile: tuple[int, int], is_along_k: bool) -> Any:
        places = tuple(min(place, length - 1) for place, length in zip(batch, x.shape, strict=False))
        outer, k = ((step // inner,), step % inner) if has_outer_k else ((), step)
        offset, shape = ((index * tile[0], k * tile[1]), tile) if is_along_k else ((k * BK, index * side), (BK, side))
        return x[places].load((*outer, *offset), (1,) * len(outer) + shape).reshape(shape)

    def product(step: Any) -> Any:
        left, right = load(a, step, i, BM, a_tile, a_along_k), load(b, step, j, BN, b_tile, b_along_k)
        if along_k:
            return complex_matmul.left_factor(left, a_along_k) @ complex_matmul.right_factor(right, b_along_k)
        return left @ right

    first, count = (c.index[0] * trips, min(trips, steps - c.index[0] * trips)) if is_shared else (0, steps)
    total = gemm.mainloop(lambda step: product(first + step), count, (BM, BN), dtype, None)
    c.store(complex_matmul.combined(total) if along_k else total)


@functools.lru_cache(256)
def _hinted(parts: int | None, stages: int | None, cluster: int | None) -> Kernel:
    return _wide_gemm.using(split=parts, stages=stages, cluster=cluster)


def prepare_products(c: Geometry, a: Geometry, b: Geometry, dtype: DType, parts: int | None) -> Launch:
    """`c` is (*batch, m, n), `a` is (*batch, m, k) and `b` (*batch, k, n), and both may have an outer K before those.

    An operand's length of 1 serves the whole batch. See `prepare_gemm` for `dtype` and `parts`.
    """
    (*batch, m, n), k = c.shape, a.shape[-1]
    has_outer_k = len(a.shape) > len(c.shape)
    outer = a.shape[-3] if has_outer_k else 1
    along_k, k_axes = None, (-1, -2)
    if dtype.kind == "complex" and a.dtype is b.dtype:
        of_a, of_b = map(complex_matmul.contiguous_axis, (a, b))
        if of_a and of_b:
            c, a, b = (complex_matmul.as_real(x, axis) for x, axis in ((c, -1), (a, of_a), (b, of_b)))
            along_k, k_axes, dtype, m, n = (of_a == -1, of_b == -2), (of_a, -3 - of_b), c.dtype, 2 * m, 2 * n

    sharers = 1 if parts else _sharers(c, m, n, outer * k)
    # No copy is worth its memory for an operand that is read only once, or of elements that `cp.async` can fetch.
    realigns = dtype.size < 4 and sharers == 1
    if sharers == 1 and not has_outer_k and not along_k:
        problem = Problem(a, b, tuple(batch), m, n, k, c.shape)
        return _on_views(gemm.prepare_gemm(problem, dtype, parts=parts, realigns=realigns), c, a, b)

    problem = Problem(a, b, (sharers, *batch), m, n, cdiv(outer * k, sharers), c.shape)
    choice, copies = gemm.choose_for(problem, dtype, 1, 1 if sharers > 1 else parts, realigns, k_axes)
    tile = choice.tile._replace(k=least_side(k, choice.tile.k))
    steps = outer * cdiv(k, tile.k)
    trips = cdiv(steps, sharers)
    form = _Form(tile, accumulator(dtype), sharers > 1, has_outer_k, along_k)
    piece = (1,) * (len(batch) + form.is_shared) + (tile.m // 2 if along_k else tile.m, tile.n)
    prepared = Gemm(_hinted(choice.parts, choice.stages, choice.cluster), piece, (trips, form), copies)
    if not form.is_shared:
        return _on_views(prepared, c, a, b)
    partials = partial_sums(c, cdiv(steps, trips))
    return in_parts(_on_views(prepared, partials, a, b), c, partials)


def _sharers(c: Geometry, m: int, n: int, k: int) -> int:
    """How many blocks should share each sum, if that is more than the compiler's own split would give it."""
    pieces = math.prod(c.shape[:-2]) * cdiv(m, _LARGE_SIDE) * cdiv(n, _LARGE_SIDE)
    blocks = multiprocessors_of(c.device) * (_SMALL_BLOCKS if m * n <= _SMALL_RESULT else 1)
    wanted = min(blocks // pieces, k // _MIN_DEPTH)
    return wanted if wanted > MOST_PARTS else 1


def _on_views(prepared: Gemm, of_c: Geometry, of_a: Geometry, of_b: Geometry) -> Launch:
    def launch(c: Array, a: Array, b: Array, allocate: Allocate) -> None:
        prepared.launch(viewed(c, of_c), viewed(a, of_a), viewed(b, of_b), allocate)

    return launch
