"""LayerNorm, and RMSNorm, which is the same without `centre`: it does not subtract a row's mean."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, require_shape, wide
from tilewright.ops.kernels.rows import (
    BLOCK_ELEMENTS,
    CHUNK,
    longest_row,
    row_piece,
    sum_of_rows,
    sum_over_chunks,
    widened,
)
from tilewright.ops.kernels.sizes import tile_size, within
from tilewright.ops.memo import remembered

_BACKWARD_BLOCKS = 528  # four for each of an H100's SMs
_LONGEST_BACKWARD = 8192  # of a row that a block holds, beside its gradient and two partial sums
_PIECE_ELEMENTS = 2048  # of several short rows


class Statistics(NamedTuple):
    """Per-row statistics. `g` is the output's gradient times the weight, and only the backward pass uses it."""

    mean: Any
    residue: Any  # how far `mean` is from the true one
    scale: Any  # 1 / sqrt(variance + eps)
    g_mean: Any  # the mean of g
    slope: Any  # the mean of g times the normalised x


def statistics(means_of: Callable[..., Any], mean: Any, eps: Any, centre: bool, *, has_residue: bool) -> Statistics:
    """Gather the statistics about a `mean`, which need only be near the true one if it `has_residue`.

    `means_of(terms)` averages each of `terms(x, g, inside)` along each row. Beyond a row's end x and g are zero.
    """

    def terms(x: Any, g: Any, inside: Any) -> tuple[Any, ...]:
        if not centre:
            return x * 0, x**2, g * x, 0 * g
        moved = tw.where(inside, x - mean, 0)
        return moved, moved**2, g * moved, g

    first, square, product, g_mean = means_of(terms)
    residue, g_mean = first if centre and has_residue else 0, g_mean if centre else 0
    variance = tw.where(square == math.inf, square, tw.maximum(square - residue**2, 0))
    scale = tw.rsqrt(variance + eps)
    # Both sums may have overflowed. The slope is then 0, or NaN if an element was itself infinite.
    slope = tw.where(scale == 0, 0 if centre else first, (product - residue * g_mean) * scale)
    return Statistics(mean, residue, scale, g_mean, slope)


def snapped(mean: Any, first: Any, width: Any) -> Any:
    """Snap a mean to the row's first element if it is within rounding of it, so that a constant row's is exact."""
    huge, rounding = (2.0**990, 2.0**-50) if mean.dtype == tw.float64 else (2.0**96, 2.0**-21)
    if first.dtype.size < 4:  # a short row's sum is exact, and no residue will make up for a larger change
        longest_exact = 2**13 if first.dtype == tw.float16 else 2**16
        rounding = 2.0**-23 if width <= longest_exact else rounding
    first = widened(first)
    overflowed = tw.isinf(mean) & (abs(first) > huge)
    return tw.where(overflowed | (abs(mean - first) < rounding * abs(first)), first, mean)


def vector(x: Any, start: Any, size: int, default: int) -> Any:
    return default if x is None else widened(x.load(start, size))


def whole_row_statistics(x: Any, row: Any, g: Any, first: Any, eps: Any, centre: bool) -> Statistics:
    """The tiles `row` and `g` hold whole rows of `x`, from the `first`."""
    width = x.shape[1]

    def means_of(terms: Any) -> Any:
        inside = within(width, row.shape[1])
        return tuple(term.sum(axis=1, keepdims=True) * (1 / width) for term in terms(row, g, inside))

    mean = 0
    if centre:
        mean = snapped(row.sum(axis=1, keepdims=True) * (1 / width), x.load((first, 0), (row.shape[0], 1)), width)
    return statistics(means_of, mean, eps, centre, has_residue=shows_rounding(x))


def shows_rounding(x: Any) -> bool:
    """Far from zero, a mean's own rounding would show in a result that has as many bits."""
    return bool(x.dtype.size >= 4)


def row_statistics(x: Any, row: Any, g: Any, summary: Any, first: Any, eps: Any, centre: bool) -> Statistics:
    """Load the statistics from `summary`, if there is one."""
    if summary is None:
        return whole_row_statistics(x, row, g, first, eps, centre)
    mean, residue, scale, g_mean, slope = (summary.load((first, i), (row.shape[0], 1)) for i in range(5))
    if not centre:
        return Statistics(0, 0, scale, 0, slope)
    if not shows_rounding(x):
        mean, residue = mean + residue, 0
    return Statistics(mean, residue, scale, g_mean, slope)


@tw.kernel
def _summarise(
    summary: tw.Out, x: tw.In, grad: tw.In, weight: tw.In, eps: float, CENTRE: tw.Const, WHOLE: tw.Const
) -> None:
    """`WHOLE` is the size of a tile that holds a row, or None to go over it in chunks."""
    row, width, size = summary.offset[0], x.shape[1], WHOLE or CHUNK

    def operands(start: Any) -> tuple[Any, Any]:
        own, g = (widened(t.load((row, start), (1, size))) for t in (x, x if grad is None else grad))
        return own, g * vector(weight, start, size, 1)

    def means_of(terms: Any) -> Any:
        def chunk(start: Any) -> Any:
            return terms(*operands(start), tw.arange(size) < width - start)

        totals = tuple(tw.zeros(term.shape, term.dtype) for term in chunk(0))
        for start in range(0, width, size):
            totals = tuple(total + term for total, term in zip(totals, chunk(start), strict=True))
        return tuple(total.sum(axis=1, keepdims=True) / width for total in totals)

    if WHOLE:
        found = whole_row_statistics(x, *operands(0), row, eps, CENTRE)
    else:
        mean = 0
        if CENTRE:  # for narrow types, that of the first chunk is near enough, and saves a pass
            sampled = width if shows_rounding(x) else size
            total = sum_over_chunks(lambda start: operands(start)[0], sampled)
            mean = snapped(total / sampled, x.load((row, 0), (1, 1)), sampled)
        found = statistics(means_of, mean, eps, CENTRE, has_residue=True)
    for i, value in enumerate(found[:3] if grad is None else found):
        summary[0, i] = value


