"""Softmax and cross-entropy."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import (
    Array,
    as_rows,
    dtype_of,
    empty,
    operation,
    require,
    require_shape,
    reshaped,
    swapped,
    wide,
)
from tilewright.ops.rows import CHUNK, LONGEST, row_piece, sum_over_chunks, widened


def exp(x: Any, dtype: tw.DType) -> Any:
    """As exactly as data of `dtype` needs. The quicker form loses as many bits as `x` has before its point."""
    return tw.exp(x) if dtype.size >= 4 else tw.exp2(x * math.log2(math.e))


def padded(x: Any, offset: tuple[Any, Any], shape: tuple[int, int]) -> Any:
    """A tile of some rows, with -inf past their end, even for a type that has no infinity."""
    tile = widened(x.load(offset, shape, fill=-math.inf))
    if x.dtype == tw.float8_e4m3fn:
        return tw.where(offset[1] + tw.arange(shape[1]) < x.shape[1], tile, -math.inf)
    return tile


def top_and_total(x: Any, first: Any, shape: tuple[int, int]) -> tuple[Any, Any]:
    """For some rows of any length: the greatest element, and the sum of exp(element - greatest).

    They stay apart, since far from zero top + log(total) would round to top.
    """
    top = tw.full((shape[0], 1), -math.inf, wide(x.dtype))
    total = tw.zeros((shape[0], 1), top.dtype)
    for start in range(0, x.shape[1], shape[1]):
        chunk = padded(x, (first, start), shape)
        high = tw.maximum(top, chunk.max(axis=1, keepdims=True))
        shift = tw.where(high == -math.inf, 0, high)  # all may be masked so far
        top, total = high, total * exp(top - shift, x.dtype) + exp(chunk - shift, x.dtype).sum(axis=1, keepdims=True)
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
    rows, summary = as_rows(x), None
    y, (count, width) = empty(x), rows.shape
    if width > LONGEST:
        _summarise(tw.partition(summary := empty(x, (count, 2), wide(dtype_of(x))), (1, 2)), rows)
    _softmax(tw.partition(as_rows(y), row_piece(width)), rows, summary)
    return y


@operation(differentiable=True)
def softmax(x: Array, axis: int = -1) -> Array:
    """exp(x), scaled to sum to 1 along `axis`."""
    return swapped(
        (arrays.operators().softmax if arrays.wants_autograd(x) else softmax_forward)(swapped(x, axis)), axis
    )


@tw.kernel
def _row_products(dots: tw.Out, a: tw.In, b: tw.In) -> None:
    def term(start: int) -> Any:
        return math.prod(widened(x.load((dots.offset[0], start), (1, CHUNK))) for x in (a, b))

    dots.store(sum_over_chunks(term, a.shape[1]))


@tw.kernel
def _softmax_backward(dx: tw.Out, grad: tw.In, y: tw.In, dots: tw.In) -> None:
    g, p = widened(grad.load_like(dx)), widened(y.load_like(dx))
    dx.store(p * (g - ((g * p).sum(axis=1, keepdims=True) if dots is None else dots[dx.offset[0], 0])))


@operation
def softmax_backward(grad: Array, y: Array, axis: int = -1) -> Array:
    """The gradient of softmax's input, from that of its result `y`."""
    arrays.require_floats(grad=grad, y=y)
    require_shape("grad", grad, y.shape)
    g, p, dots = as_rows(swapped(grad, axis)), as_rows(y := swapped(y, axis)), None
    dx, (count, width) = empty(p), p.shape
    if width > LONGEST:
        _row_products(tw.partition(dots := empty(y, (count, 1), wide(dtype_of(y))), (1, 1)), g, p)
    _softmax_backward(tw.partition(dx, row_piece(width)), g, p, dots)
    return swapped(dx.reshape(y.shape), axis)


@tw.kernel
def _losses(losses: tw.Out, summary: tw.Out, logits: tw.In, targets: tw.In, ignored: int, WIDTH: tw.Const) -> None:
    top, total = top_and_total(logits, losses.offset[0], (losses.shape[0], WIDTH))
    summary.store(tw.concatenate((top, total), axis=1))
    top, log_total, target = top[:, 0], tw.log(total[:, 0]), targets.load_like(losses)
    counts = losses.valid & (target != ignored)
    chosen = logits.gather((losses.offset[0] + tw.arange(losses.shape[0]), target), mask=counts)
    losses.store(tw.where(counts, top - chosen + log_total, 0))


