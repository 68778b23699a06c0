"""The backward passes that the compiler derives from plain forward kernels, beside ones written by hand."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import kernels
import layers
import torch
from attention_on_gpu import cudnn
from harness import Figure, device_seconds, rehearsed, require_close
from kernels_on_gpu import random
from torch.nn import functional

import tilewright as tw
from tilewright import ops

ROWS, WIDTH = 32768, 4096


def derived(kernel: tw.Kernel, piece: tuple[int, ...], grad: torch.Tensor, *args: Any) -> Callable[[], Any]:
    """With every launch that it takes, and its allocations."""
    output = kernel.__wrapped__.__code__.co_varnames[0]
    return functools.partial(kernel.vjp, tw.partition(torch.empty_like(grad), piece), *args, grads={output: grad})


def by_autograd(function: Callable[..., Any], grad: torch.Tensor, *inputs: torch.Tensor) -> Callable[[], Any]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    return functools.partial(torch.autograd.grad, function(*leaves), leaves, grad, retain_graph=True)


def compared(
    name: str, ours: Any, peer_name: str, peer: Any, expected: Sequence[torch.Tensor], target: float | None
) -> Figure:
    for found, exact in zip(ours().values(), expected, strict=True):
        require_close(name, found.float(), exact.float(), 1e-2)
    own, theirs = device_seconds([ours, peer], rounds=5, calls=5, pause=0.5)
    return Figure(f"derived backward of {name}", "us", own * 1e6, peer_name, theirs * 1e6, target)


def in_float32(function: Callable[..., Any], grad: torch.Tensor, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
    return by_autograd(function, grad.float(), *(x.float() for x in inputs))()


def _rms_norm(name: str, rows: int, width: int, target: float | None) -> Figure:
    grad, x, weight = random(rows, width), random(rows, width), random(width)
    expected = in_float32(lambda x, weight: functional.rms_norm(x, (width,), weight, 1e-6), grad, x, weight)
    ours, peer = derived(layers.rms_norm, (1, width), grad, x, weight), by_autograd(ops.rms_norm, grad, x, weight)
    return compared(name, ours, "ops", peer, expected, target)


def rms_norm() -> Iterator[Figure]:
    yield _rms_norm("rms_norm", ROWS, WIDTH, 0.8)
    yield _rms_norm(f"rms_norm, rows of {ROWS}", WIDTH, ROWS, None)


def softmax() -> Iterator[Figure]:
    grad, x = random(ROWS, WIDTH), random(ROWS, WIDTH)
    ours, peer = derived(layers.softmax, (1, WIDTH), grad, x), by_autograd(ops.softmax, grad, x)
    yield compared("softmax", ours, "ops", peer, in_float32(lambda x: x.softmax(1), grad, x), 0.8)


def swiglu() -> Iterator[Figure]:
    grad, gate, up = (random(ROWS, WIDTH) for _ in range(3))
    expected = in_float32(lambda gate, up: functional.silu(gate) * up, grad, gate, up)
    ours, peer = derived(layers.swiglu, (1, 1024), grad, gate, up), by_autograd(ops.swiglu, grad, gate, up)
    yield compared("swiglu", ours, "ops", peer, expected, 0.8)


def linear_gelu() -> Iterator[Figure]:
    def plain(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return functional.gelu(torch.addmm(bias, x, w))

    given = random(WIDTH, WIDTH), random(WIDTH, WIDTH), random(WIDTH, WIDTH) / 64, random(WIDTH)
    expected = in_float32(plain, *given)
    for piece in (128, 256), (128, 128):
        name, ours = f"matmul, bias and GELU, 4096^3, in pieces of {piece}", derived(layers.linear_gelu, piece, *given)
        yield compared(name, ours, "PyTorch", by_autograd(plain, *given), expected, 0.5)


def attention() -> Iterator[Figure]:
    given = [random(4, 16, 4096, 128) for _ in range(4)]
    peer = by_autograd(functools.partial(cudnn, is_causal=True), *given)
    ours = derived(kernels.attention, (1, 1, 128, 128), *given, 128**-0.5, True)
    yield compared("attention, 4 x 16 x 4096 x 128, causal", ours, "cuDNN", peer, peer(), None)


BENCHMARKS = [rehearsed()(each) for each in (rms_norm, softmax, swiglu, linear_gelu, attention)]
