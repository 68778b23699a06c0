"""Causal attention. Scores are kept in base 2."""

import math

import tilewright as tw

LOG2E = math.log2(math.e)


def softmax_step(s, value, top, total, acc):
    high = tw.maximum(top, s.max(axis=1, keepdims=True))
    p, fade = tw.exp2(s - high), tw.exp2(top - high)
    return high, total * fade + p.sum(axis=1, keepdims=True), acc * fade + p.astype(value.dtype) @ value


@tw.kernel
def forward(
    o: tw.Out,
    lse: tw.Out,
    q: tw.In,
    k: tw.In,
    v: tw.In,
    scale: float,
    CAP: tw.Const = None,
    DQ: tw.Const = 128,
    BN: tw.Const = 128,
):
    """Grouped heads, as (batch, heads, length, size). Sizes 96 and 192 are padded to a power of two."""
    (_, _, BM, DV), (b, h, i, _) = o.shape, o.index
    group = h // (q.shape[1] // k.shape[1])
    query, keys, values = q[b, h].tiles((BM, DQ))[i, 0], k[b, group].tiles((BN, DQ)), v[b, group].tiles((BN, DV))
    top, total, acc = tw.full((BM, 1), -math.inf), tw.zeros((BM, 1)), tw.zeros((BM, DV))
    for j in range(tw.cdiv(min(k.shape[2], (i + 1) * BM), BN)):
        s = query @ keys[j, 0].T
        s = s * (scale * LOG2E) if CAP is None else tw.tanh(s * (scale / CAP)) * (CAP * LOG2E)
        if (j + 1) * BN > i * BM + 1:
            s = tw.where(j * BN + tw.arange(BN)[None, :] <= i * BM + tw.arange(BM)[:, None], s, -math.inf)
        top, total, acc = softmax_step(s, values[j, 0], top, total, acc)
    o.store(acc / total)
    lse.store((top + tw.log2(total)).reshape(BM))


@tw.kernel
def row_dots(delta: tw.Out, o: tw.In, do: tw.In, D: tw.Const):
    (b, h, i), BM = delta.index, delta.shape[2]
    delta.store((o[b, h].tiles((BM, D))[i, 0].astype(tw.float32) * do[b, h].tiles((BM, D))[i, 0]).sum(axis=1))


