"""Cross-entropy and its gradient.

With class weights w and a smoothing s, a row's loss is -(1 - s) w[target] log p[target] - s mean(w log p).
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, require, require_shape, reshaped, wide
from tilewright.ops.kernels.rows import BLOCK_ELEMENTS, CHUNK, longest_row, row_piece
from tilewright.ops.kernels.softmax import exp, finite_top, padded, top_and_total, with_chunk

_MANY_CHUNKS = 12  # of a row, beyond which they are doubled, since the last one then wastes little
_LOSSES = 2048  # that are added at a time


class Criterion(NamedTuple):
    """A loss's options."""

    weight: Array  # of each class, or None
    reduction: str
    ignored: int
    smoothing: float

    def check(self, targets: Array, shape: tuple[int, ...]) -> None:
        """Check the targets and the options against logits of this shape."""
        arrays.require_integers("targets", targets)
        if self.reduction not in ("mean", "sum", "none"):
            raise ValueError(f"`reduction` must be 'mean', 'sum' or 'none', not {self.reduction!r}")
        require_shape("targets", targets, shape[:-1])
        require(len(shape), "this needs a tensor with at least one axis")
        if self.weight is not None:
            arrays.require_floats(weight=self.weight)
            require_shape("weight", self.weight, shape[-1:])
        if not 0 <= self.smoothing <= 1:
            raise ValueError(f"`label_smoothing` must be from 0 to 1, not {self.smoothing}")

    def shape_of_loss(self, targets: Array) -> tuple[int, ...]:
        return targets.shape if self.reduction == "none" else ()

    @property
    def summary_length(self) -> int:
        """A row's summary is its `top_and_total`, and with smoothing, the mass that all classes get from that."""
        return 3 if self.smoothing > 0 else 2

    def for_kernel(self, classes: int) -> tuple[Any, ...]:
        """The last arguments of the kernels that read logits. `kept` is the target's part, and `spread` any class's."""
        smoothing = float(self.smoothing)
        return self.weight, self.ignored, 1 - smoothing, smoothing / max(classes, 1), smoothing > 0


def _is_class(target: Any, classes: int) -> Any:
    return (target >= 0) & (target < classes)


def _check_targets(target: Any, counts: Any, classes: int) -> None:
    """Raise for a target that is out of range. Kernels call this last, so that no load waits for its vote."""
    is_wrong = counts & ~_is_class(target, classes)
    if is_wrong.any():
        wrong = target.reshape(-1)[is_wrong.argmax()]
        raise tw.BoundsError(f"in `targets`, index {wrong} is out of range for {classes} classes")


def _weight_of(target: Any, weight: tw.In, dtype: tw.DType) -> Any:
    return weight.gather(target, mask=_is_class(target, weight.shape[0])).astype(dtype)


def _spread_over(start: Any, size: int, classes: int, weight: tw.In, spread: float, dtype: tw.DType) -> tuple[Any, Any]:
    """Which of some columns are classes, and what smoothing gives each."""
    exists = tw.arange(size, dtype=tw.int32) < tw.int32(min(classes - start, size))
    return exists, (exists if weight is None else weight.load(start, size)).astype(dtype) * spread


def _smoothed_summary(
    logits: tw.In, first: Any, shape: tuple[int, int], weight: tw.In, spread: float, is_whole: bool
) -> tuple[Any, ...]:
    """A row's summary, and the sum over its classes of (top - logit) times what smoothing gives that class."""
    dtype, classes = wide(logits.dtype), logits.shape[1]

    def add_chunk(start: Any, top: Any, total: Any, mass: Any, gaps: Any) -> tuple[Any, ...]:
        chunk = padded(logits, (first, start), shape)
        exists, parts = _spread_over(start, shape[1], classes, weight, spread, dtype)
        high, total = with_chunk(top, total, chunk, logits.dtype)
        own = tw.where(exists, parts * (finite_top(high) - chunk), 0).sum(axis=1, keepdims=True)
        return high, total, mass + parts.sum(), gaps + own + mass * (finite_top(high) - finite_top(top))

    zeros = tw.zeros((shape[0], 1), dtype)
    summary = zeros - math.inf, zeros, zeros, zeros
    if is_whole:
        return add_chunk(tw.int64(0), *summary)
    for start in range(0, classes, shape[1]):
        summary = add_chunk(start, *summary)
    return summary


