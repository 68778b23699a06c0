"""Attention over a paged cache, with few queries and with its options, beside cuDNN on keys that lie together."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from harness import Figure, Run, device_seconds, rehearsed, require_close
from kernels_on_gpu import random
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilewright import ops

PAGE, HEADS, KV_HEADS, SIZE = 16, 32, 8, 128


def cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


def paged(k: torch.Tensor, v: torch.Tensor, page: int = PAGE) -> tuple[torch.Tensor, ...]:
    """The same keys and values in shuffled pages, with the pages' table and the lengths."""
    batch, _, length, _ = k.shape
    order = torch.randperm(batch * length // page, device="cuda")
    keys, values = (x.transpose(1, 2).reshape(-1, page, KV_HEADS, SIZE)[order] for x in (k, v))
    return keys, values, order.argsort().int().view(batch, -1), torch.full((batch,), length, device="cuda").int()


def in_turn(runs: list[Run]) -> Run:
    """Each call takes the next inputs, so that L2 holds none of them."""
    following = itertools.cycle(runs)
    return lambda: next(following)()


def beside_cudnn(
    name: str, ours: list[Run], theirs: list[Run], target: float | None, tolerance: float = 1e-2
) -> Figure:
    expected = theirs[0]().float()
    require_close(name, ours[0]().float().reshape(expected.shape), expected, tolerance)
    own, peer = device_seconds([in_turn(ours), in_turn(theirs)], rounds=5, calls=12, pause=0.5)
    return Figure(name, "us", own * 1e6, "cuDNN", peer * 1e6, target)


@rehearsed()
def few_queries() -> Iterator[Figure]:
    for batch, length, copies, target in ((64, 4096, 1, 0.95), (1, 32768, 3, 0.8)):
        q, shape = random(batch, HEADS, 1, SIZE), f"{batch} x {length}"
        keys = [[random(batch, KV_HEADS, length, SIZE) for _ in range(2)] for _ in range(copies)]
        caches, theirs = [paged(*pair) for pair in keys], [functools.partial(cudnn, q, *pair) for pair in keys]
        ours = [functools.partial(ops.paged_attention, q[:, :, 0], *cache) for cache in caches]
        yield beside_cudnn(f"paged_attention, {shape}", ours, theirs, target)
        caches = [(*(x.to(torch.float8_e4m3fn) for x in cache[:2]), *cache[2:]) for cache in caches]
        ours = [functools.partial(ops.paged_attention, q[:, :, 0], *cache) for cache in caches]
        yield beside_cudnn(f"paged_attention, {shape}, float8 cache", ours, theirs, None, 6e-2)
        ours = [functools.partial(ops.attention, q, *pair) for pair in keys]
        yield beside_cudnn(f"attention of one query, {shape}", ours, theirs, None)


@rehearsed()
def attention_options() -> Iterator[Figure]:
    """Four sequences of 4,096, which in the cache are causal."""
    q, k, v = (random(4, 4096, heads, SIZE).transpose(1, 2) for heads in (HEADS, KV_HEADS, KV_HEADS))
    causal, offsets = [functools.partial(cudnn, q, k, v, is_causal=True)], torch.arange(5, device="cuda") * 4096
    for page in (PAGE, 128):
        prefill = functools.partial(ops.paged_attention, q.transpose(1, 2).flatten(0, 1), *paged(k, v, page))

        def ours(prefill: Any = prefill) -> torch.Tensor:
            return prefill(offsets=offsets).view(4, 4096, HEADS, SIZE).transpose(1, 2)

        yield beside_cudnn(f"paged_attention, 4 x 4096 packed queries, pages of {page}", [ours], causal, None)
    for name, bias in (("a bias", random(4096, 4096)), ("a bool mask", random(4, 1, 4096, 4096) > 0)):
        runs = functools.partial(ops.attention, q, k, v, bias=bias), functools.partial(cudnn, q, k, v, attn_mask=bias)
        yield beside_cudnn(f"attention, 4 x 4096, {name}", [runs[0]], [runs[1]], None)


BENCHMARKS = [few_queries, attention_options]
