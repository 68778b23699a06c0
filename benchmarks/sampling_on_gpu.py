"""`ops.sample` beside the sort and `multinomial` with which PyTorch programs usually choose a token."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from harness import Figure, device_seconds, rehearsed

from tilewright import ops

CLASSES = 151_936
FILTERS = {"no filter": {}, "top-p 0.9": {"top_p": 0.9}, "top-k 50, top-p 0.9": {"top_k": 50, "top_p": 0.9}}
TEMPERATURE = 0.8


def filtered(logits: torch.Tensor, top_k: int | None = None, top_p: float | None = None) -> torch.Tensor:
    scores = logits.float() / TEMPERATURE
    if top_k:
        scores = scores.masked_fill(scores < scores.topk(top_k).values[:, -1:], -torch.inf)
    if top_p:
        ordered, places = scores.sort(descending=True)
        chances = ordered.softmax(-1)
        is_dropped = chances.cumsum(-1) - chances >= top_p
        scores = scores.scatter(-1, places, ordered.masked_fill(is_dropped, -torch.inf))
    return scores


def by_pytorch(logits: torch.Tensor, **filters: Any) -> torch.Tensor:
    return torch.multinomial(filtered(logits, **filters).softmax(-1), 1)


def _measure(name: str) -> Iterator[Figure]:
    for rows in (1, 32, 256):
        logits = (3 * torch.randn(rows, CLASSES, device="cuda")).bfloat16()  # top-p keeps a few hundred classes
        ours = functools.partial(ops.sample, logits, 0, temperature=TEMPERATURE, **FILTERS[name])
        kept = filtered(logits, **FILTERS[name]) > -torch.inf
        if (logits.gather(1, ours()[:, None]) < logits.masked_fill(~kept, torch.inf).amin(1, keepdim=True)).any():
            raise SystemExit(f"sample with {name} drew a class that the filter drops")
        own, theirs = device_seconds([ours, functools.partial(by_pytorch, logits, **FILTERS[name])], 3, pause=0.3)
        yield Figure(f"sample, {rows} × 151,936, {name}", "us", own * 1e6, "PyTorch", theirs * 1e6, None)


@rehearsed(*(functools.partial(_measure, name) for name in FILTERS))
def sampling() -> Iterator[Figure]:
    return itertools.chain.from_iterable(map(_measure, FILTERS))


BENCHMARKS = [sampling]
