"""Integer and mask subscripts and `concatenate`, beside PyTorch. Our times include the wait for each check."""

import functools
import operator
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from harness import Figure, device_seconds, rehearsed

import tilewright as tw

_COUNT, _WIDTH = 1 << 26, 256


def _assign(target: Any, key: Any, value: Any) -> Any:
    target[key] = value
    return target


def _concatenate(*parts: Any) -> Any:
    return (tw.concatenate if isinstance(parts[0], tw.Tensor) else torch.cat)(parts)


def _searchsorted(a: Any, v: Any) -> Any:
    return (tw if isinstance(a, tw.Tensor) else torch).searchsorted(a, v)


def _nonzero(mask: Any) -> Any:
    return tw.nonzero(mask)[0] if isinstance(mask, tw.Tensor) else mask.nonzero()[:, 0]


def _figure(name: str, function: Callable[..., Any], *operands: Any, expected: Any = None) -> Figure:
    """Only the first operand may be written."""
    if expected is None:
        expected = function(operands[0].clone(), *operands[1:])
    ours = functools.partial(function, *(tw.from_dlpack(x) for x in (operands[0].clone(), *operands[1:])))
    if not torch.equal(torch.from_dlpack(ours()), expected):
        raise SystemExit(f"{name} is wrong")
    seconds, peer = device_seconds([ours, functools.partial(function, *operands)], rounds=5, calls=6)
    return Figure(name, "us", seconds * 1e6, "PyTorch", peer * 1e6, None)


def _last_wins(target: Any, index: Any, value: Any) -> Any:
    """PyTorch's own assignment lets any of the repeats win."""
    entries = torch.arange(len(index), device="cuda")
    last = torch.full_like(target, -1, dtype=torch.int64).scatter_reduce_(0, index, entries, "amax")
    return torch.where(last < 0, target, value[last])


@rehearsed()
def subscripts() -> Iterator[Figure]:
    v, w = (torch.randn(_COUNT, device="cuda") for _ in range(2))
    mask, index = w > 0, torch.randint(_COUNT, (_COUNT,), device="cuda")
    figures = [
        _figure("v[mask], 2^26 float32, half true", operator.getitem, v, mask),
        _figure("v[idx], 2^26 random indices", operator.getitem, v, index),
        _figure("v[idx] = w, 2^26 distinct indices", _assign, v.clone(), torch.randperm(_COUNT, device="cuda"), w),
        _figure("concatenate, 2 x 2^25 float32", _concatenate, v[: _COUNT // 2], w[: _COUNT // 2]),
    ]
    yield from figures
    ours, peer = map(statistics.geometric_mean, zip(*((figure.ours, figure.peer) for figure in figures), strict=True))
    yield Figure("those four, in the geometric mean", "us", ours, "PyTorch", peer, 0.90)
    matrix = v.view(-1, _WIDTH)
    yield _figure("m[idx], 2^18 rows of 256", operator.getitem, matrix, index[: len(matrix)] % len(matrix))
    yield _figure("v[idx] = w, with repeats", _assign, v.clone(), index, w, expected=_last_wins(v, index, w))
    yield _figure("v[idx] = w[0], with repeats", _assign, v.clone(), index, w[0])
    yield _figure("nonzero, 2^26 bools, half true", _nonzero, mask)
    yield _figure("searchsorted, 2^24 in 2^20", _searchsorted, v[: 1 << 20].sort().values, w[: 1 << 24])


BENCHMARKS = [subscripts]
