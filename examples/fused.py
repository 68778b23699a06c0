"""Variants of matmul and attention that no vendor library has, and a matmul that tunes itself."""

import math

import kernels

import tilewright as tw

CONFIGURATIONS = [
    *({"c": piece, "cluster": size} for piece in ((128, 256), (256, 128)) for size in (1, 2)),
    {"c": (128, 256), "stages": 3},
    *({"c": (128, 128), "stages": 6, "cluster": size} for size in (1, 2, 4)),
    {"c": (128, 128), "stages": 3, "warps": 4},  # two blocks fit, and one multiplies while the other stores
    *({"c": piece, "BK": 128, "cluster": size} for piece in ((64, 128), (128, 64)) for size in (1, 2, 4)),
    *({"c": (16, width), "BK": 128, "stages": stages} for width, stages in ((128, 6), (64, 5))),
]
tuned_matmul = tw.autotune(CONFIGURATIONS)(kernels.matmul)


@tw.kernel
def linear_gelu(c: tw.Out, a: tw.In, b: tw.In, bias: tw.In, BK: tw.Const = 64):
    (BM, BN), (i, j) = c.shape, c.index
    rows, cols = a.tiles((BM, BK)), b.tiles((BK, BN))
    acc = tw.zeros((BM, BN))
    for k in range(rows.count[1]):
        acc += rows[i, k] @ cols[k, j]
    acc += bias.tiles(BN)[j]
    c.store(acc * (0.5 + 0.5 * tw.erf(acc * math.sqrt(0.5))))


@tw.kernel
def swiglu(c: tw.Out, x: tw.In, w1: tw.In, w2: tw.In, BK: tw.Const = 64):
    """silu(x @ w1) * (x @ w2)"""
    (BM, BN), (i, j) = c.shape, c.index
    rows, gates, ups = x.tiles((BM, BK)), w1.tiles((BK, BN)), w2.tiles((BK, BN))
    gate = up = tw.zeros((BM, BN))
    for k in range(rows.count[1]):
        left = rows[i, k]
        gate += left @ gates[k, j]
        up += left @ ups[k, j]
    c.store(gate * tw.sigmoid(gate) * up)


@tw.kernel
def dequantised_matmul(c: tw.Out, x: tw.In, w: tw.In, scales: tw.In, BK: tw.Const = 64):
    """`w` holds int8, and each of its columns has a scale."""
    (BM, BN), (i, j) = c.shape, c.index
    rows, cols, scale = x.tiles((BM, BK)), w.tiles((BK, BN)), scales.tiles(BN)[j]
    acc = tw.zeros((BM, BN))
    for k in range(rows.count[1]):
        acc += rows[i, k] @ (cols[k, j] * scale).astype(x.dtype)
    c.store(acc)


def attend(o, q, k, v, start, stop, adjust, BN):
    """Attention over the tiles of keys from `start` to `stop`. `adjust(s, j)` gives log2 of the weights."""
    (_, _, BM, D), (b, h, i, _) = o.shape, o.index
    query = q[b, h].tiles((BM, D))[i, 0]
    keys, values = k[b, h].tiles((BN, D)), v[b, h].tiles((BN, D))
    top, total, acc = tw.full((BM, 1), -1e30), tw.zeros((BM, 1)), tw.zeros((BM, D))  # a tile may mask a whole row
    for j in range(start, stop):
        s = adjust(query @ keys[j, 0].T, j)
        high = tw.maximum(top, s.max(axis=1, keepdims=True))
        p, fade = tw.exp2(s - high), tw.exp2(top - high)
        top, total = high, total * fade + p.sum(axis=1, keepdims=True)
        acc = acc * fade + p.astype(v.dtype) @ values[j, 0]
    o.store(acc / total)


def distances(o, j, BN):
    """How far each key of tile `j` lies behind each query of this piece."""
    return tw.int32(o.offset[2] - j * BN) + (
        tw.arange(o.shape[2], dtype=tw.int32)[:, None] - tw.arange(BN, dtype=tw.int32)
    )


@tw.kernel
def window_attention(o: tw.Out, q: tw.In, k: tw.In, v: tw.In, scale: float, window: int, BN: tw.Const = 128):
    """Each query sees its own key and the `window - 1` before it."""
    first, BM = o.offset[2], o.shape[2]

    def adjust(s, j):
        if (j + 1) * BN > first + 1 or j * BN < first + BM - window:
            behind = distances(o, j, BN)
            s = tw.where((behind >= 0) & (behind < tw.int32(window)), s, -math.inf)
        return s * (scale * math.log2(math.e))

    attend(o, q, k, v, max(first - window + 1, 0) // BN, tw.cdiv(min(k.shape[2], first + BM), BN), adjust, BN)


@tw.kernel
def biased_attention(o: tw.Out, q: tw.In, k: tw.In, v: tw.In, scale: float, slopes: tw.In, BN: tw.Const = 128):
    """Causal attention whose scores fall with distance, at a slope for each head."""
    first, BM, slope = o.offset[2], o.shape[2], slopes[o.index[1]] * math.log2(math.e)

    def adjust(s, j):
        # The query's own position adds the same to its whole row, which the softmax removes.
        s = s * (scale * math.log2(math.e)) + slope * (tw.float32(j * BN - first) + tw.arange(BN, dtype=tw.float32))
        return tw.where(distances(o, j, BN) >= 0, s, -math.inf) if (j + 1) * BN > first + 1 else s

    attend(o, q, k, v, 0, tw.cdiv(min(k.shape[2], first + BM), BN), adjust, BN)
