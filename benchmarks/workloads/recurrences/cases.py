"""The recurrences, beside Triton or a copy. A reference that takes a token at a time covers the first few hundred."""

from typing import Any

import torch
from torch.nn import functional

import tilewright as tw
from workloads.case import Case, blank, configured, random, workload
from workloads.recurrences import kernels, triton_peers

_CHUNK = 64
_STATE_SIZE = 16
_TAPS = 4


def delta_inputs(*shape: int, most_decay: float = 0.1) -> tuple[torch.Tensor, ...]:
    """q, k, v, g and beta"""
    q, k, v = random(*shape), random(*shape, scale=shape[-1] ** -0.5), random(*shape)
    return q, k, v, -torch.rand(shape[:-1]) * most_decay, torch.rand(shape[:-1])


def delta_step(state: torch.Tensor, *token: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The next state, and the token's output."""
    q, k, v, g, beta = (x.float() for x in token)
    state = state * g.exp()[..., None, None]
    state = state + k[..., None] * ((v - (state * k[..., None]).sum(-2)) * beta[..., None])[..., None, :]
    return state, (state * q[..., None]).sum(-2)


def _prepared(k: torch.Tensor, v: torch.Tensor, g: torch.Tensor, beta: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The w, u and decays that `delta_prepare` should give."""
    keys, values = (x.float().view(-1, _CHUNK, x.shape[-1]) for x in (k, v))
    rates, decays = beta.view(-1, _CHUNK, 1), g.view(-1, _CHUNK, 1).cumsum(1)
    lower = (keys @ keys.mT * rates * (decays - decays.mT).exp()).tril(-1) + torch.eye(_CHUNK)
    w, u = (
        torch.linalg.solve_triangular(lower, right, upper=False).reshape(k.shape)
        for right in (keys * rates * decays.exp(), values * rates)
    )
    return w, u, decays.view(g.shape)


def delta_prepare(solve: str, batch: int = 4, heads: int = 16, length: int = 4096, size: int = 128) -> Case:
    _, *inputs = delta_inputs(batch, heads, length, size)
    w, u = (blank(batch, heads, length, size) for _ in range(2))
    decays = blank(batch, heads, length, dtype=torch.float32)

    def ours(warps: int | None, stages: int | None) -> Any:
        piece = (1, 1, _CHUNK, size)
        outputs = tw.partition(w, piece), tw.partition(u, piece), tw.partition(decays, piece[:3])
        kernels.delta_prepare.using(warps=warps, stages=stages)(*outputs, *inputs, solve)
        return w, u, decays

    def triton() -> Any:
        triton_peers.delta_prepare[(decays.numel() // _CHUNK,)](w, u, decays, *inputs, size, solve == "rows")
        return w, u, decays

    return Case(configured(ours, (None, None), (None, 1), (8, 1)), {"Triton": [triton]}, expected=_prepared(*inputs))


def delta_scan(batch: int = 4, heads: int = 16, length: int = 4096, size: int = 128) -> Case:
    q, k, *_ = sequences = delta_inputs(batch, heads, length, size)
    w, u, decays = _prepared(*sequences[1:])
    inputs = q, k, w.to(q.dtype).contiguous(), u.to(q.dtype).contiguous(), decays
    o, final = blank(*q.shape), blank(batch, heads, size, size, dtype=torch.float32)
    scale, checked = size**-0.5, min(length, 256)

    def ours(bv: int, warps: int | None = None) -> Any:
        outputs = tw.partition(o, (1, 1, None, bv)), tw.partition(final, (1, 1, size, bv))
        kernels.delta_scan.using(warps=warps)(*outputs, *inputs, scale)
        return o[:, :, :checked]

    def triton(bv: int, warps: int, stages: int) -> Any:
        kernel = triton_peers.delta_scan[(size // bv, batch * heads)]
        kernel(o, final, *inputs, length, scale, size, bv, num_warps=warps, num_stages=stages)
        return o[:, :, :checked]

    state, expected = torch.zeros_like(final), torch.empty(batch, heads, checked, size)
    for t in range(checked):
        state, expected[:, :, t] = delta_step(state, *(x[:, :, t] for x in sequences))
    peers = {"Triton": configured(triton, (64, 4, 2), (32, 4, 2))}
    return Case(configured(ours, (64,), (32,), (64, 8)), peers, expected * scale)


def delta_decode(batch: int = 128, heads: int = 32, size: int = 128) -> Case:
    token, slots = delta_inputs(batch, heads, size, most_decay=1), torch.randperm(batch + 3)[:batch]
    before = random(batch + 3, heads, size, size, dtype=torch.float32)
    pool, o = torch.empty_like(before), blank(batch, heads, size)

    def ours(bv: int) -> Any:
        kernels.delta_decode(tw.partition(o, (1, 1, bv)), pool, slots, *token, size)
        return pool, o

    states, outputs = delta_step(before[slots], *token)
    return Case(
        configured(ours, (32,), (64,), (16,)),
        {},
        expected=(before.index_copy(0, slots, states), outputs),
        reset=lambda: pool.copy_(before),
        bytes_moved=2 * states.nbytes,
    )


def selective_scan(batch: int = 4, channels: int = 4096, length: int = 2048) -> Case:
    u, delta, y = random(batch, channels, length), random(batch, channels, length), blank(batch, channels, length)
    into_state, from_state = (random(batch, _STATE_SIZE, length) for _ in range(2))
    rates, skips = -torch.rand(channels, _STATE_SIZE), random(channels, dtype=torch.float32)
    inputs, checked = (u, delta, rates, into_state, from_state, skips), min(length, 300)

    def ours(bd: int, bl: int) -> Any:
        kernels.selective_scan(tw.partition(y, (1, bd, None)), *inputs, _STATE_SIZE, bl)
        return y[..., :checked]

    def triton(bd: int, bl: int, warps: int) -> Any:
        triton_peers.selective_scan[(channels // bd, batch)](y, *inputs, channels, length, bd, bl, num_warps=warps)
        return y[..., :checked]

    state, expected = torch.zeros(batch, channels, _STATE_SIZE), torch.empty(batch, channels, checked)
    for t in range(checked):
        step = functional.softplus(delta[..., t].float())[..., None]
        state = state * (step * rates).exp() + step * u[..., t, None] * into_state[:, None, :, t]
        expected[..., t] = (state * from_state[:, None, :, t]).sum(-1) + u[..., t] * skips
    peers = {"Triton": configured(triton, (1, 128, 4), (4, 64, 4))}
    return Case(configured(ours, (1, 128), (4, 64), (8, 32)), peers, expected)


def causal_conv1d(batch: int = 4, length: int = 4096, channels: int = 4096) -> Case:
    x, w, bias = random(batch, length, channels), random(channels, _TAPS), random(channels)
    y = blank(*x.shape)

    def ours(bl: int, bd: int) -> Any:
        kernels.causal_conv1d(tw.partition(y, (1, bl, bd)), x, w, bias)
        return y

    def triton(bl: int, bd: int) -> Any:
        grid = tw.cdiv(channels, bd), tw.cdiv(length, bl), batch
        triton_peers.causal_conv1d[grid](y, x, w, bias, length, channels, bl, bd)
        return y

    padded = functional.pad(x.float(), (0, 0, _TAPS - 1, 0))
    return Case(
        configured(ours, (32, 128), (16, 256), (64, 64)),
        {"Triton": configured(triton, (32, 128))},
        expected=functional.silu(sum(padded[:, i : i + length] * w[:, i] for i in range(_TAPS)) + bias),
        bytes_moved=x.nbytes + y.nbytes,
    )


BENCHMARKS = [
    *(workload(f"gdn_prepare_{solve}", delta_prepare, solve=solve) for solve in ("rows", "doubling")),
    workload("gdn_scan", delta_scan),
    workload("gdn_decode_indexed_state", delta_decode),
    workload("selective_scan", selective_scan),
    workload("causal_conv1d", causal_conv1d),
]
