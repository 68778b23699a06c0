"""Attention and its gradients. A batch is (batch, heads, length, size), or packed as (tokens, heads, size)."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, dtype_of, empty, operation, require, require_shape, wide
from tilewright.ops.fitting import halvings, launch_what_fits

LOG2_E = math.log2(math.e)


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


def rows(x: Any, at: Place, head: Any, first: Any, *shape: int, spare: bool = False) -> Any:
    """Some rows of one head of this sequence, with zeros past its end: zero times a neighbour's NaN would be NaN.

    With `spare`, those rows may be the next sequence's instead, which lets the load go by TMA.
    """
    if at.batch is None and spare:
        return x[:, head].load((at.start + first, 0)[: len(shape)], shape)
    return (x[at.start : at.stop, head] if at.batch is None else x[at.batch, head]).load(
        (first, 0)[: len(shape)], shape
    )


def sizes_of(piece: Any) -> tuple[int, int]:
    return piece.shape[2 if piece.ndim == 4 else 0], piece.shape[-1]


def least_finite(dtype: tw.DType) -> float:
    return -sys.float_info.max if dtype == tw.float64 else -(2 - 2**-23) * 2**127


def positions(first: Any, count: int) -> Any:
    return tw.int32(first) + tw.arange(count, dtype=tw.int32)


def masked(s: Any, first_query: Any, first_key: Any, keys: Any, causal: bool) -> Any:
    """Scores, with -inf for the keys that do not exist or are not yet seen."""
    end = first_key + s.shape[1]
    if end > keys or (causal and end > first_query + 1):
        limit = (
            tw.minimum(positions(first_query + 1, s.shape[0])[:, None], tw.int32(keys)) if causal else tw.int32(keys)
        )
        s = tw.where(tw.arange(s.shape[1], dtype=tw.int32) < limit - tw.int32(first_key), s, -math.inf)
    return s


@tw.kernel
def _forward(
    o: tw.Out, tops: tw.Out, logs: tw.Out, q: tw.In, k: tw.In, v: tw.In, offsets: tw.In, scale: float, CAUSAL: tw.Const,
    BN: tw.Const,
) -> None:  # fmt: skip
    """`tops` gets each row's greatest score, and `logs` the logarithm to base 2 of its weights' sum, relative to that.

    Scores are scaled only after the top is subtracted, and the two stay apart, for the sake of large scores.
    """
    at, (BM, D), dtype = place_of(o, offsets), sizes_of(o), tops.dtype
    query, keys = rows(q, at, at.head, at.first, BM, D, spare=True), length_of(k, at)
    shared, scale = at.head // (q.shape[1] // k.shape[1]), scale * LOG2_E
    # The top starts finite, so that scores of -inf weigh nothing even before there has been another.
    top, total, acc = tw.full((BM, 1), least_finite(dtype), dtype), tw.zeros((BM, 1), dtype), tw.zeros((BM, D), dtype)
    for j in range(0, min(keys, at.first + BM) if CAUSAL else keys, BN):
        s = masked(query @ rows(k, at, shared, j, BN, D, spare=True).T, at.first, j, keys, CAUSAL)
        high = tw.maximum(top, s.max(axis=1, keepdims=True))
        p, fade = tw.exp2((s - high) * scale), tw.exp2((top - high) * scale)
        top, total = high, total * fade + p.sum(axis=1, keepdims=True)
        acc = acc * fade + p.astype(v.dtype) @ rows(v, at, shared, j, BN, D)
    total = tw.where(total == 0, 1, total)
    o.store((acc / total).reshape(o.shape))
    tops.store(top.reshape(tops.shape))
    logs.store(tw.log2(total).reshape(logs.shape))


@tw.kernel
def _query_gradient(
    dq: tw.Out, deltas: tw.Out, grad: tw.In, q: tw.In, k: tw.In, v: tw.In, o: tw.In, tops: tw.In, logs: tw.In,
    offsets: tw.In, scale: float, CAUSAL: tw.Const, BN: tw.Const,
) -> None:  # fmt: skip
    """`deltas` gets each row's sum of grad * o."""
    at, (BM, D), dtype = place_of(dq, offsets), sizes_of(dq), deltas.dtype
    query, g = (rows(x, at, at.head, at.first, BM, D, spare=True) for x in (q, grad))
    shared, keys = at.head // (q.shape[1] // k.shape[1]), length_of(k, at)
    delta = (grad.load_like(dq).astype(dtype) * o.load_like(dq)).sum(axis=-1)
    deltas.store(delta)
    (top, log), delta = (rows(x, at, at.head, at.first, BM)[:, None] for x in (tops, logs)), delta.reshape(BM, 1)
    acc = tw.zeros((BM, D), dtype)
    for j in range(0, min(keys, at.first + BM) if CAUSAL else keys, BN):
        key = rows(k, at, shared, j, BN, D)
        s, dp = query @ key.T, g @ rows(v, at, shared, j, BN, D).T
        p = tw.exp2((masked(s, at.first, j, keys, CAUSAL) - top) * (scale * LOG2_E) - log)
        acc += (p * (dp - delta)).astype(k.dtype) @ key
    dq.store((acc * scale).reshape(dq.shape))


