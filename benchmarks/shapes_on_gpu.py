"""Products of seeded shapes, untuned, beside cuBLAS."""

import functools
import math
import statistics
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

import kernels
import torch
from harness import Figure, device_seconds, rehearsed, require_close
from kernels_on_gpu import checked, launcher, random

from tilewright import ops

_SHAPES, _REHEARSALS = 60, 8
_SHORT_PRODUCT = 2e10  # multiply-adds


class Case(NamedTuple):
    m: int
    n: int
    k: int
    is_transposed: bool  # `b`

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k}{', B transposed' * self.is_transposed}"


def cases(seed: int, *, odd: bool) -> list[Case]:
    """Each shape comes twice, with `b` in both orders. With `odd`, N and K take turns to be."""
    draw, found = Random(seed), []

    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(draw.uniform(math.log(low), math.log(high))))

    for i in range(_SHAPES):
        m, sides = log_uniform(1, 16384), [8 * log_uniform(32, 4096) for _ in range(2)]
        sides[i % 2] += draw.choice((1, 3, 5, 7)) * odd
        found += [Case(m, *sides, is_transposed) for is_transposed in (False, True)]
    return found


def microseconds(case: Case) -> tuple[float, float]:
    """Ours, and cuBLAS's."""
    m, n, k, is_transposed = case
    a, b = random(m, k), random(n, k).T if is_transposed else random(k, n)
    runs = [functools.partial(multiply, a, b) for multiply in (ops.matmul, torch.matmul)]
    require_close(f"matmul, {case}", *(run()[:: m // 256 + 1].float() for run in runs), 1e-2)
    ours, peer = device_seconds(runs, rounds=3, calls=10 if m * n * k < _SHORT_PRODUCT else 2, pause=0.2)
    return 1e6 * ours, 1e6 * peer


def summary(name: str, chosen: list[Case], mean: float, lowest: float | None) -> Iterator[Figure]:
    times = {case: microseconds(case) for case in chosen}
    ours, peer = map(statistics.geometric_mean, zip(*times.values(), strict=True))
    yield Figure(f"ops.matmul, {name}, geometric mean", "us", ours, "cuBLAS", peer, mean)
    worst = min(times, key=lambda case: times[case][1] / times[case][0])
    yield Figure(f"its lowest, {worst}", "us", times[worst][0], "cuBLAS", times[worst][1], lowest)


def _rehearse(chosen: list[Case]) -> None:
    for case in chosen:
        microseconds(case)
        torch.cuda.empty_cache()


def _in_parts(chosen: list[Case]) -> list[functools.partial[None]]:
    return [functools.partial(_rehearse, chosen[i::_REHEARSALS]) for i in range(_REHEARSALS)]


_ALIGNED, _ODD = cases(0, odd=False), cases(1, odd=True)


@rehearsed(*_in_parts(_ALIGNED))
def matmul_shapes() -> Iterator[Figure]:
    yield from summary(f"{_SHAPES} shapes", _ALIGNED, 0.98, 0.8)


@rehearsed(*_in_parts(_ODD))
def odd_matmul_shapes() -> Iterator[Figure]:
    yield from summary(f"{_SHAPES} odd shapes", _ODD, 1.5, None)


@rehearsed()
def split_matmul() -> Iterator[Figure]:
    """The README's kernel, whose 32 pieces are too few unless the compiler splits their loop."""
    c, a, b = random(1024, 1024), random(1024, 8192), random(8192, 1024)
    ours = checked("matmul", launcher(kernels.matmul, c, (128, 256), a, b), c, a.float() @ b.float(), 4e-3)
    speed, peer = (2 * c.numel() * 8192 / t / 1e12 for t in device_seconds([ours, lambda: torch.matmul(a, b, out=c)]))
    yield Figure("matmul, 1024 x 1024 x 8192, in pieces of 128 x 256", "TFLOP/s", speed, "cuBLAS", peer, 0.9)


BENCHMARKS = [matmul_shapes, odd_matmul_shapes, split_matmul]
