"""Attention and its gradients. A batch is (batch, heads, length, size), or packed as (tokens, heads, size)."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, dtype_of, empty, require, require_shape, unstacked, wide
from tilewright.ops.fallback import Choices
from tilewright.ops.kernels import attention_tiles
from tilewright.ops.kernels.attention_tiles import Tile, suits_192_rows, tile_width
from tilewright.ops.memo import remembered

LOG2_E = math.log2(math.e)
_FAR = 2**10  # beside less, float32 keeps a logarithm to more bits than a 16-bit result has


class Place(NamedTuple):
    """A piece's head, its first row within its sequence, and the rows at which a packed sequence starts and stops."""

    batch: Any
    head: Any
    first: Any
    start: Any = None
    stop: Any = None


def place_of(piece: Any, offsets: Any) -> Place:
    if offsets is None:
        return Place(piece.index[0], piece.index[1], piece.offset[2])
    ends = (tw.int64(offsets[piece.segment + i]) for i in range(2))
    return Place(None, piece.index[1], piece.index[0] * piece.shape[0], *ends)


def length_of(x: Any, at: Place) -> Any:
    return at.stop - at.start if at.batch is None else x.shape[2]


def rows(x: Any, at: Place, head: Any, first: Any, *shape: int, overrun: bool = False) -> Any:
    """Load some rows of one head of this sequence.

    Rows past its end read as zeros, because a NaN in the next packed sequence would survive a weight of zero. Where
    those rows do not affect the result, `overrun` lets them come from the next sequence, so that TMA can load them.
    """
    if at.batch is not None:
        sequence = x[at.batch, head]
    elif overrun:
        sequence = x[:, head]
        first = at.start + first
    else:
        sequence = x[at.start : at.stop, head]
    offset = (first,) if len(shape) == 1 else (first, 0)
    return sequence.load(offset, shape)


def sizes_of(piece: Any) -> tuple[int, int]:
    """Return a piece's number of rows, and its head size."""
    return piece.shape[2 if piece.ndim == 4 else 0], piece.shape[-1]


def least_finite(dtype: tw.DType) -> float:
    return -sys.float_info.max if dtype == tw.float64 else -(2 - 2**-23) * 2**127


def positions(first: Any, count: int) -> Any:
    return tw.int32(first) + tw.arange(count, dtype=tw.int32)


def masked(
    s: Any, first_query: Any, first_key: Any, keys: Any, causal: bool, shift: Any = 0, is_far: Any = False
) -> Any:
    """Subtract `shift` from the scores, and put -inf for the keys that do not exist or are not yet seen."""
    end = first_key + s.shape[1]
    if end > keys or (causal and end > first_query + 1) or is_far:
        if causal:
            limit = tw.minimum(positions(first_query + 1, s.shape[0])[:, None], tw.int32(keys))
        else:
            limit = tw.int32(keys)
        s = tw.where(tw.arange(s.shape[1], dtype=tw.int32) < limit - tw.int32(first_key), s - shift, -math.inf)
    return s


