"""Sends each access to a piece of several chosen rows through the table that says where they lie.

Until here, such a piece's coordinates count in its list of indices, as if its rows lay together. That is what the
proofs need: the indices are distinct, so two elements are the same exactly if those coordinates are.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.dtypes import int64
from tilewright.ir.core import Op, Shape, Value, types_of
from tilewright.ir.ops.memory import Atomic, Gather, Load, MemoryAccess, Read, Store, View, Write
from tilewright.ir.ops.tiles import Arange
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.roots import ROW_BIAS, Argument, Root


def locate_rows(program: Program) -> Program:
    return _Locator(program).run(program) if any(root.is_scattered for root in program.roots.values()) else program


class _Locator(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, MemoryAccess) or not op.root.is_scattered:
            return super().rewrite(op, operands)
        access, types = op.with_operands(operands), types_of(op.results)
        match access:
            case Read() | Write():
                return self._run(access, len(op.values if isinstance(op, Write) else op.results))
            case Atomic():
                access.coordinates, access.mask = self._located(op.root, access.coordinates, access.mask)
            case Gather():
                access = self._gather(access, access.indices, access.mask, op.result.shape)
            case Load():
                access = self._tile(access, op.result.shape)
            case Store():
                access = self._tile(access, access.tile.shape)
                types = [access.value.type] if isinstance(access, Atomic) else []
            case _:
                raise AssertionError(f"`{op.kind}` cannot reach chosen rows")
        return self.builder.insert(access, types).results

    def _run(self, op: Read | Write, count: int) -> list[Value]:
        """A thread's run of elements. One that goes down the rows is taken apart."""
        builder = self.builder
        parts, size = (count, 1) if op.axis == 0 else (1, count)
        results: list[Value] = []
        for i in range(parts):
            first, *others = op.coordinates
            coordinates, mask = self._located(op.root, [builder.add(first, i * op.step), *others], op.mask)
            axis = op.axis or None
            if isinstance(op, Read):
                read = Read(mask, coordinates, op.root, axis, op.step)
                results += builder.insert(read, [(op.root.dtype, ())] * size).results
            else:
                builder.insert(Write(mask, coordinates, op.values[i : i + size], op.root, axis, op.step))
        return results

    def _tile(self, op: Load | Store, shape: Shape) -> Any:
        """A tile within one row stays a plain access. Any other becomes a gather or a scatter."""
        builder, window = self.builder, op.window
        down = window.axes.index(0) if 0 in window.axes else None
        if down is None or shape[down] == 1:
            return self._within_row(op, down)
        indices = [builder.add(offset, self._positions(shape, axis)) for axis, offset in enumerate(op.offsets)]
        mask = op.mask if isinstance(op, Store) else builder.true()
        for index, extent in zip(indices, window.extents, strict=True):
            mask = builder.and_(mask, self._is_inside(index, extent, op.forward))
        if isinstance(op, Load):
            return self._gather(op, indices, mask, shape)
        coordinates, mask = self._elements(window, indices, mask, shape)
        return Atomic(mask, op.tile, op.tile, coordinates, op.root, "store", "relaxed")

    def _within_row(self, op: Load | Store, down: int | None) -> Load | Store:
        builder, window = self.builder, op.window
        starts, extents, enabled = list(window.starts), list(window.extents), window.enabled
        if down is not None:
            enabled = builder.and_(enabled, self._is_inside(op.offsets[down], extents[down], op.forward))
            starts[0] = builder.add(starts[0], builder.mul(op.offsets[down], window.steps[down]))
            op.offsets[down], extents[down] = builder.const(0, int64), builder.const(1, int64)
        starts, enabled = self._located(op.root, starts, enabled)
        view = View(enabled, starts, extents, op.root, window.axes, window.steps, is_piece=False)
        op.view = builder.shared(view, op.root.dtype)
        return op

    def _gather(self, op: Load | Gather, indices: list[Value], mask: Value, shape: Shape) -> Gather:
        coordinates, mask = self._elements(op.window, indices, mask, shape)
        return Gather(self._whole(op.root), mask, op.fill, coordinates)

    def _elements(self, window: View, indices: list[Value], mask: Value, shape: Shape) -> tuple[list[Value], Value]:
        """Where the elements at these indices of a view lie in the tensor, and which of them exist."""
        builder = self.builder
        coordinates = builder.coordinates_in(window, window.starts, indices)
        coordinates, mask = self._located(window.root, coordinates, builder.and_(mask, window.enabled))
        return [builder.broadcast(x, shape) for x in coordinates], builder.broadcast(mask, shape)

    def _located(self, root: Root, coordinates: list[Value], mask: Value) -> tuple[list[Value], Value]:
        """Look up the row, and mask off an index of -1."""
        builder, table = self.builder, replace(self._program.roots[root.rows], unchecked=True)
        place, is_listed = builder.cast(coordinates[0], int64), mask
        if mask.shape:  # a lookup that is the same all along a row lets the row move in vectors
            is_listed = self._is_inside(place, builder.argument(root.length(0)), is_forward=False)
        if self._program.threads:
            entry = builder.result(Read(is_listed, [place], table, None, 1), table.dtype)
        else:
            lookup = Gather(self._whole(table), is_listed, builder.const(0, table.dtype), [place])
            entry = builder.result(lookup, table.dtype, place.shape)
        row = builder.cast(builder.sub(entry, ROW_BIAS), int64)
        # The host checks the length too, but another library's array may shrink without saying so.
        exists = self._is_inside(row, builder.argument(Argument("shape", root.name, 0)), is_forward=False)
        return [row, *coordinates[1:]], builder.and_(mask, exists)

    def _whole(self, root: Root) -> Value:
        builder, axes = self.builder, tuple(range(root.ndim))
        extents = [builder.argument(Argument("shape", root.name, axis)) for axis in axes]
        starts = [builder.const(0, int64)] * root.ndim
        view = View(builder.true(), starts, extents, root, axes, (1,) * root.ndim, is_piece=False)
        return builder.shared(view, root.dtype)

    def _positions(self, shape: Shape, axis: int) -> Value:
        builder = self.builder
        if shape[axis] == 1:
            return builder.const(0, int64)
        along = builder.shared(Arange(), int64, (shape[axis],))
        return builder.broadcast(builder.reshape(along, (shape[axis],) + (1,) * (len(shape) - 1 - axis)), shape)

    def _is_inside(self, index: Value, extent: Value, is_forward: bool) -> Value:
        below = self.builder.lt(index, extent)
        return below if is_forward else self.builder.and_(below, self.builder.le(0, index))