@tw.kernel
def _losses(
    losses: tw.Out,
    summary: tw.Out,
    logits: tw.In,
    targets: tw.In,
    SIZE: tw.Const,
    IS_WHOLE: tw.Const,
    weight: tw.In,
    ignored: int,
    kept: float,
    spread: float,
    SMOOTHS: tw.Const,
) -> None:
    target, shape = targets.load_like(losses), (losses.shape[0], SIZE)
    counts = losses.valid & (target != ignored)
    if SMOOTHS:
        top, total, mass, gaps = _smoothed_summary(logits, losses.offset[0], shape, weight, spread, IS_WHOLE)
        summary.store(tw.concatenate((top, total, mass), axis=1))
    else:
        top, total = top_and_total(logits, losses.offset, shape, is_whole=IS_WHOLE)
        summary.store(tw.concatenate((top, total), axis=1))
    has_logit = counts & _is_class(target, logits.shape[1])
    chosen = logits.gather((losses.offset[0] + tw.arange(losses.shape[0]), target), mask=has_logit)
    loss = top[:, 0] - chosen + tw.log(total[:, 0])
    if weight is not None:
        loss *= _weight_of(target, weight, loss.dtype)
    if SMOOTHS:
        loss = kept * loss + (gaps + mass * tw.log(total))[:, 0]
    losses.store(tw.where(counts, loss, 0))
    _check_targets(target, counts, logits.shape[1])


def write_losses(losses: Array, rows: Array, targets: Array, criterion: Criterion) -> Array:
    """Return the rows' summaries, which the gradient needs."""
    classes, columns = rows.shape[1], criterion.summary_length
    count, size = row_piece(classes, BLOCK_ELEMENTS)  # a longer row is read once anyway, in chunks
    size *= 1 + (classes > _MANY_CHUNKS * CHUNK)
    summary = empty(losses, (rows.shape[0], columns))
    pieces = tw.partition(losses, count), tw.partition(summary, (count, columns))
    _losses(*pieces, rows, targets, size, classes <= BLOCK_ELEMENTS, *criterion.for_kernel(classes))
    return summary


@tw.kernel
def _reduce(
    total: tw.Out, share: tw.Out, losses: tw.In, targets: tw.In, weight: tw.In, ignored: int, MEAN: tw.Const
) -> None:
    sums, counts = tw.zeros(_LOSSES, share.dtype), tw.zeros(_LOSSES, tw.int32 if weight is None else share.dtype)
    for start in range(0, targets.shape[0], _LOSSES):
        target = targets.load(start, _LOSSES)
        is_counted = (target != ignored) & (start + tw.arange(_LOSSES) < targets.shape[0])
        counts += is_counted if weight is None else tw.where(is_counted, _weight_of(target, weight, share.dtype), 0)
        sums += 0 if losses is None else losses.load(start, _LOSSES)
    added, counted = sums.sum(), (counts.astype(tw.int64) if weight is None else counts).sum()
    factor = 1 / counted.astype(added.dtype) if MEAN else 1
    total.store(added * factor)
    share.store(factor)


def total_and_share(losses: Array, targets: Array, dtype: tw.DType, criterion: Criterion) -> tuple[Array, Array]:
    """Return the sum or mean of the losses, if they are given, and the factor that each has in it."""
    total, share, is_mean = empty(targets, (), dtype), empty(targets, (), dtype), criterion.reduction == "mean"
    needed = is_mean or (criterion.reduction == "sum" and losses is not None)
    pieces, weight = (tw.partition(total, ()), tw.partition(share, ())), criterion.weight if is_mean else None
    _reduce(*pieces, losses, targets if needed else targets[:0], weight, criterion.ignored, is_mean)
    return total, share


def check_cross_entropy(logits: Array, targets: Array, criterion: Criterion) -> None:
    arrays.require_floats(logits=logits)
    criterion.check(targets, logits.shape)