@tw.kernel
def _key_gradients(
    dk: tw.Out, dv: tw.Out, grad: tw.In, q: tw.In, k: tw.In, v: tw.In, tops: tw.In, logs: tw.In, deltas: tw.In,
    offsets: tw.In, scale: float, CAUSAL: tw.Const, BM: tw.Const,
) -> None:  # fmt: skip
    """A block owns some keys, so its scores are transposed, and it sums over all the heads that share them."""
    at, (BN, D), group = place_of(dk, offsets), sizes_of(dk), q.shape[1] // k.shape[1]
    (key, value), queries = (rows(x, at, at.head, at.first, BN, D, spare=True) for x in (k, v)), length_of(q, at)
    key_sum = value_sum = tw.zeros((BN, D), deltas.dtype)
    for member in range(group):
        head = at.head * group + member
        for i in range(at.first if CAUSAL else 0, queries, BM):
            top, log, delta = (rows(x, at, head, i, BM) for x in (tops, logs, deltas))
            query, g = rows(q, at, head, i, BM, D), rows(grad, at, head, i, BM, D)
            s, dp = key @ query.T, value @ g.T
            p = tw.exp2((s - top) * (scale * LOG2_E) - log)
            if i + BM > queries or (CAUSAL and i < at.first + BN):
                seen = positions(i, BM) >= positions(at.first, BN)[:, None] if CAUSAL else True
                p = tw.where(seen & (positions(i, BM) < tw.int32(queries)), p, 0)
            value_sum += p.astype(v.dtype) @ g
            key_sum += (p * (dp - delta)).astype(k.dtype) @ query
    dk.store((key_sum * scale).reshape(dk.shape))
    dv.store(value_sum.reshape(dv.shape))


def _tiles(q: Array) -> tuple[int, int]:
    """How many rows a block owns, and the size of a head as a tile's."""
    size = max(tw.next_power_of_2(q.shape[-1]), 16)
    return (128 if size <= 128 else 64) if dtype_of(q).size == 2 else 32, size


def _pieces(x: Array, count: int, size: int | None, offsets: Array) -> Any:
    shape = (1, 1, count) if offsets is None else (count, 1)
    return tw.partition(x, shape if size is None else (*shape, size), splits=offsets)


