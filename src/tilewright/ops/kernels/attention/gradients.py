"""The kernels of attention's backward pass. Each output has one owner, so nothing is added up in a varying order.

With weights p, and dp = grad @ v.T, the scores' gradient is ds = p * (dp - delta).
"""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.ops.kernels.attention import scores
from tilewright.ops.kernels.attention.body import least_top
from tilewright.ops.kernels.attention.scores import Form
from tilewright.ops.kernels.attention.sequences import (
    Place,
    Sequence,
    head_of,
    packed_sequence,
    place_of,
    positions,
    rows,
    sequence_of,
)


@tw.kernel
def row_deltas(
    deltas: tw.Out, any_far: tw.Atomic, grad: tw.In, o: tw.In, logsum_grad: tw.In, shifts: tw.In, round_scale: float,
    DV: tw.Const,
) -> None:  # fmt: skip
    """Each row's sum of grad * o, less its logsum's gradient. `any_far` gets whether any weight needs a shift."""
    g, result = (x.load((*deltas.offset, 0), (*deltas.shape, DV)).astype(deltas.dtype) for x in (grad, o))
    delta, shift = (g * result).sum(axis=-1), shifts.load_like(deltas)
    if logsum_grad is not None:
        delta -= logsum_grad.load_like(deltas)
    is_empty = shift <= least_top(deltas.dtype, round_scale)
    deltas.store(tw.where(is_empty, 0, delta))
    if any_far is not None:
        any_far.store(0, 1, mask=((shift != 0) & ~is_empty).any())


def _scores(products: Any, bias: Any, gain: Any, cap: Any, form: Form) -> tuple[Any, Any]:
    """Give the cap's slope too."""
    s = scores.capped(products, gain, cap, form)
    fraction = s * (1 / cap)
    return s if bias is None else scores.biased(s, bias), 1 - fraction * fraction if form.capped else 1


@tw.kernel
def key_gradients(
    dk: tw.Out, dv: tw.Out, ds: tw.Out, q: tw.In, k: tw.In, v: tw.In, grad: tw.In, shifts: tw.In, logsums: tw.In,
    deltas: tw.In, bias: tw.In, any_far: tw.In, offsets: tw.In, key_offsets: tw.In, scale: float, gain: float,
    cap: float, base_2: float, window: int, FORM: tw.Const, BM: tw.Const, RUN: tw.Const,
) -> None:  # fmt: skip
    """Four products. A block owns some keys, so its scores are transposed, and it sums over the heads that share them.

    `ds` is (batch, heads, keys, queries). It is written for each whole `RUN` of queries that sees any of these keys.
    """
    at, queries, keys = place_of(dk, offsets), sequence_of(dk, q, offsets), sequence_of(dk, k, key_offsets)
    BN, D, DV, group = at.tokens, dk.shape[-1], dv.shape[-1], q.shape[1] // k.shape[1]
    key, value = (rows(x, keys, at.head, at.first, BN, size, overrun=True) for x, size in ((k, D), (v, DV)))
    band = scores.transposed(scores.band_of(queries.length, keys.length, window, FORM), queries.length)
    start, stop = scores.keys_seen(band, at.first, BN)
    start, stop = start // RUN * (RUN // BM), min(tw.cdiv(stop, RUN) * (RUN // BM), tw.cdiv(queries.length, BM))
    is_far = any_far is None or any_far[0] != 0
    key_sum, value_sum = tw.zeros((BN, D), deltas.dtype), tw.zeros((BN, DV), deltas.dtype)
    for member in range(group):
        head = at.head * group + member
        own_q, own_grad, *statistics = (head_of(x, queries, head) for x in (q, grad, shifts, logsums, deltas))
        for trip in range(start, stop):
            i = trip * BM
            shift, logsum, delta = (x.load(i, BM) for x in statistics)
            query, g = own_q.load((i, 0), (BM, D)), own_grad.load((i, 0), (BM, DV))
            products, dp = key @ query.T, value @ g.T
            others = Place(head, i, 1, BM, at.is_packed)
            added = None if bias is None else scores.bias_at(bias, queries, keys, others, at.first, BN, FORM).T
            s, slope = _scores(products, added, gain, cap, FORM)
            if is_far or scores.hides_any(band, at.first, BN, i, BM):
                seen = scores.is_seen(band, positions(at.first, BN)[:, None], i, positions(0, BM))
                s = tw.where(seen, s - shift, -math.inf)
            p = tw.exp2(s * base_2 - logsum)
            own_ds = (p * slope * (dp - delta)).astype(k.dtype)
            value_sum += p.astype(v.dtype) @ g
            key_sum += own_ds @ query
            if ds is not None:
                ds.tiles((1, 1, BN, BM))[0, member, 0, trip] = own_ds
    dk.store((key_sum * scale).reshape(dk.shape))
    dv.store(value_sum.reshape(dv.shape))


