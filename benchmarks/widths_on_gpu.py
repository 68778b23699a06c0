"""The library's rows at seeded widths beside a copy, and its attention at each size of head beside cuDNN."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import torch
from harness import Figure, device_seconds, rehearsed, require_close
from kernels_on_gpu import random
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright import ops

_ELEMENTS, _CHECKED_ROWS = 1 << 27, 4
_HEADS = (64, 80, 96, 128, 192, 256)
_draw = Random(0)
WIDTHS = sorted(round(math.exp(_draw.uniform(math.log(64), math.log(262144))) / 2) * 2 + i % 2 for i in range(30))


def _gradient(function: Callable[[Any], Any], grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.func.vjp(function, x)[1](grad)[0]


def _row_cases(width: int) -> Iterator[tuple[str, Callable[[], Any], torch.Tensor, int]]:
    """A name, a run, its first result's last rows, and how many matrices it must move."""
    (x, g), (w, b) = (random(_ELEMENTS // width, width) for _ in range(2)), (random(width) for _ in range(2))
    targets, scales = torch.randint(width, x.shape[:1], device="cuda"), random(len(x))
    xs, gs, ts, ss = (each[-_CHECKED_ROWS:] for each in (x.float(), g.float(), targets, scales.float()))
    layer_norm = functools.partial(functional.layer_norm, normalized_shape=(width,), weight=w.float(), bias=b.float())
    rms_norm = functools.partial(functional.rms_norm, normalized_shape=(width,), weight=w.float(), eps=1e-6)
    losses = functools.partial(functional.cross_entropy, target=ts, reduction="none")
    yield "softmax", lambda: ops.softmax(x), xs.softmax(-1), 2
    yield "rms_norm", lambda: ops.rms_norm(x, w), rms_norm(xs), 2
    yield "layer_norm", lambda: ops.layer_norm(x, w, b), layer_norm(xs), 2
    yield "cross_entropy", lambda: ops.cross_entropy(x, targets, reduction="none"), losses(xs), 1
    yield "softmax backward", lambda: ops.softmax_backward(g, x), xs * (gs - (gs * xs).sum(-1, True)), 3
    yield "rms_norm backward", lambda: ops.rms_norm_backward(g, x, w)[0], _gradient(rms_norm, gs, xs), 3
    yield "layer_norm backward", lambda: ops.layer_norm_backward(g, x, w)[0], _gradient(layer_norm, gs, xs), 3
    backward = functools.partial(ops.cross_entropy_backward, scales, x, targets, reduction="none")
    yield "cross_entropy backward", backward, _gradient(losses, ss, xs), 2


def _rates(width: int) -> dict[str, float]:
    """In GB/s."""
    rates = {}
    for name, run, expected, matrices in _row_cases(width):
        require_close(f"{name}, {width} wide", run()[-_CHECKED_ROWS:].float(), expected, 1e-2)
        (seconds,) = device_seconds([run], rounds=3, calls=3, pause=0.2)
        rates[name] = 2 * matrices * (_ELEMENTS // width * width) / 1e9 / seconds
    return rates


def _copy_rate() -> float:
    source = random(_ELEMENTS)
    (seconds,) = device_seconds([functools.partial(torch.empty_like(source).copy_, source)], rounds=3)
    return 2 * source.nbytes / 1e9 / seconds


@rehearsed(*(functools.partial(_rates, width) for width in WIDTHS[::-1]))
def row_widths() -> Iterator[Figure]:
    rates, copy = {width: _rates(width) for width in WIDTHS}, _copy_rate()
    names = list(rates[WIDTHS[0]])
    for title, chosen, target in (("forward", names[:4], 0.9), ("backward", names[4:], 0.85)):
        mean = statistics.geometric_mean(rates[width][name] for width in WIDTHS for name in chosen)
        yield Figure(f"{title} passes, {len(WIDTHS)} widths, geometric mean", "GB/s", mean, "a copy", copy, target)
        for name in chosen:
            mean = statistics.geometric_mean(rates[width][name] for width in WIDTHS)
            yield Figure(f"{name}, geometric mean", "GB/s", mean, "a copy", copy, None)
            worst = min(WIDTHS, key=lambda width: rates[width][name])  # noqa: B023
            lowest = 0.75 if title == "forward" else None
            yield Figure(f"its lowest, {worst} wide", "GB/s", rates[worst][name], "a copy", copy, lowest)


@rehearsed()
def column_softmax() -> Iterator[Figure]:
    x = random(8192, 16384)
    require_close("softmax along axis 0", ops.softmax(x, 0).float(), x.float().softmax(0), 5e-3)
    (seconds,) = device_seconds([lambda: ops.softmax(x, 0)], rounds=3)
    yield Figure(
        "softmax along axis 0, 8192 x 16384", "GB/s", 2 * x.nbytes / 1e9 / seconds, "a copy", _copy_rate(), 0.6
    )


def _attention(size: int, causal: bool, batch: int = 4, length: int = 4096) -> Figure:
    inputs = [random(batch, 16, length, size) for _ in range(3)]
    ours = functools.partial(ops.attention, *inputs, causal=causal)
    cudnn = functools.partial(functional.scaled_dot_product_attention, *inputs, is_causal=causal)
    name, flops = f"attention, {batch}x16x{length}x{size}{', causal' * causal}", 64 * batch * length**2 * size
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        require_close(name, ours().float(), cudnn().float(), 1e-2)
        speed, peer = (flops / (1 + causal) / 1e12 / t for t in device_seconds([ours, cudnn], rounds=3, calls=4))
    return Figure(name, "TFLOP/s", speed, "cuDNN", peer, 1.0)


_ATTENTIONS = [functools.partial(_attention, size, causal) for size in _HEADS for causal in (False, True)]


@rehearsed(*_ATTENTIONS)
def head_sizes() -> Iterator[Figure]:
    yield from (measure() for measure in _ATTENTIONS)
    yield (best := _attention(256, False, batch=2, length=8192))
    yield best._replace(peer_name="the goal", peer=750)


BENCHMARKS = [row_widths, column_softmax, head_sizes]
