"""Softmax and its gradient. A row that is too long to hold in registers is summarised by a pass of its own."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, require_shape, swapped, wide
from tilewright.ops.kernels.rows import Rows, sum_over_chunks, widened


def exp(x: Any, dtype: tw.DType) -> Any:
    """exp(x). Narrow types use the faster exp2, which loses about log2(|x|) bits of a float32."""
    return tw.exp(x) if dtype.size >= 4 else tw.exp2(x * math.log2(math.e))


def padded(x: Any, offset: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
    """Load a tile of some rows, with -inf past their end, even for a type that has no infinity."""
    tile = widened(x.load(offset, shape, fill=-math.inf))
    if x.dtype == tw.float8_e4m3fn:
        return tw.where(offset[-1] + tw.arange(shape[-1]) < x.shape[-1], tile, -math.inf)
    return tile


def finite_top(top: Any) -> Any:
    return tw.where(top == -math.inf, 0, top)  # all may be masked so far


def with_chunk(top: Any, total: Any, chunk: Any, dtype: tw.DType) -> tuple[Any, Any]:
    """One step of `top_and_total`, for rows of `dtype`."""
    high = tw.maximum(top, chunk.max(axis=-1, keepdims=True))
    shift = finite_top(high)
    return high, total * exp(top - shift, dtype) + exp(chunk - shift, dtype).sum(axis=-1, keepdims=True)


def top_and_total(x: Any, first: tuple[Any, ...], shape: tuple[int, ...], *, is_whole: bool = False) -> tuple[Any, Any]:
    """Online softmax over rows of any length: return the greatest element, and the sum of exp(element - greatest).

    They stay apart, since far from zero top + log(total) would round to top.
    """

    def add_chunk(start: Any, top: Any, total: Any) -> tuple[Any, Any]:
        return with_chunk(top, total, padded(x, (*first, start), shape), x.dtype)

    top = tw.full((*shape[:-1], 1), -math.inf, wide(x.dtype))
    total = tw.zeros(top.shape, top.dtype)
    if is_whole:
        return add_chunk(0, top, total)
    for start in range(0, x.shape[-1], shape[-1]):
        top, total = add_chunk(start, top, total)
    return top, total


def _statistic(summary: Any, piece: Any, number: int) -> Any:
    return summary.load((*piece.offset[:-1], number), (*piece.shape[:-1], 1))


@tw.kernel
def _summarise(summary: tw.Out, x: tw.In, SIZE: tw.Const) -> None:
    summary.store(tw.concatenate(top_and_total(x, summary.offset[:-1], (*summary.shape[:-1], SIZE)), axis=-1))


@tw.kernel
def _softmax(y: tw.Out, x: tw.In, summary: tw.In) -> None:
    row = padded(x, y.offset, y.shape)
    if summary is None:
        e = exp(row - row.max(axis=-1, keepdims=True), x.dtype)
        y.store(e / e.sum(axis=-1, keepdims=True))
    else:
        y.store(exp(row - _statistic(summary, y, 0), x.dtype) / _statistic(summary, y, 1))


def softmax_forward(x: Array) -> Array:
    arrays.require_floats(x=x)
    rows = Rows.of(x)
    y, summary = rows.result(), None
    if rows.chunked:
        summary, piece = rows.summary(2)
        _summarise(tw.partition(summary, piece), *rows.tensors, 2 * rows.piece[-1])
    _softmax(tw.partition(y, rows.piece), *rows.tensors, summary)
    return y if y.ndim == x.ndim else y.reshape(x.shape)


@tw.kernel
def _row_products(dots: tw.Out, a: tw.In, b: tw.In, SIZE: tw.Const) -> None:
    def term(start: int) -> Any:
        return math.prod(widened(x.load((*dots.offset[:-1], start), (*dots.shape[:-1], SIZE))) for x in (a, b))

    dots.store(sum_over_chunks(term, a.shape[-1], SIZE))


@tw.kernel
def _softmax_backward(dx: tw.Out, y: tw.In, grad: tw.In, dots: tw.In) -> None:
    g, p = widened(grad.load_like(dx)), widened(y.load_like(dx))
    dot = (g * p).sum(axis=-1, keepdims=True) if dots is None else _statistic(dots, dx, 0)
    dx.store(p * (g - dot))


def softmax_backward(grad: Array, y: Array, axis: int = -1) -> Array:
    """The gradient of softmax's input, from that of its result `y`."""
    arrays.require_floats(grad=grad, y=y)
    require_shape("grad", grad, y.shape)
    y = swapped(y, axis)
    rows = Rows.of(y, swapped(grad, axis))
    dx, dots = rows.result(), None
    if rows.chunked:
        dots, piece = rows.summary(1)
        _row_products(tw.partition(dots, piece), *rows.tensors, rows.piece[-1])
    _softmax_backward(tw.partition(dx, rows.piece), *rows.tensors, dots)
    return swapped(dx if dx.ndim == y.ndim else dx.reshape(y.shape), axis)
