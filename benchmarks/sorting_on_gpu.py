"""Sorts, scans, top-k and `unique` across the whole device, beside PyTorch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from harness import Figure, device_seconds, rehearsed, require_close

import tilewright as tw
from tilewright import ops


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    ours: Callable[[tw.Tensor], Any]
    peer: Callable[[torch.Tensor], Any]
    target: float | None = None
    dtype: torch.dtype = torch.float32


def _stable(x: torch.Tensor) -> Any:
    return x.sort(stable=True)


CASES = [
    Case("tw.sort, 2²⁵ float32", (1 << 25,), tw.sort, lambda x: x.sort().values, 0.90),
    Case("tw.argsort, 2²⁵ float32", (1 << 25,), tw.argsort, lambda x: _stable(x).indices, 0.90),
    Case("ops.sort, 2²⁵ float32", (1 << 25,), ops.sort, _stable, 0.90),
    Case("ops.sort, 2²⁵ int64", (1 << 25,), ops.sort, _stable, dtype=torch.int64),
    Case("ops.sort, 2²⁵ bfloat16", (1 << 25,), ops.sort, _stable, dtype=torch.bfloat16),
    Case("ops.sort, 64 rows of 151,936", (64, 151_936), ops.sort, _stable),
    Case("ops.sort, 2²⁰ rows of 32", (1 << 20, 32), ops.sort, _stable),
    Case("top 50 of 64 rows of 151,936", (64, 151_936), lambda x: ops.topk(x, 50)[0], lambda x: x.topk(50)[0], 1.0),
    Case("top 1,000 of 2²⁷", (1 << 27,), lambda x: ops.topk(x, 1000)[0], lambda x: x.topk(1000)[0]),
    Case("tw.cumsum, 2²⁷ float32", (1 << 27,), tw.cumsum, lambda x: x.cumsum(0), 1.1),
    Case("tw.cumsum, 2²⁷ int64", (1 << 27,), tw.cumsum, lambda x: x.cumsum(0), dtype=torch.int64),
    Case("tw.cumsum down 8192² float32", (8192, 8192), lambda x: tw.cumsum(x, 0), lambda x: x.cumsum(0)),
    Case("tw.unique, 2²⁵ int32", (1 << 25,), tw.unique, torch.unique, dtype=torch.int32),
]


def _measure(case: Case) -> Iterator[Figure]:
    x = torch.randn(case.shape, device="cuda")
    x = (x if case.dtype.is_floating_point else x * 1e6).to(case.dtype)
    ours, peer = functools.partial(case.ours, tw.from_dlpack(x)), functools.partial(case.peer, x)
    found, expected = (y if isinstance(y, tuple) else (y,) for y in (ours(), peer()))
    for a, b in zip(found, expected, strict=True):
        require_close(case.name, torch.from_dlpack(a).double(), b.double(), 1e-3 if "cumsum" in case.name else 0)
    own, theirs = device_seconds([ours, peer], rounds=5, calls=5)
    yield Figure(case.name, "ms", own * 1e3, "PyTorch", theirs * 1e3, case.target)


@rehearsed(*(functools.partial(_measure, case) for case in CASES))
def sorting() -> Iterator[Figure]:
    for case in CASES:
        yield from _measure(case)


BENCHMARKS = [sorting]
