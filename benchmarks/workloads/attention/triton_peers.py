"""The same algorithms in Triton, with loads through pointers. The longest rows of blocks go first."""

import triton
import triton.language as tl


@triton.jit
def softmax_start(ROWS: tl.constexpr, D: tl.constexpr):
    return tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, D), tl.float32)


@triton.jit
def softmax_step(s, value, top, total, acc):
    high = tl.maximum(top, tl.max(s, 1))
    p, fade = tl.exp2(s - high[:, None]), tl.exp2(top - high)
    return high, total * fade + tl.sum(p, 1), tl.dot(p.to(value.dtype), value, acc * fade[:, None])


@triton.jit
def capped(o, q, k, v, length, heads, inner_scale, outer_scale, BM: tl.constexpr, BN: tl.constexpr):
    """Contiguous (batch, length, heads, 128). The cap's tanh is made from exp2."""
    i, base = tl.num_programs(0) - 1 - tl.program_id(0), (tl.program_id(2) * length * heads + tl.program_id(1)) * 128
    rows, across = i * BM + tl.arange(0, BM), tl.arange(0, 128)
    query = tl.load(q + base + rows[:, None] * heads * 128 + across[None, :], rows[:, None] < length, 0.0)
    top, total, acc = softmax_start(BM, 128)
    for start in range(0, min(length, (i + 1) * BM), BN):
        cols = start + tl.arange(0, BN)
        at = base + cols[:, None] * heads * 128 + across[None, :]
        s = tl.dot(query, tl.trans(tl.load(k + at, cols[:, None] < length, 0.0))) * inner_scale
        s = (1 - 2 / (tl.exp2(s) + 1)) * outer_scale
        s = tl.where(cols[None, :] <= rows[:, None], s, float("-inf"))
        top, total, acc = softmax_step(s, tl.load(v + at, cols[:, None] < length, 0.0), top, total, acc)
    tl.store(o + base + rows[:, None] * heads * 128 + across[None, :], acc / total[:, None], rows[:, None] < length)


@triton.jit
def paged_prefill(
    o,
    q,
    keys,
    values,
    table,
    offsets,
    lengths,
    table_width,
    scale,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    PAGE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Heads of size 128."""
    i, h, b = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, length = tl.load(offsets + b), tl.load(lengths + b)
    count = tl.load(offsets + b + 1) - first
    if i * BM >= count:
        return
    rows, across = i * BM + tl.arange(0, BM), tl.arange(0, 128)
    own = ((first + rows)[:, None] * HEADS + h) * 128 + across[None, :]
    query = tl.load(q + own, rows[:, None] < count, 0.0)
    top, total, acc = softmax_start(BM, 128)
    for start in range(0, min(length, length - count + (i + 1) * BM), BN):
        cols = start + tl.arange(0, BN)
        pages = tl.load(table + b * table_width + cols // PAGE, cols < length, 0)
        at = ((pages * PAGE + cols % PAGE)[:, None] * GROUPS + h // (HEADS // GROUPS)) * 128 + across[None, :]
        s = tl.dot(query, tl.trans(tl.load(keys + at))) * scale
        s = tl.where(cols[None, :] <= (length - count + rows)[:, None], s, float("-inf"))
        top, total, acc = softmax_step(s, tl.load(values + at), top, total, acc)
    tl.store(o + own, acc / total[:, None], rows[:, None] < count)


@triton.jit
def latent_decode(o, q, cache, table, lengths, table_width, heads, scale, BH: tl.constexpr, BN: tl.constexpr):
    b = tl.program_id(1)
    rows, first, rest = b * heads + tl.program_id(0) * BH + tl.arange(0, BH), tl.arange(0, 512), 512 + tl.arange(0, 64)
    query, rotary = tl.load(q + rows[:, None] * 576 + first[None, :]), tl.load(q + rows[:, None] * 576 + rest[None, :])
    length = tl.load(lengths + b)
    top, total, acc = softmax_start(BH, 512)
    for start in range(0, length, BN):
        cols = start + tl.arange(0, BN)
        tokens = cache + (tl.load(table + b * table_width + start // 64) * 64 + cols % 64)[:, None] * 576
        latent = tl.load(tokens + first[None, :])
        s = tl.dot(rotary, tl.trans(tl.load(tokens + rest[None, :])), tl.dot(query, tl.trans(latent))) * scale
        top, total, acc = softmax_step(tl.where(cols[None, :] < length, s, float("-inf")), latent, top, total, acc)
    tl.store(o + rows[:, None] * 512 + first[None, :], acc / total[:, None])


@triton.jit
def write_cache(keys, values, k, v, slots, stride, N: tl.constexpr):
    token, across = tl.program_id(0), tl.arange(0, N)
    slot = tl.load(slots + token)
    if slot >= 0:
        key, value = tl.load(k + token * stride + across), tl.load(v + token * stride + across)
        tl.store(keys + slot * N + across, key.to(keys.dtype.element_ty))
        tl.store(values + slot * N + across, value.to(values.dtype.element_ty))
