"""Matmul and attention under TILEWRIGHT_TARGET, beside peers that use `mma.sync` too."""

import functools
import os
from collections.abc import Iterator
from unittest import mock

import kernels
import torch
import triton
import triton_peers
from harness import Figure, Run, device_seconds, rehearsed
from kernels_on_gpu import checked, launcher, random
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tilewright as tw

TARGETS = ("sm_89", "sm_80", "sm_120")  # only the first has a ratio to reach


def as_target(target: str, kernel: tw.Kernel, *args: object, **options: object) -> Run:
    """A `launcher` that stays with this target: the kernel is a fresh copy, and its first launch makes the plan."""
    run = launcher(tw.kernel(kernel.__wrapped__), *args, **options)
    with mock.patch.dict(os.environ, TILEWRIGHT_TARGET=target):
        run()
    return run


def figures(name: str, flops: float, ours: list[Run], peer_name: str, peer: Run, ratio: float) -> list[Figure]:
    """`ours` has a run for each of `TARGETS`."""
    *speeds, peer_speed = (flops / seconds / 1e12 for seconds in device_seconds([*ours, peer], rounds=5))
    return [
        Figure(f"as {target}: {name}", "TFLOP/s", speed, peer_name, peer_speed, ratio if target == TARGETS[0] else None)
        for target, speed in zip(TARGETS, speeds, strict=True)
    ]


def triton_without_wgmma(c: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> Run:
    """Triton reads the variable as it compiles, so this too takes a fresh copy of the kernel."""
    n = len(c)
    kernel = triton.jit(triton_peers.matmul.fn)[(n // 128, n // 128)]
    run = functools.partial(kernel, c, a, b, n, 128, 128, 64, num_warps=4, num_stages=3)
    with mock.patch.dict(os.environ, DISABLE_MMA_V3="1"):
        compiled = run()
    if "mma.sync" not in compiled.asm["ptx"]:
        raise SystemExit("Triton ignored DISABLE_MMA_V3")
    return run


@rehearsed()
def matmul_as_others() -> Iterator[Figure]:
    n = 4096
    c, a, b = (random(n, n) for _ in range(3))
    expected = a.float() @ b.float()
    ours = [
        checked(f"matmul as {target}", as_target(target, kernels.matmul, c, (128, 128), a, b), c, expected, 4e-3)
        for target in TARGETS
    ]
    peer = checked("Triton's matmul", triton_without_wgmma(c, a, b), c, expected, 4e-3)
    yield from figures(f"matmul, {n}^3", 2 * n**3, ours, "Triton", peer, 0.97)


@rehearsed()
def attention_as_others() -> Iterator[Figure]:
    length, size = 4096, 128
    o, q, k, v = (random(4, 16, length, size) for _ in range(4))
    expected = scaled_dot_product_attention(q[-1:].float(), k[-1:].float(), v[-1:].float())[0]
    ours = []
    for target in TARGETS:
        run = as_target(target, kernels.attention, o, (1, 1, 128, size), q, k, v, scale=size**-0.5, BN=64)
        ours.append(checked(f"attention as {target}", run, o[-1], expected, 8e-3))
    peer = functools.partial(scaled_dot_product_attention, q, k, v)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        found = figures(f"attention, 4 x 16 x {length} x {size}", 256 * length**2 * size, ours, "Flash 2", peer, 0.95)
    yield from found


BENCHMARKS = [matmul_as_others, attention_as_others]
