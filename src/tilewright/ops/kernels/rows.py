"""What the kernels that work along rows have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.ops.arrays import Array, empty, wide

LONGEST = 16384  # of a row that one block holds in registers
CHUNK = 4096  # of a longer row
_TILE_ELEMENTS = 2048  # enough to fill a block
_MAX_SUMMED_ROWS = 64  # at a time


def row_piece(width: int, longest: int = LONGEST) -> tuple[int, int]:
    """Choose a piece: enough whole rows to fill a block if a row fits, and otherwise a chunk of one row."""
    size = tw.next_power_of_2(width) if width <= longest else CHUNK
    return max(_TILE_ELEMENTS // size, 1), size


def widened(tile: Any) -> Any:
    return tile.astype(wide(tile.dtype))


def sum_over_chunks(term: Callable[[int], Any], width: Any) -> Any:
    """Add up the tiles `term(start)` along a row, to a tile of one column."""
    total = term(0)
    for start in range(CHUNK, width, CHUNK):
        total += term(start)
    return total.sum(axis=1, keepdims=True)


@tw.kernel
def _add_rows(out: tw.Out, parts: tw.In, ROWS: tw.Const) -> None:
    shape = (ROWS, out.shape[0])
    total = tw.zeros(shape, parts.dtype)
    for start in range(0, parts.shape[0], ROWS):
        total += parts.load((start, out.offset[0]), shape)
    out.store(total.sum(axis=0))


def sum_of_rows(parts: Array, dtype: tw.DType) -> Array:
    """Add up the partial results that several blocks leave, in a fixed order, so that each run gives the same bits."""
    out = empty(parts, parts.shape[1:], dtype)
    rows = min(tw.next_power_of_2(parts.shape[0]), _MAX_SUMMED_ROWS)
    _add_rows(tw.partition(out, _TILE_ELEMENTS // rows), parts, rows)
    return out