@tw.kernel
def backward(
    dk: tw.Out,
    dv: tw.Out,
    dq: tw.Atomic,
    q: tw.In,
    k: tw.In,
    v: tw.In,
    do: tw.In,
    lse: tw.In,
    delta: tw.In,
    scale: float,
    BM: tw.Const = 64,
):
    """FlashAttention-2's scheme: five products, and atomics for dq."""
    (_, _, BN, D), (b, h, j, _) = dk.shape, dk.index
    key, value = k[b, h].tiles((BN, D))[j, 0], v[b, h].tiles((BN, D))[j, 0]
    queries, grads = q[b, h].tiles((BM, D)), do[b, h].tiles((BM, D))
    key_grad, value_grad = tw.zeros((BN, D)), tw.zeros((BN, D))
    for i in range(j * BN // BM, queries.count[0]):
        query, grad = queries[i, 0], grads[i, 0]
        p = tw.exp2(key @ query.T * (scale * LOG2E) - lse[b, h].tiles(BM)[i][None, :])
        if i * BM < (j + 1) * BN:
            p = tw.where(j * BN + tw.arange(BN)[:, None] <= i * BM + tw.arange(BM)[None, :], p, 0)
        value_grad += p.astype(q.dtype) @ grad
        ds = (p * (value @ grad.T - delta[b, h].tiles(BM)[i][None, :]) * scale).astype(q.dtype)
        key_grad += ds @ query
        dq[b, h].tiles((BM, D)).add((i, 0), ds.T @ key)
    dk.store(key_grad)
    dv.store(value_grad)


@tw.kernel
def packed(o: tw.Out, q: tw.In, k: tw.In, v: tw.In, offsets: tw.In, scale: float, BN: tw.Const = 128):
    """Sequences lie end to end in (tokens, heads, size), and a block slices out its own."""
    (BM, _, D), (i, h, _), b = o.shape, o.index, o.segment
    start, stop = offsets[b], offsets[b + 1]

    def tile(x, at, rows):
        return x[start:stop, h].load((at, 0), (rows, D))

    query = tile(q, i * BM, BM)
    top, total, acc = tw.full((BM, 1), -math.inf), tw.zeros((BM, 1)), tw.zeros((BM, D))
    for j in range(tw.cdiv(min(stop - start, (i + 1) * BM), BN)):
        s = query @ tile(k, j * BN, BN).T * (scale * LOG2E)
        if (j + 1) * BN > i * BM + 1:
            s = tw.where(j * BN + tw.arange(BN)[None, :] <= i * BM + tw.arange(BM)[:, None], s, -math.inf)
        top, total, acc = softmax_step(s, tile(v, j * BN, BN), top, total, acc)
    o.store((acc / total)[:, None, :])


@tw.kernel
def paged_prefill(
    o: tw.Out,
    q: tw.In,
    keys: tw.In,
    values: tw.In,
    table: tw.In,
    offsets: tw.In,
    lengths: tw.In,
    scale: float,
    PAGE: tw.Const,
    BN: tw.Const = 128,
):
    """Chunked prefill over vLLM's cache, (pages, PAGE, heads, size). q is packed, (tokens, heads, size)."""
    (BM, _, D), (i, h, _), b = o.shape, o.index, o.segment
    group, length = h // (q.shape[1] // keys.shape[2]), lengths[b]
    first = length - (offsets[b + 1] - offsets[b]) + i * BM
    query = q[:, h].load((o.offset[0], 0), (BM, D))
    top, total, acc = tw.full((BM, 1), -math.inf), tw.zeros((BM, 1)), tw.zeros((BM, D))
    for j in range(tw.cdiv(min(length, first + BM), BN)):
        at = j * BN + tw.arange(BN)
        if PAGE >= BN:
            page = table[b, j * BN // PAGE]
            key = keys[page, :, group].load((j * BN % PAGE, 0), (BN, D))
            value = values[page, :, group].load((j * BN % PAGE, 0), (BN, D))
        else:
            pages = table[b].gather(at // PAGE, mask=at < length)
            key = keys.gather((pages, at % PAGE, group, slice(0, D)))
            value = values.gather((pages, at % PAGE, group, slice(0, D)))
        s = query @ key.T * (scale * LOG2E)
        if (j + 1) * BN > first + 1:
            s = tw.where(at[None, :] <= first + tw.arange(BM)[:, None], s, -math.inf)
        top, total, acc = softmax_step(s, value, top, total, acc)
    o.store((acc / total)[:, None, :])


@tw.kernel
def latent_decode(o: tw.Out, q: tw.In, cache: tw.In, table: tw.In, lengths: tw.In, scale: float, BN: tw.Const = 64):
    """q is (batch, heads, 576) and the cache (pages, 64, 576), whose first 512 are also the values."""
    (_, BH, DV), (b, i, _) = o.shape, o.index
    query, rotary = q[b].load((i * BH, 0), (BH, DV)), q[b].load((i * BH, DV), (BH, 64))
    top, total, acc = tw.full((BH, 1), -math.inf), tw.zeros((BH, 1)), tw.zeros((BH, DV))
    length = lengths[b]
    for j in range(tw.cdiv(length, BN)):
        page, at = cache[table[b, j * BN // 64]], j * BN % 64
        latent = page.load((at, 0), (BN, DV))
        s = (query @ latent.T + rotary @ page.load((at, DV), (BN, 64)).T) * (scale * LOG2E)
        s = tw.where(j * BN + tw.arange(BN) < length, s, -math.inf)
        top, total, acc = softmax_step(s, latent, top, total, acc)
    o.store(acc / total)


@tw.kernel
def write_cache(keys: tw.Atomic, values: tw.Atomic, k: tw.In, v: tw.In, slots: tw.In, H: tw.Const, D: tw.Const):
    """vLLM's reshape_and_cache. A slot of -1 is padding."""
    (token,) = tw.block_index()
    slot, size = slots[token], keys.shape[1]
    if slot >= 0:
        keys[slot // size, slot % size].tiles((H, D)).store((0, 0), k[token].load((0, 0), (H, D)).astype(keys.dtype))
        values[slot // size, slot % size].tiles((H, D)).store(
            (0, 0), v[token].load((0, 0), (H, D)).astype(values.dtype)
        )
