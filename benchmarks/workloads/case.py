"""What a workload is made of, and how it is checked and timed."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from harness import Benchmark, Figure, Run, flushed_seconds, rehearsed, require_close

import tilewright as tw

_TOLERANCE = 0.02
_MOST_CONFIGURATIONS = 4


class Case(NamedTuple):
    """Each run returns a tensor, or a tuple of them, to compare with `expected`."""

    ours: list[Run]
    peers: dict[str, list[Run]]
    expected: Any
    reset: Run = lambda: None  # restores what a run changes in place
    bytes_moved: int = 0  # if given, a copy that moves as many is a peer too


def random(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> torch.Tensor:
    return (torch.randn(shape) * scale).to(dtype)


def blank(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """An output, in which whatever is left unwritten fails the check."""
    return torch.full(shape, torch.nan, dtype=dtype)


def configured(launch: Callable[..., Any], *configurations: tuple[Any, ...]) -> list[Run]:
    return [functools.partial(launch, *configuration) for configuration in configurations]


def check(name: str, case: Case) -> None:
    """Runs share their outputs, so each one's are spoiled before the next."""
    if len(case.ours) > _MOST_CONFIGURATIONS:
        raise SystemExit(f"{name} has more than {_MOST_CONFIGURATIONS} configurations")
    for entrant, runs in {"tilewright": case.ours, **case.peers}.items():
        for number, run in enumerate(runs):
            case.reset()
            results = _as_tuple(run())
            tw.synchronize()
            for result, expected in zip(results, _as_tuple(case.expected), strict=True):
                require_close(f"{name} by {entrant}, entrant {number},", result.float(), expected.float(), _TOLERANCE)
                result.fill_(torch.nan)


def figures(name: str, case: Case, target: float, against: str | None) -> Iterator[Figure]:
    """If the target is `against` one peer and another is faster, that one has a second figure."""

    def microseconds(runs: list[Run]) -> float:
        case.reset()
        return 1e6 * min(flushed_seconds(runs))

    ours = microseconds(case.ours)
    peers = {peer: microseconds(runs) for peer, runs in case.peers.items()}
    if case.bytes_moved:
        source = torch.randint(256, (case.bytes_moved // 2,), dtype=torch.uint8, device="cuda").view(torch.bfloat16)
        peers["a copy"] = microseconds([functools.partial(torch.empty_like(source).copy_, source)])
    fastest = min(peers, key=peers.__getitem__)
    named = against or fastest
    yield Figure(name, "us", ours, named, peers[named], target)
    if fastest != named:
        yield Figure(name, "us", ours, fastest, peers[fastest], None)


def workload(
    name: str, build: Callable[..., Case], target: float = 0.85, against: str | None = None, **options: Any
) -> Benchmark:
    """`build` takes the options, and makes its tensors on PyTorch's default device."""

    @rehearsed()
    def benchmark() -> Iterator[Figure]:
        torch.manual_seed(0)
        with torch.device("cuda"):
            case = build(**options)
        check(name, case)
        yield from figures(name, case, target, against)

    benchmark.__name__ = name
    return benchmark


def _as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
