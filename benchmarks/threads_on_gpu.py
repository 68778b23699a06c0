"""Thread kernels against CUB and unchecked CUDA C++, which nvcc compiles from cuda_peers.cu."""

import functools
import itertools
from collections.abc import Iterator

import torch
from cuda_library import launcher
from harness import Figure, Run, device_seconds, rehearsed, require_close
from threads import histogram, nbody, radix_sort, scan, transpose

import tilewright as tw

_peer = functools.partial(launcher, "cuda_peers.cu")


def _race(name: str, runs: list[Run], out: torch.Tensor, expected: torch.Tensor, peer: str, target: float) -> Figure:
    for run in runs:
        out.zero_()
        run()
        require_close(name, out.double(), expected.double(), 1e-4 * out.is_floating_point())
    ours, theirs = device_seconds(runs)
    return Figure(name, "ms", ours * 1e3, peer, theirs * 1e3, target)


@tw.thread_kernel(threads=128)
def warp_copy(y: tw.Out, x: tw.In, width: tw.Const, algorithm: tw.Const):
    group = tw.this_warp().group_by(width)
    start = group.index * width * 4
    items = tw.coop.load(group, x, 4, offset=y.offset[0] + start, algorithm=algorithm)
    tw.coop.store(group, y, items, offset=start, algorithm=algorithm)


@tw.thread_kernel(threads=256)
def block_sum(y: tw.Out, x: tw.In):
    block = tw.this_block()
    total = tw.coop.reduce(block, tw.coop.load(block, x, 8, offset=y.index[0] * 2048, algorithm="vectorize"), "sum")
    if block.rank == 0:
        y[0] = total


@tw.thread_kernel(threads=256)
def block_scan(y: tw.Out, x: tw.In):
    block = tw.this_block()
    items = tw.coop.load(block, x, 8, offset=y.offset[0], algorithm="warp_transpose")
    tw.coop.store(block, y, tw.coop.scan(block, items, "sum"), algorithm="warp_transpose")


@rehearsed()
def coop() -> Iterator[Figure]:
    n = 1 << 27
    x = torch.randint(1 << 30, (n,), dtype=torch.int32, device="cuda")
    y = torch.empty_like(x)
    for algorithm, width in itertools.product(("direct", "striped", "vectorize", "transpose"), (8, 32)):
        ours = functools.partial(warp_copy, tw.partition(y, 512), x, width, algorithm)
        yield _race(
            f"copy, {algorithm}, groups of {width}", [ours, _peer(f"{algorithm}_{width}", y, x, n)], y, x, "CUB", 0.97
        )
    x, y = torch.randn(n, device="cuda"), y.view(torch.float32)
    sums, rows = y[: n // 2048], x.view(-1, 2048)
    runs = [lambda: block_sum(tw.partition(sums, 1), x), _peer("block_sum", sums, x, n)]
    yield _race("block reduction", runs, sums, rows.sum(1), "CUB", 0.97)
    runs = [lambda: block_scan(tw.partition(y, 2048), x), _peer("block_scan", y, x, n)]
    yield _race("block scan", runs, y, rows.cumsum(1).view(-1), "CUB", 0.97)


@rehearsed()
def textbook() -> Iterator[Figure]:
    x, y = (torch.randn(8192, 8192, device="cuda") for _ in range(2))
    runs = [lambda: transpose.transpose(tw.partition(y, (32, 32)), x), _peer("transpose", y, x, 8192)]
    yield _race("transpose, 8192²", runs, y, x.T, "CUDA C++", 0.95)

    n = 132 * 4 * 256
    bodies, pulls = (torch.rand(n, 4, device="cuda") for _ in range(2))
    theirs = _peer("accelerate", pulls, bodies, n)
    theirs()
    out, given = (tw.from_dlpack(t).reinterpret(nbody.Body).reshape(n) for t in (pulls, bodies))
    yield _race(
        f"n-body, {n} bodies",
        [lambda: nbody.accelerate(out.partition(256), given), theirs],
        pulls,
        pulls.clone(),
        "CUDA C++",
        0.95,
    )

    data, counts = (
        torch.randint(256, (1 << 28,), dtype=torch.uint8, device="cuda"),
        torch.zeros(256, dtype=torch.int32, device="cuda"),
    )
    runs = [
        functools.partial(histogram.histogram.using(grid=1056), counts, data),
        _peer("histogram", counts, data, 1 << 28),
    ]
    yield _race("histogram, 2²⁸ bytes", runs, counts, data.bincount(), "CUDA C++", 0.95)


def single_pass() -> Iterator[Figure]:
    x, y = (torch.randn(1 << 28, device="cuda") for _ in range(2))
    runs = [functools.partial(scan.cumsum, *map(tw.from_dlpack, (y, x))), lambda: torch.cumsum(x, 0, out=y)]
    yield _race("single-pass scan, 2²⁸ float32", runs, y, x.double().cumsum(0), "PyTorch", 1.0)

    keys = torch.randint(1 << 32, (1 << 26,), device="cuda")
    expected, keys = keys.sort().values.int(), keys.int()
    given, out = tw.from_dlpack(keys).reinterpret(tw.uint32), torch.empty_like(keys)
    runs = [lambda: radix_sort.sort(given), _peer("sort", out, keys, 1 << 26)]
    runs[1]()
    for result in (torch.from_dlpack(runs[0]().reinterpret(tw.int32)), out):
        require_close("radix sort", result.double(), expected.double(), 0)
    ours, theirs = device_seconds(runs)
    yield Figure("radix sort, 2²⁶ uint32", "ms", ours * 1e3, "CUB", theirs * 1e3, 0.5)


BENCHMARKS = [coop, textbook, single_pass]
