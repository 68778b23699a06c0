"""How the benchmarks time things, and what they report."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

Run = Callable[[], Any]
_HEAD_START_CYCLES = 20_000_000  # 10 ms, in which the host gets so far ahead that its launches are not timed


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


def require_close(name: str, result: Any, expected: Any, tolerance: float) -> None:
    """For PyTorch tensors or NumPy arrays. A NaN never passes."""
    error = float((((result - expected) ** 2).sum() / (expected**2).sum()) ** 0.5)
    if not error <= tolerance:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.1e}")


def device_seconds(entrants: list[Run], rounds: int = 9, calls: int = 10) -> list[float]:
    """Median seconds a call on the GPU. Entrants take turns, after a pause, so that heat and clocks treat all alike."""
    import torch

    def turn(run: Run) -> float:
        time.sleep(0.03)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(_HEAD_START_CYCLES)
        run(), run()
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    return _medians(entrants, turn, rounds)


def host_seconds(entrants: list[Run], rounds: int, calls: int, drain: Run = lambda: None) -> list[float]:
    """Median seconds a call on the host. `drain` empties the GPU's queue between turns."""

    def turn(run: Run) -> float:
        run(), drain()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls

    return _medians(entrants, turn, rounds)


def _medians(entrants: list[Run], turn: Callable[[Run], float], rounds: int) -> list[float]:
    times = [turn(run) for _, run in itertools.product(range(rounds), entrants)]
    return [statistics.median(times[i :: len(entrants)]) for i in range(len(entrants))]
