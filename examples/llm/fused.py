"""The kernels that the library lacks. Decoding reads each weight once, so all else is fused into that read."""

import tilewright as tw


@tw.kernel
def project(y: tw.Out, x: tw.In, w: tw.In, gain: tw.In, gate: tw.In, residual: tw.In, eps: float, BK: tw.Const) -> None:
    """w @ x. A `gain` normalises x first, a `gate` multiplies by silu(gate @ x), and a `residual` is added last."""
    shape, length = (y.shape[0], BK), x.shape[0]
    total = gating = tw.zeros(shape, tw.float32)
    squares = tw.zeros(BK, tw.float32)
    for start in range(0, length, BK):
        part = x.load(start, BK).astype(tw.float32)
        if gain is not None:
            squares, part = squares + part * part, part * gain.load(start, BK)
        total += w.load((y.offset[0], start), shape) * part
        if gate is not None:
            gating += gate.load((y.offset[0], start), shape) * part
    scale = 1 if gain is None else tw.rsqrt(squares.sum() / length + eps)
    result = total.sum(axis=1) * scale
    if gate is not None:
        level = gating.sum(axis=1) * scale
        result *= level * tw.sigmoid(level)
    y.store(result if residual is None else result + residual.load_like(y))


@tw.kernel
def place(q: tw.Out, cache: tw.Atomic, qkv: tw.In, gains: tw.In, angles: tw.In, length: tw.In, eps: float) -> None:
    """Rotates the queries and keys of a sequence's last tokens, and files the keys and values in the cache.

    `qkv` is (tokens, heads, 2, size / 2), with the queries' heads first. `q` gets them all, but only those are used.
    """
    (token, head, _, _), half = q.index, q.shape[3]
    position, filed = length[0] - qkv.shape[0] + token, head - (qkv.shape[1] - cache.shape[1])
    x, partner = (t.load((0, 0), (2, half)).astype(tw.float32) for t in (qkv[token, head], qkv[token, head, ::-1]))
    if filed < cache.shape[1] // 2:
        if gains is not None:
            scale, gain = tw.rsqrt((x * x).sum() / (2 * qkv.shape[3]) + eps), gains[0 if filed < 0 else 1]
            x, partner = x * scale * gain.load((0, 0), (2, half)), partner * scale * gain[::-1].load((0, 0), (2, half))
        cos, sin = (angles[position, i].load(0, half) for i in range(2))
        x = x * cos + partner * sin * (2 * tw.arange(2)[:, None] - 1)
    q.store(x)
    if filed >= 0:
        across = tw.arange(half)
        where = position, filed, tw.arange(2)[:, None] * qkv.shape[3] + across
        cache.store(where, x.astype(cache.dtype), mask=across < qkv.shape[3])


@tw.kernel
def advance(token: tw.Out, length: tw.Out, chosen: tw.In) -> None:
    token[0] = chosen[0]
    length[0] = length[0] + 1