@tw.kernel
def query_gradient_from_stored(
    dq: tw.Out, ds: tw.In, k: tw.In, scale: float, window: int, FORM: tw.Const, BN: tw.Const
) -> None:
    """The fifth product. A piece is one `RUN` of `key_gradients`, and a step lies within one of its pieces."""
    (batch, head, first, _), (_, _, BM, D) = dq.offset, dq.shape
    start, stop = scores.keys_seen(scores.band_of(dq.whole_shape[2], k.shape[2], window, FORM), first, BM)
    stored, keys = ds[batch, head], k[batch, head // (dq.whole_shape[1] // k.shape[1])]
    acc = tw.zeros((BM, D), tw.float64 if k.dtype == tw.float64 else tw.float32)
    for j in range(start // BN * BN, stop if not FORM.windowed or start < stop else 0, BN):
        acc += stored.load((j, first), (BN, BM)).T @ keys.load((j, 0), (BN, D))
    dq.store((acc * scale).reshape(dq.shape))


@tw.kernel
def query_gradient(
    dq: tw.Out, q: tw.In, k: tw.In, v: tw.In, grad: tw.In, shifts: tw.In, logsums: tw.In, deltas: tw.In, bias: tw.In,
    any_far: tw.In, offsets: tw.In, key_offsets: tw.In, scale: float, gain: float, cap: float, base_2: float,
    window: int, FORM: tw.Const, BN: tw.Const, DV: tw.Const,
) -> None:  # fmt: skip
    """Three products, for where ds is not stored."""
    at, queries, keys = place_of(dq, offsets), sequence_of(dq, q, offsets), sequence_of(dq, k, key_offsets)
    BM, D, kv_head = at.tokens, dq.shape[-1], at.head // (q.shape[1] // k.shape[1])
    query, g = (rows(x, queries, at.head, at.first, BM, size, overrun=True) for x, size in ((q, D), (grad, DV)))
    shift, logsum, delta = (rows(x, queries, at.head, at.first, BM)[:, None] for x in (shifts, logsums, deltas))
    band = scores.band_of(queries.length, keys.length, window, FORM)
    start, stop = scores.keys_seen(band, at.first, BM)
    is_far = any_far is None or any_far[0] != 0
    acc = tw.zeros((BM, D), deltas.dtype)
    own_k, own_v = (head_of(x, keys, kv_head) for x in (k, v))
    for j in range(start // BN * BN, stop, BN):
        key = own_k.load((j, 0), (BN, D))
        products, dp = query @ key.T, g @ own_v.load((j, 0), (BN, DV)).T
        added = None if bias is None else scores.bias_at(bias, queries, keys, at, j, BN, FORM)
        s, slope = _scores(products, added, gain, cap, FORM)
        if is_far or scores.hides_any(band, at.first, BM, j, BN):
            seen = scores.is_seen(band, positions(at.first, BM)[:, None], j, positions(0, BN))
            s = tw.where(seen, s - shift, -math.inf)
        acc += (tw.exp2(s * base_2 - logsum) * slope * (dp - delta)).astype(k.dtype) @ key
    dq.store((acc * scale).reshape(dq.shape))


@tw.kernel
def bias_gradient(
    dbias: tw.Out, q: tw.In, k: tw.In, v: tw.In, grad: tw.In, shifts: tw.In, logsums: tw.In, deltas: tw.In, bias: tw.In,
    offsets: tw.In, key_offsets: tw.In, gain: float, cap: float, base_2: float, window: int, FORM: tw.Const,
    BM: tw.Const, BN: tw.Const, D: tw.Const, DV: tw.Const, SUMMED: tw.Const,
) -> None:  # fmt: skip
    """`dbias` is (batch, heads, queries, keys), with a length of 1 along each axis that is `SUMMED`.

    Packed sequences count as one batch, so a piece may lie across several of them.
    """

    def term(queries: Sequence, keys: Sequence, head: Any, i: Any, j: Any, band: scores.Band) -> Any:
        kv_head = head // (q.shape[1] // k.shape[1])
        products = rows(q, queries, head, i, BM, D) @ rows(k, keys, kv_head, j, BN, D).T
        dp = rows(grad, queries, head, i, BM, DV) @ rows(v, keys, kv_head, j, BN, DV).T
        shift, logsum, delta = (rows(x, queries, head, i, BM)[:, None] for x in (shifts, logsums, deltas))
        added = scores.bias_at(bias, queries, keys, Place(head, i, 1, BM, offsets is not None), j, BN, FORM)
        s, _ = _scores(products, added, gain, cap, FORM)
        query, key = positions(i, BM)[:, None], positions(j, BN)
        exists = (query >= 0) & (query < tw.int32(queries.length)) & (key >= 0)
        ds = tw.exp2((s - shift) * base_2 - logsum) * (dp - delta)
        return tw.where(exists & scores.is_seen(band, query, 0, key), ds, 0)

    def add_terms(total: Any, batches: Any, queries: Sequence, keys: Sequence) -> Any:
        """In one loop, which the compiler can split among blocks if the pieces are few."""
        band = scores.band_of(queries.length, keys.length, window, FORM)
        whole = batches, q.shape[1], tw.cdiv(queries.length, BM), tw.cdiv(keys.length, BN)
        starts = (0, 0, 0, 0) if offsets is None else (0, 0, queries.start, keys.start)
        counts = [whole[axis] if SUMMED[axis] else 1 for axis in range(4)]
        for trip in range(math.prod(counts)):
            batch, head, i, j = [
                trip // math.prod(counts[axis + 1 :]) % counts[axis] * (1, 1, BM, BN)[axis]
                if SUMMED[axis]
                else dbias.offset[axis] - starts[axis]
                for axis in range(4)
            ]
            start, stop = scores.keys_seen(band, i, BM)
            if -BM < i < queries.length and start < j + BN and j < stop:
                own, others = (Sequence(batch, None, x.length) if offsets is None else x for x in (queries, keys))
                total += term(own, others, head, i, j, band)
        return total

    total = tw.zeros((BM, BN), deltas.dtype)
    if offsets is None:
        total = add_terms(total, q.shape[0], Sequence(0, None, q.shape[2]), Sequence(0, None, k.shape[2]))
    else:
        for number in range(offsets.shape[0] - 1):
            total = add_terms(total, 1, packed_sequence(q, offsets, number), packed_sequence(k, key_offsets, number))
    for axis in (0, 1):
        total = total.sum(axis=axis, keepdims=True) if SUMMED[2 + axis] else total
    dbias.store(total.reshape(dbias.shape))
