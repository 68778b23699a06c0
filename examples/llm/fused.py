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
def place(
    qkv: tw.Out, cache: tw.Atomic, gains: tw.In, angles: tw.In, length: tw.In, eps: float, HALF: tw.Const
) -> None:
    """Rotates the queries and keys of a sequence's last tokens, and files the keys and values in the cache.

    `qkv` is (tokens, heads, 2, HALF), with the heads of queries, keys and values in turn.
    """
    (token, head, _, _), (tokens, heads, _, _), shape = qkv.index, tw.grid_shape(), qkv.shape[2:]
    position, filed = length[0] - tokens + token, head - (heads - cache.shape[1])
    x = qkv.load().reshape(shape).astype(tw.float32)
    if filed < cache.shape[1] // 2:
        if gains is not None:
            x *= tw.rsqrt((x * x).sum() / (2 * HALF) + eps) * gains[0 if filed < 0 else 1].load((0, 0), shape)
        cos, sin = (angles[position, i].load(0, shape[1]) for i in range(2))
        x = x * cos + tw.stack((-x[1], x[0])) * sin
    qkv.store(x)
    if filed >= 0:
        cache.store((position, filed, tw.arange(2)[:, None] * HALF + tw.arange(HALF)), x.astype(cache.dtype))


@tw.kernel
def advance(token: tw.Out, length: tw.Out, chosen: tw.In) -> None:
    token[0] = chosen[0]
    length[0] = length[0] + 1
