"""Products of float8 matrices, with scales by tensor, by row or by block."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, dtype_of, empty, reshaped
from tilewright.ops.fallback import launch_first_that_fits
from tilewright.ops.kernels.float8 import FLOAT8, with_aligned_rows
from tilewright.ops.memo import remembered
from tilewright.tensor_ops.products.gemm_tiles import least_side

BLOCK = 128  # the side of a block that shares a scale, and so the depth of a step
_WIDE_TIME = 1.75  # the time of a 128 by 256 piece, relative to that of a square one
_WORTH_A_COPY = 2**35  # the multiplications from which it pays to transpose the scales
RESULT_TYPES = {dtype.name: dtype for dtype in (tw.bfloat16, tw.float16, tw.float32)}


class Reach(NamedTuple):
    """What shares one scale, in `a` or in the transpose of `b`."""

    rows: int | None  # None is all of them
    by_step: bool  # if not, all of K


class Tile(NamedTuple):
    m: int
    n: int
    stages: int | None = None


def _column_of(scales: Any, reach: Reach, first: Any, count: int, step: Any) -> Any:
    """The scales of `count` rows, as a column, or as one element if they share it."""
    if reach.rows == 1:
        return scales.load((first, step), (count, 1)).astype(tw.float32)
    blocks = 1 if reach.rows is None else tw.cdiv(count, reach.rows)
    own = scales.load((0 if reach.rows is None else first // reach.rows, step), (blocks, 1)).astype(tw.float32)
    return own if blocks == 1 else tw.broadcast_to(own, (blocks, reach.rows)).reshape(count, 1)


@tw.kernel
def _scaled(
    c: tw.Out, a: tw.In, b: tw.In, a_scales: tw.In, b_scales: tw.In, factor: float, A: tw.Const, B: tw.Const
) -> None:
    """`b` and its scales are transposed. `A` and `B` are the scales' reaches, or None where there are none."""
    (BM, BN), (top, left) = c.shape, c.offset

    def scaled(x: Any, step: Any, by_step: bool) -> Any:
        down = _column_of(a_scales, A, top, BM, step) if A is not None and A.by_step == by_step else None
        across = _column_of(b_scales, B, left, BN, step).T if B is not None and B.by_step == by_step else None
        if down is not None and across is not None and (A.rows != 1 or B.rows != 1):
            return x * (down * across)  # a thread has few such products
        x = x if down is None else x * down
        return x if across is None else x * across

    acc = tw.zeros((BM, BN))
    for step in range(tw.cdiv(a.shape[1], BLOCK)):
        product = a.load((top, step * BLOCK), (BM, BLOCK)) @ b.load((left, step * BLOCK), (BN, BLOCK)).T
        acc += scaled(product, step, by_step=True)
    c.store(scaled(acc, 0, by_step=False) * factor)


