"""Attention and its gradients. A batch is (batch, heads, length, size), or packed as (tokens, heads, size)."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, dtype_of, empty, operation, require, require_shape, wide

LOG2_E = math.log2(math.e)


class Place(NamedTuple):
    """A piece's head, its first row within its sequence, and the row at which that sequence starts."""

    batch: Any
    head: Any
    first: Any
    start: Any


def place_of(piece: Any) -> Place:
    if piece.ndim == 4:
        return Place(piece.index[0], piece.index[1], piece.offset[2], 0)
    first = piece.index[0] * piece.shape[0]
    return Place(None, piece.index[1], first, piece.offset[0] - first)


def length_of(x: Any, piece: Any, offsets: Any) -> Any:
    return x.shape[2] if offsets is None else tw.int64(offsets[piece.segment + 1] - offsets[piece.segment])


def rows(x: Any, at: Place, head: Any, first: Any, *shape: int) -> Any:
    """Some rows of one head of this sequence."""
    own = x[:, head] if at.batch is None else x[at.batch, head]
    return own.load((at.start + first, 0)[: len(shape)], shape)


def sizes_of(piece: Any) -> tuple[int, int]:
    return piece.shape[2 if piece.ndim == 4 else 0], piece.shape[-1]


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
    o: tw.Out,
    logsums: tw.Out,
    q: tw.In,
    k: tw.In,
    v: tw.In,
    offsets: tw.In,
    scale: float,
    CAUSAL: tw.Const,
    BN: tw.Const,
) -> None:
    """`logsums` gets the logarithm, to base 2, of each row's sum of weights."""
    at, (BM, D), keys, dtype = place_of(o), sizes_of(o), length_of(k, o, offsets), logsums.dtype
    query, shared, scale = rows(q, at, at.head, at.first, BM, D), at.head // (q.shape[1] // k.shape[1]), scale * LOG2_E
    top, total, acc = tw.full((BM, 1), -math.inf, dtype), tw.zeros((BM, 1), dtype), tw.zeros((BM, D), dtype)
    for j in range(0, min(keys, at.first + BM) if CAUSAL else keys, BN):
        s = masked(query @ rows(k, at, shared, j, BN, D).T, at.first, j, keys, CAUSAL)
        high = tw.maximum(top, s.max(axis=1, keepdims=True) * scale)
        p, fade = tw.exp2(s * scale - high), tw.exp2(top - high)
        top, total = high, total * fade + p.sum(axis=1, keepdims=True)
        acc = acc * fade + p.astype(v.dtype) @ rows(v, at, shared, j, BN, D)
    o.store((acc / total).reshape(o.shape))
    logsums.store((top + tw.log2(total)).reshape(logsums.shape))


@tw.kernel
def _query_gradient(
    dq: tw.Out, deltas: tw.Out, grad: tw.In, q: tw.In, k: tw.In, v: tw.In, o: tw.In, logsums: tw.In, offsets: tw.In,
    scale: float, CAUSAL: tw.Const, BN: tw.Const,
) -> None:  # fmt: skip
    """`deltas` gets each row's sum of grad * o."""
    at, (BM, D), keys, dtype = place_of(dq), sizes_of(dq), length_of(k, dq, offsets), deltas.dtype
    query, g = rows(q, at, at.head, at.first, BM, D), rows(grad, at, at.head, at.first, BM, D)
    shared = at.head // (q.shape[1] // k.shape[1])
    delta = (grad.load_like(dq).astype(dtype) * o.load_like(dq)).sum(axis=-1)
    deltas.store(delta)
    logsum, delta = rows(logsums, at, at.head, at.first, BM)[:, None], delta.reshape(BM, 1)
    acc = tw.zeros((BM, D), dtype)
    for j in range(0, min(keys, at.first + BM) if CAUSAL else keys, BN):
        key = rows(k, at, shared, j, BN, D)
        s, dp = query @ key.T, g @ rows(v, at, shared, j, BN, D).T
        p = tw.exp2(masked(s, at.first, j, keys, CAUSAL) * (scale * LOG2_E) - logsum)
        acc += (p * (dp - delta)).astype(k.dtype) @ key
    dq.store((acc * scale).reshape(dq.shape))


@tw.kernel
def _key_gradients(
    dk: tw.Out, dv: tw.Out, grad: tw.In, q: tw.In, k: tw.In, v: tw.In, logsums: tw.In, deltas: tw.In, offsets: tw.In,
    scale: float, CAUSAL: tw.Const, BM: tw.Const,
) -> None:  # fmt: skip
    """A block owns some keys, so its scores are transposed, and it sums over all the heads that share them."""
    at, (BN, D), queries, group = place_of(dk), sizes_of(dk), length_of(q, dk, offsets), q.shape[1] // k.shape[1]
    key, value = rows(k, at, at.head, at.first, BN, D), rows(v, at, at.head, at.first, BN, D)
    key_sum = value_sum = tw.zeros((BN, D), deltas.dtype)
    for member in range(group):
        head = at.head * group + member
        for i in range(at.first if CAUSAL else 0, queries, BM):
            logsum, delta = (rows(x, at, head, i, BM) for x in (logsums, deltas))
            query, g = rows(q, at, head, i, BM, D), rows(grad, at, head, i, BM, D)
            s, dp = key @ query.T, value @ g.T
            p = tw.exp2(s * (scale * LOG2_E) - logsum)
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


def attend(q: Array, k: Array, v: Array, offsets: Array, causal: bool, scale: float | None) -> tuple[Array, Array]:
    scale, (count, size) = _checked_scale(q, k, v, offsets, scale), _tiles(q)
    o, logsums = empty(q), empty(q, q.shape[:-1], wide(dtype_of(q)))
    pieces = _pieces(o, count, size, offsets), _pieces(logsums, count, None, offsets)
    _forward.using(warps=max(count // 16, 4))(*pieces, q, k, v, offsets, scale, causal, count)
    return o, logsums


def gradients(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    o: Array,
    logsums: Array,
    offsets: Array,
    causal: bool,
    scale: float | None,
) -> tuple[Array, Array, Array]:
    scale, (count, size) = _checked_scale(q, k, v, offsets, scale), _tiles(q)
    dq, dk, dv, deltas, warps = empty(q), empty(k), empty(v), empty(logsums), 8 if count > 32 else 4
    pieces = _pieces(dq, count, size, offsets), _pieces(deltas, count, None, offsets)
    _query_gradient.using(warps=warps)(*pieces, grad, q, k, v, o, logsums, offsets, scale, causal, count)
    pieces = _pieces(dk, count, size, offsets), _pieces(dv, count, size, offsets)
    _key_gradients.using(warps=warps)(*pieces, grad, q, k, v, logsums, deltas, offsets, scale, causal, count // 2)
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
