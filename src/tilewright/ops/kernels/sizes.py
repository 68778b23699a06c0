"""Tile sizes for lengths that are known only at a launch. Each new size is a compilation, so there are few."""

from __future__ import annotations

from typing import Any

import tilewright as tw

_VECTOR = 16  # elements, so that rows of any type keep their alignment


def tile_size(length: int) -> int:
    """The least that holds `length`, of four sizes in each octave."""
    length = max(int(length), 1)
    octave = 1 << (length - 1).bit_length()
    step = max(octave // 8, min(octave, _VECTOR))
    return -(-length // step) * step


def rows_within(elements: int, width: int) -> int:
    """How many rows of this width to take together: as many as fit in `elements`, in doublings."""
    return 1 << max(elements // width, 1).bit_length() - 1


def within(length: Any, size: int) -> Any:
    """In a kernel, which places lie within a `length` whose `tile_size` this is. Most surely do, and need no test."""
    surely = max(size - max(size // 4, _VECTOR), 0)
    return tw.arange(size, dtype=tw.int32) < max(tw.int32(length), surely)
