"""The products, beside the vendor's libraries and Triton."""

from typing import Any

import torch
from harness import Run
from torch.nn import functional

import tilewright as tw
from workloads.case import Case, blank, configured, random, workload
from workloads.products import kernels, triton_peers


def block_scaled(m: int, n: int = 4096, k: int = 7168) -> Case:
    a, b, c = random(m, k, dtype=torch.float8_e4m3fn), random(n, k, dtype=torch.float8_e4m3fn), blank(m, n)
    a_scales, b_scales = (torch.rand(k // 128, m) + 0.5).T, torch.rand(n // 128, k // 128) + 0.5

    def ours(bm: int, bn: int) -> Any:
        kernels.block_scaled(tw.partition(c, (bm, bn)), a, a_scales, b, b_scales)
        return c

    def triton(bm: int, bn: int, warps: int, stages: int) -> Any:
        kernel = triton_peers.block_scaled[(tw.cdiv(m, bm), n // bn)]
        kernel(c, a, a_scales, b, b_scales, m, n, k, bm, bn, num_warps=warps, num_stages=stages)
        return c

    def scaled_mm() -> Any:
        return torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=c.dtype)

    if m > 64:
        our_runs = configured(ours, (128, 128), (64, 128), (256, 128))
        triton_runs = configured(triton, (128, 128, 8, 4), (64, 128, 4, 4))
    else:
        our_runs = configured(ours, (64, 32), (64, 64), (64, 128))
        triton_runs = configured(triton, (64, 32, 4, 5))
    left = a.float() * a_scales.repeat_interleave(128, 1)
    right = b.float() * b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return Case(our_runs, {"_scaled_mm": [scaled_mm], "Triton": triton_runs}, expected=left @ right.T)


def _pytorch_int4(x: torch.Tensor, nibbles: torch.Tensor, scales: torch.Tensor) -> Run:
    """PyTorch's product for few rows, which takes the weights in a layout of its own."""
    by_column = nibbles.T.contiguous()
    packed = torch._convert_weight_to_int4pack((by_column[:, ::2] << 4 | by_column[:, 1::2]).to(torch.uint8), 8)
    scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], 2)
    return lambda: torch._weight_int4pack_mm(x, packed, 128, scales_and_zeros)


def w4a16(m: int, n: int = 14336, k: int = 4096) -> Case:
    """cuBLAS has the weights in bfloat16."""
    x, scales, c = random(m, k), random(k // 128, n, scale=0.02), blank(m, n)
    nibbles = torch.randint(16, (k, n), dtype=torch.int32)
    words = sum(nibbles[i::8] << 4 * i for i in range(8))
    dense = (nibbles - 8).to(x.dtype) * scales.repeat_interleave(128, 0)

    def ours(bm: int, bn: int, bk: int) -> Any:
        kernels.w4a16(tw.partition(c, (bm, bn)), x, words, scales, bk)
        return c

    def triton(bm: int, bn: int, bk: int, warps: int, stages: int) -> Any:
        kernel = triton_peers.w4a16[(tw.cdiv(m, bm), n // bn)]
        kernel(c, x, words, scales, m, n, k, bm, bn, bk, num_warps=warps, num_stages=stages)
        return c

    if m > 16:
        our_runs = configured(ours, (128, 128, 64), (256, 128, 64), (128, 256, 64))
        peers = {"Triton": configured(triton, (128, 128, 64, 8, 3))}
    else:
        our_runs = configured(ours, (16, 64, 128), (16, 128, 128), (16, 32, 128))
        peers = {"Triton": configured(triton, (16, 64, 128, 4, 4)), "PyTorch": [_pytorch_int4(x, nibbles, scales)]}
    return Case(our_runs, {"cuBLAS": [lambda: x @ dense], **peers}, expected=x.float() @ dense.float())


def split_k(m: int = 512, n: int = 512, k: int = 32768) -> Case:
    """Our time includes clearing the sums and narrowing them."""
    a, b, sums = random(m, k), random(k, n), blank(m, n, dtype=torch.float32)

    def ours(bm: int, bn: int, parts: int) -> Any:
        sums.zero_()
        kernels.split_k.using(grid=(tw.cdiv(m, bm), tw.cdiv(n, bn), parts))(sums, a, b, bm, bn)
        return sums.to(a.dtype)

    our_runs = configured(ours, (128, 128, 8), (128, 256, 16), (64, 128, 4))
    return Case(our_runs, {"cuBLAS": [lambda: a @ b]}, expected=a.float() @ b.float())


def stream_k(m: int = 1280, n: int = 1792, k: int = 16384, blocks: int = 132) -> Case:
    """Our time includes clearing the sums and narrowing them."""
    a, b, sums = random(m, k), random(k, n), blank(m, n, dtype=torch.float32)

    def ours(bm: int, bn: int) -> Any:
        sums.zero_()
        kernels.stream_k.using(grid=blocks)(sums, a, b, bm, bn)
        return sums.to(a.dtype)

    return Case(configured(ours, (128, 128), (128, 256)), {"cuBLAS": [lambda: a @ b]}, expected=a.float() @ b.float())


def _sorted_by_expert(rows_of_experts: list[torch.Tensor], bm: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows in blocks of `bm`, padded with one past the last, and each block's expert. The last block has none."""
    padding, ids, experts = sum(map(len, rows_of_experts)), [], []
    for expert, rows in enumerate(rows_of_experts):
        ids += rows.tolist() + [padding] * (-len(rows) % bm)
        experts += [expert] * tw.cdiv(len(rows), bm)
    return torch.tensor(ids + [padding] * bm, dtype=torch.int32), torch.tensor([*experts, -1], dtype=torch.int32)


def mixture_of_experts(tokens: int, bm: int, count: int = 64, topk: int = 8, n: int = 1536, k: int = 2048) -> Case:
    """Each token goes to `topk` of `count` experts, and has a row of the result for each."""
    x, w, c = random(tokens, k), random(count, n, k, scale=0.05), blank(tokens * topk, n)
    chosen, gates = torch.rand(tokens, count).topk(topk).indices.flatten(), torch.rand(len(c))
    rows_of_experts = [(chosen == expert).nonzero().flatten() for expert in range(count)]
    ids, experts = _sorted_by_expert(rows_of_experts, bm)

    def ours(bn: int, bk: int) -> Any:
        kernels.mixture_of_experts.using(grid=(len(experts), n // bn))(c, x, w, gates, ids, experts, topk, bm, bn, bk)
        return c

    def triton(bn: int, bk: int, warps: int, stages: int) -> Any:
        kernel = triton_peers.mixture_of_experts[(n // bn, len(experts))]
        kernel(c, x, w, gates, ids, experts, *c.shape, k, topk, bm, bn, bk, num_warps=warps, num_stages=stages)
        return c

    if bm > 16:
        our_runs = configured(ours, (128, 64), (256, 64), (128, 128))
        triton_runs = configured(triton, (256, 64, 8, 4), (128, 64, 8, 3))
    else:
        our_runs = configured(ours, (128, 64), (256, 64), (64, 128))
        triton_runs = configured(triton, (64, 128, 4, 4))
    expected = torch.empty(c.shape)
    for rows, weights in zip(rows_of_experts, w, strict=True):
        expected[rows] = x[rows // topk].float() @ weights.float().T * gates[rows, None]
    return Case(our_runs, {"Triton": triton_runs}, expected)


def conv2d(images: int = 16, side: int = 64, channels: int = 256) -> Case:
    x, w = random(images, side, side, channels), random(3, 3, channels, channels, scale=0.05)
    y = blank(*x.shape)
    their_x, their_w = x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)

    def ours(*piece: int) -> Any:
        kernels.conv2d(tw.partition(y, (1, *piece)), x, w)
        return y

    def cudnn() -> Any:
        torch.backends.cudnn.benchmark = True
        return functional.conv2d(their_x, their_w, padding=1).permute(0, 2, 3, 1)

    return Case(
        configured(ours, (8, 16, 256), (8, 16, 128), (2, 64, 128)),
        {"cuDNN": [cudnn]},
        expected=functional.conv2d(their_x.float(), their_w.float(), padding=1).permute(0, 2, 3, 1),
    )


BENCHMARKS = [
    workload("fp8_blockscaled_4096", block_scaled, 1.0, "_scaled_mm", m=4096),
    workload("fp8_blockscaled_64", block_scaled, m=64),
    workload("w4a16_m4096", w4a16, 0.85, "cuBLAS", m=4096),
    workload("w4a16_m16", w4a16, 2.0, "cuBLAS", m=16),
    workload("splitk", split_k),
    workload("streamk", stream_k),
    workload("moe_prefill", mixture_of_experts, 1.05, tokens=4096, bm=128),
    workload("moe_decode", mixture_of_experts, tokens=64, bm=16),
    workload("conv2d_3x3", conv2d),
]
