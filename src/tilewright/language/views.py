"""A kernel's view of a tensor argument, and the tiles that it loads and stores."""

from __future__ import annotations

from typing import Any

from tilewright.dtypes import DType, bool_, int64
from tilewright.errors import CompileError, describe
from tilewright.ir.core import Shape, Value
from tilewright.ir.program import Argument, Root
from tilewright.language import arithmetic, checks, composite, functions, operands, shapes, trace
from tilewright.language.indexing import Axis, distance, spread_indices
from tilewright.language.tile import Tile


class In:
    """A tensor parameter that a kernel may read all of, or a view of any tensor parameter."""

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
    def T(self) -> In:
        """The view with its axes reversed."""
        return self.permute(tuple(reversed(range(self.ndim))))

    def permute(self, *order: Any) -> In:
        """The view whose axis i is axis `order[i]` of this one."""
        axes = operands.axis_order(order[0] if len(order) == 1 else order, self.ndim)
        return In(self._root, self._starts, tuple(self._axes[axis] for axis in axes), self._enabled)

    def tiles(self, shape: Any, *, fill: Any = 0) -> Tiles:
        """This view cut into a grid of tiles of `shape`."""
        return Tiles(self, self._tile_shape(shape), fill)

    def load(self, offset: Any = None, shape: Any = None, *, fill: Any = 0) -> Tile:
        """The tile of `shape` at any element `offset`, negative too. What lies outside the view reads as `fill`."""
        shape = self._whole_shape("load") if shape is None else self._tile_shape(shape)
        return self._load(offset, shape, fill, forward=offset is None)

    def _load(self, offset: Any, shape: Shape, fill: Any, *, forward: bool = True) -> Tile:
        return self._read("load", shape, [], fill, self._offsets(offset), forward=forward)

    def _read(self, kind: str, shape: Shape, mask: list[Value], fill: Any, at: list[Value], **attrs: Any) -> Tile:
        builder, root, fills = trace.current().builder, self._root, self._words(self._fill(fill))

        def word(i: int) -> Tile:
            return Tile(builder.value(kind, [self._emit(i), *mask, fills[i]._value, *at], root.dtype, shape, **attrs))

        return word(0) if self.dtype.is_real else composite.decode(self.dtype, shape, word, root.dtype)

    def _words(self, tile: Tile) -> list[Tile]:
        return [tile] if self.dtype.is_real else composite.encode(tile, self._root.dtype)

    def load_like(self, piece: Out, *, fill: Any = 0) -> Tile:
        """The tile where `piece` lies. This view must have the partitioned tensor's shape, or broadcast to it."""
        if not isinstance(piece, Out):
            raise CompileError(f"load_like needs a tw.Out parameter, not {operands.name_of(piece)}")
        if self._root.writable:
            raise CompileError(f"`{self._root.name}` is a piece, not a whole tensor", "Read it with .load().")
        shape, lead, ours, theirs = piece._whole_shape("load_like"), piece.ndim - self.ndim, self._name, piece._name
        if lead < 0:
            message = f"{ours} has {self.ndim} axes, so its shape does not broadcast to {theirs}'s, with {piece.ndim}"
            raise checks.CertainFaultError(ValueError(describe(message, trace.current().builder.location)))
        for i, axis in enumerate(self._axes):
            if not axis.single:
                length = _length(piece._root, lead + i)
                message = (
                    f"axis {i} of {ours} has size {{0}}, so its shape does not broadcast to {theirs}'s, with {{1}}"
                )
                checks.require(axis.extent == length, "shape", message, axis.extent, length)
        spread = [True] * lead + [axis.single for axis in self._axes]
        offset = [0 if once else start for once, start in zip(spread, piece.offset, strict=True)]
        sizes = [1 if once else size for once, size in zip(spread, shape, strict=True)]
        tile = self._load(offset[lead:], tuple(sizes[lead:]), fill).broadcast_to(shape)
        inside = piece._inside([i for i, once in enumerate(spread) if once])
        return arithmetic.where(inside, tile, self._fill(fill))

    def gather(self, index: Any, *, mask: Any = True, fill: Any = 0) -> Tile:
        """The elements at an integer tile, or at a tuple of tiles, scalars and constant slices, as in NumPy."""
        indices = spread_indices(operands.expand_key(index, self.ndim), self._axes)
        shape = operands.common_shape(*(tile.shape for tile in indices), operands.shape_of(mask))
        active = Tile(operands.to_mask(mask, shape))
        allowed = active
        for i, tile in enumerate(indices):
            allowed &= self._check(i, tile, active)
        at = [operands.to_value(tile, int64, shape) for tile in indices]
        return self._read("gather", shape, [operands.to_value(allowed, bool_, shape)], fill, at)

    def store(self, tile: Any, *, offset: Any = None, mask: Any = True) -> None:
        """Write `tile`, broadcast to the whole piece, or as it is at `offset`. Nothing past the edge is written."""
        self._store(tile, offset, mask, forward=offset is None)

    def _store(self, tile: Any, offset: Any, mask: Any = True, *, forward: bool = True) -> None:
        if not self._root.writable:
            raise CompileError(
                f"{self._name} is a tw.In, which is read-only", "Declare it tw.Out, and pass a partition."
            )
        builder, value = trace.current().builder, operands.to_stored(tile, self.dtype, "the stored value")
        sizes = value.shape
        while len(sizes) > self.ndim and sizes[0] == 1:
            sizes = sizes[1:]
        shape = self._whole_shape("store") if offset is None else (1,) * (self.ndim - len(sizes)) + sizes
        if len(shape) != self.ndim or len(sizes) > self.ndim or operands.common_shape(sizes, shape) != shape:
            raise CompileError(f"a tile of shape {value.shape} does not fit {self._name}, of shape {self.shape}")
        for i, word in enumerate(self._words(value.reshape(sizes).broadcast_to(shape))):
            args = [self._emit(i), word._value, operands.to_mask(mask, shape), *self._offsets(offset)]
            builder.emit("store", args, forward=forward)

    def __getitem__(self, key: Any) -> Any:
        entries = operands.expand_key(key, self.ndim)
        if any(map(operands.shape_of, entries)) or (key is not ... and all(map(operands.is_number, entries))):
            return self.gather(key)
        return self._view(entries)

    def __setitem__(self, key: Any, value: Any) -> None:
        entries = operands.expand_key(key, self.ndim)
        if any(map(operands.shape_of, entries)):
            raise CompileError("a store through a tile of indices could write one element twice at once")
        whole = all(isinstance(entry, slice) and entry.start is entry.stop is entry.step is None for entry in entries)
        (self if whole else self._view(entries)).store(value)

    def __iter__(self) -> Any:
        raise CompileError(f"cannot iterate over {self!r}", "Loop over range(x.shape[0]), and index it.")

    def __repr__(self) -> str:
        return f"the tensor {self._name}"

    @property
    def _name(self) -> str:
        return f"`{self._root.name}`"

    def _view(self, entries: list[Any]) -> In:
        starts, axes, enabled = list(self._starts), [], self._enabled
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
        return In(self._root, tuple(starts), tuple(axes), enabled)

    def _slice(self, i: int, entry: slice) -> tuple[Any, Any, Axis]:
        axis = self._axes[i]
        step = 1 if entry.step is None else operands.constant_int(entry.step, "a slice's step")
        if not 0 < abs(step * axis.step) < 2**31:
            raise CompileError(f"a slice's step cannot be {step}")
        if entry.start is None and entry.stop is None and step == 1:
            return 0, True, axis
        ok: Any = True
        ends = [0, axis.extent] if step > 0 else [axis.extent - 1, -1]
        for which, given in enumerate((entry.start, entry.stop)):
            if given is not None:
                bound = operands.to_scalar_index(given, "a slice's bound")
                message = f"slice bound {{0}} is out of range for axis {i} of {self._name}, which has size {{last}}"
                backward_start = step < 0 and which == 0
                ok &= self._check(i, bound) if backward_start else checks.in_range(bound, axis.extent + 1, message)
                ends[which] = operands.known(bound)
        span = distance(*(ends if step > 0 else ends[::-1]))
        length = functions.maximum(span if abs(step) == 1 else functions.cdiv(span, abs(step)), 0)
        extent = arithmetic.where(ok, length, 0)
        size = length if isinstance(length, int) else extent
        return ends[0], ok, Axis(axis.root, axis.step * step, extent, size, isinstance(size, int) and size == 1)

    def _check(self, i: int, index: Tile, active: Any = True) -> Tile:
        whose = f"this piece of {self._name}" if self._root.writable else self._name
        message = f"index {{0}} is out of range for axis {i} of {whose}, which has size {{1}}"
        return checks.in_range(index, self._axes[i].extent, message, active)

    def _emit(self, word: int) -> Value:
        starts = (*self._starts, word) if self._root.has_word_axis else self._starts
        numbers = [operands.to_value(x, int64) for x in (*starts, *(axis.extent for axis in self._axes))]
        axes, steps = tuple(axis.root for axis in self._axes), tuple(axis.step for axis in self._axes)
        args = [operands.to_value(self._enabled, bool_), *numbers]
        attrs = {"root": self._root, "axes": axes, "steps": steps, "is_piece": isinstance(self, Out)}
        return trace.current().builder.pure("view", args, self._root.dtype, (), **attrs)

    def _fill(self, fill: Any) -> Tile:
        if operands.shape_of(fill):
            raise CompileError("`fill` must be a scalar", "Use tw.where to choose among tiles.")
        return operands.to_stored(fill, self.dtype, "`fill`")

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

    def _whole_shape(self, verb: str) -> Shape:
        if any(isinstance(operands.known(size), Tile) for size in self.shape):
            advice = "Partition it into powers of two, or walk over it with .tiles(shape)."
            raise CompileError(f"cannot {verb} all of {self._name} at once: its size is known only at run time", advice)
        return operands.tile_shape(self.shape)


