"""Attention's gradients."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, dtype_of, empty, require_shape, unstacked
from tilewright.ops.fallback import launch_first_that_fits
from tilewright.ops.kernels.attention.checks import check_attention, require_gradients
from tilewright.ops.kernels.attention.forward import attention_forward
from tilewright.ops.kernels.attention.scores import LOG2_E, Band, hides_any, is_seen
from tilewright.ops.kernels.attention.sequences import pieces, place_of, positions, positions_at, rows, sequence_of
from tilewright.ops.kernels.attention.tiles import Tile, row_counts, suited, tile_width

_FEW_SCORES = 2**24  # up to which a launch costs more than reading the shifts does
# By the greatest width, for 16-bit floats without `wgmma`. Operands then take registers too, and larger tiles spill.
_QUERY_GRADIENT = {64: Tile(128, 64, 8), 128: Tile(64, 64, 8), 256: Tile(64, 32, 8)}
_KEY_GRADIENTS = {64: Tile(64, 64, 8), 128: Tile(64, 32, 8), 256: Tile(32, 32, 4)}


@tw.kernel
def _query_gradient(
    dq: tw.Out, deltas: tw.Out, any_far: tw.Atomic, grad: tw.In, q: tw.In, k: tw.In, v: tw.In, o: tw.In, shifts: tw.In,
    logsums: tw.In, offsets: tw.In, scale: float, CAUSAL: tw.Const, BN: tw.Const,
) -> None:  # fmt: skip
    """Compute dQ. `deltas` gets each row's sum of grad * o, and `any_far` whether any row has a shift."""
    at, sequence = place_of(dq, offsets), sequence_of(dq, q, offsets)
    BM, D = at.tokens, dq.shape[-1]
    dtype = deltas.dtype
    query, g = (rows(x, sequence, at.head, at.first, BM, D, overrun=True) for x in (q, grad))
    kv_head = at.head // (q.shape[1] // k.shape[1])
    keys = sequence_of(dq, k, offsets).length
    band = Band(None, 0 if CAUSAL else None, keys)
    delta = (grad.load_like(dq).astype(dtype) * o.load_like(dq)).sum(axis=-1)
    deltas.store(delta)
    shift, logsum = (rows(x, sequence, at.head, at.first, BM)[:, None] for x in (shifts, logsums))
    is_far = (shift != 0).any()
    delta = delta.reshape(BM, 1)
    acc = tw.zeros((BM, D), dtype)
    for j in range(0, min(keys, at.first + BM) if CAUSAL else keys, BN):
        key = rows(k, sequence, kv_head, j, BN, D)
        s = query @ key.T
        dp = g @ rows(v, sequence, kv_head, j, BN, D).T
        if hides_any(band, at.first, BM, j, BN) or is_far:
            s = tw.where(is_seen(band, positions_at(at), j, positions(0, BN)), s - shift, -math.inf)
        p = tw.exp2(s * (scale * LOG2_E) - logsum)
        acc += (p * (dp - delta)).astype(k.dtype) @ key
    dq.store((acc * scale).reshape(dq.shape))
    if any_far is not None:
        any_far.store(0, 1, mask=is_far)


@tw.kernel
def _key_gradients(
    dk: tw.Out, dv: tw.Out, any_far: tw.In, grad: tw.In, q: tw.In, k: tw.In, v: tw.In, shifts: tw.In, logsums: tw.In,
    deltas: tw.In, offsets: tw.In, scale: float, CAUSAL: tw.Const, BM: tw.Const,
) -> None:  # fmt: skip
    """Compute dK and dV. A block owns some keys, so its scores are transposed; it sums over the heads that share them.

    Shifts would cost it a quarter of its speed. So a large launch goes without, and a second, which gets `any_far`,
    runs only if they are needed.
    """
    if any_far is not None and not any_far[0]:
        return
    at, sequence = place_of(dk, offsets), sequence_of(dk, k, offsets)
    BN, D = at.tokens, dk.shape[-1]
    group = q.shape[1] // k.shape[1]
    key, value = (rows(x, sequence, at.head, at.first, BN, D, overrun=True) for x in (k, v))
    queries = sequence_of(dk, q, offsets).length
    key_sum = value_sum = tw.zeros((BN, D), deltas.dtype)
    for member in range(group):
        head = at.head * group + member
        for i in range(at.first if CAUSAL else 0, queries, BM):
            logsum, delta = (rows(x, sequence, head, i, BM) for x in (logsums, deltas))
            query, g = (rows(x, sequence, head, i, BM, D) for x in (q, grad))
            s = key @ query.T
            dp = value @ g.T
            if shifts is not None:
                s = s - rows(shifts, sequence, head, i, BM)
            p = tw.exp2(s * (scale * LOG2_E) - logsum)
            if i + BM > queries or (CAUSAL and i < at.first + BN):
                seen = positions(i, BM) >= positions(at.first, BN)[:, None] if CAUSAL else True
                p = tw.where(seen & (positions(i, BM) < tw.int32(queries)), p, 0)
            value_sum += p.astype(v.dtype) @ g
            key_sum += (p * (dp - delta)).astype(k.dtype) @ query
    dk.store((key_sum * scale).reshape(dk.shape))
    dv.store(value_sum.reshape(dv.shape))


