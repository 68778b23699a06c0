"""The reference interpreter's matrix products, reductions and scans."""

from __future__ import annotations

import numpy as np

from tilewright.dtypes import convert, float64
from tilewright.ir.core import Value
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.evaluate import EVALUATORS
from tilewright.ir.ops.control import Exit
from tilewright.ir.ops.tiles import Combining, Dot, Reduce, Scan, is_zeros
from tilewright.ir.ops.values import Apply
from tilewright.simulator.interpreter import Mask
from tilewright.simulator.reference.core import BlocksCore

_UFUNC_COMBINERS = ("add", "mul", "minimum", "maximum", "and", "or", "xor")


class Tiles(BlocksCore):
    def on_dot(self, op: Dot, active: Mask) -> np.ndarray:
        product = self._product(op)
        if op.subtracts:
            return self.values[op.accumulator] - product
        if is_zeros(op.accumulator):
            return product
        return self.values[op.accumulator] + product

    def _product(self, op: Dot) -> np.ndarray:
        left, right = self.values[op.left], self.values[op.right]
        dtype = op.result.dtype
        if dtype.is_integer and left.itemsize == 1:  # exact in float64, where NumPy has a fast product
            return (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64).astype(dtype.numpy)
        # BLAS rounds by position, which no GPU does. That would show in a product whose elements are compared.
        working = float64 if dtype.is_float and op not in self.outline.products_only_added else dtype
        return convert(convert(left, working) @ convert(right, working), dtype)

    def on_reduce(self, op: Reduce, active: Mask) -> list[np.ndarray]:
        tiles = self.arrays(op.tiles)
        axes = [axis + 1 for axis in op.axes]
        if ufunc := _ufunc(op):
            return [ufunc.reduce(tiles[0], tuple(axes), tiles[0].dtype, keepdims=True)]
        kept = [axis for axis in range(tiles[0].ndim) if axis not in axes]
        rows = [tile.transpose(*kept, *axes).reshape(len(tile), op.result.size, -1) for tile in tiles]
        while rows[0].shape[-1] > 1:
            even = rows[0].shape[-1] // 2 * 2
            pairs = self._combine(op, active, [row[..., :even:2] for row in rows], [row[..., 1::2] for row in rows])
            odd = (
                np.broadcast_to(row[..., even:], (*pair.shape[:-1], row.shape[-1] - even))
                for pair, row in zip(pairs, rows, strict=True)
            )
            rows = [np.concatenate(parts, -1) for parts in zip(pairs, odd, strict=True)]
        return [row.reshape(len(row), *op.result.shape) for row in rows]

    def on_scan(self, op: Scan, active: Mask) -> list[np.ndarray]:
        tiles = self.arrays(op.tiles)
        axis = op.axis + 1
        if ufunc := _ufunc(op):
            return [ufunc.accumulate(tiles[0], axis, tiles[0].dtype)]
        rows = [np.moveaxis(np.broadcast_to(tile, (len(active), *tile.shape[1:])), axis, -1) for tile in tiles]
        gap = 1
        while gap < rows[0].shape[-1]:  # Hillis and Steele's scan
            tails = self._combine(op, active, [row[..., :-gap] for row in rows], [row[..., gap:] for row in rows])
            rows = [np.concatenate([row[..., :gap], tail], -1) for row, tail in zip(rows, tails, strict=True)]
            gap *= 2
        return [np.moveaxis(row, -1, axis) for row in rows]

    def _combine(
        self, op: Combining, active: Mask, earlier: list[np.ndarray], later: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Run the combining function, which has no branches, on whole arrays of elements."""
        local = dict(zip(op.combine.params, [*earlier, *later], strict=True))
        scalar_shape = (-1,) + (1,) * (earlier[0].ndim - 1)

        def get(value: Value) -> np.ndarray:
            return local[value] if value in local else self.values[value].reshape(scalar_shape)

        *body, last = op.combine.ops
        for inner in body:
            if inner.operands:
                local[inner.result] = EVALUATORS[inner.kind](inner, *map(get, inner.operands))
            elif inner.kind in EVALUATORS:
                self.values[inner.result] = EVALUATORS[inner.kind](inner)
            else:  # an argument or a block's index
                self.values[inner.result] = getattr(self, f"on_{inner.kind}")(inner, active)
        assert isinstance(last, Exit)
        return list(np.broadcast_arrays(*map(get, last.values), *earlier)[: len(earlier)])


def _ufunc(op: Combining) -> np.ufunc | None:
    """Return the NumPy function that does just what the combining function does, if there is one."""
    match op.combine.ops:
        case [Apply() as only, Exit() as last] if only.kind in _UFUNC_COMBINERS:
            if only.inputs == op.combine.params and last.values == [only.result]:
                function = ELEMENTWISE[only.kind].numpy
                assert isinstance(function, np.ufunc)
                return function
    return None
