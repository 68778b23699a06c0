"""Layer normalisation, and its root-mean-square form, which does not `centre` its rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, operation, require_shape, wide
from tilewright.ops.rows import CHUNK, LONGEST, row_piece, sum_of_rows, sum_over_chunks, widened

_BACKWARD_BLOCKS = 528


def statistics(mean_of: Callable[..., Any], eps: Any, centre: bool) -> tuple[Any, ...]:
    """`mean_of(term)` averages `term(x, g)` along each row, where g is the gradient times the weight."""
    mean = mean_of(lambda x, g: x) if centre else 0
    scale = tw.rsqrt(mean_of(lambda x, g: (x - mean) ** 2) + eps)
    return mean, scale, mean_of(lambda x, g: g) if centre else 0, mean_of(lambda x, g: g * (x - mean)) * scale


def vector(x: Any, start: Any, size: int, default: int) -> Any:
    return default if x is None else widened(x.load(start, size))


def row_statistics(x: Any, g: Any, width: Any, summary: Any, first: Any, eps: Any, centre: bool) -> tuple[Any, ...]:
    """From the tiles `x` and `g` if they hold whole rows, or else from the summary."""
    if summary is not None:
        return tuple(summary.load((first, i), (x.shape[0], 1)) for i in range(4))
    inside = tw.arange(x.shape[1]) < width
    return statistics(lambda term: tw.where(inside, term(x, g), 0).sum(axis=1, keepdims=True) / width, eps, centre)


@tw.kernel
def _summarise(summary: tw.Out, x: tw.In, grad: tw.In, weight: tw.In, eps: float, CENTRE: tw.Const) -> None:
    row, width = summary.offset[0], x.shape[1]

    def mean_of(term: Any) -> Any:
        def chunk(start: int) -> Any:
            own, g = (widened(t.load((row, start), (1, CHUNK))) for t in (x, x if grad is None else grad))
            return tw.where(start + tw.arange(CHUNK) < width, term(own, g * vector(weight, start, CHUNK, 1)), 0)

        return sum_over_chunks(chunk, width) / width

    found = statistics(mean_of, eps, CENTRE)
    for i, value in enumerate(found[: 2 if grad is None else 4]):
        summary[0, i] = value


def _summary(rows: Array, grad: Array, weight: Array, eps: float, centre: bool, longest: int) -> Array:
    if rows.shape[1] <= longest:
        return None
    summary = empty(rows, (rows.shape[0], 4), wide(dtype_of(rows)))
    _summarise(tw.partition(summary, (1, 4)), rows, grad, weight, eps, centre)
    return summary


@tw.kernel
def _normalise(y: tw.Out, x: tw.In, weight: tw.In, bias: tw.In, summary: tw.In, eps: float, CENTRE: tw.Const) -> None:
    (first, start), size, row = y.offset, y.shape[1], widened(x.load_like(y))
    mean, scale, *_ = row_statistics(row, row, x.shape[1], summary, first, eps, CENTRE)
    y.store((row - mean) * scale * vector(weight, start, size, 1) + vector(bias, start, size, 0))


def forward(x: Array, weight: Array, bias: Array, eps: float, centre: bool) -> Array:
    arrays.require_floats(x=x)
    y = empty(rows := as_rows(x))
    require_shape("weight", weight, x.shape[-1:])
    require_shape("bias", bias, x.shape[-1:])
    summary = _summary(rows, None, None, eps, centre, LONGEST)
    _normalise(tw.partition(y, row_piece(rows.shape[1])), rows, weight, bias, summary, eps, centre)
    return y.reshape(x.shape)


@tw.kernel
def _backward(
    dx: tw.Out, dweights: tw.Out, dbiases: tw.Out, grad: tw.In, x: tw.In, weight: tw.In, summary: tw.In, eps: float,
    CENTRE: tw.Const, ROWS: tw.Const,
) -> None:  # fmt: skip
    """A block walks down many rows, and leaves one partial sum for the weight's gradient and one for the bias's."""
    (first, start), shape = dx.offset, (ROWS, dx.shape[1])
    w, dweight = vector(weight, start, shape[1], 1), tw.zeros(shape, dweights.dtype)
    dbias = dweight
    for i in range(dx.tiles(shape).count[0]):
        row, g = (widened(t.load((first + i * ROWS, start), shape)) for t in (x, grad))
        mean, scale, g_mean, slope = row_statistics(row, g * w, x.shape[1], summary, first + i * ROWS, eps, CENTRE)
        normal = tw.where(i * ROWS + tw.arange(ROWS)[:, None] < dx.extent[0], (row - mean) * scale, 0)
        dx.tiles(shape)[i, 0] = (g * w - g_mean - normal * slope) * scale
        dweight, dbias = dweight + g * normal, dbias + g if CENTRE else dbias
    dweights.store(dweight.sum(axis=0))
    dbiases.store(dbias.sum(axis=0))


def gradients(grad: Array, x: Array, weight: Array, eps: float, centre: bool) -> tuple[Array, Array, Array]:
    arrays.require_floats(grad=grad, x=x)
    require_shape("grad", grad, x.shape)
    require_shape("weight", weight, x.shape[-1:])
    rows, g = as_rows(x), as_rows(grad)
    (count, width), (together, size), dx = rows.shape, row_piece(rows.shape[1], LONGEST // 2), empty(rows)
    share = together * tw.next_power_of_2(tw.cdiv(count, together * _BACKWARD_BLOCKS))
    parts = [empty(x, (tw.cdiv(count, share), width), wide(dtype_of(x))) for _ in range(2)]
    pieces = tw.partition(dx, (share, size)), *(tw.partition(part, (1, size)) for part in parts)
    _backward(*pieces, g, rows, weight, _summary(rows, g, weight, eps, centre, LONGEST // 2), eps, centre, together)
    dweight, dbias = (sum_of_rows(part, dtype_of(x if weight is None else weight)) for part in parts)
    return dx.reshape(x.shape), dweight, dbias


@operation(differentiable=True)
def layer_norm(x: Array, weight: Array = None, bias: Array = None, eps: float = 1e-5) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, along the last axis."""
    return (arrays.operators().normalise if arrays.wants_autograd(x, weight, bias) else forward)(
        x, weight, bias, eps, True
    )


@operation(differentiable=True)
def rms_norm(x: Array, weight: Array = None, eps: float = 1e-6) -> Array:
    """x / sqrt(mean(x ** 2) + eps) * weight, along the last axis."""
    return (arrays.operators().normalise if arrays.wants_autograd(x, weight) else forward)(x, weight, None, eps, False)


@operation
def layer_norm_backward(grad: Array, x: Array, weight: Array = None, eps: float = 1e-5) -> tuple[Array, Array, Array]:
    """The gradients of `x`, the weight and the bias."""
    return gradients(grad, x, weight, eps, True)


@operation
def rms_norm_backward(grad: Array, x: Array, weight: Array = None, eps: float = 1e-6) -> tuple[Array, Array]:
    """The gradients of `x` and the weight."""
    return gradients(grad, x, weight, eps, False)[:2]
