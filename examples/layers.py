"""Forward kernels as one would first write them, whose backward passes the compiler derives."""

import math

import tilewright as tw


def widened(tile):
    return tile if tile.dtype == tw.float64 else tile.astype(tw.float32)


@tw.kernel(differentiable=True)
def rms_norm(y: tw.Out, x: tw.In, weight: tw.In, eps: float = 1e-6):
    row = widened(x.load_like(y))
    scale = tw.rsqrt((row * row).sum(axis=1, keepdims=True) / x.shape[1] + eps)
    y.store(row * scale * weight.load_like(y))


@tw.kernel(differentiable=True)
def softmax(y: tw.Out, x: tw.In):
    row = widened(x.load_like(y, fill=-math.inf))
    e = tw.exp(row - row.max(axis=1, keepdims=True))
    y.store(e / e.sum(axis=1, keepdims=True))


@tw.kernel(differentiable=True)
def swiglu(y: tw.Out, gate: tw.In, up: tw.In):
    g = widened(gate.load_like(y))
    y.store(g * tw.sigmoid(g) * up.load_like(y))


@tw.kernel(differentiable=True)
def linear_gelu(y: tw.Out, x: tw.In, w: tw.In, bias: tw.In, BK: tw.Const = 64):
    (BM, BN), (i, j) = y.shape, y.index
    rows, columns = x.tiles((BM, BK)), w.tiles((BK, BN))
    acc = widened(tw.zeros((BM, BN), x.dtype))
    for k in range(rows.count[1]):
        acc += rows[i, k] @ columns[k, j]
    z = acc + bias.load_like(y)
    y.store(0.5 * z * (1 + tw.erf(z * math.sqrt(0.5))))
