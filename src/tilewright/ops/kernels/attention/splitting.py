"""Chooses among how many blocks to split each sequence's keys, so that few queries still fill the GPU."""

from __future__ import annotations

import functools

import tilewright as tw

_MAX_PARTS = 128
# In the time that a block takes for a tile of keys: to start and end a piece, and to launch the kernel that combines.
_PIECE, _COMBINATION = 1, 3


def parts_for(pieces: int, tiles: int, multiprocessors: int) -> int:
    """`tiles` is the most that a piece may have to read."""
    if pieces >= 8 * multiprocessors or tiles <= _PIECE + _COMBINATION or not pieces:
        return 1
    return _cheapest(pieces, tiles, multiprocessors)


@functools.lru_cache(4096)
def _cheapest(pieces: int, tiles: int, multiprocessors: int) -> int:
    def cost(parts: int) -> int:
        waves = tw.cdiv(pieces * parts, multiprocessors)
        return waves * (tw.cdiv(tiles, parts) + _PIECE) + (_COMBINATION if parts > 1 else 0)

    best = min(range(1, min(tiles, _MAX_PARTS, 8 * multiprocessors // pieces) + 1), key=cost)
    return best if cost(best) < 0.9 * cost(1) else 1
