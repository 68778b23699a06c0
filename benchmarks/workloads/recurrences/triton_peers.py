"""The same algorithms in Triton, on contiguous tensors. The delta rule has whole chunks of 64."""

import triton
import triton.language as tl


@triton.jit
def delta_prepare(w, u, decays, k, v, g, beta, D: tl.constexpr, BY_ROWS: tl.constexpr):
    tokens = tl.program_id(0) * 64 + tl.arange(0, 64)
    at = tokens[:, None] * D + tl.arange(0, D)[None, :]
    rows, cols = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    key, decay, rate = tl.load(k + at), tl.cumsum(tl.load(g + tokens), 0), tl.load(beta + tokens)
    lower = -tl.where(
        rows > cols, tl.dot(key, tl.trans(key)) * rate[:, None] * tl.exp(decay[:, None] - decay[None, :]), 0.0
    )
    if BY_ROWS:
        for t in range(1, 64):
            row = tl.sum(tl.where(rows == t, lower, 0.0), 0)
            lower = tl.where(rows == t, (row + tl.sum(row[:, None] * lower, 0))[None, :], lower)
        inverse = lower + tl.where(rows == cols, 1.0, 0.0)
    else:
        inverse = lower + tl.where(rows == cols, 1.0, 0.0)
        for _ in range(5):
            lower = tl.dot(lower, lower)
            inverse = tl.dot(inverse, lower, inverse)
    tl.store(u + at, tl.dot(inverse.to(key.dtype), (tl.load(v + at) * rate[:, None]).to(key.dtype)))
    tl.store(w + at, tl.dot(inverse.to(key.dtype), (key * (rate * tl.exp(decay))[:, None]).to(key.dtype)))
    tl.store(decays + tokens, decay)


@triton.jit
def delta_scan(o, final, q, k, w, u, decays, length, scale, D: tl.constexpr, BV: tl.constexpr):
    head, across = tl.program_id(1), tl.arange(0, D)
    cols, rows = tl.program_id(0) * BV + tl.arange(0, BV), tl.arange(0, 64)
    state = tl.zeros((D, BV), tl.float32)
    for start in range(0, length, 64):
        tokens = head * length + start + rows
        whole, own = tokens[:, None] * D + across[None, :], tokens[:, None] * D + cols[None, :]
        query, key = tl.load(q + whole), tl.load(k + whole)
        decay, last = tl.load(decays + tokens), tl.load(decays + head * length + start + 63)
        narrowed = state.to(query.dtype)
        new = tl.load(u + own) - tl.dot(tl.load(w + whole), narrowed)
        causal = rows[:, None] >= rows[None, :]
        scores = tl.where(causal, tl.dot(query, tl.trans(key)) * tl.exp(decay[:, None] - decay[None, :]), 0.0)
        out = tl.dot(query, narrowed) * tl.exp(decay)[:, None] + tl.dot(scores.to(query.dtype), new.to(query.dtype))
        tl.store(o + own, out * scale)
        state = state * tl.exp(last) + tl.dot(tl.trans(key), (new * tl.exp(last - decay)[:, None]).to(query.dtype))
    tl.store(final + (head * D + across[:, None]) * D + cols[None, :], state)


@triton.jit
def compose(earlier_gain, earlier_push, gain, push):
    return earlier_gain * gain, earlier_push * gain + push


@triton.jit
def selective_scan(y, u, delta, A, B, C, skips, channels, length, BD: tl.constexpr, BL: tl.constexpr):
    """The state has 16 elements for each channel."""
    d, b, n, within = tl.program_id(0) * BD + tl.arange(0, BD), tl.program_id(1), tl.arange(0, 16), tl.arange(0, BL)
    rates, skip = tl.load(A + d[:, None] * 16 + n[None, :]) * 1.4426950408889634, tl.load(skips + d)
    state = tl.zeros((BD, 16), tl.float32)
    for start in range(0, length, BL):
        t = (start + within)[None, :]
        own, shared = (b * channels + d[:, None]) * length + t, (b * 16 + n[:, None]) * length + t
        x = tl.load(u + own, t < length, 0.0).to(tl.float32)
        step = tl.log(1 + tl.exp(tl.load(delta + own, t < length, 0.0).to(tl.float32)))
        gain = tl.exp2(rates[:, :, None] * step[:, None, :])
        push = (step * x)[:, None, :] * tl.load(B + shared, t < length, 0.0)[None, :, :]
        gain, push = tl.associative_scan((gain, push), 2, compose)
        states = gain * state[:, :, None] + push
        out = tl.sum(states * tl.load(C + shared, t < length, 0.0)[None, :, :], 1) + x * skip[:, None]
        tl.store(y + own, out, t < length)
        state = tl.sum(tl.where(within[None, None, :] == BL - 1, states, 0.0), 2)


@triton.jit
def causal_conv1d(y, x, w, bias, length, channels, BL: tl.constexpr, BD: tl.constexpr):
    """Four taps."""
    d, t = (tl.program_id(0) * BD + tl.arange(0, BD))[None, :], (tl.program_id(1) * BL + tl.arange(0, BL))[:, None]
    at = (tl.program_id(2) * length + t) * channels + d
    acc = tl.zeros((BL, BD), tl.float32) + tl.load(bias + d, d < channels)
    for i in tl.static_range(4):
        shifted = tl.load(x + at + (i - 3) * channels, (t + i >= 3) & (t < length) & (d < channels), 0.0)
        acc += shifted.to(tl.float32) * tl.load(w + d * 4 + i, d < channels)
    tl.store(y + at, acc * tl.sigmoid(acc), (t < length) & (d < channels))
