"""The same algorithms in Triton, with loads through pointers. N and K are multiples of the tile's."""

import triton
import triton.language as tl


@triton.jit
def block_scaled(c, a, a_scales, b, b_scales, M, N, K, BM: tl.constexpr, BN: tl.constexpr):
    """The scales of `a` are column-major."""
    i, j = tl.program_id(0), tl.program_id(1)
    rows, cols, depth = (i * BM + tl.arange(0, BM)) % M, j * BN + tl.arange(0, BN), tl.arange(0, 128)
    left, right = a + rows[:, None] * K + depth[None, :], b + cols[None, :] * K + depth[:, None]
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(K // 128):
        scale = tl.load(a_scales + k * M + rows) * tl.load(b_scales + j * BN // 128 * (K // 128) + k)
        acc += tl.dot(tl.load(left + k * 128), tl.load(right + k * 128)) * scale[:, None]
    tl.store(c + rows[:, None] * N + cols[None, :], acc)


@triton.jit
def w4a16(c, x, w, w_scales, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, cols = (tl.program_id(0) * BM + tl.arange(0, BM)) % M, tl.program_id(1) * BN + tl.arange(0, BN)
    depth = tl.arange(0, BK)
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(K // BK):
        left = tl.load(x + rows[:, None] * K + k * BK + depth[None, :])
        words = tl.load(w + (k * (BK // 8) + tl.arange(0, BK // 8))[:, None] * N + cols[None, :])
        nibbles = tl.reshape((words[:, None, :] >> (tl.arange(0, 8) * 4)[None, :, None]) & 15, (BK, BN))
        acc = tl.dot(left, (nibbles - 8).to(left.dtype) * tl.load(w_scales + k * BK // 128 * N + cols)[None, :], acc)
    tl.store(c + rows[:, None] * N + cols[None, :], acc)


@triton.jit
def mixture_of_experts(
    c,
    x,
    w,
    gates,
    sorted_ids,
    experts,
    M,
    N,
    K,
    TOPK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """vLLM's scheme."""
    j, i = tl.program_id(0), tl.program_id(1)
    expert = tl.load(experts + i).to(tl.int64)
    if expert < 0:
        return
    ids, cols, depth = tl.load(sorted_ids + i * BM + tl.arange(0, BM)), j * BN + tl.arange(0, BN), tl.arange(0, BK)
    left = x + (ids // TOPK)[:, None] * K + depth[None, :]
    right = w + expert * N * K + cols[None, :] * K + depth[:, None]
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(K // BK):
        acc = tl.dot(tl.load(left + k * BK, ids[:, None] < M, 0.0), tl.load(right + k * BK), acc)
    tl.store(c + ids[:, None] * N + cols[None, :], acc * tl.load(gates + ids, ids < M, 0.0)[:, None], ids[:, None] < M)
