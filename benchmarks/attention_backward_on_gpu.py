"""Attention's backward pass beside cuDNN's, whose atomic additions give other bits each time."""

import functools
import itertools
import statistics
from collections.abc import Iterator

import torch
from attention_on_gpu import cudnn
from harness import Figure, device_seconds, rehearsed, require_close
from kernels_on_gpu import random

from tilewright import ops

CASES = list(itertools.product((64, 128, 256), (False, True)))


def beside_cudnn(
    size: int, causal: bool, batch: int = 4, heads: tuple[int, int] = (16, 16), length: int = 4096, value_size: int = 0
) -> Figure:
    """Five products count, however many either runs."""
    value_size = value_size or size
    shapes = (heads[0], length, size), (heads[1], length, size), (heads[1], length, value_size)
    inputs = [random(batch, *shape).requires_grad_() for shape in shapes]
    outputs, grad = (
        (ops.attention(*inputs, causal=causal), cudnn(*inputs, is_causal=causal)),
        random(batch, heads[0], length, value_size),
    )
    ours, theirs = (functools.partial(torch.autograd.grad, o, inputs, grad, retain_graph=True) for o in outputs)
    name = f"attention backward, {batch}x{heads[0]}x{length}x{size}"
    name += f", values of {value_size}" * (value_size != size) + f", {heads[1]} heads of keys" * (heads[0] != heads[1])
    name += ", causal" * causal
    for result, again, expected in zip(ours(), ours(), theirs(), strict=True):
        require_close(name, result.float(), expected.float(), 1e-2)
        if not torch.equal(result, again):
            raise SystemExit(f"{name} gives other bits the second time")
    flops = 2 * batch * heads[0] * length**2 * (3 * size + 2 * value_size) / (1 + causal)
    own, peer = (flops / seconds / 1e12 for seconds in device_seconds([ours, theirs], rounds=5, calls=5, pause=0.5))
    return Figure(name, "TFLOP/s", own, "cuDNN", peer, None)


@rehearsed(*(functools.partial(beside_cudnn, *case) for case in CASES))
def head_sizes() -> Iterator[Figure]:
    figures = [beside_cudnn(*case) for case in CASES]
    yield from figures
    own, peer = (statistics.geometric_mean(speeds) for speeds in zip(*((x.ours, x.peer) for x in figures), strict=True))
    yield Figure("attention backward, those six, geometric mean", "TFLOP/s", own, "cuDNN", peer, 1.0)


@rehearsed()
def models() -> Iterator[Figure]:
    yield beside_cudnn(128, True, batch=1, heads=(32, 8), length=8192)
    yield beside_cudnn(128, True, batch=32, length=512)
    yield beside_cudnn(192, True, value_size=128)


BENCHMARKS = [head_sizes, models]
