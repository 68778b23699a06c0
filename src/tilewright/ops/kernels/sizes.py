"""Tile sizes for lengths that are known only at a launch. Each new size is a compilation, so there are few."""

from __future__ import annotations

from typing import Any

import tilewright as tw
from tilewright.tile_sizes import VECTOR
from tilewright.tile_sizes import tile_size as tile_size


def rows_within(elements: int, width: int) -> int:
    """How many rows of this width to take together: as many as fit in `elements`, in doublings."""
    return 1 << max(elements // width, 1).bit_length() - 1


def within(length: Any, size: int) -> Any:
    """In a kernel, which places lie within a `length` whose `tile_size` this is. Most surely do, and need no test."""
    surely = max(size - max(size // 4, VECTOR), 0)
    return tw.arange(size, dtype=tw.int32) < max(tw.int32(length), surely)