def _tiles(q: Array, without_wgmma: dict[int, Tile], rows_to_step: int) -> list[Tile]:
    usual = [Tile(rows, rows // rows_to_step, 8 if rows > 32 else 4) for rows in row_counts(q, tile_width(q))]
    return suited(q, tile_width(q), without_wgmma, usual)


def attention_gradients(
    grad: Array, logsum_grad: Array, q: Array, k: Array, v: Array, bias: Array, o: Array, summary: Array,
    offsets: Array, key_offsets: Array, causal: bool, scale: float | None, at_end: bool, window: int | None,
    softcap: float | None, of_keys: bool, of_bias: bool,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """Return the gradients of `q`, `k`, `v` and `bias`, given that of the result and perhaps of the natural logsums."""
    if at_end or v.shape != k.shape or any(x is not None for x in (logsum_grad, bias, key_offsets, window, softcap)):
        raise TypeError("ops.attention has no gradients with these options")
    scale, size = q.shape[-1] ** -0.5 if scale is None else scale, tile_width(q)
    shifts, logsums = unstacked(summary)
    dq = empty(q, zeroed=offsets is not None)
    deltas = empty(shifts)
    scores = math.prod(q.shape[:-1]) * k.shape[2 if offsets is None else 0]
    # Only narrow floats can usually do without their shifts.
    any_far = empty(q, (1,), tw.int32, zeroed=True) if dtype_of(q).size < 4 and scores > _FEW_SCORES else None
    segments = None if offsets is None else tw.segments(offsets)

    def for_queries(tile: Tile) -> None:
        count, step, warps = tile
        outputs = pieces(dq, count, size, segments), pieces(deltas, count, None, segments)
        kernel = _query_gradient.using(warps=warps)
        kernel(*outputs, any_far, grad, q, k, v, o, shifts, logsums, offsets, scale, causal, step)

    def for_keys(tile: Tile) -> None:
        count, step, warps = tile
        outputs = pieces(dk, count, size, segments), pieces(dv, count, size, segments)
        kernel = _key_gradients.using(warps=warps)
        passes = [(None, shifts)] if any_far is None else [(None, None), (any_far, shifts)]
        for condition, shift in passes:
            kernel(*outputs, condition, grad, q, k, v, shift, logsums, deltas, offsets, scale, causal, step)

    launch_first_that_fits(for_queries, _tiles(q, _QUERY_GRADIENT, 1), _query_gradient, q.device, q.dtype, size)
    if not of_keys:
        return dq, None, None, None
    dk, dv = empty(k, zeroed=offsets is not None), empty(v, zeroed=offsets is not None)
    launch_first_that_fits(for_keys, _tiles(q, _KEY_GRADIENTS, 2), _key_gradients, q.device, q.dtype, size)
    return dq, dk, dv, None


def check_gradients(grad: Array, q: Array, k: Array, v: Array, *rest: Any) -> None:
    require_gradients(q)
    arrays.require_floats(grad=grad, q=q)
    check_attention(q, k, v, *rest)
    require_shape("grad", grad, (*q.shape[:-1], v.shape[-1]))


def gradients_from_inputs(
    grad: Array, q: Array, k: Array, v: Array, bias: Array, offsets: Array, key_offsets: Array, *options: Any
) -> tuple[Array, Array, Array]:
    """Run the forward pass again, for what `attention_gradients` needs of it."""
    check_gradients(grad, q, k, v, bias, offsets, key_offsets, *options)
    o, _, summary = attention_forward(q, k, v, bias, offsets, key_offsets, *options, False)  # type: ignore[call-arg]
    return attention_gradients(grad, None, q, k, v, bias, o, summary, offsets, key_offsets, *options, True, False)[:3]  # type: ignore[call-arg]
