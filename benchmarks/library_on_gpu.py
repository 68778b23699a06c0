"""`tilewright.ops` beside PyTorch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from harness import Figure, device_seconds, rehearsed, require_close
from kernels_on_gpu import random
from products_on_gpu import versus
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright import ops


def as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def gradients_of(function: Callable[..., Any], grad: torch.Tensor, *inputs: torch.Tensor) -> Any:
    return torch.func.vjp(function, *inputs)[1](grad)


def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def memory_bound_cases() -> Iterator[tuple[Any, ...]]:
    """A name, our operation, PyTorch's, their inputs, and the right result if PyTorch would give another."""
    (x, g), (w, b), width = (random(32768, 4096) for _ in range(2)), (random(4096) for _ in range(2)), (4096,)

    def layer_norm(x: Any, w: Any, b: Any) -> Any:
        return functional.layer_norm(x, width, w, b)

    def rms_norm(x: Any, w: Any) -> Any:
        return functional.rms_norm(x, width, w, 1e-6)

    yield "softmax", ops.softmax, lambda x: x.softmax(-1), (x,)
    yield "softmax backward", ops.softmax_backward, lambda g, y: y * (g - (g * y).sum(-1, True)), (g, x.softmax(-1))
    yield "layer_norm", ops.layer_norm, layer_norm, (x, w, b)
    yield "layer_norm backward", ops.layer_norm_backward, lambda *a: gradients_of(layer_norm, *a, a[-1] * 0), (g, x, w)
    yield "rms_norm", ops.rms_norm, rms_norm, (x, w)
    yield "rms_norm backward", ops.rms_norm_backward, lambda *a: gradients_of(rms_norm, *a), (g, x, w)
    logits, targets, one = x.view(4096, 32768), torch.randint(32768, (4096,), device="cuda"), random(1)[0]
    yield "cross_entropy", ops.cross_entropy, functional.cross_entropy, (logits, targets)
    yield (
        "cross_entropy backward",
        ops.cross_entropy_backward,
        lambda g, x, t: gradients_of(lambda x: functional.cross_entropy(x, t), g, x),
        (one, logits, targets),
    )
    yield "rope", ops.rope, rope, (x.view(256, 4096, 128), random(4096, 64), random(4096, 64))
    yield "swiglu", ops.swiglu, lambda g, x: functional.silu(g) * x, (g, x)
    yield "embedding", ops.embedding, functional.embedding, (torch.randperm(32768, device="cuda"), x)
    kept = ops.dropout(torch.ones_like(x), 0.5, 1)
    require_close("dropout's share", kept.float().mean()[None], torch.ones(1, device="cuda"), 1e-3)
    yield "dropout", lambda x: ops.dropout(x, 0.5, 1), lambda x: functional.dropout(x, 0.5), (x,), x * kept
    yield "argmax", ops.argmax, lambda x: x.argmax(-1), (x,)
    yield "cumsum", ops.cumsum, lambda x: x.cumsum(-1), (x.float(),)
    yield "matmul by a vector", ops.matmul, torch.matmul, (x, w)
    yield "histogram", lambda x: ops.histogram(x, 256, -4, 4), lambda x: x.histc(256, -4, 4), (x.float(),)
    rows = random(4096, 4096, dtype=torch.float32)
    yield "topk, 8 of 4096", lambda x: ops.topk(x, 8)[0], lambda x: x.topk(8)[0], (rows,)
    yield "sort, rows of 4096", ops.sort, lambda x: x.sort(stable=True), (rows,)


@rehearsed()
def memory_bound() -> Iterator[Figure]:
    """Each input is counted once, and each output. What misses the copy's mark is also timed beside torch.compile."""
    source = random(1 << 27)
    target = torch.empty_like(source)
    for name, ours, plain, inputs, *known in memory_bound_cases():
        results = as_tuple(ours(*inputs))
        expected = known or as_tuple(plain(*(x.float() if x.is_floating_point() else x for x in inputs)))
        for result, exact in zip(results, expected, strict=True):
            require_close(name, result.float(), exact.float(), 5e-3)
        size, run = sum(x.nbytes for x in (*inputs, *results)) / 1e9, functools.partial(ours, *inputs)
        seconds, copying = device_seconds([run, lambda: target.copy_(source)], rounds=3)
        figure = Figure(name, "GB/s", size / seconds, "a copy", 2 * source.nbytes / 1e9 / copying, 0.9)
        if figure.ratio < 0.9:
            yield figure._replace(target=None)
            seconds, compiled = device_seconds([run, functools.partial(torch.compile(plain), *inputs)], rounds=3)
            figure = Figure(name, "GB/s", size / seconds, "compile", size / compiled, 1.0)
        yield figure


@rehearsed()
def attention_forward() -> Iterator[Figure]:
    """The same sequences as a batch, and packed."""
    inputs, offsets = [random(4, 4096, 16, 128) for _ in range(3)], torch.arange(0, 5 * 4096, 4096, device="cuda")
    batch, packed = [x.transpose(1, 2) for x in inputs], [x.flatten(0, 1) for x in inputs]
    cudnn = functools.partial(functional.scaled_dot_product_attention, *batch, is_causal=True)
    for name, ours, target in (
        ("attention", lambda: ops.attention(*batch, causal=True).transpose(1, 2), 0.9),
        ("packed attention", lambda: ops.attention(*packed, causal=True, offsets=offsets).view(inputs[0].shape), None),
    ):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            require_close(name, ours().float(), cudnn().transpose(1, 2).float(), 1e-2)
            figures = versus(f"{name}, 4x16x4096x128, causal", 128 * 4096**2 * 128, ours, {"cuDNN": [cudnn]}, target, 5)
        yield from figures


@rehearsed()
def grouped() -> Iterator[Figure]:
    generator, rows, depth, width = np.random.default_rng(0), 32768, 2048, 2048
    sizes = generator.multinomial(rows, generator.dirichlet([2] * 64))
    offsets = torch.tensor([0, *sizes.cumsum()], dtype=torch.int32, device="cuda")
    a, b, ends = random(rows, depth), random(64, width, depth).mT, offsets[1:].clone()
    ours, theirs = (lambda: ops.grouped_matmul(a, b, offsets)), (lambda: torch._grouped_mm(a, b, ends))
    require_close("grouped_matmul", ours().float(), theirs().float(), 5e-3)
    yield from versus("grouped_matmul, 64 uneven groups", 2 * rows * depth * width, ours, {"PyTorch": [theirs]}, 0.9)


BENCHMARKS = [memory_bound, attention_forward, grouped]
