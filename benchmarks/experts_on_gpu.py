"""`ops.moe`, with its routing and its combination, beside the same layer on PyTorch's grouped products."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from harness import Figure, device_seconds, rehearsed, require_close
from kernels_on_gpu import random
from torch.nn import functional

from tilewright import ops

_WIDTH, _INNER, _EXPERTS, _CHOSEN = 4096, 1024, 64, 4
_PUBLISHED, _TARGET = 555, 520  # TFLOP/s on an H100, of which the first is SonicMoE's


def matrices() -> tuple[torch.Tensor, torch.Tensor]:
    """The fused gate and up, and down, as transformers holds them."""
    return random(_EXPERTS, 2 * _INNER, _WIDTH).mul_(_WIDTH**-0.5), random(_EXPERTS, _WIDTH, _INNER).mul_(_INNER**-0.5)


def routed(tokens: int) -> tuple[torch.Tensor, ...]:
    weights, experts = random(tokens, _EXPERTS, dtype=torch.float32).softmax(-1).topk(_CHOSEN)
    return random(tokens, _WIDTH), experts, weights.bfloat16()


def ours(gate_up: Any, down: Any, x: Any, experts: Any, weights: Any) -> torch.Tensor:
    return ops.moe(x, *(half.mT for half in gate_up.chunk(2, 1)), down.mT, experts, weights)


def pytorchs(gate_up: Any, down: Any, x: Any, experts: Any, weights: Any) -> torch.Tensor:
    ordered, order = experts.flatten().sort()
    ends = torch.searchsorted(ordered, torch.arange(_EXPERTS, device="cuda"), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // _CHOSEN], gate_up.mT, ends).chunk(2, -1)
    y = torch._grouped_mm(functional.silu(gate) * up, down.mT, ends)
    return (y[order.argsort()].view(*experts.shape, -1) * weights[..., None]).sum(1)


def _teraflops(tokens: int) -> float:
    return 6 * tokens * _CHOSEN * _WIDTH * _INNER / 1e12


def _seconds(name: str, run: Callable[..., tuple[torch.Tensor, ...]], calls: int) -> list[float]:
    """Of `run(layer)`, for our layer and PyTorch's."""
    for result, expected in zip(run(ours), run(pytorchs), strict=True):
        for own, theirs in zip(result.chunk(8), expected.chunk(8), strict=True):
            require_close(name, own.float(), theirs.float(), 1.5e-2)
    return device_seconds([lambda: run(ours), lambda: run(pytorchs)], rounds=5, calls=calls)


def _rehearse() -> None:
    gate_up, down = (x.requires_grad_() for x in matrices())
    for tokens in (1, 32, 4096):
        x, *routing = routed(tokens)
        y = ours(gate_up, down, x.requires_grad_(), *routing)
    y.backward(x)


@rehearsed(_rehearse)
def experts() -> Iterator[Figure]:
    """Training counts three times the forward pass's operations, though ours makes two products again."""
    torch.manual_seed(0)
    name, held, tokens = "moe, 32,768 tokens, 4 of 64 experts", matrices(), routed(32768)
    own, peer = (_teraflops(32768) / t for t in _seconds(name, lambda layer: (layer(*held, *tokens),), 10))
    yield Figure(name, "TFLOP/s", own, "PyTorch", peer, 1.0)
    yield Figure(name, "TFLOP/s", own, "SonicMoE, as published", _PUBLISHED, _TARGET / _PUBLISHED)

    for count in (1, 32):
        name, few = f"moe, {count} token{'s' * (count > 1)}", routed(count)
        own, peer = _seconds(name, lambda layer, few=few: (layer(*held, *few),), 10)
        yield Figure(name, "us", own * 1e6, "PyTorch", peer * 1e6, 1.0)

    name, leaves = "moe with its gradients", [x.requires_grad_() for x in (*held, *tokens) if x.is_floating_point()]
    grad = random(32768, _WIDTH)
    seconds = _seconds(name, lambda layer: torch.autograd.grad(layer(*held, *tokens), leaves, grad), 2)
    yield Figure(
        name, "TFLOP/s", 3 * _teraflops(32768) / seconds[0], "PyTorch", 3 * _teraflops(32768) / seconds[1], None
    )


BENCHMARKS = [experts]
