"""Graphs, copies and overlap, beside PyTorch."""

import contextlib
import resource
from collections.abc import Iterator

import torch
from harness import Figure, device_seconds, host_seconds, require_close

import tilewright as tw

_SLICES = 16


def graph() -> Iterator[Figure]:
    x, a, theirs = tw.zeros(1024), torch.zeros(1024, device="cuda"), torch.cuda.CUDAGraph()
    with tw.capture() as ours:
        for _ in range(100):
            x += 1
    with torch.cuda.graph(theirs):
        for _ in range(100):
            a += 1
    ours.replay(), theirs.replay()
    require_close("the graph", x.numpy(), a.cpu().numpy(), 0)
    seconds = device_seconds([ours.replay, theirs.replay], calls=20)
    yield Figure("replay of a chain of 100 small kernels", "us", seconds[0] * 1e6, "PyTorch", seconds[1] * 1e6, 0.95)


def copies() -> Iterator[Figure]:
    count = 1 << 26
    host, there, source = tw.pinned(count), tw.zeros(count), tw.randn(count)
    their_host, their_there = torch.randn(count).pin_memory(), torch.empty(count, device="cuda")
    host[...] = source
    there[...] = host
    require_close("a pinned round trip", there.numpy(), source.numpy(), 0)
    for name, ours, theirs in (
        ("upload", lambda: there.__setitem__(..., host), lambda: their_there.copy_(their_host, non_blocking=True)),
        ("download", lambda: host.__setitem__(..., there), lambda: their_host.copy_(their_there, non_blocking=True)),
    ):
        speed, peer = (4 * count / t / 1e9 for t in device_seconds([ours, theirs], rounds=5, calls=3))
        yield Figure(f"pinned {name}, 256 MiB", "GB/s", speed, "PyTorch", peer, 0.95)


@tw.kernel
def iterate(x: tw.Out, rounds: int):
    tile = x.load()
    for _ in range(rounds):
        tile = tile * 0.999 + 0.001
    x.store(tile)


def overlap() -> Iterator[Figure]:
    shape = (_SLICES, 1 << 23)
    source, result, work = tw.pinned(shape), tw.pinned(shape), tw.randn(shape)
    source[...] = work
    probes = [lambda: work.__setitem__(..., source), lambda: iterate(work.partition((1, 1024)), 1000)]
    copy_seconds, seconds_for_1000 = device_seconds(probes, rounds=3, calls=2)
    rounds = round(1000 * copy_seconds / seconds_for_1000)  # so that computing takes as long as a copy

    def pipeline(upload: object, compute: object, download: object) -> None:
        for i in range(_SLICES):
            with upload:
                work[i] = source[i]
            with compute:
                iterate(work[i].partition(1024), rounds)
            with download:
                result[i] = work[i]
        tw.synchronize()

    streams = [tw.Stream() for _ in range(3)]
    pipeline(*streams)
    fade = 0.999**rounds
    require_close("the pipeline", result.numpy()[:, ::999], source.numpy()[:, ::999] * fade + 1 - fade, 1e-3)
    three, one = host_seconds([lambda: pipeline(*streams), lambda: pipeline(*[contextlib.nullcontext()] * 3)], 5, 2)
    yield Figure("upload, compute, download on three streams", "ms", three * 1e3, "one stream", one * 1e3, 2.0)


def steady_memory() -> Iterator[Figure]:
    """The ratio is the memory in use after 10,000 launches and allocations over that after a million more."""
    x, levels = tw.ones(1024), []
    for count in (10_000, 1_000_000):
        for _ in range(count):
            y = x + x
        require_close("x + x", y.numpy(), 2 * x.numpy(), 0)
        free, total = torch.cuda.mem_get_info()
        with open("/proc/self/statm") as file:
            levels.append((int(file.read().split()[1]) * resource.getpagesize() / 1e6, (total - free) / 1e6))
    for where, before, after in zip(("host", "device"), *levels, strict=True):
        yield Figure(f"{where} memory after a million launches", "MB", after, "before", before, 0.99)


BENCHMARKS = [graph, copies, overlap, steady_memory]