def cross_entropy_forward(logits: Array, targets: Array, criterion: Criterion) -> tuple[Array, Array, Array]:
    """Return the loss, and the summary and the share, which the backward pass needs."""
    check_cross_entropy(logits, targets, criterion)
    rows, dtype = as_rows(logits), wide(dtype_of(logits))
    flat, each = reshaped(targets, rows.shape[0]), empty(targets, dtype=dtype)
    losses = each.reshape(flat.shape)
    summary = write_losses(losses, rows, flat, criterion)
    total, share = total_and_share(losses, flat, dtype, criterion)
    return each if criterion.reduction == "none" else total, summary, share


@tw.kernel
def _loss_backward(
    dx: tw.Out,
    grad: tw.In,
    logits: tw.In,
    targets: tw.In,
    summary: tw.In,
    share: tw.In,
    weight: tw.In,
    ignored: int,
    kept: float,
    spread: float,
    SMOOTHS: tw.Const,
) -> None:
    """With no `summary`, a piece has whole rows, and makes its own."""
    (rows, width), (first, start), dtype = dx.shape, dx.offset, wide(dx.dtype)
    target = targets.load(first, rows)[:, None]
    factor = share[()] if grad is None else grad.load(first, rows)[:, None] * share[()]
    row = dx.load().astype(dtype) if logits is None else padded(logits, dx.offset, dx.shape)
    if summary is None:
        e = exp(row - row.max(axis=1, keepdims=True), dx.dtype)
        total = e.sum(axis=1, keepdims=True)
    else:
        e = exp(row - summary.load((first, 0), (rows, 1)), dx.dtype)
        total = summary.load((first, 1), (rows, 1))
    is_target = tw.arange(width, dtype=tw.int32) == (target - start).clip(-1, width).astype(tw.int32)
    p = e * (1 / total)
    slope = p - is_target
    if weight is not None:
        slope *= _weight_of(target, weight, dtype)
    if SMOOTHS:
        _, parts = _spread_over(start, width, dx.whole_shape[1], weight, spread, dtype)
        mass = parts.sum() if summary is None else summary.load((first, 2), (rows, 1))
        slope = kept * slope + (p * mass - parts)
    dx.store(tw.where(target != ignored, slope * factor, 0))
    if summary is None:
        _check_targets(target, (first + tw.arange(rows)[:, None] < len(logits)) & (target != ignored), logits.shape[1])


def write_gradient(
    dx: Array, grad: Array, rows: Array, targets: Array, summary: Array, share: Array, criterion: Criterion
) -> None:
    """With no `rows`, `dx` starts as the logits. `grad` has an entry for each row, or is None for ones."""
    piece = row_piece(dx.shape[1], longest_row(rows) if summary is None else CHUNK)
    _loss_backward(tw.partition(dx, piece), grad, rows, targets, summary, share, *criterion.for_kernel(dx.shape[1]))


def cross_entropy_gradient(
    grad: Array, logits: Array, targets: Array, summary: Array, share: Array, criterion: Criterion
) -> Array:
    rows = as_rows(logits)
    dx = empty(rows)
    g, flat = (reshaped(x.broadcast_to(targets.shape), rows.shape[0]) for x in (grad, targets))
    write_gradient(dx, g, rows, flat, summary, share, criterion)
    return dx.reshape(logits.shape)


def check_cross_entropy_backward(grad: Array, logits: Array, targets: Array, criterion: Criterion) -> None:
    check_cross_entropy(logits, targets, criterion)
    require_shape("grad", grad, criterion.shape_of_loss(targets))


def cross_entropy_backward(grad: Array, logits: Array, targets: Array, criterion: Criterion) -> Array:
    """The gradient of the logits, from that of the loss and the inputs alone."""
    check_cross_entropy_backward(grad, logits, targets, criterion)
    if logits.shape[-1] > longest_row(logits):
        _, summary, share = cross_entropy_forward(logits, targets, criterion)
    else:
        flat = reshaped(targets, math.prod(targets.shape))
        summary, (_, share) = None, total_and_share(None, flat, wide(dtype_of(logits)), criterion)
    return cross_entropy_gradient(grad, logits, targets, summary, share, criterion)