@tw.kernel
def _reduce(total: tw.Out, weight: tw.Out, losses: tw.In, targets: tw.In, ignored: int, MEAN: tw.Const) -> None:
    """`weight` is what each loss counts for in the total."""
    length = losses.shape[0]
    added = sum_over_chunks(lambda start: losses.load(start, CHUNK)[None], length)
    counted = sum_over_chunks(
        lambda i: ((targets.load(i, CHUNK) != ignored) & (i + tw.arange(CHUNK) < length))[None] * 1, length
    )
    share = 1 / counted.astype(added.dtype) if MEAN else 1
    total.store(added * share)
    weight.store(share)


def cross_entropy_forward(
    logits: Array, targets: Array, reduction: str, ignore_index: int
) -> tuple[Array, Array, Array]:
    """The loss, and what the backward pass needs: each row's `top_and_total`, and a loss's weight."""
    arrays.require_floats(logits=logits)
    arrays.require_integers("targets", targets)
    require(reduction in ("mean", "sum", "none"), f"`reduction` must be 'mean', 'sum' or 'none', not {reduction!r}")
    require_shape("targets", targets, logits.shape[:-1])
    rows, flat, dtype = as_rows(logits), reshaped(targets, math.prod(targets.shape)), wide(dtype_of(logits))
    count, width = row_piece(rows.shape[1], 2 * CHUNK)
    each, summary = empty(targets, None, dtype), empty(flat, (*flat.shape, 2), dtype)
    losses = each.reshape(flat.shape)
    _losses(tw.partition(losses, count), tw.partition(summary, (count, 2)), rows, flat, ignore_index, width)
    total, weight = empty(flat, (), dtype), empty(flat, (), dtype)
    _reduce(tw.partition(total, ()), tw.partition(weight, ()), losses, flat, ignore_index, reduction == "mean")
    return each if reduction == "none" else total, summary, weight


@operation(differentiable=True)
def cross_entropy(logits: Array, targets: Array, *, reduction: str = "mean", ignore_index: int = -100) -> Array:
    """-log(softmax(logits)[target]), in float32 at least. Classes lie along the last axis."""
    forward = arrays.operators().cross_entropy if arrays.wants_autograd(logits) else cross_entropy_forward
    return forward(logits, targets, reduction, ignore_index)[0]


@tw.kernel
def _loss_backward(
    dx: tw.Out, grad: tw.In, logits: tw.In, targets: tw.In, summary: tw.In, weight: tw.In, ignored: int
) -> None:
    (rows, width), (first, start) = dx.shape, dx.offset
    g, target, top, total = (x.load(first, rows)[:, None] for x in (grad, targets, summary[:, 0], summary[:, 1]))
    is_target = tw.arange(width, dtype=tw.int32) == (target - start).clip(-1, width).astype(tw.int32)
    p = exp(widened(logits.load_like(dx)) - top, logits.dtype) * (1 / total)
    dx.store(tw.where(target != ignored, (p - is_target) * (g * weight[()]), 0))


def cross_entropy_gradient(
    grad: Array, logits: Array, targets: Array, summary: Array, weight: Array, ignore_index: int
) -> Array:
    dx = empty(rows := as_rows(logits))
    g, flat = (reshaped(x.broadcast_to(targets.shape), rows.shape[0]) for x in (grad, targets))
    _loss_backward(tw.partition(dx, row_piece(rows.shape[1], CHUNK)), g, rows, flat, summary, weight, ignore_index)
    return dx.reshape(logits.shape)


@operation
def cross_entropy_backward(
    grad: Array, logits: Array, targets: Array, *, reduction: str = "mean", ignore_index: int = -100
) -> Array:
    """The gradient of the logits, from that of the loss."""
    loss, summary, weight = cross_entropy_forward(logits, targets, reduction, ignore_index)
    require_shape("grad", grad, loss.shape)
    return cross_entropy_gradient(grad, logits, targets, summary, weight, ignore_index)
