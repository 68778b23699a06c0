"""The gated delta rule, and Mamba's scan and convolution."""

import math

import tilewright as tw

LOG2E = math.log2(math.e)


@tw.kernel
def delta_prepare(
    w: tw.Out, u: tw.Out, decays: tw.Out, k: tw.In, v: tw.In, g: tw.In, beta: tw.In, SOLVE: tw.Const = "rows"
):
    """For one chunk, T = (I + tril(beta K K^T decay, -1))^-1, w = T beta e^g K, and u = T beta V."""
    (_, _, C, D), (b, h, i, _) = w.shape, w.index
    key, value = k[b, h].tiles((C, D))[i, 0], v[b, h].tiles((C, D))[i, 0]
    decay, rate = g[b, h].tiles(C)[i].cumsum(axis=0), beta[b, h].tiles(C)[i]
    rows, cols = tw.arange(C, dtype=tw.int32)[:, None], tw.arange(C, dtype=tw.int32)[None, :]
    lower = -tw.where(rows > cols, key @ key.T * rate[:, None] * tw.exp(decay[:, None] - decay[None, :]), 0)
    if SOLVE == "rows":  # forward substitution; a tile takes no run-time subscript, so a row is a masked sum
        for t in range(1, C):
            row = tw.where(rows == t, lower, 0).sum(axis=0)
            lower = tw.where(rows == t, (row + (row[:, None] * lower).sum(axis=0))[None, :], lower)
        inverse = lower + (rows == cols)
    else:  # (I + L)(I + L^2)(I + L^4)...
        inverse = lower + (rows == cols)
        for _ in range(5):
            lower = lower.astype(tw.tfloat32) @ lower.astype(tw.tfloat32)
            inverse = inverse + inverse.astype(tw.tfloat32) @ lower.astype(tw.tfloat32)
    inverse = inverse.astype(k.dtype)
    u.store(inverse @ (value * rate[:, None]).astype(k.dtype))
    w.store(inverse @ (key * (rate * tw.exp(decay))[:, None]).astype(k.dtype))
    decays.store(decay)


@tw.kernel
def delta_scan(
    o: tw.Out, final: tw.Out, q: tw.In, k: tw.In, w: tw.In, u: tw.In, decays: tw.In, scale: float, C: tw.Const = 64
):
    """The state is carried over the chunks. A block owns BV columns of it, and of the whole output."""
    (_, _, D, BV), (b, h, _, j) = final.shape, final.index
    out, dtype = o[0, 0].tiles((C, BV)), q.dtype
    causal = tw.arange(C)[:, None] >= tw.arange(C)[None, :]
    state = tw.zeros((D, BV))
    for i in range(out.count[0]):
        query, key = q[b, h].tiles((C, D))[i, 0], k[b, h].tiles((C, D))[i, 0]
        decay, last = decays[b, h].tiles(C)[i], decays[b, h, min((i + 1) * C, decays.shape[2]) - 1]
        narrowed = state.astype(dtype)
        new = u[b, h].tiles((C, BV))[i, j] - w[b, h].tiles((C, D))[i, 0] @ narrowed
        scores = tw.where(causal, query @ key.T * tw.exp(decay[:, None] - decay[None, :]), 0)
        out[i, 0] = (query @ narrowed * tw.exp(decay)[:, None] + scores.astype(dtype) @ new.astype(dtype)) * scale
        state = state * tw.exp(last) + key.T @ (new * tw.exp(last - decay)[:, None]).astype(dtype)
    final.store(state)


@tw.kernel
def delta_decode(
    o: tw.Out, pool: tw.Atomic, slots: tw.In, q: tw.In, k: tw.In, v: tw.In, g: tw.In, beta: tw.In, D: tw.Const
):
    """One token. Each request's state is updated in place, at an index that is data, so the pool is `tw.Atomic`."""
    BV, (b, h, j) = o.shape[2], o.index
    states = pool[slots[b], h].tiles((D, BV))
    key = k[b, h].load(0, D).astype(tw.float32)[:, None]
    state = states.load((0, j)) * tw.exp(g[b, h])
    state += key * ((v[b, h].tiles(BV)[j] - (state * key).sum(axis=0)) * beta[b, h])[None, :]
    states.store((0, j), state)
    o.store((state * q[b, h].load(0, D)[:, None]).sum(axis=0))


def compose(earlier, later):
    """Each is the gain and the push of a map from x to gain * x + push."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@tw.kernel
def selective_scan(
    y: tw.Out, u: tw.In, delta: tw.In, A: tw.In, B: tw.In, C: tw.In, skips: tw.In, N: tw.Const = 16, BL: tw.Const = 128
):
    """Mamba-1. u and delta are (batch, channels, length), A is (channels, N), and B and C are (batch, N, length)."""
    BD, (b, d, _) = y.shape[1], y.index
    rates, skip, out = A.tiles((BD, N))[d, 0] * LOG2E, skips.tiles(BD)[d], y[0].tiles((BD, BL))
    state = tw.zeros((BD, N))
    for j in range(out.count[1]):
        x, step = u[b].tiles((BD, BL))[d, j].astype(tw.float32), delta[b].tiles((BD, BL))[d, j].astype(tw.float32)
        step = tw.log1p(tw.exp(step))
        gain = tw.exp2(rates[:, :, None] * step[:, None, :])
        push = (step * x)[:, None, :] * B[b].tiles((N, BL))[0, j][None]
        gain, push = tw.scan(compose, (gain, push), 2)
        states = gain * state[:, :, None] + push
        out[0, j] = (states * C[b].tiles((N, BL))[0, j][None]).sum(axis=1) + x * skip[:, None]
        state = states[:, :, BL - 1]


@tw.kernel
def causal_conv1d(y: tw.Out, x: tw.In, w: tw.In, bias: tw.In, TAPS: tw.Const = 4):
    """Depthwise, then SiLU. x is (batch, length, channels), and w is (channels, TAPS)."""
    (_, BL, BD), (b, t, d) = y.shape, y.offset
    acc = tw.zeros((BL, BD)) + bias.load(d, BD)
    for i in range(TAPS):
        acc += x[b].load((t + i - (TAPS - 1), d), (BL, BD)).astype(tw.float32) * w[:, i].load(d, BD)
    y.store(acc * tw.sigmoid(acc))
