"""Attention of one new token for each sequence, over a paged cache."""

from __future__ import annotations

import math

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, dtype_of, empty, operation, require, require_shape, reshaped, wide
from tilewright.ops.fitting import halvings, launch_what_fits

_ENOUGH_BLOCKS, _MAX_PARTS = 256, 32


@tw.kernel
def _attend_to_part(
    sums: tw.Out, weights: tw.Out, q: tw.In, keys: tw.In, values: tw.In, pages: tw.In, lengths: tw.In, scale: float,
    BN: tw.Const,
) -> None:  # fmt: skip
    """A block takes every so many pages, for some of the heads that share one head of keys."""
    (b, head, part, _, _), (G, D), dtype = sums.index, sums.shape[3:], sums.dtype
    query, length, page_size = q[b, head].load((sums.offset[3], 0), (G, D)), lengths[b], keys.shape[1]
    top, total, acc = tw.full((G, 1), -math.inf, dtype), tw.zeros((G, 1), dtype), tw.zeros((G, D), dtype)
    for number in range(part, tw.cdiv(length, page_size), tw.grid_shape()[2]):
        page, used = pages[b, number], min(length - number * page_size, page_size)
        for start in range(0, used, BN):
            key, value = (x[page, :used, head].load((start, 0), (BN, D)) for x in (keys, values))
            s = tw.where(start + tw.arange(BN) < used, query @ key.T * scale, -math.inf)
            high = tw.maximum(top, s.max(axis=1, keepdims=True))
            shift = tw.where(high == -math.inf, 0, high)  # all may be masked so far
            p, fade = tw.exp2(s - shift), tw.exp2(top - shift)
            top, total = high, total * fade + p.sum(axis=1, keepdims=True)
            acc = acc * fade + p.astype(values.dtype) @ value
    sums.store(acc)
    weights.store(tw.concatenate((top, total), axis=1))


@tw.kernel
def _combine(o: tw.Out, sums: tw.In, weights: tw.In, PARTS: tw.Const) -> None:
    (b, head, member, _), D = o.index, o.shape[3]
    top = weights[b, head, :, member, 0].load(0, PARTS, fill=-math.inf)[:, None]
    share = tw.where(top == -math.inf, 0, tw.exp2(top - top.max()))
    total = (share * weights[b, head, :, member, 1].load(0, PARTS)[:, None]).sum()
    o.store((share * sums[b, head, :, member].load((0, 0), (PARTS, D))).sum(axis=0) / (total if total != 0 else 1))


@operation
def paged_attention(
    q: Array, keys: Array, values: Array, pages: Array, lengths: Array, *, scale: float | None = None
) -> Array:
    """`q` is (batch, heads, size), and the caches are (pages, page size, heads, size), perhaps with fewer heads.

    Sequence b has `lengths[b]` tokens, in the pages that `pages[b]` lists. One with none gives zeros.
    """
    arrays.require_floats(q=q, keys=keys, values=values)
    fits = (q.ndim, keys.ndim) == (3, 4) and all(keys.shape[1:]) and q.shape[2] == keys.shape[3]
    fits = fits and q.shape[1] % keys.shape[2] == 0
    require(fits, f"queries of shape {tuple(q.shape)} do not fit a cache of shape {tuple(keys.shape)}")
    (batch, heads, size), shared = q.shape, keys.shape[2]
    require_shape("values", values, keys.shape)
    for name, x, shape in (("pages", pages, (batch, *pages.shape[-1:])), ("lengths", lengths, (batch,))):
        arrays.require_integers(name, x)
        require_shape(name, x, shape)
    group, dtype = heads // shared, wide(dtype_of(q))
    parts = max(min(_ENOUGH_BLOCKS // max(batch * shared, 1), pages.shape[1], _MAX_PARTS), 1)
    G, D, BN = (max(tw.next_power_of_2(n), 16) for n in (group, size, min(keys.shape[1], 64)))
    partial = empty(q, (batch, shared, parts, group, size + 4), dtype)  # one tensor takes one launch to zero
    sums, weights = partial[..., :size], partial[..., size : size + 2]
    scale, o = (size**-0.5 if scale is None else scale) * math.log2(math.e), empty(q, (batch, shared, group, size))
    inputs = reshaped(q, *o.shape), keys, values, pages, lengths, scale

    def launch(tile: tuple[int, int]) -> None:
        pieces = tw.partition(sums, (1, 1, 1, tile[0], D)), tw.partition(weights, (1, 1, 1, tile[0], 2))
        _attend_to_part(*pieces, *inputs, tile[1])

    tiles = [(min(G, most), min(BN, most)) for most in halvings(max(G, BN), 1)]
    launch_what_fits(launch, tiles, _attend_to_part, q.device, dtype_of(q), D)
    _combine(tw.partition(o, (1, 1, 1, D)), sums, weights, tw.next_power_of_2(parts))
    return o.reshape(q.shape)