class Out(In):
    """A parameter that is partitioned: each block may read and write its own piece, and nothing else of the tensor."""

    __slots__ = ("_index",)

    def __init__(self, root: Root) -> None:
        assert root.piece is not None
        index, starts, axes = [], [], []
        for i, (size, place) in enumerate(
            zip(root.piece[: root.visible_ndim], (*block_index(), *(0,) * root.ndim), strict=False)
        ):
            length = _length(root, i)
            index.append(0 if size is None else place)
            starts.append(0 if size is None else place * size)
            extent = length if size is None else 1 if size == 1 else functions.minimum(length - starts[-1], size)
            axes.append(Axis(i, 1, extent, length if size is None else size, size == 1))
        super().__init__(root, tuple(starts), tuple(axes))
        self._index = tuple(index)

    @property
    def index(self) -> tuple[Any, ...]:
        """This piece's position in the grid."""
        return self._index

    @property
    def offset(self) -> tuple[Any, ...]:
        """The position of this piece's first element in the tensor."""
        return self._starts

    @property
    def extent(self) -> tuple[Any, ...]:
        """This piece's real sizes, which are less than `shape` at a ragged edge."""
        return tuple(axis.extent for axis in self._axes)

    @property
    def valid(self) -> Tile:
        """A bool tile that is true at this piece's real elements."""
        return shapes.broadcast_to(self._inside(list(range(self.ndim))), self._whole_shape("mask"))

    def _inside(self, axes: list[int]) -> Any:
        shape, inside = self._whole_shape("mask"), True
        for i in axes:
            if shape[i] > 1:
                inside &= shapes.positions(shape, i) < self._axes[i].extent
        return inside


