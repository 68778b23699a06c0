"""The kernels that the library lacks. Decoding reads each weight once, so all else is fused into that read."""

import tilewright as tw


@tw.kernel
def project_one(
    y: tw.Out, x: tw.In, w: tw.In, gain: tw.In, gate: tw.In, residual: tw.In, eps: float, BK: tw.Const
) -> None:
    """w @ x. A `gain` normalises x first, a `gate` multiplies by silu(gate @ x), and a `residual` is added last."""
    shape, length = (y.shape[0], BK), x.shape[0]
    total = gating = tw.zeros(shape, tw.float32)
    squares, added = tw.zeros(BK, tw.float32), 0 if residual is None else residual.load_like(y)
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
    y.store(result + added)


@tw.kernel
def project_few(y: tw.Out, x: tw.In, w: tw.In, gate: tw.In, residual: tw.In, BK: tw.Const) -> None:
    """x @ w.T. A `gate` multiplies by silu(x @ gate.T), and a `residual` is added last."""
    (tokens, outputs), (i, j) = y.shape, y.index
    parts = x.tiles((tokens, BK))
    result = level = tw.zeros(y.shape, tw.float32)
    for k in range(parts.count[1]):
        part = parts[i, k]
        result += part @ w.tiles((outputs, BK))[j, k].T
        if gate is not None:
            level += part @ gate.tiles((outputs, BK))[j, k].T
    if gate is not None:
        result *= level * tw.sigmoid(level)
    y.store(result if residual is None else result + residual.load_like(y))


@tw.kernel
def locate(
    slots: tw.Out, angles: tw.Out, sequences: tw.In, lengths: tw.In, pages: tw.In, table: tw.In, PAGE: tw.Const
) -> None:
    """Looks up a token's row of the cache, and its position's angles in the `table`."""
    token = slots.index[0]
    position = lengths[token] - 1
    slots.store(pages[sequences[token], position // PAGE] * PAGE + position % PAGE)
    angles.store(table[position].load((0, 0), angles.shape[1:]))


@tw.kernel
def place(qkv: tw.Out, cache: tw.Atomic, gains: tw.In, slots: tw.In, angles: tw.In, eps: float, HALF: tw.Const) -> None:
    """Rotates queries and keys, and files the keys and values in the cache.

    `qkv` is (tokens, heads, 2, HALF), with the heads of queries, keys and values in turn.
    """
    (token, head, _, _), shape = qkv.index, qkv.shape[2:]
    slot, filed = slots[token], head - (qkv.whole_shape[1] - cache.shape[1])
    x = qkv.load().reshape(shape).astype(tw.float32)
    cos, sin = (angles[token, i].load(0, HALF) for i in range(2))
    gain = None if gains is None else gains[0 if filed < 0 else 1].load((0, 0), shape)
    if filed < cache.shape[1] // 2:
        if gain is not None:
            x *= tw.rsqrt((x * x).sum() / (2 * HALF) + eps) * gain
        x = x * cos + tw.stack((-x[1], x[0])) * sin
    qkv.store(x)
    if filed >= 0:
        cache.store((slot, filed, tw.arange(2)[:, None] * HALF + tw.arange(HALF)), x.astype(cache.dtype))


@tw.kernel
def advance(tokens: tw.Out, lengths: tw.Out, chosen: tw.In) -> None:
    tokens.store(chosen.load_like(tokens))
    lengths.store(lengths.load() + 1)
