"""What the kernels that work along rows have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, require, strides_of, swapped, wide
from tilewright.ops.kernels.sizes import rows_within, tile_size
from tilewright.ops.memo import remembered

CHUNK = 4096  # of a row that is too long to be held whole
BLOCK_ELEMENTS = 16384  # that one block holds, with room for another beside it
_TILE_ELEMENTS = 4096  # enough to fill a block
_SIDE_BY_SIDE = 64  # bytes of rows that lie across memory
_MAX_SUMMED_ROWS = 64  # at a time


@remembered(lambda *operands: (operands[0].device, *[x.dtype for x in operands if x is not None]))
def longest_row(*operands: Array) -> int:
    """The most elements of a row that a piece should hold in registers, which with clusters is many blocks'."""
    tile_bytes = tw.target_info(operands[0].device)["tile_bytes"]
    size = max(wide(dtype_of(x)).size for x in operands if x is not None)
    return tile_bytes // size if tile_bytes > 16 * BLOCK_ELEMENTS else BLOCK_ELEMENTS


@functools.lru_cache(1024)
def row_piece(width: int, longest: int, elements: int | None = None) -> tuple[int, int]:
    """Choose a piece: enough whole rows to fill a block if a row fits, and otherwise a chunk of one row."""
    size = tile_size(width) if width <= longest else min(CHUNK, longest)
    return rows_within(elements or _TILE_ELEMENTS, size), size


class Rows(NamedTuple):
    """Tensors whose last axis is a row, and a piece for them, which has whole rows unless they are `chunked`."""

    tensors: list[Array]
    piece: tuple[int, ...]
    chunked: bool

    @staticmethod
    def of(*tensors: Array) -> Rows:
        """If the first one's rows lie across memory, a piece takes several that lie side by side."""
        x = tensors[0]
        across = _axis_across(x)
        lie_alike = all(_axis_across(other) == across for other in tensors[1:])  # or else one block must transpose
        longest = longest_row(*tensors) if lie_alike else BLOCK_ELEMENTS
        if across is None:
            rows = [as_rows(tensor) for tensor in tensors]
            return Rows(rows, row_piece(x.shape[-1], longest), x.shape[-1] > longest)
        together = _SIDE_BY_SIDE // min(dtype_of(x).size, 4)
        piece, chunked = [1] * x.ndim, x.shape[-1] > longest // together
        piece[-1] = 2 * CHUNK // together if chunked else tile_size(x.shape[-1])
        piece[across] = max(together, min(rows_within(_TILE_ELEMENTS, piece[-1]), tile_size(x.shape[across])))
        return Rows(list(tensors), tuple(piece), chunked)

    def result(self) -> Array:
        """A tensor like the first, with the same contiguous axis."""
        x = self.tensors[0]
        across = _axis_across(x)
        return empty(x) if across is None else swapped(empty(swapped(x, across)), across)

    def summary(self, count: int) -> tuple[Array, tuple[int, ...]]:
        """A tensor for so many statistics of each row, and its piece."""
        x = self.tensors[0]
        return empty(x, (*x.shape[:-1], count), wide(dtype_of(x))), (*self.piece[:-1], count)


def _axis_across(x: Array) -> int | None:
    """The contiguous axis, if that is not the last, and is long enough to read in vectors."""
    require(x.ndim, "this needs a tensor with at least one axis")
    strides = strides_of(x)
    found = (axis for axis in range(x.ndim - 1) if strides[axis] == 1 and x.shape[axis] >= 8)
    return None if strides[-1] == 1 else next(found, None)


def widened(tile: Any) -> Any:
    return tile.astype(wide(tile.dtype))


def sum_over_chunks(term: Callable[[int], Any], width: Any, chunk: int = CHUNK) -> Any:
    """Add up the tiles `term(start)` along their last axis, which the result keeps."""
    total = term(0)
    for start in range(chunk, width, chunk):
        total += term(start)
    return total.sum(axis=-1, keepdims=True)


@tw.kernel
def _add_rows(out: tw.Out, parts: tw.In, ROWS: tw.Const) -> None:
    shape = (ROWS, out.shape[0])
    total = tw.zeros(shape, parts.dtype)
    for start in range(0, parts.shape[0], ROWS):
        total += parts.load((start, out.offset[0]), shape)
    out.store(total.sum(axis=0))


def sum_of_rows(parts: Array, dtype: tw.DType) -> Array:
    """Add up the partial results that several blocks leave, in a fixed order, so that each run gives the same bits."""
    count, width = parts.shape
    out = empty(parts, (width,), dtype)
    rows = rows_within(min(2 * count, _MAX_SUMMED_ROWS), 1)
    _add_rows.using(stages=3)(tw.partition(out, _TILE_ELEMENTS // 2 // rows), parts, rows)
    return out
