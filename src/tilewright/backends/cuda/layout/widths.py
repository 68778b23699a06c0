"""Decides how wide the runs are in which threads hold a tile whose rows start misaligned."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from tilewright.backends.cuda.memory.access import Access
from tilewright.ir.core import Value

_SHORT_ROW = 256  # elements


class Wish(NamedTuple):
    """An access, and the width of the vectors that shifting would give it, if it can be shifted."""

    tile: Value
    access: Access
    shifted_width: int | None = None
    is_staged: bool = False


def suits_vectors(wish: Wish, neighbours: Collection[Wish]) -> bool:
    """Shared memory shifts single elements for free, and whole vectors at a price.

    That is worth paying only for the sake of an aligned neighbour, which would otherwise move an element at a time.
    """
    if wish.shifted_width is None:
        return False
    length = 1 << len(wish.access.inner_bits)
    aligned = [
        other for other in neighbours if other.shifted_width is None and other.access.width >= wish.shifted_width
    ]
    return any(other.tile.size == wish.tile.size or other.tile.size >= length > _SHORT_ROW for other in aligned)