@tw.kernel
def _forward(
    o: tw.Out, shifts: tw.Out, logsums: tw.Out, q: tw.In, k: tw.In, v: tw.In, offsets: tw.In, scale: float,
    round_scale: float, huge: float, CAUSAL: tw.Const, BN: tw.Const,
) -> None:  # fmt: skip
    """FlashAttention's forward pass. A score's weight is `exp2((s - shift) * scale - logsum)`, so `scale` has log2(e).

    A row's shift is 0, unless its greatest score is so far from zero that the logarithm would be lost beside it.

    `s * scale - top * scale` in one rounding leaves the second product's error, which overflows `exp2` if the top is
    `huge`. Any lower score then weighs next to nothing, so `round_scale` serves as well, and its products are exact.
    """
    at = place_of(o, offsets)
    BM, D = sizes_of(o)
    dtype = shifts.dtype
    query = rows(q, at, at.head, at.first, BM, D, overrun=True)
    keys = length_of(k, at)
    kv_head = at.head // (q.shape[1] // k.shape[1])

    def factor_for(top: Any) -> Any:
        return tw.where(abs(top) < huge, top.dtype(scale), round_scale)

    # The top starts finite, so that scores of -inf weigh nothing even before there has been another.
    top = tw.full((BM, 1), least_finite(dtype), dtype) / max(round_scale, 1)
    base = top * round_scale
    total = tw.zeros((BM, 1), dtype)
    acc = tw.zeros((BM, D), dtype)
    for j in range(0, min(keys, at.first + BM) if CAUSAL else keys, BN):
        s = masked(query @ rows(k, at, kv_head, j, BN, D, overrun=True).T, at.first, j, keys, CAUSAL)
        top = tw.maximum(top, s.max(axis=1, keepdims=True))
        factor = factor_for(top)
        high = top * factor
        p = tw.exp2(tw.fma(s, factor, -high))
        rescale = tw.exp2(base - high)
        base = high
        total = total * rescale + p.sum(axis=1, keepdims=True)
        acc = acc * rescale + p.astype(v.dtype) @ rows(v, at, kv_head, j, BN, D)
    total = tw.where(total == 0, 1, total)
    error = tw.fma(top, factor_for(top), -base)
    # The top's weight is not quite 1, and went into `acc` rounded. A row with no other weight must give its value.
    o.store((acc / (total - tw.exp2(error) + tw.exp2(error).astype(v.dtype))).reshape(o.shape))
    is_far = abs(base) >= (_FAR if q.dtype.size < 4 else 0)
    rest = tw.where(is_far, -error, base)
    shifts.store(tw.where(is_far, top, 0).reshape(shifts.shape))
    logsums.store((rest + tw.log2(total)).reshape(logsums.shape))


@tw.kernel
def _query_gradient(
    dq: tw.Out, deltas: tw.Out, any_far: tw.Atomic, grad: tw.In, q: tw.In, k: tw.In, v: tw.In, o: tw.In, shifts: tw.In,
    logsums: tw.In, offsets: tw.In, scale: float, CAUSAL: tw.Const, BN: tw.Const,
) -> None:  # fmt: skip
    """Compute dQ. `deltas` gets each row's sum of grad * o, and `any_far` whether any row has a shift."""
    at = place_of(dq, offsets)
    BM, D = sizes_of(dq)
    dtype = deltas.dtype
    query, g = (rows(x, at, at.head, at.first, BM, D, overrun=True) for x in (q, grad))
    kv_head = at.head // (q.shape[1] // k.shape[1])
    keys = length_of(k, at)
    delta = (grad.load_like(dq).astype(dtype) * o.load_like(dq)).sum(axis=-1)
    deltas.store(delta)
    shift, logsum = (rows(x, at, at.head, at.first, BM)[:, None] for x in (shifts, logsums))
    is_far = (shift != 0).any()
    delta = delta.reshape(BM, 1)
    acc = tw.zeros((BM, D), dtype)
    for j in range(0, min(keys, at.first + BM) if CAUSAL else keys, BN):
        key = rows(k, at, kv_head, j, BN, D)
        s = query @ key.T
        dp = g @ rows(v, at, kv_head, j, BN, D).T
        p = tw.exp2(masked(s, at.first, j, keys, CAUSAL, shift, is_far) * (scale * LOG2_E) - logsum)
        acc += (p * (dp - delta)).astype(k.dtype) @ key
    dq.store((acc * scale).reshape(dq.shape))
    any_far.store(0, 1, mask=is_far)


