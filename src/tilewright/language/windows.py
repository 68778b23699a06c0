"""What every kind of view has: its place in its root, its subscripts and its checks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

from tilewright.axes import expand_key
from tilewright.dtypes import DType, bool_, int64
from tilewright.errors import CompileError
from tilewright.ir.core import Shape, Value
from tilewright.ir.ops import memory
from tilewright.ir.ops.tiles import Rearrangement
from tilewright.ir.ops.values import Cast
from tilewright.ir.roots import Root
from tilewright.language import arithmetic, checks, conversions, functions, grid_indices, operands, packing, trace
from tilewright.language.indexing import Axis, distance, spread_indices
from tilewright.language.tile import Tile


class View(trace.KernelObject):
    """A strided window on `root`, from the element at `starts`. A failed check clears `enabled`."""

    __slots__ = ("_axes", "_enabled", "_root", "_starts")

    def __init__(self, root: Root, starts: tuple[Any, ...], axes: tuple[Axis, ...], enabled: Any = True) -> None:
        self._root, self._starts, self._axes, self._enabled = root, starts, axes, enabled

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(axis.size for axis in self._axes)

    @property
    def dtype(self) -> DType:
        return self._root.element

    @property
    def ndim(self) -> int:
        return len(self._axes)

    @property
    def T(self) -> Self:
        """The view with its axes reversed."""
        return self.permute(tuple(reversed(range(self.ndim))))

    def permute(self, *order: Any) -> Self:
        """The view whose axis i is axis `order[i]` of this one."""
        axes = operands.axis_order(order[0] if len(order) == 1 else order, self.ndim)
        return self._like(self._starts, tuple(self._axes[axis] for axis in axes), self._enabled)

    def __iter__(self) -> Any:
        raise CompileError(f"cannot iterate over {self!r}", "Loop over range(x.shape[0]), and index it.")

    def __repr__(self) -> str:
        if self._root.table is not None:
            return f"the table {self._name}"
        return f"the {'array' if self._root.array else 'tensor'} {self._name}"

    @property
    def _name(self) -> str:
        return f"`{self._root.label}`"

    @classmethod
    def _plain_class(cls) -> Any:
        """Return the class that a subscript or a transposition of this one has."""
        return cls

    def _like(self, starts: tuple[Any, ...], axes: tuple[Axis, ...], enabled: Any) -> Self:
        return self._plain_class()(self._root, starts, axes, enabled)

    def _view(self, entries: list[Any]) -> Self:
        """Apply a subscript of scalars, slices and Nones."""
        starts = list(self._starts)
        axes = []
        enabled = self._enabled
        remaining = enumerate(self._axes)
        for entry in entries:
            if entry is None:
                axes.append(Axis(None, 1, 1, 1, True))
                continue
            i, axis = next(remaining)
            if isinstance(entry, slice):
                first, ok, narrowed = self._slice(i, entry)
                axes.append(narrowed)
            else:
                first = operands.to_scalar_index(entry)
                ok = self._check(i, first)
            enabled &= ok
            if axis.root is not None:
                starts[axis.root] += first * axis.step
        return self._like(tuple(starts), tuple(axes), enabled)

    def _slice(self, i: int, entry: slice) -> tuple[Any, Any, Axis]:
        """Slice axis `i`. Return the first index, whether the bounds are in range, and the new axis."""
        axis = self._axes[i]
        step = 1 if entry.step is None else operands.constant_int(entry.step, "a slice's step")
        if not 0 < abs(step * axis.step) < 2**31:
            raise CompileError(f"a slice's step cannot be {step}")
        if entry.start is None and entry.stop is None and step == 1:
            return 0, True, axis
        ok: Any = True
        start, stop = (0, axis.extent) if step > 0 else (axis.extent - 1, -1)
        if entry.start is not None:
            bound = operands.to_scalar_index(entry.start, "a slice's bound")
            # Going backward, the start is itself an element, so it cannot be the axis's end.
            ok &= self._check_bound(i, bound) if step > 0 else self._check(i, bound)
            start = operands.known(bound)
        if entry.stop is not None:
            bound = operands.to_scalar_index(entry.stop, "a slice's bound")
            ok &= self._check_bound(i, bound)
            stop = operands.known(bound)
        span = distance(start, stop) if step > 0 else distance(stop, start)
        length = functions.maximum(span if abs(step) == 1 else functions.cdiv(span, abs(step)), 0)
        extent = arithmetic.where(ok, length, 0)
        size = length if isinstance(length, int) else extent
        is_single = isinstance(size, int) and size == 1
        return start, ok, Axis(axis.root, axis.step * step, extent, size, is_single, is_sliced=True)

    def _check_bound(self, i: int, bound: Tile) -> Tile:
        axis = self._axes[i]
        message = f"slice bound {{0}} is out of range for axis {i} of {self._name}, which has size {{last}}"
        advice = grid_indices.advice_for(self._root, axis.root, bound) if self._root.piece else ""
        return self._in_range(bound, axis.extent + 1, message, advice=advice)

    def _check(self, i: int, index: Tile, active: Any = True) -> Tile:
        whose = f"this piece of {self._name}" if self._root.piece else self._name
        message = f"index {{0}} is out of range for axis {i} of {whose}, which has size {{1}}"
        if source := _input_holding(index):
            message = f"in `{source}`, {message}"
        advice = grid_indices.advice_for(self._root, self._axes[i].root, index)
        return self._in_range(index, self._axes[i].extent, message, active, advice)

    def _in_range(self, index: Tile, limit: Any, message: str, active: Any = True, advice: str = "") -> Tile:
        if self._root.unchecked:
            return conversions.to_tile(True)
        return checks.in_range(index, limit, message, active, advice)

    def _checked(self, index: Any, mask: Any, *shapes: Shape) -> tuple[list[Tile], Tile, Shape]:
        """Check a subscript that names elements. Return an index for each axis, a mask, and the elements' shape."""
        indices = spread_indices(expand_key(index, self.ndim), self._axes)
        shape = operands.common_shape(*(tile.shape for tile in indices), operands.shape_of(mask), *shapes)
        allowed = active = Tile(operands.to_mask(mask, shape))
        for i, tile in enumerate(indices):
            allowed &= self._check(i, tile, active)
        return indices, allowed, shape

    def _coordinates(self, indices: Sequence[Any]) -> list[Any]:
        """Give an element's position along each of the root's visible axes."""
        places = list(self._starts)
        for axis, index in zip(self._axes, indices, strict=True):
            if axis.root is not None:
                places[axis.root] = places[axis.root] + index * axis.step
        return places

    def _emit(self, word: int) -> Value:
        """Emit the `view` operation for one word of each element."""
        starts = (*self._starts, word) if self._root.has_word_axis else self._starts
        view = memory.View(
            starts=[operands.to_value(start, int64) for start in starts],
            extents=[operands.to_value(axis.extent, int64) for axis in self._axes],
            enabled=operands.to_value(self._enabled, bool_),
            root=self._root,
            axes=tuple(axis.root for axis in self._axes),
            steps=tuple(axis.step for axis in self._axes),
            is_piece=self._plain_class() is not type(self) and not self._root.rows,
            sliced=tuple(i for i, axis in enumerate(self._axes) if axis.is_sliced),
        )
        return trace.current().builder.shared(view, self._root.dtype)

    def _load(self, offset: Any, shape: Shape, fill: Any, *, forward: bool = True) -> Tile:
        offsets = self._offsets(offset)
        return self._read(shape, fill, lambda view, word: memory.Load(view, word, list(offsets), forward))

    def _gather(self, indices: list[Tile], allowed: Tile, shape: Shape, fill: Any) -> Tile:
        values = [operands.to_value(index, int64, shape) for index in indices]
        mask = operands.to_value(allowed, bool_, shape)
        return self._read(shape, fill, lambda view, word: memory.Gather(view, mask, word, list(values)))

    def _read(self, shape: Shape, fill: Any, access: Callable[[Value, Value], memory.ViewAccess]) -> Tile:
        """Read a tile one word at a time. `access` makes the operation from a view and that word of `fill`."""
        builder = trace.current().builder
        word_type = self._root.dtype
        fills = self._words(self._fill(fill))

        def word(i: int) -> Tile:
            return Tile(builder.result(access(self._emit(i), fills[i]._value), word_type, shape))

        return word(0) if self.dtype.is_real else packing.decode(self.dtype, shape, word, word_type)

    def _write(self, tile: Tile, offset: Any, mask: Any = True, *, forward: bool = True, adds: bool = False) -> None:
        for i, word in enumerate(self._words(tile)):
            store = memory.Store(
                view=self._emit(i),
                tile=word._value,
                mask=operands.to_mask(mask, tile.shape),
                offsets=self._offsets(offset),
                forward=forward,
                adds=adds,
            )
            trace.current().builder.insert(store)

    def _words(self, tile: Tile) -> list[Tile]:
        return [tile] if self.dtype.is_real else packing.encode(tile, self._root.dtype)

    def _fill(self, fill: Any) -> Tile:
        if operands.shape_of(fill):
            raise CompileError("`fill` must be a scalar", "Use tw.where to choose among tiles.")
        return conversions.to_stored(fill, self.dtype, "`fill`")

    def _offsets(self, offset: Any) -> list[Value]:
        offsets = (0,) * self.ndim if offset is None else operands.as_tuple(offset)
        if len(offsets) != self.ndim:
            raise CompileError(f"{self._name} has {self.ndim} axes, but {len(offsets)} offsets were given")
        return [operands.to_scalar_index(x, "an offset")._value for x in offsets]

    def _tile_shape(self, shape: Any) -> Shape:
        sizes = operands.tile_shape(shape)
        if len(sizes) != self.ndim:
            raise CompileError(f"this view of {self._name} has {self.ndim} axes, but the tile's shape is {sizes}")
        return sizes