def _reach_of(name: str, scales: Array, rows: int, depth: int) -> Reach | None:
    """Infer the reach from the scales' shape. Where two reaches have one shape, they also mean the same."""
    if scales is None:
        return None
    arrays.require_floats(**{name: scales})
    if math.prod(scales.shape) == 1:
        return Reach(None, False)
    order, steps = 1 if name == "a_scale" else -1, -(-depth // BLOCK)
    shapes = {Reach(1, False): (rows, 1), Reach(1, True): (rows, steps), Reach(BLOCK, True): (-(-rows // BLOCK), steps)}
    for reach, shape in shapes.items():
        if tuple(scales.shape) == shape[::order]:
            return reach
    by_row, by_run, by_block = (shape[::order] for shape in shapes.values())
    row = "row" if name == "a_scale" else "column"
    raise ValueError(
        f"`{name}` must be one number, or have the shape {by_row} for one in each {row}, {by_run} for one in each "
        f"{BLOCK} elements of a {row}, or {by_block} for one in each block of {BLOCK} by {BLOCK}, "
        f"not {tuple(scales.shape)}"
    )


def check_scaled_matmul(a: Array, b: Array, a_scales: Array, b_scales: Array, factor: float, dtype: str) -> None:
    for name, x in (("a", a), ("b", b)):
        if dtype_of(x) not in FLOAT8:
            raise TypeError(f"`{name}` must be float8_e4m3fn or float8_e5m2, not {dtype_of(x)}")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"`a` must be (M, K) and `b` (K, N), not {tuple(a.shape)} and {tuple(b.shape)}")
    if dtype not in RESULT_TYPES:
        raise TypeError(f"`dtype` must be one of {', '.join(RESULT_TYPES)}, not {dtype}")
    _reaches(a, b, a_scales, b_scales)


def _reaches(a: Array, b: Array, a_scales: Array, b_scales: Array) -> tuple[Reach | None, Reach | None]:
    return _reach_of("a_scale", a_scales, *a.shape), _reach_of("b_scale", b_scales, b.shape[1], b.shape[0])


def _tiles_for(a: Array, b: Array, b_reach: Reach | None) -> list[Tile]:
    """List the tiles to try, from the best down to the smallest."""
    m, n, info = a.shape[0], b.shape[1], tw.target_info(a.device)
    if not info["wgmma"]:
        return [Tile(least_side(m, 128), 64), Tile(16, 32)]
    if m <= 64:  # a few rows are memory-bound
        return [Tile(least_side(m, 64), max(least_side(n, 128), 64), stages=8)]
    square, wide = (tw.cdiv(tw.cdiv(m, 128) * tw.cdiv(n, width), info["multiprocessors"]) for width in (128, 256))
    has_room = b_reach != Reach(1, True)  # scales for each column would take registers in the loop
    return [Tile(128, 256) if has_room and wide * _WIDE_TIME < square else Tile(128, least_side(n, 128))]


def _by_step(scales: Array, reach: Reach | None, work: int) -> Array:
    """For a large product, copy the scales so that each step's are contiguous. A gather would cost a tenth more."""
    return with_aligned_rows(scales.T).T if reach == Reach(1, True) and work >= _WORTH_A_COPY else scales


def _described(x: Array) -> Any:
    return x is None or (x.shape, x.dtype)


@remembered(lambda *args: (*map(_described, args[:4]), args[0].device, args[5]))
def _plan(a: Array, b: Array, a_scales: Array, b_scales: Array, factor: float, dtype: str) -> Any:
    check_scaled_matmul(a, b, a_scales, b_scales, factor, dtype)
    reaches = _reaches(a, b, a_scales, b_scales)
    return reaches, _tiles_for(a, b, reaches[1])


@functools.cache
def _hinted(stages: int | None) -> tw.Kernel:
    return _scaled.using(stages=stages)


def scaled_matmul(a: Array, b: Array, a_scales: Array, b_scales: Array, factor: float, dtype: str) -> Array:
    """A scale that is a number arrives in `factor`, and its tensor is None."""
    reaches, tiles = _plan(a, b, a_scales, b_scales, factor, dtype)
    c = empty(a, (a.shape[0], b.shape[1]), RESULT_TYPES[dtype])
    a_scales, b_scales = (x if x is None or x.ndim == 2 else reshaped(x, 1, 1) for x in (a_scales, b_scales))
    work, b_scales = a.shape[0] * a.shape[1] * b.shape[1], None if b_scales is None else b_scales.T
    scales = _by_step(a_scales, reaches[0], work), _by_step(b_scales, reaches[1], work)
    inputs = with_aligned_rows(a), with_aligned_rows(b.T), *scales

    def launch(tile: Tile) -> None:
        _hinted(tile.stages)(tw.partition(c, (tile.m, tile.n)), *inputs, factor, *reaches)

    launch_first_that_fits(launch, tiles, _scaled, a.device, a.dtype, b.dtype, dtype, reaches)
    return c
