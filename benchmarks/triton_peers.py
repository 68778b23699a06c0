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
