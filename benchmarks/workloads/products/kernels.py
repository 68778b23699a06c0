"""Matrix products as language models need them."""

import tilewright as tw


@tw.kernel
def block_scaled(c: tw.Out, a: tw.In, a_scales: tw.In, b: tw.In, b_scales: tw.In):
    """a is (M, K), with a scale for each 1 x 128. b is (N, K), with one for each 128 x 128."""
    (BM, BN), (i, j) = c.shape, c.index
    rows, cols, scales = a.tiles((BM, 128)), b.tiles((BN, 128)), a_scales.tiles((BM, 1))
    acc = tw.zeros((BM, BN))
    for k in range(rows.count[1]):
        acc += (rows[i, k] @ cols[j, k].T) * (scales[i, k] * b_scales[j * BN // 128, k])
    c.store(acc)


def nibbles(words):
    """From (BK / 8, BN) of int32 to (BK, BN)."""
    ROWS, BN = words.shape
    return ((words[:, None, :] >> (tw.arange(8, dtype=tw.int32) * 4)[None, :, None]) & 15).reshape(ROWS * 8, BN)


@tw.kernel
def w4a16(c: tw.Out, x: tw.In, w: tw.In, w_scales: tw.In, BK: tw.Const = 128):
    """GPTQ's layout: w is (K / 8, N) of int32, its scales are (K / 128, N), and its zero point is 8."""
    (BM, BN), (i, j) = c.shape, c.index
    rows, words, scales = x.tiles((BM, BK)), w.tiles((BK // 8, BN)), w_scales.tiles((1, BN))
    acc = tw.zeros((BM, BN))
    for k in range(rows.count[1]):
        acc += rows[i, k] @ ((nibbles(words[k, j]) - 8).astype(x.dtype) * scales[k * BK // 128, j])
    c.store(acc)


@tw.kernel
def split_k(c: tw.Atomic, a: tw.In, b: tw.In, BM: tw.Const, BN: tw.Const, BK: tw.Const = 64):
    (i, j, part), parts = tw.block_index(), tw.grid_shape()[2]
    rows, cols = a.tiles((BM, BK)), b.tiles((BK, BN))
    each = tw.cdiv(rows.count[1], parts)
    acc = tw.zeros((BM, BN))
    for k in range(part * each, min((part + 1) * each, rows.count[1])):
        acc += rows[i, k] @ cols[k, j]
    c.tiles((BM, BN)).add((i, j), acc)


@tw.kernel
def stream_k(c: tw.Atomic, a: tw.In, b: tw.In, BM: tw.Const, BN: tw.Const, BK: tw.Const = 64):
    """Each block takes an equal share of the steps of all the tiles' sums."""
    (block,), (blocks,) = tw.block_index(), tw.grid_shape()
    rows, cols = a.tiles((BM, BK)), b.tiles((BK, BN))
    (down, steps), across = rows.count, cols.count[1]
    at, stop = block * down * across * steps // blocks, (block + 1) * down * across * steps // blocks
    while at < stop:
        tile, first = at // steps, at % steps
        last = min(steps, first + stop - at)
        acc = tw.zeros((BM, BN))
        for k in range(first, last):
            acc += rows[tile // across, k] @ cols[k, tile % across]
        c.tiles((BM, BN)).add((tile // across, tile % across), acc)
        at += last - first


@tw.kernel
def mixture_of_experts(
    c: tw.Atomic,
    x: tw.In,
    w: tw.In,
    gates: tw.In,
    sorted_ids: tw.In,
    experts: tw.In,
    TOPK: tw.Const,
    BM: tw.Const,
    BN: tw.Const,
    BK: tw.Const = 64,
):
    """vLLM's fused_moe: rows are gathered by token, and the result is scattered. w is (experts, N, K)."""
    i, j = tw.block_index()
    expert = experts[i]
    if expert < 0:
        return
    ids = sorted_ids.tiles(BM)[i]
    live = ids < c.shape[0]
    weights = w[expert].tiles((BN, BK))
    acc = tw.zeros((BM, BN))
    for k in range(weights.count[1]):
        rows = x.gather((ids[:, None] // TOPK, k * BK + tw.arange(BK)[None, :]), mask=live[:, None])
        acc += rows @ weights[j, k].T
    acc *= gates.gather(ids, mask=live)[:, None]
    c.store((ids[:, None], j * BN + tw.arange(BN)[None, :]), acc.astype(c.dtype), mask=live[:, None])


@tw.kernel
def conv2d(y: tw.Out, x: tw.In, w: tw.In, BK: tw.Const = 64):
    """An implicit product, with channels last, padded by 1. w is (3, 3, channels in, channels out)."""
    (_, BH, BW, BN), (image, top, left, _), j = y.shape, y.offset, y.index[3]
    acc = tw.zeros((BH * BW, BN))
    for down in range(3):
        for across in range(3):
            taps = w[down, across].tiles((BK, BN))
            for k in range(taps.count[0]):
                patch = x[image].load((top + down - 1, left + across - 1, k * BK), (BH, BW, BK))
                acc += patch.reshape(BH * BW, BK) @ taps[k, j]
    y.store(acc.reshape(1, BH, BW, BN))
