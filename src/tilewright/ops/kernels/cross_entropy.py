"""Cross-entropy and its gradient."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, require, require_shape, reshaped, wide
from tilewright.ops.decorator import operation
from tilewright.ops.kernels.rows import CHUNK, row_piece, sum_over_chunks, widened
from tilewright.ops.kernels.softmax import exp, top_and_total


@tw.kernel
def _losses(losses: tw.Out, summary: tw.Out, logits: tw.In, targets: tw.In, ignored: int, WIDTH: tw.Const) -> None:
    top, total = top_and_total(logits, losses.offset[0], (losses.shape[0], WIDTH))
    summary.store(tw.concatenate((top, total), axis=1))
    top = top[:, 0]
    log_total = tw.log(total[:, 0])
    target = targets.load_like(losses)
    counts = losses.valid & (target != ignored)
    chosen = logits.gather((losses.offset[0] + tw.arange(losses.shape[0]), target), mask=counts)
    losses.store(tw.where(counts, top - chosen + log_total, 0))


@tw.kernel
def _reduce(total: tw.Out, weight: tw.Out, losses: tw.In, targets: tw.In, ignored: int, MEAN: tw.Const) -> None:
    """Sum or average the losses. `weight` gets the factor of each loss in the total: 1, or 1 / count."""
    length = losses.shape[0]

    def is_counted(start: int) -> Any:
        counts = (targets.load(start, CHUNK) != ignored) & (start + tw.arange(CHUNK) < length)
        return counts[None].astype(tw.int64)

    added = sum_over_chunks(lambda start: losses.load(start, CHUNK)[None], length)
    counted = sum_over_chunks(is_counted, length)
    share = 1 / counted.astype(added.dtype) if MEAN else 1
    total.store(added * share)
    weight.store(share)


def cross_entropy_forward(
    logits: Array, targets: Array, reduction: str, ignore_index: int
) -> tuple[Array, Array, Array]:
    """Return the loss, and what the backward pass needs: each row's `top_and_total`, and a loss's weight."""
    arrays.require_floats(logits=logits)
    arrays.require_integers("targets", targets)
    require(reduction in ("mean", "sum", "none"), f"`reduction` must be 'mean', 'sum' or 'none', not {reduction!r}")
    require_shape("targets", targets, logits.shape[:-1])
    rows = as_rows(logits)
    flat = reshaped(targets, math.prod(targets.shape))
    dtype = wide(dtype_of(logits))
    count, width = row_piece(rows.shape[1], 2 * CHUNK)
    each = empty(targets, dtype=dtype)
    summary = empty(flat, (*flat.shape, 2), dtype)
    losses = each.reshape(flat.shape)
    _losses(tw.partition(losses, count), tw.partition(summary, (count, 2)), rows, flat, ignore_index, width)
    total, weight = empty(flat, (), dtype), empty(flat, (), dtype)
    _reduce(tw.partition(total, ()), tw.partition(weight, ()), losses, flat, ignore_index, reduction == "mean")
    loss = each if reduction == "none" else total
    return loss, summary, weight


@tw.kernel
def _loss_backward(
    dx: tw.Out, grad: tw.In, logits: tw.In, targets: tw.In, summary: tw.In, weight: tw.In, ignored: int
) -> None:
    rows, width = dx.shape
    first, start = dx.offset
    g, target, top, total = (x.load(first, rows)[:, None] for x in (grad, targets, summary[:, 0], summary[:, 1]))
    is_target = tw.arange(width, dtype=tw.int32) == (target - start).clip(-1, width).astype(tw.int32)
    p = exp(widened(logits.load_like(dx)) - top, logits.dtype) * (1 / total)
    dx.store(tw.where(target != ignored, (p - is_target) * (g * weight[()]), 0))


def cross_entropy_gradient(
    grad: Array, logits: Array, targets: Array, summary: Array, weight: Array, ignore_index: int
) -> Array:
    rows = as_rows(logits)
    dx = empty(rows)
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