class Grid(trace.KernelObject):
    """A view cut into tiles."""

    __slots__ = ("_fill", "_shape", "_view")

    def __init__(self, view: View, shape: Shape, fill: Any) -> None:
        self._view, self._shape, self._fill = view, shape, fill

    @property
    def shape(self) -> Shape:
        """The shape of each tile."""
        return self._shape

    @property
    def count(self) -> tuple[Any, ...]:
        """How many tiles lie along each axis, ragged ones too."""
        return tuple(
            functions.cdiv(axis.extent, size) for axis, size in zip(self._view._axes, self._shape, strict=True)
        )

    def __iter__(self) -> Any:
        raise CompileError("cannot iterate over a grid of tiles", "Loop over range(tiles.count[0]), and index it.")

    def __repr__(self) -> str:
        return f"the tiles of {self._view._name}"

    def _locate(self, key: Any) -> tuple[View, list[Tile]]:
        """Check a tile's numbers. Return the view, disabled if they are out of range, and the tile's offset."""
        view = self._view
        numbers = [operands.to_scalar_index(x, "a tile number") for x in operands.as_tuple(key)]
        if len(numbers) != view.ndim:
            raise CompileError(f"{self!r} lie along {view.ndim} axes, but {len(numbers)} indices were given")
        enabled = view._enabled
        for i, (number, count) in enumerate(zip(numbers, self.count, strict=True)):
            message = f"tile index {{0}} is out of range for axis {i} of {view._name}, which has {{1}} tiles"
            enabled &= view._in_range(number, count, message)
        offset = [number * size for number, size in zip(numbers, self._shape, strict=True)]
        located = copy.copy(view)  # which is still a whole piece, if the view is one
        located._enabled = enabled
        return located, offset


def _input_holding(index: Tile) -> str:
    """Name the parameter that an index was read from, if nothing has been computed from it since."""
    op = index._value.op
    while isinstance(op, Cast | Rearrangement) and op.operands[0].dtype.is_integer:
        op = op.operands[0].op
    if not isinstance(op, memory.Load | memory.Gather) or op.root.array or op.root.table or op.root.is_listing:
        return ""
    return op.root.name if op.fill.constant == 0 else ""  # another fill may itself be the index