@tw.kernel
def _key_gradients(
    dk: tw.Out, dv: tw.Out, any_far: tw.In, grad: tw.In, q: tw.In, k: tw.In, v: tw.In, shifts: tw.In, logsums: tw.In,
    deltas: tw.In, offsets: tw.In, scale: float, CAUSAL: tw.Const, BM: tw.Const,
) -> None:  # fmt: skip
    """Compute dK and dV. A block owns some keys, so its scores are transposed; it sums over the heads that share them.

    Shifts would cost it a quarter of its speed. So it first runs without, and with `any_far` runs again only if needed.
    """
    if any_far is not None and not any_far[0]:
        return
    at = place_of(dk, offsets)
    BN, D = sizes_of(dk)
    group = q.shape[1] // k.shape[1]
    key, value = (rows(x, at, at.head, at.first, BN, D, overrun=True) for x in (k, v))
    queries = length_of(q, at)
    key_sum = value_sum = tw.zeros((BN, D), deltas.dtype)
    for member in range(group):
        head = at.head * group + member
        for i in range(at.first if CAUSAL else 0, queries, BM):
            logsum, delta = (rows(x, at, head, i, BM) for x in (logsums, deltas))
            query, g = (rows(x, at, head, i, BM, D) for x in (q, grad))
            s = key @ query.T
            dp = value @ g.T
            if shifts is not None:
                s = s - rows(shifts, at, head, i, BM)
            p = tw.exp2(s * (scale * LOG2_E) - logsum)
            if i + BM > queries or (CAUSAL and i < at.first + BN):
                seen = positions(i, BM) >= positions(at.first, BN)[:, None] if CAUSAL else True
                p = tw.where(seen & (positions(i, BM) < tw.int32(queries)), p, 0)
            value_sum += p.astype(v.dtype) @ g
            key_sum += (p * (dp - delta)).astype(k.dtype) @ query
    dk.store((key_sum * scale).reshape(dk.shape))
    dv.store(value_sum.reshape(dv.shape))


def _pieces(x: Array, count: int, size: int | None, segments: Any) -> Any:
    if segments is None:
        return tw.partition(x, (1, 1, count) if size is None else (1, 1, count, size))
    return tw.partition(x, (count, 1) if size is None else (count, 1, size), splits=segments)


def check_attention(q: Array, k: Array, v: Array, offsets: Array, scale: float | None) -> None:
    arrays.require_floats(q=q, k=k, v=v)
    if not (
        q.ndim == k.ndim == (4 if offsets is None else 3) and (q.shape[0], q.shape[-1]) == (k.shape[0], k.shape[-1])
    ):
        form = "(batch, heads, length, size)" if offsets is None else "(tokens, heads, size), with `offsets`"
        raise ValueError(f"`q` and `k` must both be {form}, not {tuple(q.shape)} and {tuple(k.shape)}")
    require_shape("v", v, k.shape)
    if not k.shape[1] or q.shape[1] % k.shape[1] != 0:
        raise ValueError(f"{q.shape[1]} heads of queries cannot share {k.shape[1]} of keys")
    if not 0 < q.shape[-1] <= 256:
        raise ValueError(f"a head's size must be from 1 to 256, not {q.shape[-1]}")
    require(offsets is not None or k.shape[2] or not q.shape[2], "there must be at least one key")
    if scale is not None and not scale > 0:
        raise ValueError(f"`scale` must be positive, not {scale}")


class _Setup(NamedTuple):
    """What attention's launches take, whatever the lengths."""

    scale: float
    scales: tuple[float, float, float]  # the forward kernel's
    size: int  # of a head's tile
    working: tw.DType
    forward: Choices[Tile]
    for_queries: Choices[Tile]
    for_keys: Choices[Tile]


def _setup_key(q: Array, k: Array, v: Array, offsets: Array, causal: bool, scale: float | None) -> Any:
    own, keys = q.shape, k.shape
    fit = own[0] == keys[0], v.shape == keys, keys[2] > 0, own[2] > 0, not causal and suits_192_rows(own[2])
    sizes = len(own), len(keys), own[1], keys[1], own[-1], keys[-1]
    return fit, sizes, q.dtype, k.dtype, v.dtype, q.device, offsets is None, scale, scale.__class__


