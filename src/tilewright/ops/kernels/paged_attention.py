"""Attention of one new token for each sequence, over a paged cache."""

from __future__ import annotations

import math

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, dtype_of, empty, require_shape, reshaped, wide
from tilewright.ops.fallback import halvings, launch_first_that_fits
from tilewright.ops.kernels.sizes import rows_within, tile_size

_ENOUGH_BLOCKS = 256
_MAX_PARTS = 32  # among which a sequence's pages are split


@tw.kernel
def _attend_to_part(
    sums: tw.Out, weights: tw.Out, q: tw.In, keys: tw.In, values: tw.In, pages: tw.In, lengths: tw.In, scale: float,
    BN: tw.Const,
) -> None:  # fmt: skip
    """Split-KV: of n parts, each takes every n-th page, for a tile of the query heads that share one KV head."""
    b, head, part, _, _ = sums.index
    G, D = sums.shape[3:]
    query = q[b, head].load((sums.offset[3], 0), (G, D))
    length = lengths[b]
    page_size = keys.shape[1]
    top = tw.full((G, 1), -math.inf, sums.dtype)
    total = tw.zeros((G, 1), sums.dtype)
    acc = tw.zeros((G, D), sums.dtype)
    for number in range(part, tw.cdiv(length, page_size), tw.grid_shape()[2]):
        page = pages[b, number]
        used = min(length - number * page_size, page_size)
        for start in range(0, used, BN):
            key, value = (x[page, :used, head].load((start, 0), (BN, D)) for x in (keys, values))
            s = tw.where(start + tw.arange(BN) < used, query @ key.T * scale, -math.inf)
            high = tw.maximum(top, s.max(axis=1, keepdims=True))
            shift = tw.where(high == -math.inf, 0, high)  # all may be masked so far
            p = tw.exp2(s - shift)
            rescale = tw.exp2(top - shift)
            top = high
            total = total * rescale + p.sum(axis=1, keepdims=True)
            acc = acc * rescale + p.astype(values.dtype) @ value
    sums.store(acc)
    weights.store(tw.concatenate((top, total), axis=1))


@tw.kernel
def _combine(o: tw.Out, sums: tw.In, weights: tw.In, PARTS: tw.Const) -> None:
    """Merge the parts' sums, each weighted by how near its greatest score is to the greatest of all."""
    b, head, member, _ = o.index
    D = o.shape[3]
    top = weights[b, head, :, member, 0].load(0, PARTS, fill=-math.inf)[:, None]
    share = tw.where(top == -math.inf, 0, tw.exp2(top - top.max()))
    total = (share * weights[b, head, :, member, 1].load(0, PARTS)[:, None]).sum()
    o.store((share * sums[b, head, :, member].load((0, 0), (PARTS, D))).sum(axis=0) / (total if total != 0 else 1))


def check_paged_attention(
    q: Array, keys: Array, values: Array, pages: Array, lengths: Array, scale: float | None
) -> None:
    arrays.require_floats(q=q, keys=keys, values=values)
    fits = (q.ndim, keys.ndim) == (3, 4) and all(keys.shape[1:]) and q.shape[2] == keys.shape[3]
    fits = fits and q.shape[1] % keys.shape[2] == 0
    if not fits:
        raise ValueError(f"queries of shape {tuple(q.shape)} do not fit a cache of shape {tuple(keys.shape)}")
    require_shape("values", values, keys.shape)
    arrays.require_integers("pages", pages)
    require_shape("pages", pages, (q.shape[0], *pages.shape[-1:]))
    arrays.require_integers("lengths", lengths)
    require_shape("lengths", lengths, q.shape[:1])


def paged_attention(q: Array, keys: Array, values: Array, pages: Array, lengths: Array, scale: float | None) -> Array:
    check_paged_attention(q, keys, values, pages, lengths, scale)
    batch, heads, size = q.shape
    kv_heads = keys.shape[2]
    group = heads // kv_heads
    parts = max(min(_ENOUGH_BLOCKS // max(batch * kv_heads, 1), pages.shape[1], _MAX_PARTS), 1)
    G, D, BN = (max(tile_size(n), 16) for n in (group, size, min(keys.shape[1], 64)))
    # One tensor for both, which takes one launch to zero.
    partial = empty(q, (batch, kv_heads, parts, group, size + 4), wide(dtype_of(q)))
    sums, weights = partial[..., :size], partial[..., size : size + 2]
    if scale is None:
        scale = size**-0.5
    o = empty(q, (batch, kv_heads, group, size))
    inputs = reshaped(q, *o.shape), keys, values, pages, lengths, scale * math.log2(math.e)

    def launch(tile: tuple[int, int]) -> None:
        queries, tokens = tile
        pieces = tw.partition(sums, (1, 1, 1, queries, D)), tw.partition(weights, (1, 1, 1, queries, 2))
        _attend_to_part(*pieces, *inputs, tokens)

    tiles = [(min(G, most), min(BN, most)) for most in [max(G, BN), *halvings(rows_within(max(G, BN) - 1, 1), 1)]]
    launch_first_that_fits(launch, tiles, _attend_to_part, q.device, dtype_of(q), D)
    _combine(tw.partition(o, (1, 1, 1, D)), sums, weights, tile_size(parts))
    return o.reshape(q.shape)
