"""Four kernels: element-wise, a row at a time, a matrix product, and attention."""

import math

import tilewright as tw


@tw.kernel
def add(z: tw.Out, x: tw.In, y: tw.In):
    z.store(x.load_like(z) + y.load_like(z))


@tw.kernel
def softmax(y: tw.Out, x: tw.In):
    row = x.load_like(y, fill=-math.inf).astype(tw.float32)
    e = tw.exp(row - row.max(axis=1, keepdims=True))
    y.store(e / e.sum(axis=1, keepdims=True))


@tw.kernel
def matmul(c: tw.Out, a: tw.In, b: tw.In, BK: tw.Const = 64):
    (BM, BN), (i, j) = c.shape, c.index
    rows, cols = a.tiles((BM, BK)), b.tiles((BK, BN))
    acc = tw.zeros((BM, BN), tw.float32)
    for k in range(rows.count[1]):
        acc += rows[i, k] @ cols[k, j]
    c.store(acc)


@tw.kernel
def attention(o: tw.Out, q: tw.In, k: tw.In, v: tw.In, scale: float, CAUSAL: tw.Const = False, BN: tw.Const = 128):
    (_, _, BM, D), (b, h, i, _) = o.shape, o.index
    query = q[b, h].tiles((BM, D))[i, 0]
    keys, values = k[b, h].tiles((BN, D)), v[b, h].tiles((BN, D))
    length, scale = k.shape[2], scale * math.log2(math.e)
    seen_by_all = min(length, i * BM + 1) if CAUSAL else length
    seen_by_any = min(length, (i + 1) * BM) if CAUSAL else length
    top, total, acc = tw.full((BM, 1), -math.inf), tw.zeros((BM, 1)), tw.zeros((BM, D))
    for j in range(tw.cdiv(seen_by_any, BN)):
        s = query @ keys[j, 0].T
        if (j + 1) * BN > seen_by_all:
            row, col = i * BM + tw.arange(BM)[:, None], j * BN + tw.arange(BN)[None, :]
            s = tw.where((col < length) & (col <= row) if CAUSAL else col < length, s, -math.inf)
        high = tw.maximum(top, s.max(axis=1, keepdims=True) * scale)
        p, fade = tw.exp2(s * scale - high), tw.exp2(top - high)  # fused, so for scaled scores below 1e8
        top, total = high, total * fade + p.sum(axis=1, keepdims=True)
        acc = acc * fade + p.astype(v.dtype) @ values[j, 0]
    o.store(acc / total)
