"""Cuts a batch into chunks of heads, so that the gradient of one chunk's scores fits in a bounded workspace."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import tilewright as tw

WORKSPACE_BYTES = 2**29
_SIZES_TRIED = 16


class Chunk(NamedTuple):
    batches: slice
    heads: slice  # of keys


@functools.lru_cache(maxsize=256)
def chunks_of(
    batch: int, heads: int, fitting: int, blocks: int, multiprocessors: int, causal: bool, allowance: float
) -> list[Chunk]:
    """List the chunks, largest first. The workspace holds `fitting` heads, and each head takes `blocks` blocks.

    The list is empty if the chunks would underfill the GPU, and take over `allowance` times as long as one launch.
    """

    def waves(count: int) -> float:
        """Causal blocks are half as long on average, and the longest start first."""
        return max(count * blocks / multiprocessors / 2, 1) if causal else tw.cdiv(count * blocks, multiprocessors)

    def cut(batch_step: int, head_step: int) -> list[Chunk]:
        starts = itertools.product(range(0, batch, batch_step), range(0, heads, head_step))
        return [Chunk(slice(b, min(b + batch_step, batch)), slice(h, min(h + head_step, heads))) for b, h in starts]

    def time(chunks: list[Chunk]) -> float:
        return sum(waves(math.prod(part.stop - part.start for part in chunk)) for chunk in chunks)

    if fitting >= batch * heads:
        return cut(batch, heads)
    if fitting >= heads:
        ways = [cut(count, heads) for count in _nearly(fitting // heads)]
    else:
        ways = [cut(1, count) for count in _nearly(fitting)]
    best = min(ways, key=time, default=[])
    return best if time(best) <= allowance * waves(batch * heads) else []


def _nearly(most: int) -> range:
    return range(most, most // 2, -max(most // _SIZES_TRIED, 1))