def _checked_scale(q: Array, k: Array, v: Array, offsets: Array, scale: float | None) -> float:
    arrays.require_floats(q=q, k=k, v=v)
    form = "(batch, heads, length, size)" if offsets is None else "(tokens, heads, size), with `offsets`"
    fits = q.ndim == k.ndim == (4 if offsets is None else 3) and (q.shape[0], q.shape[-1]) == (k.shape[0], k.shape[-1])
    require(fits, f"`q` and `k` must both be {form}, not {tuple(q.shape)} and {tuple(k.shape)}")
    require_shape("v", v, k.shape)
    require(
        k.shape[1] and q.shape[1] % k.shape[1] == 0, f"{q.shape[1]} heads of queries cannot share {k.shape[1]} of keys"
    )
    require(0 < q.shape[-1] <= 256, f"a head's size must be from 1 to 256, not {q.shape[-1]}")
    require(offsets is not None or k.shape[2] or not q.shape[2], "there must be at least one key")
    require(scale is None or scale > 0, f"`scale` must be positive, not {scale}")
    return q.shape[-1] ** -0.5 if scale is None else scale


def _fitting(kernel: Any, launch: Callable[[int], None], q: Array, offsets: Array) -> None:
    """`launch` takes the number of rows that a block owns."""
    count, size = _tiles(q)
    launch_what_fits(launch, halvings(count, 2), kernel, q.device, dtype_of(q), size, offsets is None)


def attend(q: Array, k: Array, v: Array, offsets: Array, causal: bool, scale: float | None) -> tuple[Array, Array]:
    """The result, and for the backward pass the `tops` and the `logs` in one tensor."""
    scale, size, is_packed = _checked_scale(q, k, v, offsets, scale), _tiles(q)[1], offsets is not None
    o = empty(q, zeroed=is_packed)  # with bad offsets, nothing is written
    summary = empty(q, (2, *q.shape[:-1]), wide(dtype_of(q)))

    def launch(count: int) -> None:
        pieces = _pieces(o, count, size, offsets), *(_pieces(summary[i], count, None, offsets) for i in range(2))
        _forward.using(warps=max(count // 16, 4))(*pieces, q, k, v, offsets, scale, causal, count)

    _fitting(_forward, launch, q, offsets)
    return o, summary


def gradients(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    o: Array,
    summary: Array,
    offsets: Array,
    causal: bool,
    scale: float | None,
) -> tuple[Array, Array, Array]:
    scale, size, (tops, logs) = _checked_scale(q, k, v, offsets, scale), _tiles(q)[1], (summary[0], summary[1])
    (dq, dk, dv), deltas = (empty(x, zeroed=offsets is not None) for x in (q, k, v)), empty(tops)

    def for_queries(count: int) -> None:
        pieces = _pieces(dq, count, size, offsets), _pieces(deltas, count, None, offsets)
        kernel = _query_gradient.using(warps=8 if count > 32 else 4)
        kernel(*pieces, grad, q, k, v, o, tops, logs, offsets, scale, causal, count)

    def for_keys(count: int) -> None:
        pieces = _pieces(dk, count, size, offsets), _pieces(dv, count, size, offsets)
        kernel = _key_gradients.using(warps=8 if count > 32 else 4)
        kernel(*pieces, grad, q, k, v, tops, logs, deltas, offsets, scale, causal, count // 2)

    _fitting(_query_gradient, for_queries, q, offsets)
    _fitting(_key_gradients, for_keys, q, offsets)
    return dq, dk, dv


@operation(differentiable=True)
def attention(
    q: Array, k: Array, v: Array, *, causal: bool = False, scale: float | None = None, offsets: Array = None
) -> Array:
    """softmax(q @ k.T * scale) @ v, with `scale` by default 1 / sqrt(size). With `causal`, query i sees keys 0 to i.

    Several heads of `q` may share one of `k` and `v`. With `offsets`, which run from 0 to the number of tokens, the
    sequences are packed end to end.
    """
    forward = arrays.operators().attend if arrays.wants_autograd(q, k, v) else attend
    return forward(q, k, v, offsets, bool(causal), scale)[0]


@operation
def attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    offsets: Array = None,
) -> tuple[Array, Array, Array]:
    """The gradients of `q`, `k` and `v`. It runs the forward pass again, which PyTorch's autograd spares."""
    arrays.require_floats(grad=grad, q=q)
    require_shape("grad", grad, q.shape)
    return gradients(grad, q, k, v, *attend(q, k, v, offsets, bool(causal), scale), offsets, bool(causal), scale)
