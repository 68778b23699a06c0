"""The kernels of examples/kernels.py, apart from their products, beside PyTorch and Triton."""

import functools
from collections.abc import Iterator

import kernels
import torch
import triton_peers
from harness import Figure, Run, device_seconds, require_close

import tilewright as tw


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=dtype)


def checked(name: str, run: Run, out: torch.Tensor, expected: torch.Tensor, tolerance: float) -> Run:
    out.fill_(float("nan"))
    run()
    require_close(name, out.float(), expected, tolerance)
    return run


def launcher(kernel: tw.Kernel, out: torch.Tensor, piece: object, *inputs: torch.Tensor, **options: object) -> Run:
    return functools.partial(kernel, tw.from_dlpack(out).partition(piece), *map(tw.from_dlpack, inputs), **options)


def add() -> Iterator[Figure]:
    z, x, y = (random(1 << 28, dtype=torch.float32) for _ in range(3))
    ours = checked("add", launcher(kernels.add, z, 256, x, y), z, x + y, 0)
    speeds = [3 * x.nbytes / t / 1e9 for t in device_seconds([ours, lambda: torch.add(x, y, out=z)])]
    yield Figure("add, 2^28 float32", "GB/s", speeds[0], "PyTorch", speeds[1], 0.97)


def softmax() -> Iterator[Figure]:
    for width in (8192, 5000):
        y, x = random(32768, width), random(32768, width)
        runs = [launcher(kernels.softmax, y, (1, 8192), x)]
        runs += [functools.partial(triton_peers.softmax[(32768,)], y, x, width, 8192, num_warps=n) for n in (4, 8, 16)]
        expected = x.float().softmax(1)
        speeds = [
            2 * x.nbytes / t / 1e9 for t in device_seconds([checked("softmax", r, y, expected, 4e-3) for r in runs])
        ]
        yield Figure(f"softmax, 32768 x {width} bfloat16", "GB/s", speeds[0], "Triton", max(speeds[1:]), 0.95)


BENCHMARKS = [add, softmax]
