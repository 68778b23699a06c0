"""How the benchmarks time things, and what they report."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Run = Callable[[], Any]
_HEAD_START_CYCLES = 20_000_000  # 10 ms, in which the host gets so far ahead that its launches are not timed
is_rehearsal = False  # if so, what would be timed on the GPU runs once, and its time is NaN


class Figure(NamedTuple):
    """`ratio` is our speed over the peer's, whatever the unit."""

    name: str
    unit: str
    ours: float
    peer_name: str
    peer: float
    target: float | None

    @property
    def ratio(self) -> float:
        return self.ours / self.peer if self.unit.endswith("/s") else self.peer / self.ours


Benchmark = Callable[[], Iterator[Figure]]


def rehearsed(*parts: Run) -> Callable[[Benchmark], Benchmark]:
    """Mark a benchmark as slow to compile. These parts, or else all of it, run beforehand beside others.

    A rehearsal must store nothing that it chose by timing, and should need at most a few GB of the GPU's memory.
    """

    def mark(benchmark: Any) -> Benchmark:
        benchmark.rehearsals = parts or (benchmark,)
        return benchmark

    return mark


def require_close(name: str, result: Any, expected: Any, tolerance: float) -> None:
    """For PyTorch tensors or NumPy arrays. A NaN never passes."""
    error = float((((result - expected) ** 2).sum() / (expected**2).sum()) ** 0.5)
    if not error <= tolerance:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.1e}")


def device_seconds(entrants: list[Run], rounds: int = 9, calls: int = 10, pause: float = 1) -> list[float]:
    """Median seconds a call on the GPU. Entrants take turns, after a pause, so that heat and clocks treat all alike.

    `pause` scales that, and the host's head start.
    """
    import torch

    def turn(run: Run) -> float:
        time.sleep(0.03 * pause)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(int(_HEAD_START_CYCLES * pause))
        run(), run()
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    return _untimed(entrants) if is_rehearsal else _medians(entrants, turn, rounds)


def flushed_seconds(entrants: list[Run]) -> list[float]:
    """Median seconds a call on the GPU, with L2 flushed before each."""
    from triton.testing import do_bench

    if is_rehearsal:
        return _untimed(entrants)
    return [do_bench(run, warmup=5, rep=30, return_mode="median") / 1e3 for run in entrants]


def host_seconds(entrants: list[Run], rounds: int, calls: int, drain: Run = lambda: None) -> list[float]:
    """Median seconds a call on the host. `drain` empties the GPU's queue between turns."""

    def turn(run: Run) -> float:
        run(), drain()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls

    return _medians(entrants, turn, rounds)


def _untimed(entrants: list[Run]) -> list[float]:
    for run in entrants:
        run()
    return [math.nan] * len(entrants)


def _medians(entrants: list[Run], turn: Callable[[Run], float], rounds: int) -> list[float]:
    times = [turn(run) for _, run in itertools.product(range(rounds), entrants)]
    return [statistics.median(times[i :: len(entrants)]) for i in range(len(entrants))]
