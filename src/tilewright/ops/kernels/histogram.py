"""Histograms. Each block counts in shared memory, if the bins fit there, and adds its counts up at the end."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import Any

import tilewright as tw
from tilewright.ops.arrays import Array, dtype_of, empty, require, reshaped

_SHARED_BINS = 8192
_BLOCKS = 528  # four for each of an H100's SMs
_THREADS = 256
_ITEMS = 16  # for each thread at a time


def exact_bin(value: Any, low: Any, high: Any, bins: int) -> Any:
    """Find the bin of a float64, between the very edges that `np.linspace` gives, or -1 if it has none."""
    shrink = 0.5 if high - low == math.inf else 1.0
    value, low, high = value * shrink, low * shrink, high * shrink
    step = (high - low) / bins

    def edge(number: Any) -> Any:
        return abs(tw.float64(number) * step) + low  # `abs` prevents an FMA, which NumPy does not use

    guess = ((value - low) / step).astype(tw.int32).clip(0, bins - 1)
    too_high = value < edge(guess)
    too_low = (value >= edge(guess + 1)) & (guess < bins - 1)
    found = guess - too_high.astype(tw.int32) + too_low.astype(tw.int32)
    return tw.where((value >= low) & (value <= high), found, -1)


@functools.lru_cache
def has_round_edges(bins: int, low: float, high: float) -> bool:
    """Whether float32 holds every edge exactly, and can tell which is nearest to a number."""
    first = Fraction(low)
    step = (Fraction(high) - first) / bins
    unit = math.lcm(first.denominator, step.denominator)
    return unit.bit_count() == 1 and unit < 2**100 and max(abs(low), abs(high), high - low) * unit <= 2**19


@tw.thread_kernel(threads=_THREADS)
def _count(
    counts: tw.Atomic, x: tw.In, low: float, high: float, step: float, per_unit: float, doubt: float, BINS: tw.Const,
    ROUND: tw.Const,
) -> None:  # fmt: skip
    """Find each element's bin in float32, which is exact if the edges are `ROUND` (see `has_round_edges`).

    Otherwise an element within `doubt` bins of an edge is binned again in float64.
    """
    block = tw.this_block()
    b = tw.block_index()[0]
    blocks = tw.grid_shape()[0]
    size = _THREADS * _ITEMS
    own = tw.shared(BINS, tw.types.atomic(tw.uint32, "block")) if BINS <= _SHARED_BINS else counts
    for start in range(b * size, x.shape[0], blocks * size):
        valid = x.shape[0] - start
        doubtful = tw.uint32(0)  # a bit for each item that needs float64
        for i, item in enumerate(tw.coop.load(block, x, _ITEMS, offset=start, valid=valid, default=0)):
            value = item.astype(tw.float32)
            exists = block.rank * _ITEMS + i < valid
            position = (value - low) * per_unit
            nearest = tw.rint(position)
            if ROUND:
                is_below = value < nearest * step + low
                is_counted = (value >= low) & (value <= high)
            else:
                is_below = position < nearest
                is_clear = abs(position - nearest) > doubt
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


def check_histogram(x: Array, bins: int, low: float, high: float) -> None:
    dtype = dtype_of(x)
    require(dtype.is_real, f"histogram takes real numbers, not {dtype}")
    require(0 < bins < 2**31 and -math.inf < low < high < math.inf, f"there cannot be {bins} bins from {low} to {high}")


def histogram(x: Array, bins: int, low: float, high: float) -> Array:
    low, high = float(low), float(high)
    check_histogram(x, bins, low, high)
    size = math.prod(x.shape)
    counts = empty(x, (bins,), tw.int64, zeroed=True)
    step = (high - low) / bins
    reach = max(abs(low), abs(high))
    # A bound on float32's error, in bins. Near the ends of its range, every element is doubtful.
    doubt = 2**-21 * (bins + reach / step) if step > 2**-100 and reach < 2**100 else 1.0
    is_round = dtype_of(x) != tw.float64 and has_round_edges(bins, low, high)
    grid = min(tw.cdiv(size, _THREADS * _ITEMS), _BLOCKS)
    _count.using(grid=grid)(counts, reshaped(x, size), low, high, step, bins / (high - low), doubt, bins, is_round)
    return counts
