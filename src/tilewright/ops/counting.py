"""Running sums and histograms."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import Any

import tilewright as tw
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, operation, require, reshaped, swapped
from tilewright.ops.rows import CHUNK, row_piece

_SHARED_BINS, _BLOCKS, _THREADS, _ITEMS = 8192, 528, 256, 16


@tw.kernel
def _chunk_totals(totals: tw.Out, x: tw.In) -> None:
    totals.store(x.tiles((1, CHUNK))[totals.index].astype(totals.dtype).sum())


@tw.kernel
def _scan(y: tw.Out, x: tw.In, running: tw.In, WORKING: tw.Const) -> None:
    """`running` has the sum up to the end of each chunk."""
    before = 0 if running is None else running.load((y.index[0], y.index[1] - 1), (1, 1))
    y.store(x.load_like(y).astype(WORKING).cumsum(axis=1) + before)


@operation
def cumsum(x: Array, axis: int = -1) -> Array:
    """Running sums along `axis`, which have the same bits each time. Integers and bools give int64.

    Floats are summed in twice their bits where there is such a type, since each sum inherits all earlier errors.
    """
    moved, dtype, running = swapped(x, axis), dtype_of(x), None
    require(dtype.is_real, f"cumsum takes real numbers, not {dtype}")
    rows, working = as_rows(moved), (tw.float64 if dtype.size >= 4 else tw.float32) if dtype.is_float else tw.int64
    y, (count, width) = empty(rows, None, dtype if dtype.is_float else working), rows.shape
    if width > 2 * CHUNK:
        _chunk_totals(tw.partition(totals := empty(x, (count, tw.cdiv(width, CHUNK)), working), (1, 1)), rows)
        running = cumsum(totals)
    _scan(tw.partition(y, row_piece(width, 2 * CHUNK)), rows, running, working)
    return swapped(y.reshape(moved.shape), axis)


def exact_bin(value: Any, low: Any, high: Any, bins: int) -> Any:
    """The bin of a float64, between the very edges that `np.linspace` gives, or -1."""
    shrink = 0.5 if high - low == math.inf else 1.0
    value, low, high = value * shrink, low * shrink, high * shrink
    step = (high - low) / bins

    def edge(number: Any) -> Any:
        return abs(tw.float64(number) * step) + low  # `abs` keeps the two roundings apart

    guess = ((value - low) / step).astype(tw.int32).clip(0, bins - 1)
    found = guess - (value < edge(guess)) + ((value >= edge(guess + 1)) & (guess < bins - 1))
    return tw.where((value >= low) & (value <= high), found, -1)


@functools.lru_cache
def has_round_edges(bins: int, low: float, high: float) -> bool:
    """Whether float32 holds every edge exactly, and can tell which is nearest to a number."""
    first, step = Fraction(low), (Fraction(high) - Fraction(low)) / bins
    unit = math.lcm(first.denominator, step.denominator)
    return unit.bit_count() == 1 and unit < 2**100 and max(abs(low), abs(high), high - low) * unit <= 2**19


@tw.thread_kernel(threads=_THREADS)
def _count(
    counts: tw.Atomic, x: tw.In, low: float, high: float, step: float, per_unit: float, doubt: float, BINS: tw.Const,
    ROUND: tw.Const,
) -> None:  # fmt: skip
    """float32 finds an element's bin if the edges are `ROUND`, or else unless it lies within `doubt` bins of one."""
    block, (b,), (blocks,), size = tw.this_block(), tw.block_index(), tw.grid_shape(), _THREADS * _ITEMS
    own = tw.shared(BINS, tw.types.atomic(tw.uint32, "block")) if BINS <= _SHARED_BINS else counts
    for start in range(b * size, x.shape[0], blocks * size):
        valid, doubtful = x.shape[0] - start, tw.uint32(0)
        for i, item in enumerate(tw.coop.load(block, x, _ITEMS, offset=start, valid=valid, default=0)):
            value, exists = item.astype(tw.float32), block.rank * _ITEMS + i < valid
            position = (value - low) * per_unit
            nearest = tw.rint(position)
            if ROUND:
                is_below, is_counted = value < nearest * step + low, (value >= low) & (value <= high)
            else:
                is_below, is_clear = position < nearest, abs(position - nearest) > doubt
                is_counted = is_clear & (position > 0) & (position < BINS)
                doubtful |= tw.uint32(exists & ~is_clear) << i
            own.add((nearest.astype(tw.int32) - is_below).clip(0, BINS - 1), 1, mask=exists & is_counted)
        while doubtful:
            i = 31 - tw.clz(doubtful)
            doubtful ^= tw.uint32(1) << i
            place = exact_bin(x[start + block.rank * _ITEMS + tw.int64(i)].astype(tw.float64), low, high, BINS)
            own.add(place.clip(0, BINS - 1), 1, mask=place >= 0)
    if own is not counts:
        block.sync()
        for i in range(block.rank, BINS, block.size):
            counts.add(i, own.load(i), mask=own.load(i) != 0)


@operation
def histogram(x: Array, bins: int, low: float, high: float) -> Array:
    """How many elements lie in each of `bins` equal steps from `low` to `high`. The last step includes `high`."""
    dtype, size = dtype_of(x), math.prod(x.shape)
    require(dtype.is_real, f"histogram takes real numbers, not {dtype}")
    low, high = float(low), float(high)
    require(0 < bins < 2**31 and -math.inf < low < high < math.inf, f"there cannot be {bins} bins from {low} to {high}")
    counts, step, reach = empty(x, (bins,), tw.int64, zeroed=True), (high - low) / bins, max(abs(low), abs(high))
    doubt = 2**-21 * (bins + reach / step) if step > 2**-100 and reach < 2**100 else 1.0
    is_round = dtype != tw.float64 and has_round_edges(bins, low, high)
    grid = min(tw.cdiv(size, _THREADS * _ITEMS), _BLOCKS)
    _count.using(grid=grid)(counts, reshaped(x, size), low, high, step, bins / (high - low), doubt, bins, is_round)
    return counts
