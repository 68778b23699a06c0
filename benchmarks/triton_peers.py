"""The Triton kernels that ours are compared with."""

import triton
import triton.language as tl


@triton.jit
def add(z, x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(z + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def softmax(y, x, width, BLOCK: tl.constexpr):
    start, i = tl.program_id(0).to(tl.int64) * width, tl.arange(0, BLOCK)
    row = tl.load(x + start + i, i < width, other=-float("inf")).to(tl.float32)
    e = tl.exp(row - tl.max(row))
    tl.store(y + start + i, e / tl.sum(e), i < width)


@triton.jit
def matmul(c, a, b, n, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Square matrices, whose side is a multiple of the tile's."""
    rows, cols = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, n, BK):
        k = start + tl.arange(0, BK)
        acc = tl.dot(tl.load(a + rows * n + k[None, :]), tl.load(b + k[:, None] * n + cols), acc)
    tl.store(c + rows * n + cols, acc)


@triton.jit
def attention(o, q, k, v, scale, length, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    """Contiguous heads, one for each index of the grid's second axis, whose length is a multiple of the tiles'."""
    across = tl.program_id(1) * length * D + tl.arange(0, D)[None, :]
    own = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None] * D + across
    query = tl.load(q + own)
    top = tl.full((BM,), -float("inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, D), tl.float32)
    for start in range(0, length, BN):
        seen = (start + tl.arange(0, BN))[:, None] * D + across
        s = tl.dot(query, tl.trans(tl.load(k + seen))) * scale
        high = tl.maximum(top, tl.max(s, 1))
        p = tl.exp(s - high[:, None])
        fade = tl.exp(top - high)
        total = total * fade + tl.sum(p, 1)
        acc = tl.dot(p.to(tl.bfloat16), tl.load(v + seen), acc * fade[:, None])
        top = high
    tl.store(o + own, (acc / total[:, None]).to(tl.bfloat16))


@triton.jit
def fused_product(
    c,
    a,
    b,
    other,
    M,
    N,
    K,
    KIND: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    FLATTEN: tl.constexpr,
):
    """A persistent product on TMA descriptors. `other` is the bias, the second weights, or the scales."""
    rows, columns = tl.cdiv(M, BM), tl.cdiv(N, BN)
    for tile in tl.range(tl.program_id(0), rows * columns, tl.num_programs(0), flatten=FLATTEN):
        top = tile // (16 * columns) * 16
        height, within = min(rows - top, 16), tile % (16 * columns)
        m, n = (top + within % height) * BM, within // height * BN
        acc, up, turned = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32), tl.zeros((BN, BM), tl.float32)
        if KIND != "swiglu":
            vector = tl.load(other + n + tl.arange(0, BN))
        for k in range(0, K, BK):
            left = a.load([m, k])
            if KIND == "int8":
                acc = tl.dot(left, (b.load([n, k]).to(tl.bfloat16) * vector[:, None]).T, acc)
            elif KIND == "int8 from registers":
                turned = tl.dot(b.load([n, k]).to(tl.bfloat16) * vector[:, None], left.T, turned)
            else:
                acc = tl.dot(left, b.load([k, n]), acc)
            if KIND == "swiglu":
                up = tl.dot(left, other.load([k, n]), up)
        if KIND == "gelu":
            acc += vector[None, :]
            acc *= 0.5 + 0.5 * tl.erf(acc * 0.7071067811865476)
        elif KIND == "swiglu":
            acc *= tl.sigmoid(acc) * up
        elif KIND == "int8 from registers":
            acc = turned.T
        first, second = acc.to(tl.bfloat16).reshape(BM, 2, BN // 2).permute(0, 2, 1).split()  # halves spare a stage
        c.store([m, n], first)
        c.store([m, n + BN // 2], second)
