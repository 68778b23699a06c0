"""Thread kernels whose loops depend on data, with every check on, against the same kernels in unchecked CUDA C++."""

import functools
from collections.abc import Iterator

import torch
from cuda_library import launcher
from harness import Figure, Run, device_seconds, rehearsed, require_close
from threads import cell_lists, merge, traversal

import tilewright as tw

_peer = functools.partial(launcher, "irregular_peers.cu")


def _race(name: str, ours: Run, theirs: Run, out: torch.Tensor, tolerance: float) -> Figure:
    results = []
    for run in (ours, theirs):
        out.zero_()
        run()
        results.append(out.double().nan_to_num(nan=torch.nan, posinf=0))  # a ray that hits nothing
    require_close(name, *results, tolerance)
    our_time, their_time = device_seconds([ours, theirs])
    return Figure(name, "ms", our_time * 1e3, "CUDA C++", their_time * 1e3, 0.9)


def _viewed(words: torch.Tensor, dtype: tw.DType) -> tw.Tensor:
    return tw.from_dlpack(words).reinterpret(dtype).reshape(-1)


@rehearsed()
def hierarchy() -> Iterator[Figure]:
    rays = 1 << 20
    nodes, *vectors = (torch.tensor(x, device="cuda") for x in traversal.scene(1 << 16, rays))
    distances = torch.empty(rays, device="cuda")
    given = _viewed(nodes, traversal.Node), *(_viewed(x, traversal.Vector) for x in vectors)
    ours = functools.partial(traversal.first_hits, tw.partition(distances, 128), *given)
    theirs = _peer("first_hits", distances, nodes, *vectors, rays)
    yield _race("traversal, 2²⁰ rays and 2¹⁶ spheres", ours, theirs, distances, 1e-2)  # rounding moves grazing rays


@rehearsed()
def merging() -> Iterator[Figure]:
    n = 1 << 24
    a, b = (torch.randint(1 << 30, (n,), dtype=torch.int32, device="cuda").sort().values for _ in range(2))
    merged = a.new_empty(2 * n)
    ours = functools.partial(merge.merge, tw.partition(merged, merge.THREADS * merge.ITEMS), a, b)
    yield _race("merge, 2 × 2²⁴ int32", ours, _peer("merge", merged, a, b, n, n), merged, 0)


@rehearsed()
def cells() -> Iterator[Figure]:
    n, side = 1 << 21, 64
    points, starts = (torch.tensor(x, device="cuda") for x in cell_lists.in_cells(n, side))
    forces = torch.empty_like(points)
    out, given = (_viewed(x, cell_lists.Point) for x in (forces, points))
    ours = functools.partial(cell_lists.repel, out.partition(128), given, starts, side)
    yield _race("cell lists, 2²¹ particles", ours, _peer("repel", forces, points, starts, side, n), forces, 1e-4)


BENCHMARKS = [hierarchy, merging, cells]
