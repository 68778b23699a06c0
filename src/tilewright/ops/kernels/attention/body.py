"""The forward pass of every form of attention: batched or packed, over keys that lie together or in pages."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.ops.kernels.attention import caches, float8, scores, sequences
from tilewright.ops.kernels.attention.scores import least_finite
from tilewright.ops.kernels.attention.sequences import Sequence

_FAR = 2**10  # below this, a float32 logsum keeps more fractional bits than a 16-bit result has


def exact_scaling(base_2: float, working: tw.DType, in_float8: bool) -> tuple[float, float]:
    """The kernel's `round_scale`, which is the next power of two, and its `huge`."""
    most = 2.0**57 if working == tw.float64 else 2.0**23 if in_float8 else 2.0**28
    return 2.0 ** math.frexp(base_2)[1], most / base_2


def least_top(dtype: tw.DType, round_scale: Any) -> Any:
    """A row's greatest score starts finite, so that scores of -inf weigh nothing even before there has been another."""
    return dtype(least_finite(dtype)) / max(round_scale, 1)


def _of_head(scales: Any, head: Any) -> Any:
    return 1 if scales is None else scales[min(head, scales.shape[0] - 1)]


@tw.kernel
def attend(
    o: tw.Out, shifts: tw.Out, logsums: tw.Out, q: tw.In, keys: tw.In, values: tw.In, bias: tw.In, offsets: tw.In,
    key_offsets: tw.In, pages: tw.In, lengths: tw.In, key_scales: tw.In, value_scales: tw.In, gain: float, cap: float,
    scale: float, round_scale: float, huge: float, value_scale: float, window: int, FORM: tw.Const, D: tw.Const,
    BN: tw.Const, PAGE: tw.Const, SPLIT: tw.Const, ONES: tw.Const,
) -> None:  # fmt: skip
    """FlashAttention. A score's weight is `exp2((s - shift) * scale - logsum)`, so `scale` has log2(e).

    A row's shift is 0, unless its greatest score is so far from zero that the logarithm would be lost beside it.

    `s * scale - top * scale` in one rounding leaves the second product's error, which overflows `exp2` if the top is
    `huge`. Any lower score then weighs next to nothing, so `round_scale` serves as well, and its products are exact.

    The heads of a piece share their keys. With `SPLIT`, the outputs have every head once for each part of the keys.
    With float8 queries and no pages, `values` are as `float8.prepared` leaves them. Their last `ONES` columns have the
    product add up the weights too.
    """
    at, queries = sequences.place_of(o, offsets), sequences.sequence_of(o, q, offsets)
    if SPLIT:
        part, parts = at.head // q.shape[1], o.whole_shape[1] // q.shape[1]
        at = sequences.Place(at.head - part * q.shape[1], *at[1:])
    BM, DV, dtype = at.heads * at.tokens, o.shape[-1], tw.float64 if q.dtype == tw.float64 else tw.float32
    if pages is None:
        own_keys, kv_heads = sequences.sequence_of(o, keys, key_offsets), keys.shape[1]
    else:
        number = o.segment if at.is_packed else o.index[0]
        own_pages = pages[number]
        length = caches.cached_length(lengths, number, pages.shape[1] * PAGE, queries.length if at.is_packed else None)
        own_keys, kv_heads = Sequence(None, None, length), keys.shape[2]
    kv_head = at.head // (q.shape[1] // kv_heads)
    band = scores.band_of(queries.length, own_keys.length, window, FORM)
    seen = scores.keys_seen(band, at.first, at.tokens)
    start, stop = seen[0] // BN * BN, seen[1]
    if SPLIT:
        share = tw.cdiv(max(stop - start, 0), BN * parts) * BN
        start, stop = start + part * share, min(start + (part + 1) * share, stop)

    in_float8 = q.dtype.size == 1 and pages is None
    weight_type, own_values = float8.WEIGHTS if in_float8 else q.dtype, own_keys
    if in_float8 and at.is_packed:
        own_values = Sequence(None, float8.spaced(own_keys.start, o.segment), own_keys.length)

    def tile_of(x: Any, sequence: Sequence, first: Any, size: int, overrun: bool) -> Any:
        if pages is None:
            return sequences.rows(x, sequence, kv_head, first, BN, size, overrun=overrun).astype(q.dtype)
        return caches.cached_rows(x, own_pages, PAGE, kv_head, seen, first, BN, size).astype(q.dtype)

    def factor_for(top: Any) -> Any:
        return top.dtype(scale) if ONES else tw.where(abs(top) < huge, top.dtype(scale), round_scale)

    def base_for(top: Any) -> Any:
        scaled = top * factor_for(top)
        if ONES:  # Rounding only raises weights, which saturate and are summed as they are, so one factor serves.
            return tw.maximum(scaled - (abs(scaled) * 2**-23 + float8.LIFT), least_finite(dtype))
        return scaled - tw.where(abs(top) < huge, dtype(float8.LIFT), 0) if in_float8 else scaled

    query, key_gain = sequences.rows_at(q, queries, at, D), dtype(gain) * _of_head(key_scales, kv_head)
    top = tw.full((BM, 1), least_top(dtype, round_scale), dtype)
    base = top * round_scale
    total = tw.zeros((BM, float8.LANES if in_float8 else 1), dtype)
    acc = tw.zeros((BM, DV + ONES), dtype)
    for j in range(start, stop, BN):
        s = scores.capped(query @ tile_of(keys, own_keys, j, D, overrun=True).T, key_gain, cap, FORM)
        if bias is not None:
            s = scores.biased(s, scores.bias_at(bias, queries, own_keys, at, j, BN, FORM))
        if scores.hides_any(band, at.first, at.tokens, j, BN):
            s = tw.where(scores.is_seen(band, sequences.positions_at(at), j, sequences.positions(0, BN)), s, -math.inf)
        if ONES:  # three warpgroups have no registers to carry `base` from trip to trip
            base = base_for(top)
        top = tw.maximum(top, s.max(axis=1, keepdims=True))
        factor, high = factor_for(top), base_for(top)
        rescale = tw.exp2(base - high)
        p = tw.exp2(tw.fma(s, factor, -high))
        base = high
        total = total * rescale + (float8.sums_by_lane(p) if in_float8 else p.sum(axis=1, keepdims=True))
        weights = (float8.in_fragment_order(p) if in_float8 else p).astype(weight_type)
        acc = acc * rescale + weights @ tile_of(values, own_values, j, DV + ONES, overrun=in_float8)
    acc, total = (
        (acc[:, :DV], acc[:, DV::2].max(axis=1, keepdims=True)) if ONES else (acc, total.sum(axis=1, keepdims=True))
    )
    total = tw.where(total == 0, 1, total)
    base = base_for(top) if ONES else base
    error = tw.fma(top, factor_for(top), -base)
    # The top's weight is not quite 1, and went into `acc` rounded. A row with no other weight must give its value.
    mean = acc / (total if ONES else total - tw.exp2(error) + tw.exp2(error).astype(weight_type))
    o.store((mean if pages is None else mean * (dtype(value_scale) * _of_head(value_scales, kv_head))).reshape(o.shape))
    if shifts is not None:
        is_far = abs(base) >= (_FAR if q.dtype.size < 4 else 0)
        shifts.store(tw.where(is_far, top, 0).reshape(shifts.shape))
        logsums.store((tw.where(is_far, -error, base) + tw.log2(total)).reshape(logsums.shape))


