"""Outputs with `rows`, beside the same kernels on a `tw.Atomic`, and the check of their indices beside PyTorch's."""

from collections.abc import Iterator
from typing import Any

import torch
from harness import Figure, device_seconds, rehearsed
from workloads.attention import kernels as attention
from workloads.case import Case, blank, check, configured, random
from workloads.recurrences import kernels as recurrences
from workloads.recurrences.cases import delta_inputs, delta_step

import tilewright as tw

_ATOMIC = "tw.Atomic"


@tw.kernel
def write_cache(keys: tw.Out, values: tw.Out, k: tw.In, v: tw.In):
    keys.store(k.load_like(keys))
    values.store(v.load_like(values))


@tw.kernel
def delta_decode(o: tw.Out, pool: tw.Out, q: tw.In, k: tw.In, v: tw.In, g: tw.In, beta: tw.In):
    (_, _, D, BV), (b, h, j) = pool.shape, o.index
    key = k[b, h].load(0, D).astype(tw.float32)[:, None]
    state = pool[0, 0].load() * tw.exp(g[b, h])
    state += key * ((v[b, h].tiles(BV)[j] - (state * key).sum(axis=0)) * beta[b, h])[None, :]
    pool[0, 0].store(state)
    o.store((state * q[b, h].load(0, D)[:, None]).sum(axis=0))


@tw.kernel
def scatter(y: tw.Out, x: tw.In):
    y.store(x.load_like(y))


def cache_case(tokens: int = 32768, heads: int = 8, size: int = 128) -> Case:
    """The keys and values are slices of one projection, and fill half of a cache with pages of 16."""
    _, k, v = random(tokens, 6 * heads, size).split([4 * heads, heads, heads], 1)
    rows = 32 * tw.cdiv(tokens, 16)
    caches = tuple(blank(rows, heads, size) for _ in range(2))
    paged = [cache.view(-1, 16, heads, size) for cache in caches]
    slots = torch.randperm(rows)[:tokens]
    slots[0] = -1
    checked = tw.distinct(slots, rows)

    def ours(count: int, warps: int | None) -> Any:
        write_cache.using(warps=warps)(*(tw.partition(x, (count, heads, size), rows=checked) for x in caches), k, v)
        return caches

    def atomic(warps: int | None) -> Any:
        attention.write_cache.using(grid=tokens, warps=warps)(*paged, k, v, slots, heads, size)
        return caches

    expected = tuple(torch.zeros_like(caches[0]).index_copy(0, slots[1:], x[1:]) for x in (k, v))
    own, peer = configured(ours, (1, None), (1, 2), (2, None)), configured(atomic, (None,), (2,))
    return Case(own, {_ATOMIC: peer}, expected, reset=lambda: [cache.zero_() for cache in caches])


def state_case(batch: int = 128, heads: int = 32, size: int = 128) -> Case:
    token, slots = delta_inputs(batch, heads, size, most_decay=1), torch.randperm(batch + 3)[:batch]
    before = random(batch + 3, heads, size, size, dtype=torch.float32)
    pool, o = torch.empty_like(before), blank(batch, heads, size)
    checked = tw.distinct(slots, len(pool))

    def ours(bv: int) -> Any:
        delta_decode(tw.partition(o, (1, 1, bv)), tw.partition(pool, (1, 1, size, bv), rows=checked), *token)
        return pool, o

    def atomic(bv: int) -> Any:
        recurrences.delta_decode(tw.partition(o, (1, 1, bv)), pool, slots, *token, size)
        return pool, o

    states, outputs = delta_step(before[slots], *token)
    own, peer = (configured(run, (32,), (64,), (16,)) for run in (ours, atomic))
    return Case(own, {_ATOMIC: peer}, (before.index_copy(0, slots, states), outputs), reset=lambda: pool.copy_(before))


@rehearsed()
def chosen_rows() -> Iterator[Figure]:
    """Each side's best configuration counts."""
    for name, build in (
        ("kv_write_bf16, with rows=", cache_case),
        ("gdn_decode_indexed_state, with rows=", state_case),
    ):
        torch.manual_seed(0)
        with torch.device("cuda"):
            case = build()
        check(name, case)
        case.reset()
        seconds, count = device_seconds([*case.ours, *case.peers[_ATOMIC]]), len(case.ours)
        yield Figure(name, "us", min(seconds[:count]) * 1e6, _ATOMIC, min(seconds[count:]) * 1e6, 1.0)


def check_distinct(indices: torch.Tensor, limit: int) -> None:
    """The indices must place each element, and be refused once one of them repeats."""
    x = torch.arange(1, len(indices) + 1, dtype=torch.int32, device=indices.device)
    y, repeated = x.new_zeros(limit), indices.clone()
    scatter(tw.partition(y, 1024, rows=tw.distinct(indices, limit)), x)
    tw.synchronize()
    if not torch.equal(y, x.new_zeros(limit).index_copy(0, indices.long(), x)):
        raise SystemExit("a scatter through tw.distinct is wrong")
    repeated[-1] = indices[0]
    try:
        tw.distinct(repeated, limit)
        tw.synchronize()
    except tw.OwnershipError:
        return
    raise SystemExit("tw.distinct missed a repeat")


def _distinct_figure(
    name: str, count: int, limit: int, target: float | None, dtype: torch.dtype = torch.int64
) -> Figure:
    indices = torch.randperm(limit, device="cuda")[:count].to(dtype, copy=True)
    check_distinct(indices, limit)
    ours, peer = device_seconds([lambda: tw.distinct(indices, limit), lambda: torch.unique(indices)], rounds=5)
    tw.synchronize()
    return Figure(name, "us", ours * 1e6, "unique", peer * 1e6, target)


@rehearsed()
def distinct() -> Iterator[Figure]:
    """`torch.unique` waits for the GPU, to learn its result's size, and that is part of its time."""
    yield _distinct_figure("tw.distinct, 2^24 int64 indices below 2^25", 1 << 24, 1 << 25, 3.0)
    yield _distinct_figure("tw.distinct, the same in int32", 1 << 24, 1 << 25, None, torch.int32)
    yield _distinct_figure("tw.distinct, 2^18 indices below 2^25", 1 << 18, 1 << 25, None)
    yield _distinct_figure("tw.distinct, 4096 indices below 2^20", 4096, 1 << 20, None)


BENCHMARKS = [chosen_rows, distinct]
