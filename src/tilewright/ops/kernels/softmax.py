"""Softmax and its gradient. A row that is too long for one block's registers is summarised by a pass of its own."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, require_shape, swapped, wide
from tilewright.ops.decorator import operation
from tilewright.ops.kernels.rows import CHUNK, LONGEST, row_piece, sum_over_chunks, widened


def exp(x: Any, dtype: tw.DType) -> Any:
    """exp(x). Narrow types use the faster exp2, which loses about log2(|x|) bits of a float32."""
    return tw.exp(x) if dtype.size >= 4 else tw.exp2(x * math.log2(math.e))


def padded(x: Any, offset: tuple[Any, Any], shape: tuple[int, int]) -> Any:
    """Load a tile of some rows, with -inf past their end, even for a type that has no infinity."""
    tile = widened(x.load(offset, shape, fill=-math.inf))
    if x.dtype == tw.float8_e4m3fn:
        return tw.where(offset[1] + tw.arange(shape[1]) < x.shape[1], tile, -math.inf)
    return tile


def top_and_total(x: Any, first: Any, shape: tuple[int, int]) -> tuple[Any, Any]:
    """Online softmax over rows of any length: return the greatest element, and the sum of exp(element - greatest).

    They stay apart, since far from zero top + log(total) would round to top.
    """
    top = tw.full((shape[0], 1), -math.inf, wide(x.dtype))
    total = tw.zeros((shape[0], 1), top.dtype)
    for start in range(0, x.shape[1], shape[1]):
        chunk = padded(x, (first, start), shape)
        high = tw.maximum(top, chunk.max(axis=1, keepdims=True))
        shift = tw.where(high == -math.inf, 0, high)  # all may be masked so far
        total = total * exp(top - shift, x.dtype) + exp(chunk - shift, x.dtype).sum(axis=1, keepdims=True)
        top = high
    return top, total


@tw.kernel
def _summarise(summary: tw.Out, x: tw.In) -> None:
    summary.store(tw.concatenate(top_and_total(x, summary.offset[0], (1, 2 * CHUNK)), axis=1))


@tw.kernel
def _softmax(y: tw.Out, x: tw.In, summary: tw.In) -> None:
    row = padded(x, y.offset, y.shape)
    if summary is None:
        e = exp(row - row.max(axis=1, keepdims=True), x.dtype)
        y.store(e / e.sum(axis=1, keepdims=True))
    else:
        top, total = summary[y.offset[0], 0], summary[y.offset[0], 1]
        y.store(exp(row - top, x.dtype) / total)


def softmax_forward(x: Array) -> Array:
    arrays.require_floats(x=x)
    rows = as_rows(x)
    count, width = rows.shape
    y = empty(x)
    summary = None
    if width > LONGEST:
        summary = empty(x, (count, 2), wide(dtype_of(x)))
        _summarise(tw.partition(summary, (1, 2)), rows)
    _softmax(tw.partition(as_rows(y), row_piece(width)), rows, summary)
    return y


@tw.kernel
def _row_products(dots: tw.Out, a: tw.In, b: tw.In) -> None:
    def term(start: int) -> Any:
        return math.prod(widened(x.load((dots.offset[0], start), (1, CHUNK))) for x in (a, b))

    dots.store(sum_over_chunks(term, a.shape[1]))


@tw.kernel
def _softmax_backward(dx: tw.Out, grad: tw.In, y: tw.In, dots: tw.In) -> None:
    g, p = widened(grad.load_like(dx)), widened(y.load_like(dx))
    dot = (g * p).sum(axis=1, keepdims=True) if dots is None else dots[dx.offset[0], 0]
    dx.store(p * (g - dot))


@operation
def softmax_backward(grad: Array, y: Array, axis: int = -1) -> Array:
    """The gradient of softmax's input, from that of its result `y`."""
    arrays.require_floats(grad=grad, y=y)
    require_shape("grad", grad, y.shape)
    y = swapped(y, axis)
    g, p = as_rows(swapped(grad, axis)), as_rows(y)
    count, width = p.shape
    dx = empty(p)
    dots = None
    if width > LONGEST:
        dots = empty(y, (count, 1), wide(dtype_of(y)))
        _row_products(tw.partition(dots, (1, 1)), g, p)
    _softmax_backward(tw.partition(dx, row_piece(width)), g, p, dots)
    return swapped(dx.reshape(y.shape), axis)