@remembered(_setup_key)
def _setup(q: Array, k: Array, v: Array, offsets: Array, causal: bool, scale: float | None) -> _Setup:
    check_attention(q, k, v, offsets, scale)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    in_base_2 = scale * LOG2_E
    round_scale = 2.0 ** math.frexp(in_base_2)[1]  # the next power of two
    huge = (2.0**57 if dtype_of(q) == tw.float64 else 2.0**28) / in_base_2
    return _Setup(
        scale,
        (in_base_2, round_scale, huge),
        tile_width(q),
        wide(dtype_of(q)),
        Choices(attention_tiles.for_forward(q, not causal and suits_192_rows(q.shape[2]))),
        Choices(attention_tiles.for_query_gradient(q)),
        Choices(attention_tiles.for_key_gradients(q)),
    )


def attention_forward(
    q: Array, k: Array, v: Array, offsets: Array, causal: bool, scale: float | None
) -> tuple[Array, Array]:
    """Return the result, and for the backward pass the `shifts` and the `logsums` in one tensor."""
    setup = _setup(q, k, v, offsets, causal, scale)
    o = empty(q, zeroed=offsets is not None)  # with bad offsets, nothing is written
    *rows, _ = q.shape
    summary = empty(q, (2, *rows), setup.working)
    shifts, logsums = unstacked(summary)
    segments = None if offsets is None else tw.segments(offsets)

    def launch(tile: Tile) -> None:
        count, step, warps = tile
        statistics = _pieces(shifts, count, None, segments), _pieces(logsums, count, None, segments)
        kernel = _forward.using(warps=warps)
        kernel(_pieces(o, count, setup.size, segments), *statistics, q, k, v, offsets, *setup.scales, causal, step)

    setup.forward.launch(launch)
    return o, summary


def attention_gradients(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    o: Array,
    summary: Array,
    offsets: Array,
    causal: bool,
    scale: float | None,
    of_keys: bool = True,
) -> tuple[Array, Array, Array]:
    setup = _setup(q, k, v, offsets, causal, scale)
    scale, size = setup.scale, setup.size
    shifts, logsums = unstacked(summary)
    dq = empty(q, zeroed=offsets is not None)
    deltas = empty(shifts)
    any_far = empty(q, (1,), tw.int32, zeroed=True)
    segments = None if offsets is None else tw.segments(offsets)

    def for_queries(tile: Tile) -> None:
        count, step, warps = tile
        pieces = _pieces(dq, count, size, segments), _pieces(deltas, count, None, segments)
        kernel = _query_gradient.using(warps=warps)
        kernel(*pieces, any_far, grad, q, k, v, o, shifts, logsums, offsets, scale, causal, step)

    def for_keys(tile: Tile) -> None:
        count, step, warps = tile
        pieces = _pieces(dk, count, size, segments), _pieces(dv, count, size, segments)
        kernel = _key_gradients.using(warps=warps)
        # Only narrow floats can usually do without their shifts.
        passes = [(None, None), (any_far, shifts)] if dtype_of(q).size < 4 else [(None, shifts)]
        for condition, shift in passes:
            kernel(*pieces, condition, grad, q, k, v, shift, logsums, deltas, offsets, scale, causal, step)

    setup.for_queries.launch(for_queries)
    if not of_keys:
        return dq, None, None
    dk, dv = empty(k, zeroed=offsets is not None), empty(v, zeroed=offsets is not None)
    setup.for_keys.launch(for_keys)
    return dq, dk, dv


def gradients_from_inputs(
    grad: Array, q: Array, k: Array, v: Array, offsets: Array, causal: bool, scale: float | None
) -> tuple[Array, Array, Array]:
    """Run the forward pass again, for what `attention_gradients` needs of it."""
    arrays.require_floats(grad=grad, q=q)
    require_shape("grad", grad, q.shape)
    o, summary = attention_forward(q, k, v, offsets, causal, scale)
    return attention_gradients(grad, q, k, v, o, summary, offsets, causal, scale)
