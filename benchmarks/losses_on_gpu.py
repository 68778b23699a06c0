"""`ops.linear_cross_entropy` beside eager PyTorch, and the options of `ops.cross_entropy` beside its plain call."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from harness import Figure, device_seconds, rehearsed, require_close
from kernels_on_gpu import random
from torch.nn import functional

from tilewright import ops

_TOKENS, _WIDTH, _CLASSES = 16384, 4096, 128256


def eager(x: torch.Tensor, head: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The logits stay in bfloat16, which is PyTorch's quickest and smallest way."""
    return functional.cross_entropy(x @ head.T, targets)


def projection(tokens: int) -> tuple[torch.Tensor, ...]:
    x, head = random(tokens, _WIDTH), random(_CLASSES, _WIDTH).mul_(2 * _WIDTH**-0.5)
    return x.requires_grad_(), head.requires_grad_(), torch.randint(_CLASSES, (tokens,), device="cuda")


def with_gradients(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    loss = function(*inputs)
    return loss.detach()[None], *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])


def peak_bytes(run: Callable[[], Any]) -> int:
    """The most that PyTorch's allocator lends during a call, beyond what it had lent before. Results count."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def _require_alike(name: str, results: tuple[torch.Tensor, ...], expected: tuple[torch.Tensor, ...]) -> None:
    for own, theirs in zip(results, expected, strict=True):
        require_close(name, own.float(), theirs.float(), 1e-2)


@rehearsed(lambda: with_gradients(ops.linear_cross_entropy, *projection(_TOKENS)))
def linear_cross_entropy() -> Iterator[Figure]:
    name, inputs = "linear_cross_entropy with its gradients", projection(_TOKENS)
    runs = [partial(with_gradients, function, *inputs) for function in (ops.linear_cross_entropy, eager)]
    _require_alike(name, *(run() for run in runs))
    own, peer = device_seconds([*runs], rounds=3, calls=2)
    yield Figure(name, "ms", own * 1e3, "PyTorch", peer * 1e3, 0.9)
    own, peer = map(peak_bytes, runs)
    for counted, more in (("without", 0), ("with", sum(x.nbytes for x in inputs))):
        yield Figure(
            f"its peak memory, {counted} the inputs", "GB", (own + more) / 1e9, "PyTorch", (peer + more) / 1e9, 4.0
        )
    with torch.no_grad():
        own, peer = device_seconds([partial(f, *inputs) for f in (ops.linear_cross_entropy, eager)], rounds=3, calls=3)
    yield Figure("linear_cross_entropy with no_grad", "ms", own * 1e3, "PyTorch", peer * 1e3, None)


@rehearsed()
def loss_options() -> Iterator[Figure]:
    name, weight = "cross_entropy and its gradient, weighted and smoothed", random(32768).abs()
    inputs = random(4096, 32768).requires_grad_(), torch.randint(32768, (4096,), device="cuda")
    ours, theirs = (
        partial(f, weight=weight, label_smoothing=0.1) for f in (ops.cross_entropy, functional.cross_entropy)
    )
    runs = [partial(with_gradients, function, *inputs) for function in (ours, theirs, ops.cross_entropy)]
    _require_alike(name, runs[0](), runs[1]())
    own, *peers = device_seconds([*runs], rounds=5)
    for peer_name, peer in zip(("PyTorch", "the plain call"), peers, strict=True):
        yield Figure(name, "us", own * 1e6, peer_name, peer * 1e6, None)


BENCHMARKS = [linear_cross_entropy, loss_options]
