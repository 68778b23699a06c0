"""Restates a complex product as one real product, with as many multiply-adds, whose operands are read where they lie.

The left operand has a row for each part of each of its rows, and the right one a column for each part of each column.
Each 2 by 2 block of their product then holds the four real products that make up one complex element.
"""

from __future__ import annotations

from typing import Any

from tilewright.dtypes import DType, float64
from tilewright.language.arithmetic import where
from tilewright.tensor_ops.creation import arange
from tilewright.tensor_ops.products.factors import restrided
from tilewright.tensors.geometry import Geometry


def contiguous_axis(matrix: Geometry) -> int | None:
    """Which of the last two axes can be read as real numbers, if either."""
    return next((axis for axis in (-1, -2) if matrix.strides[axis] == 1), None)


def as_real(x: Geometry, axis: int) -> Geometry:
    """The same memory as real numbers, with this one of the last two axes twice as long, and moved to the end."""
    order = [*range(len(x.shape) - 2), -3 - axis]
    shape, strides = [x.shape[i] for i in order], [2 * x.strides[i] for i in order]
    return restrided(x, [*shape, 2 * x.shape[axis]], [*strides, 1], x.dtype.fields[0].dtype)


def _rows_apart(dtype: DType) -> int:
    """How far apart the two parts of a row must lie for one thread to hold both: float64 uses `mma.sync`."""
    return 8 if dtype is float64 else 1


def left_factor(tile: Any, along_k: bool) -> Any:
    """From a tile of `as_real`, which is (m, 2k) or (k, 2m), make the matrix (2m, k)."""
    apart = _rows_apart(tile.dtype)
    if along_k:
        return tile.reshape(-1, apart, tile.shape[1] // 2, 2).permute(0, 3, 1, 2).reshape(2 * tile.shape[0], -1)
    return tile.reshape(tile.shape[0], -1, apart, 2).permute(1, 3, 2, 0).reshape(-1, tile.shape[0])


def right_factor(tile: Any, along_k: bool) -> Any:
    """From a tile that is (n, 2k) or (k, 2n), make the matrix (k, 2n)."""
    return tile.reshape(tile.shape[0], -1, 2).permute(1, 0, 2).reshape(-1, 2 * tile.shape[0]) if along_k else tile


def combined(blocks: Any) -> Any:
    """From the product (2m, 2n) of those two, make the complex product as real numbers, (m, 2n)."""
    rows, columns = blocks.shape
    parts = blocks.reshape(-1, 2, _rows_apart(blocks.dtype), columns // 2, 2)
    by_real, by_imaginary = parts[:, 0], parts[:, 1][..., ::-1]
    return (by_real + where(arange(2) == 0, -by_imaginary, by_imaginary)).reshape(rows // 2, columns)
