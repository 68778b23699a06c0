"""What the kernels that work along rows have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.ops.arrays import Array, empty, wide

LONGEST = 16384  # of a row that one block holds in registers
CHUNK = 4096  # of a longer row


def row_piece(width: int, longest: int = LONGEST) -> tuple[int, int]:
    """Whole rows if they fit, enough of them to fill a block, or else a chunk of one."""
    size = tw.next_power_of_2(width) if width <= longest else CHUNK
    return max(2048 // size, 1), size


def widened(tile: Any) -> Any:
    return tile.astype(wide(tile.dtype))


def sum_over_chunks(term: Callable[[int], Any], width: Any) -> Any:
    """The sum of the tiles `term(start)` along a row, as a tile of one column."""
    total = term(0)
    for start in range(CHUNK, width, CHUNK):
        total += term(start)
    return total.sum(axis=1, keepdims=True)


@tw.kernel
def _add_rows(out: tw.Out, parts: tw.In, ROWS: tw.Const) -> None:
    size, dtype = out.shape[0], parts.dtype
    total = tw.zeros((ROWS, size), dtype)
    for start in range(0, parts.shape[0], ROWS):
        total += parts.load((start, out.offset[0]), (ROWS, size))
    out.store(total.sum(axis=0))


def sum_of_rows(parts: Array, dtype: tw.DType) -> Array:
    """Partial results, added up in a fixed order."""
    out, rows = empty(parts, parts.shape[1:], dtype), min(tw.next_power_of_2(parts.shape[0]), 64)
    _add_rows(tw.partition(out, 2048 // rows), parts, rows)
    return out
