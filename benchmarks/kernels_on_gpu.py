"""The kernels of examples/kernels.py, apart from their products, beside PyTorch and Triton."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import kernels
import torch
import triton_peers
from harness import Figure, Run, device_seconds, host_seconds, require_close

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


def launch() -> Iterator[Figure]:
    z, x, y = tw.zeros(1024), tw.randn(1024), tw.randn(1024)
    c, a, b = map(torch.from_dlpack, (z, x, y))
    runs = [lambda: kernels.add(z.partition(256), x, y), lambda: triton_peers.add[(4,)](c, a, b, 1024, 256)]
    seconds = host_seconds([checked("add", run, c, a + b, 0) for run in runs], 21, 500, torch.cuda.synchronize)
    yield Figure("host time of add(z.partition(256), x, y)", "us", seconds[0] * 1e6, "Triton", seconds[1] * 1e6, 1.7)


def first_call() -> Iterator[Figure]:
    def once(library: str, name: str) -> float:
        with tempfile.TemporaryDirectory() as empty:
            caches = dict.fromkeys(("TILEWRIGHT_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"), empty)
            environment = {**os.environ, **caches, "PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, str(Path(__file__).with_name("first_call.py")), library, name]
            return float(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)

    for name in ("add", "matmul"):
        ours, peer = (statistics.median(once(library, name) for _ in range(3)) for library in ("tilewright", "triton"))
        yield Figure(f"first call of {name}, empty cache", "s", ours, "Triton", peer, 1.0)


BENCHMARKS = [add, softmax, launch, first_call]
