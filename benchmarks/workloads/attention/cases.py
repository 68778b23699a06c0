"""Attention beside cuDNN, FlashAttention-2 and Triton. The reference covers the last head, or the last two requests."""

import functools
import itertools
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tilewright as tw
from workloads.attention import kernels, triton_peers
from workloads.case import Case, blank, configured, random, workload

_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "Flash 2": SDPBackend.FLASH_ATTENTION}


def _exact(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cap: float | None = None, ahead: int = 0) -> torch.Tensor:
    """Query i sees the keys up to i + ahead."""
    s = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    if cap is not None:
        s = (s / cap).tanh() * cap
    return s.masked_fill(torch.ones(s.shape[-2:]).tril(ahead) == 0, -torch.inf).softmax(-1) @ v.float()


def _by_pytorch(peer: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(_BACKENDS[peer]):
        return scaled_dot_product_attention(q, k, v, is_causal=True)


def forward(
    size: int, value_size: int, cap: float | None = None, batch: int = 2, heads: int = 16, length: int = 4096
) -> Case:
    """The heads are interleaved, as a projection leaves them."""
    q, k, v = (random(batch, length, heads, each).transpose(1, 2) for each in (size, size, value_size))
    o, lse = blank(batch, length, heads, value_size).transpose(1, 2), blank(batch, heads, length, dtype=torch.float32)
    scale, padded, padded_values = size**-0.5, tw.next_power_of_2(size), tw.next_power_of_2(value_size)

    def ours(bm: int, bn: int) -> Any:
        outputs = tw.partition(o, (1, 1, bm, padded_values)), tw.partition(lse, (1, 1, bm))
        kernels.forward(*outputs, q, k, v, scale, cap, padded, bn)
        return o[:, -1]

    def triton(bm: int, bn: int, warps: int, stages: int) -> Any:
        kernel = triton_peers.capped[(tw.cdiv(length, bm), heads, batch)]
        scales = 2 * kernels.LOG2E * scale / cap, cap * kernels.LOG2E
        kernel(o, q, k, v, length, heads, *scales, bm, bn, num_warps=warps, num_stages=stages)
        return o[:, -1]

    def pytorch(peer: str) -> Any:
        return _by_pytorch(peer, q, k, v)[:, -1]

    if cap is not None:
        peers = {"Triton": configured(triton, (128, 128, 8, 3), (128, 64, 8, 3))}
    else:  # FlashAttention-2 takes only values of the keys' size
        peers = {peer: configured(pytorch, (peer,)) for peer in (_BACKENDS if size == value_size else ["cuDNN"])}
    expected = _exact(q[:, -1], k[:, -1], v[:, -1], cap)
    return Case(configured(ours, (128, 128), (128, 64), (64, 64)), peers, expected)


def backward(size: int, batch: int = 2, heads: int = 16, length: int = 4096) -> Case:
    """Our time includes clearing dq, the row sums of o * do, and narrowing dq."""
    shape, scale = (batch, heads, length, size), size**-0.5
    (q, k, v, do), (o, dk, dv) = (random(*shape) for _ in range(4)), (blank(*shape) for _ in range(3))
    dq, lse, delta = (blank(*each, dtype=torch.float32) for each in (shape, shape[:3], shape[:3]))
    kernels.forward(tw.partition(o, (1, 1, 128, size)), tw.partition(lse, (1, 1, 128)), q, k, v, scale, None, size)

    def ours(bn: int, bm: int, warps: int | None = None) -> Any:
        dq.zero_()
        kernels.row_dots(tw.partition(delta, (1, 1, 32)), o, do, size)
        outputs = tw.partition(dk, (1, 1, bn, size)), tw.partition(dv, (1, 1, bn, size)), dq
        kernels.backward.using(warps=warps)(*outputs, q, k, v, do, lse, delta, scale, bm)
        return dq.to(q.dtype)[:, -1], dk[:, -1], dv[:, -1]

    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    their_output = functools.cache(lambda peer: _by_pytorch(peer, *leaves))

    def pytorch(peer: str) -> Any:
        return tuple(grad[:, -1] for grad in torch.autograd.grad(their_output(peer), leaves, do, retain_graph=True))

    last_heads = [x[:, -1].float().requires_grad_() for x in (q, k, v)]
    return Case(
        configured(ours, (128, 64), (64, 64), (128, 32) if size > 64 else (128, 64, 8)),
        {peer: configured(pytorch, (peer,)) for peer in _BACKENDS},
        expected=torch.autograd.grad(_exact(*last_heads), last_heads, do[:, -1].float()),
    )


def packed(lengths: tuple[int, ...] = (4096, 1000, 2500, 596), heads: int = 32, size: int = 128) -> Case:
    q, k, v = (random(sum(lengths), heads, size) for _ in range(3))
    o, offsets = blank(*q.shape), torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)

    def ours(bm: int, bn: int) -> Any:
        kernels.packed(tw.partition(o, (bm, 1, size), splits=offsets), q, k, v, offsets, size**-0.5, bn)
        return o[:, -1]

    def flash() -> Any:
        sequences = offsets, offsets, max(lengths), max(lengths)
        return torch.ops.aten._flash_attention_forward(q, k, v, *sequences, 0.0, True, False)[0][:, -1]

    expected = torch.cat(list(map(_exact, *(x[:, -1].split(lengths) for x in (q, k, v)))))
    return Case(configured(ours, (128, 128), (128, 64)), {"Flash 2": [flash]}, expected)