@tw.kernel
def combine(
    o: tw.Out, shifts: tw.Out, logsums: tw.Out, means: tw.In, part_shifts: tw.In, part_logsums: tw.In, scale: float,
    PARTS: tw.Const,
) -> None:  # fmt: skip
    """Merge the results of split keys. The outputs are (outer, inner, …), and the inputs (outer, parts, inner, …)."""
    outer, inner, _ = o.index
    shift, logsum = (x[outer, :, inner].load(0, PARTS, fill=-math.inf) for x in (part_shifts, part_logsums))
    top = shift.max()
    level = (shift - top) * scale + logsum
    high = level.max()
    share = tw.exp2(level - high)
    total = share.sum()
    o.store((share[:, None] * means[outer, :, inner].load((0, 0), (PARTS, o.shape[2]))).sum(axis=0) / total)
    if shifts is not None:
        shifts.store(top)
        logsums.store(high + tw.log2(total))


@tw.kernel
def natural_logsums(y: tw.Out, shifts: tw.In, logsums: tw.In, scale: float, round_scale: float) -> None:
    shift = shifts.load_like(y)
    is_empty = shift <= least_top(y.dtype, round_scale)
    y.store(tw.where(is_empty, -math.inf, shift * (scale * math.log(2)) + logsums.load_like(y) * math.log(2)))