def _summary(rows: Array, grad: Array, weight: Array, eps: float, centre: bool, longest: int) -> Array:
    if rows.shape[1] <= longest:
        return None
    summary = empty(rows, (rows.shape[0], len(Statistics._fields)), wide(dtype_of(rows)))
    whole = tile_size(rows.shape[1]) if rows.shape[1] <= BLOCK_ELEMENTS else None
    _summarise(tw.partition(summary, (1, len(Statistics._fields))), rows, grad, weight, eps, centre, whole)
    return summary


@tw.kernel
def _normalise(y: tw.Out, x: tw.In, weight: tw.In, bias: tw.In, summary: tw.In, eps: float, CENTRE: tw.Const) -> None:
    first, start = y.offset
    size = y.shape[1]
    row = widened(x.load_like(y))
    found = row_statistics(x, row, row, summary, first, eps, CENTRE)
    normal = (row - found.mean - found.residue) * found.scale
    y.store(normal * vector(weight, start, size, 1) + vector(bias, start, size, 0))


def _kind_of(vector: Array) -> Any:
    return None if vector is None else (vector.shape, vector.dtype)


@remembered(lambda x, weight, bias: (x.shape[-1], x.dtype, x.device, _kind_of(weight), _kind_of(bias)))
def _forward_piece(x: Array, weight: Array, bias: Array) -> tuple[tuple[int, int], int | None]:
    """Check the arguments. Return the piece and, if a row is longer than that, the longest that one may be."""
    arrays.require_floats(x=x)
    width = as_rows(x).shape[1]
    require_shape("weight", weight, (width,))
    require_shape("bias", bias, (width,))
    longest = longest_row(x, weight, bias)
    if bias is not None and width % 8:  # a cluster would need so many registers that two passes are faster
        longest = min(longest, 2 * BLOCK_ELEMENTS)
    return row_piece(width, longest, _PIECE_ELEMENTS), longest if width > longest else None


def norm_forward(x: Array, weight: Array, bias: Array, eps: float, centre: bool) -> Array:
    piece, longest = _forward_piece(x, weight, bias)
    y = empty(x)
    rows, results = (x, y) if x.ndim == 2 else (as_rows(x), as_rows(y))
    summary = None if longest is None else _summary(rows, None, None, eps, centre, longest)
    _normalise(tw.partition(results, piece), rows, weight, bias, summary, eps, centre)
    return y


@tw.kernel
def _backward(
    dx: tw.Out, dweights: tw.Out, dbiases: tw.Out, grad: tw.In, x: tw.In, weight: tw.In, summary: tw.In, eps: float,
    CENTRE: tw.Const, ROWS: tw.Const,
) -> None:  # fmt: skip
    """A block walks down many rows, and leaves one partial sum for the weight's gradient and one for the bias's."""
    first, start = dx.offset
    shape = (ROWS, dx.shape[1])
    w = vector(weight, start, shape[1], 1)
    dweight = dbias = tw.zeros(shape, dweights.dtype)
    for i in range(dx.tiles(shape).count[0]):
        row, g = (widened(t.load((first + i * ROWS, start), shape)) for t in (x, grad))
        found = row_statistics(x, row, g * w, summary, first + i * ROWS, eps, CENTRE)
        # With no eps, a row past the end has an infinite scale.
        scale = tw.where(i * ROWS + tw.arange(ROWS)[:, None] < dx.extent[0], found.scale, 0)
        normal = (row - found.mean - found.residue) * scale
        dx.tiles(shape)[i, 0] = (g * w - found.g_mean - normal * found.slope) * scale
        dweight = dweight + g * normal
        if CENTRE:
            dbias = dbias + g
    dweights.store(dweight.sum(axis=0))
    if CENTRE:
        dbiases.store(dbias.sum(axis=0))


def norm_gradients(
    grad: Array, x: Array, weight: Array, eps: float, centre: bool, of_weight: bool = True, of_bias: bool = True
) -> tuple[Array, Array, Array]:
    arrays.require_floats(grad=grad, x=x)
    require_shape("grad", grad, x.shape)
    require_shape("weight", weight, x.shape[-1:])
    rows, g = as_rows(x), as_rows(grad)
    count, width = rows.shape
    together, size = row_piece(width, _LONGEST_BACKWARD, _PIECE_ELEMENTS)
    dx, across, working = empty(x), -(-width // size), wide(dtype_of(x))
    share = together * tile_size(-(-count * across // (together * _BACKWARD_BLOCKS)))  # a block's rows
    blocks = -(-count // share)
    dweights = empty(x, (blocks, width), working)
    dbiases = empty(x, (blocks, width if centre else across), working)  # without `centre` it is not used
    summary = _summary(rows, g, weight, eps, centre, _LONGEST_BACKWARD)
    pieces = tw.partition(as_rows(dx), (share, size)), tw.partition(dweights, (1, size))
    _backward.using(stages=3)(
        *pieces, tw.partition(dbiases, (1, size if centre else 1)), g, rows, weight, summary, eps, centre, together
    )
    dtype = dtype_of(x if weight is None else weight)
    dweight, dbias = sum_of_rows(dweights, dtype) if of_weight else None, None
    if of_bias:
        dbias = sum_of_rows(dbiases, dtype) if centre else empty(x, (0,), dtype)
    return dx, dweight, dbias