def paged_prefill(
    page: int,
    counts: tuple[int, ...] = (2048, 1000, 500, 548),
    lengths: tuple[int, ...] = (4096, 3000, 4000, 548),
    heads: int = 32,
    groups: int = 8,
) -> Case:
    """The queries are the last `counts` tokens of sequences of these `lengths`."""
    batch, table_width, size = len(counts), tw.cdiv(max(lengths), page), 128
    table = torch.randperm(batch * table_width).int().view(batch, table_width)
    keys, values = (random(table.numel(), page, groups, size) for _ in range(2))
    q, o = random(sum(counts), heads, size), blank(sum(counts), heads, size)
    offsets = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
    inputs = q, keys, values, table, offsets, torch.tensor(lengths, dtype=torch.int32)

    def ours(bm: int, bn: int) -> Any:
        kernels.paged_prefill(tw.partition(o, (bm, 1, size), splits=offsets), *inputs, size**-0.5, page, bn)
        return o[:, -1]

    def triton(bm: int, bn: int, warps: int, stages: int) -> Any:
        kernel = triton_peers.paged_prefill[(tw.cdiv(max(counts), bm), heads, batch)]
        scale = size**-0.5 * kernels.LOG2E
        kernel(o, *inputs, table_width, scale, heads, groups, page, bm, bn, num_warps=warps, num_stages=stages)
        return o[:, -1]

    def exact(queries: torch.Tensor, pages: torch.Tensor, length: int) -> torch.Tensor:
        k, v = (cache[pages, :, -1].reshape(-1, size)[:length] for cache in (keys, values))
        return _exact(queries, k, v, ahead=length - len(queries))

    return Case(
        configured(ours, (128, 128), (64, 64)),
        {"Triton": configured(triton, (128, 64, 8, 3), (128, 128, 8, 2))},
        expected=torch.cat(list(map(exact, q[:, -1].split(counts), table.long(), lengths))),
    )


def latent_decode(heads: int, batch: int, length: int = 4091) -> Case:
    table_width, scale = tw.cdiv(length, 64), 576**-0.5
    q, cache, o = random(batch, heads, 576), random(batch * table_width, 64, 576), blank(batch, heads, 512)
    table = torch.randperm(len(cache)).int().view(batch, table_width)
    inputs = q, cache, table, torch.full((batch,), length, dtype=torch.int32)

    def ours(bh: int, bn: int, warps: int | None = None) -> Any:
        kernels.latent_decode.using(warps=warps)(tw.partition(o, (1, bh, 512)), *inputs, scale, bn)
        return o[-2:]

    def triton(bh: int, bn: int, warps: int, stages: int) -> Any:
        kernel = triton_peers.latent_decode[(heads // bh, batch)]
        kernel(o, *inputs, table_width, heads, scale * kernels.LOG2E, bh, bn, num_warps=warps, num_stages=stages)
        return o[-2:]

    if heads > 16:
        our_runs = configured(ours, (64, 64), (64, 32), (32, 64))
        triton_runs = configured(triton, (64, 64, 8, 2), (64, 32, 8, 3))
    else:
        our_runs = configured(ours, (16, 64), (16, 32), (16, 64, 4))
        triton_runs = configured(triton, (16, 64, 4, 3), (16, 64, 8, 2))
    tokens = cache[table[-2:].long()].view(2, -1, 576)[:, :length]
    return Case(our_runs, {"Triton": triton_runs}, expected=_exact(q[-2:], tokens, tokens[..., :512], ahead=length))


def write_cache(dtype: torch.dtype, tokens: int = 32768, heads: int = 8, size: int = 128) -> Case:
    """The keys and values are slices of one projection, and fill half of a cache with pages of 16."""
    _, k, v = random(tokens, 6 * heads, size).split([4 * heads, heads, heads], 1)
    pages = 2 * tw.cdiv(tokens, 16)
    keys, values = (blank(pages, 16, heads, size, dtype=dtype) for _ in range(2))
    slots = torch.randperm(pages * 16)[:tokens]
    slots[0] = -1

    def ours(warps: int | None) -> Any:
        kernels.write_cache.using(grid=tokens, warps=warps)(keys, values, k, v, slots, heads, size)
        return keys, values

    def triton() -> Any:
        triton_peers.write_cache[(tokens,)](keys, values, k, v, slots, k.stride(0), heads * size)
        return keys, values

    expected = torch.zeros(2, *keys.shape)
    expected.view(2, -1, heads, size)[:, slots[1:]] = torch.stack([k, v])[:, 1:].to(dtype).float()
    return Case(
        configured(ours, (None,), (2,)),
        {"Triton": [triton]},
        expected=tuple(expected),
        reset=lambda: (keys.zero_(), values.zero_()),
    )


BENCHMARKS = [
    workload("attn_d96", forward, size=96, value_size=96),
    workload("attn_d128_bshd", forward, size=128, value_size=128),
    workload("attn_d128_softcap", forward, size=128, value_size=128, cap=30.0),
    workload("attn_d192_128", forward, size=192, value_size=128),
    workload("attn_d256", forward, size=256, value_size=256),
    workload("attn_bwd_atomic_d64", backward, size=64),
    workload("attn_bwd_atomic_d128", backward, 0.95, "cuDNN", size=128),
    workload("varlen_attn", packed, 1.6),
    *(workload(f"paged_prefill_page{page}", paged_prefill, 1.25, page=page) for page in (16, 128)),
    workload("mla_decode_h16", latent_decode, heads=16, batch=128),
    workload("mla_decode_h128", latent_decode, heads=128, batch=64),
    workload("kv_write_bf16", write_cache, dtype=torch.bfloat16),
    workload("kv_write_fp8", write_cache, dtype=torch.float8_e4m3fn),
]