class Tiles:
    """A view cut into tiles. `[i, j]` loads one, and on a piece `[i, j] = tile` stores one."""

    __slots__ = ("_fill", "_shape", "_view")

    def __init__(self, view: In, shape: Shape, fill: Any) -> None:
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

    def __getitem__(self, key: Any) -> Tile:
        view, offset = self._locate(key)
        return view._load(offset, self._shape, self._fill)

    def __setitem__(self, key: Any, tile: Any) -> None:
        view, offset = self._locate(key)
        stored = operands.to_stored(tile, view.dtype, "the stored value")
        view._store(stored.broadcast_to(self._shape), offset)

    def __iter__(self) -> Any:
        raise CompileError("cannot iterate over a grid of tiles", "Loop over range(tiles.count[0]), and index it.")

    def __repr__(self) -> str:
        return f"the tiles of {self._view._name}"

    def _locate(self, key: Any) -> tuple[In, list[Tile]]:
        view, numbers = self._view, [operands.to_scalar_index(x, "a tile number") for x in operands.as_tuple(key)]
        if len(numbers) != view.ndim:
            raise CompileError(f"{self!r} lie along {view.ndim} axes, but {len(numbers)} indices were given")
        enabled = view._enabled
        for i, (number, count) in enumerate(zip(numbers, self.count, strict=True)):
            message = f"tile index {{0}} is out of range for axis {i} of {view._name}, which has {{1}} tiles"
            enabled &= checks.in_range(number, count, message)
        offset = [number * size for number, size in zip(numbers, self._shape, strict=True)]
        return In(view._root, view._starts, view._axes, enabled), offset


def whole_tensor(root: Root) -> In:
    """The value of a tensor parameter."""
    if root.writable:
        return Out(root)
    lengths = [_length(root, i) for i in range(root.visible_ndim)]
    return In(root, (0,) * len(lengths), tuple(Axis(i, 1, n, n, root.single[i]) for i, n in enumerate(lengths)))


def block_index() -> tuple[Any, ...]:
    """This block's position in the grid."""
    tracing = trace.current()
    return tuple(Tile(tracing.builder.pure("block_index", (), int64, axis=i)) for i in range(tracing.program.rank))


def grid_shape() -> tuple[Any, ...]:
    """The number of blocks along each axis of the grid."""
    tracing = trace.current()
    return tuple(Tile(tracing.builder.argument(Argument("grid", axis=i))) for i in range(tracing.program.rank))


def _length(root: Root, axis: int) -> Tile:
    return Tile(trace.current().builder.argument(Argument("shape", root.name, axis)))
