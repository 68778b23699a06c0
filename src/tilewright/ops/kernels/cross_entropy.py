"""Cross-entropy and its gradient."""

from __future__ import annotations

import math

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, require, require_shape, reshaped, wide
from tilewright.ops.kernels.rows import BLOCK_ELEMENTS, CHUNK, longest_row, row_piece
from tilewright.ops.kernels.softmax import exp, padded, top_and_total

_MANY_CHUNKS = 12  # of a row, beyond which they are doubled, since the last one then wastes little
_LOSSES = 2048  # that are added at a time


@tw.kernel
def _losses(
    losses: tw.Out, summary: tw.Out, logits: tw.In, targets: tw.In, ignored: int, SIZE: tw.Const, IS_WHOLE: tw.Const
) -> None:
    target = targets.load_like(losses)
    counts = losses.valid & (target != ignored)
    top, total = top_and_total(logits, losses.offset, (losses.shape[0], SIZE), is_whole=IS_WHOLE)
    chosen = logits.gather((losses.offset[0] + tw.arange(losses.shape[0]), target), mask=counts)
    summary.store(tw.concatenate((top, total), axis=1))
    losses.store(tw.where(counts, top[:, 0] - chosen + tw.log(total[:, 0]), 0))


@tw.kernel
def _reduce(total: tw.Out, weight: tw.Out, losses: tw.In, targets: tw.In, ignored: int, MEAN: tw.Const) -> None:
    """Sum or average the losses, if there are any. `weight` gets each one's factor in the total: 1, or 1 / count."""
    sums, counts = tw.zeros(_LOSSES, weight.dtype), tw.zeros(_LOSSES, tw.int32)
    for start in range(0, targets.shape[0], _LOSSES):
        counts += (targets.load(start, _LOSSES) != ignored) & (start + tw.arange(_LOSSES) < targets.shape[0])
        sums += 0 if losses is None else losses.load(start, _LOSSES)
    added, counted = sums.sum(), counts.astype(tw.int64).sum()
    share = 1 / counted.astype(added.dtype) if MEAN else 1
    total.store(added * share)
    weight.store(share)


def check_cross_entropy(logits: Array, targets: Array, reduction: str) -> None:
    arrays.require_floats(logits=logits)
    arrays.require_integers("targets", targets)
    require(reduction in ("mean", "sum", "none"), f"`reduction` must be 'mean', 'sum' or 'none', not {reduction!r}")
    require_shape("targets", targets, logits.shape[:-1])


def _rows_and_targets(logits: Array, targets: Array, reduction: str) -> tuple[Array, Array]:
    check_cross_entropy(logits, targets, reduction)
    return as_rows(logits), reshaped(targets, math.prod(targets.shape))


def _total_and_weight(losses: Array, flat: Array, dtype: tw.DType, reduction: str, ignored: int) -> tuple[Array, Array]:
    total, weight = empty(flat, (), dtype), empty(flat, (), dtype)
    needed = reduction == "mean" or (reduction == "sum" and losses is not None)
    pieces = tw.partition(total, ()), tw.partition(weight, ())
    _reduce(*pieces, losses, flat if needed else flat[:0], ignored, reduction == "mean")
    return total, weight


def cross_entropy_forward(
    logits: Array, targets: Array, reduction: str, ignore_index: int
) -> tuple[Array, Array, Array]:
    """Return the loss, and what the backward pass needs: each row's `top_and_total`, and a loss's weight."""
    rows, flat = _rows_and_targets(logits, targets, reduction)
    dtype, is_whole = wide(dtype_of(logits)), rows.shape[1] <= BLOCK_ELEMENTS
    count, size = row_piece(rows.shape[1], BLOCK_ELEMENTS)  # a longer row is read once anyway, in chunks
    size *= 1 + (rows.shape[1] > _MANY_CHUNKS * CHUNK)
    each = empty(targets, dtype=dtype)
    summary = empty(flat, (*flat.shape, 2), dtype)
    losses = each.reshape(flat.shape)
    _losses(tw.partition(losses, count), tw.partition(summary, (count, 2)), rows, flat, ignore_index, size, is_whole)
    total, weight = _total_and_weight(losses, flat, dtype, reduction, ignore_index)
    return each if reduction == "none" else total, summary, weight


@tw.kernel
def _loss_backward(
    dx: tw.Out, grad: tw.In, logits: tw.In, targets: tw.In, summary: tw.In, weight: tw.In, ignored: int
) -> None:
    """With no `summary`, a piece has whole rows, and makes its own."""
    (rows, width), (first, start) = dx.shape, dx.offset
    g, target = (x.load(first, rows)[:, None] for x in (grad, targets))
    row = padded(logits, dx.offset, dx.shape)
    if summary is None:
        numbers = first + tw.arange(rows)[:, None]
        logits.gather((numbers, target), mask=(numbers < logits.shape[0]) & (target != ignored))  # for its check
        e = exp(row - row.max(axis=1, keepdims=True), logits.dtype)
        total = e.sum(axis=1, keepdims=True)
    else:
        e = exp(row - summary.load((first, 0), (rows, 1)), logits.dtype)
        total = summary.load((first, 1), (rows, 1))
    is_target = tw.arange(width, dtype=tw.int32) == (target - start).clip(-1, width).astype(tw.int32)
    p = e * (1 / total)
    dx.store(tw.where(target != ignored, (p - is_target) * (g * weight[()]), 0))


def cross_entropy_gradient(
    grad: Array, logits: Array, targets: Array, summary: Array, weight: Array, ignore_index: int
) -> Array:
    rows = as_rows(logits)
    dx = empty(rows)
    g, flat = (reshaped(x.broadcast_to(targets.shape), rows.shape[0]) for x in (grad, targets))
    piece = row_piece(rows.shape[1], longest_row(rows) if summary is None else CHUNK)
    _loss_backward(tw.partition(dx, piece), g, rows, flat, summary, weight, ignore_index)
    return dx.reshape(logits.shape)


def cross_entropy_backward(
    grad: Array, logits: Array, targets: Array, *, reduction: str = "mean", ignore_index: int = -100
) -> Array:
    """The gradient of the logits, from that of the loss."""
    rows, flat = _rows_and_targets(logits, targets, reduction)
    require_shape("grad", grad, targets.shape if reduction == "none" else ())
    if rows.shape[1] > longest_row(rows):
        _, summary, weight = cross_entropy_forward(logits, targets, reduction, ignore_index)
    else:
        summary, (_, weight) = None, _total_and_weight(None, flat, wide(dtype_of(rows)), reduction, ignore_index)
    return cross_entropy_gradient(grad, logits, targets, summary, weight, ignore_index)
