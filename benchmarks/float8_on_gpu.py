"""`ops.scaled_matmul` and attention in float8, beside PyTorch."""

import functools
from collections.abc import Iterator

import torch
from harness import Figure, device_seconds, rehearsed, require_close
from kernels_on_gpu import random
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilewright import ops

_ROUNDS = 5
_DEEPGEMM, _FLASH = 1426, 1200  # TFLOP/s


def float8(*shape: int) -> torch.Tensor:
    return random(*shape).to(torch.float8_e4m3fn)


def scales(*shape: int) -> torch.Tensor:
    return torch.rand(shape, device="cuda") + 0.5


@rehearsed()
def scaled_matmul() -> Iterator[Figure]:
    n, k = 7168, 16384
    b = float8(n, k).T
    for m, kind in ((4096, "block"), (4096, "row"), (4096, "tensor"), (64, "block")):
        a = float8(m, k)
        given = {
            "block": (scales(k // 128, m).T, scales(n // 128, k // 128).T),
            "row": (scales(m, 1), scales(1, n)),
            "tensor": (scales(), scales()),
        }[kind]
        ours = functools.partial(ops.scaled_matmul, a, b, *given)
        theirs = functools.partial(torch._scaled_mm, a, b, *given, out_dtype=torch.bfloat16)
        require_close("scaled_matmul", ours().float(), theirs().float(), 4e-3)
        speed, peer = (2 * m * n * k / t / 1e12 for t in device_seconds([ours, theirs], _ROUNDS))
        name = f"scaled_matmul by {kind}, {m}x{n}x{k}"
        if (m, kind) == (4096, "block"):
            yield Figure(name, "TFLOP/s", speed, "DeepGEMM, as published", _DEEPGEMM, 1350 / _DEEPGEMM)
        yield Figure(name, "TFLOP/s", speed, "_scaled_mm", peer, None)


@rehearsed()
def float8_attention() -> Iterator[Figure]:
    """The time includes the transposition of the values."""
    heads, length, size = 16, 16384, 128
    inputs = [float8(1, heads, length, size) for _ in range(3)]
    widened = [x.bfloat16() for x in inputs]
    for causal in (False, True):
        ours = functools.partial(ops.attention, *inputs, causal=causal, dtype=torch.bfloat16)
        theirs = functools.partial(scaled_dot_product_attention, *widened, is_causal=causal)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            require_close("attention in float8", ours().float(), theirs().float(), 0.03)
            seconds = device_seconds([ours, theirs], _ROUNDS, calls=5)
        speed, peer = ((2 if causal else 4) * heads * length**2 * size / t / 1e12 for t in seconds)
        name = f"attention in float8, {length} keys{', causal' if causal else ''}"
        if not causal:
            yield Figure(name, "TFLOP/s", speed, "FlashAttention-3, as published", _FLASH, 1050 / _FLASH)
        yield Figure(name, "TFLOP/s", speed, "cuDNN in bfloat16", peer, None)


BENCHMARKS = [scaled_matmul, float8_attention]
