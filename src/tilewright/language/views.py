"""A kernel's view of a tensor argument, and the tiles that it loads and stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.axes import expand_key
from tilewright.dtypes import int64
from tilewright.errors import CompileError, describe
from tilewright.hints import TileOrView
from tilewright.ir.core import Shape
from tilewright.ir.ops.tiles import BlockIndex
from tilewright.ir.roots import ROW_BIAS, Argument, Root
from tilewright.language import arithmetic, atomics, checks, conversions, elements, functions, operands, shapes, trace
from tilewright.language.indexing import Axis, names_elements
from tilewright.language.tile import Tile
from tilewright.language.windows import Grid, View

# Of the table that lists a split output's pieces. It counts segments from 1, and has only zeros if its check failed.
SPLIT_COLUMNS = ("start", "extent", "segment", "index")


class In(View):
    """A tensor parameter that a kernel may read all of; also a view of any plain parameter, or of a kernel's array."""

    __slots__ = ()

    def tiles(self, shape: Any, *, fill: Any = 0) -> Tiles:
        """This view cut into a grid of tiles of `shape`."""
        return Tiles(self, self._tile_shape(shape), fill)

    def load(self, offset: Any = None, shape: Any = None, *, fill: Any = 0) -> Tile:
        """The tile of `shape` at any element `offset`, negative too. What lies outside the view reads as `fill`."""
        shape = self._whole_shape("load") if shape is None else self._tile_shape(shape)
        if trace.current().program.threads:
            return self.gather((), fill=fill)
        return self._load(offset, shape, fill, forward=offset is None)

    def load_like(self, piece: Out, *, fill: Any = 0) -> Tile:
        """The tile where `piece` lies. This view must have the partitioned tensor's shape, or broadcast to it."""
        if not isinstance(piece, Out):
            raise CompileError(f"load_like needs a tw.Out parameter, not {operands.name_of(piece)}")
        if self._root.writable:
            raise CompileError(f"{self._name} is a piece, not a whole tensor", "Read it with .load().")
        shape = piece._whole_shape("load_like")
        lead = piece.ndim - self.ndim  # the axes that broadcasting puts in front
        ours, theirs = self._name, piece._name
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
        repeats = [True] * lead + [axis.single for axis in self._axes]
        offset = [0 if repeated else start for repeated, start in zip(repeats, piece.offset, strict=True)]
        sizes = [1 if repeated else size for repeated, size in zip(repeats, shape, strict=True)]
        tile = self._load(offset[lead:], tuple(sizes[lead:]), fill).broadcast_to(shape)
        # The load clips to the tensor. That leaves the broadcast axes, and a split piece's end, to be masked.
        inside = piece._inside([i for i, repeated in enumerate(repeats) if repeated or piece._is_split(i)])
        return arithmetic.where(inside, tile, self._fill(fill))

    def gather(self, index: Any, *, mask: Any = True, fill: Any = 0) -> Tile:
        """The elements at an integer tile, or at a tuple of tiles, scalars and constant slices, as in NumPy."""
        indices, allowed, shape = self._checked(index, mask)
        if trace.current().program.threads:
            element = elements.read_valid(self, indices, allowed)
            if self._root.rows and not (isinstance(fill, int) and fill == 0):
                mask = Tile(operands.to_mask(mask, ())) & self._has_row(indices, allowed)
            return element if mask is True else arithmetic.where(mask, element, self._fill(fill))
        return self._gather(indices, allowed, shape, fill)

    def store(self, tile: Any, *, offset: Any = None, mask: Any = True) -> None:
        """Write `tile`, broadcast to the whole piece, or as it is at `offset`. Nothing past the edge is written."""
        self._require_writable()
        value = conversions.to_stored(tile, self.dtype, "the stored value")
        sizes = value.shape
        while len(sizes) > self.ndim and sizes[0] == 1:
            sizes = sizes[1:]
        shape = self._whole_shape("store") if offset is None else (1,) * (self.ndim - len(sizes)) + sizes
        if len(shape) != self.ndim or len(sizes) > self.ndim or operands.common_shape(sizes, shape) != shape:
            raise CompileError(f"a tile of shape {value.shape} does not fit {self._name}, of shape {self.shape}")
        if trace.current().program.threads:
            elements.write_valid(self, [], Tile(operands.to_mask(mask, ())), value)
        else:
            self._write(value.reshape(sizes).broadcast_to(shape), offset, mask, forward=offset is None)

    def _has_row(self, indices: Sequence[Tile], allowed: Tile) -> Any:
        """Whether an element of an output with `rows` lies in a row, and not at an index of -1."""
        if not self._root.is_scattered:
            return self._enabled
        return _listed(self._root.rows, self._coordinates(indices)[0], allowed & self._enabled) >= ROW_BIAS

    def _refuse_if_table(self) -> None:
        if self._root.table is not None:
            advice = "Results leave a kernel through a tw.Out."
            raise CompileError(f"{self._name} is a tw.constant, which cannot be changed", advice)

    def _require_writable(self) -> None:
        self._refuse_if_table()
        if not self._root.writable:
            advice = "Declare it tw.Out, and pass a partition."
            raise CompileError(f"{self._name} is a tw.In, which is read-only", advice)

    def __getitem__(self, key: Any) -> TileOrView:
        entries = expand_key(key, self.ndim)
        if names_elements(key, entries):
            return self.gather(key)
        return self._view(entries)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._refuse_if_table()
        entries = expand_key(key, self.ndim)
        if any(map(operands.shape_of, entries)):
            if not self._root.unchecked:
                advice = "Partition it with rows=indices, or declare it tw.Atomic, and use store(indices, values)."
                raise CompileError("a store through a tile of indices could write one element twice at once", advice)
            self._require_writable()
            atomics.operate(self, "store", key, value)
            return
        is_whole = all(isinstance(x, slice) and x.start is x.stop is x.step is None for x in entries)
        target = self if is_whole else self._view(entries)
        target.store(value)

    def __iter__(self) -> Any:
        if not self.ndim or (self._root.space != "local" and self._root.table is None):
            return super().__iter__()
        return (self[i] for i in range(operands.constant_int(self.shape[0], "the length of what is unrolled")))

    def _whole_shape(self, verb: str) -> Shape:
        if any(isinstance(operands.known(size), Tile) for size in self.shape):
            advice = "Give each axis of its partition a size, or walk over it with .tiles(shape)."
            raise CompileError(f"cannot {verb} all of {self._name} at once: its size is known only at run time", advice)
        return operands.tile_shape(self.shape)


class Out(In):
    """A parameter that is partitioned: each block may read and write its own piece, and nothing else of the tensor."""

    __slots__ = ("_index", "_is_wrong", "_offset", "_segment")

    def __init__(self, root: Root) -> None:
        assert root.piece is not None
        block = dict(enumerate(block_index()))
        place: list[Any] = [block.get(root.grid_axis(i), 0) for i in range(root.visible_ndim)]  # type: ignore[arg-type]
        index: list[Any] = []
        starts: list[Any] = []
        axes = []
        for i, size in enumerate(root.piece[: root.visible_ndim]):
            length = _length(root, i)
            if size is None:  # the piece spans this axis
                index.append(0)
                starts.append(0)
                axes.append(Axis(i, 1, length, length, False))
            else:
                index.append(place[i])
                starts.append(index[i] * size)
                extent = 1 if size == 1 else functions.minimum(length - starts[i], size)
                axes.append(Axis(i, 1, extent, size, size == 1))
        super().__init__(root, tuple(starts), tuple(axes))
        self._index = tuple(index)
        self._segment: Any = None
        self._is_wrong: Any = False  # whether its splits or its rows failed their check
        if root.splits:
            self._find_split(place[0])
        self._offset = self._starts
        if root.rows:
            self._find_rows()

    def _find_split(self, slot: Any) -> None:
        root, axis = self._root, self._axes[0]
        start, extent, number, index = (_listed(root.splits, (slot, i)) for i in range(len(SPLIT_COLUMNS)))
        # These change nothing, and tell the proofs that the piece lies inside its tensor.
        start = functions.clip(start, 0, _length(root, 0))
        extent = functions.clip(extent, 0, functions.minimum(_length(root, 0) - start, axis.size))
        self._starts = start, *self._starts[1:]
        self._axes = axis._replace(extent=extent, size=axis.size if root.has_spare_blocks else extent), *self._axes[1:]
        self._is_wrong = number == 0
        self._segment = number - 1 if root.has_spare_blocks else conversions.astype(slot, int64)
        if root.has_spare_blocks:
            self._index = index, *self._index[1:]

    def _find_rows(self) -> None:
        """A piece of one row simply lies there. For others, `transforms.rows` looks up the rows of each access."""
        root, first = self._root, self._starts[0]
        assert root.piece is not None
        may_be_empty = bool(root.splits) or root.piece[0] is None
        has_rows = _length(root, 0) > 0 if may_be_empty else True
        if may_be_empty:  # any entry shows a failed check, but an empty piece may start past the last
            first = functions.minimum(first, _length(root, 0) - 1)
        entry = _listed(root.rows, first, has_rows)
        self._is_wrong |= (entry == 0) & has_rows
        if not root.is_scattered:
            length = Tile(trace.current().builder.argument(Argument("shape", root.name, 0)))
            row = entry.astype(int64) - ROW_BIAS
            self._starts = functions.clip(row, 0, length), *self._starts[1:]
            self._enabled = (entry >= ROW_BIAS) & (row < length)  # even if another library's array has shrunk unseen

    @classmethod
    def _plain_class(cls) -> Any:
        return In

    @property
    def index(self) -> tuple[Any, ...]:
        """This piece's position in the grid."""
        return self._index

    @property
    def segment(self) -> Tile:
        """For a partition with `splits`, the segment that this piece lies in. `index[0]` counts within it."""
        if self._segment is None:
            raise CompileError(f"{self._name} has no segments", "Partition it with splits=offsets.")
        return self._segment

    @property
    def offset(self) -> tuple[Any, ...]:
        """The position of this piece's first element in the tensor, or with `rows`, among the chosen ones."""
        return self._offset

    @property
    def whole_shape(self) -> tuple[Any, ...]:
        """The shape of the partitioned tensor. With `rows`, its first size is the number of indices."""
        return tuple(_length(self._root, i) for i in range(self.ndim))

    @property
    def extent(self) -> tuple[Any, ...]:
        """This piece's real sizes, which are less than `shape` at a ragged edge."""
        return tuple(axis.extent for axis in self._axes)

    @property
    def valid(self) -> TileOrView:
        """A bool tile that is true at this piece's real elements. A thread asks about one, as `valid[i, j]`."""
        if trace.current().program.threads and self.ndim:
            return _Validity(self)
        shape = self._whole_shape("mask")
        inside = self._inside(list(range(self.ndim))) & self._enabled
        if self._root.is_scattered:
            places = shapes.positions(shape, 0)
            inside &= _listed(self._root.rows, self._offset[0] + places, places < self.extent[0]) >= ROW_BIAS
        return shapes.broadcast_to(inside, shape)

    def _is_split(self, axis: int) -> bool:
        return axis == 0 and bool(self._root.splits)

    def _inside(self, axes: list[int]) -> Any:
        """Mask the positions that lie within the piece's extent along these axes."""
        shape = self._whole_shape("mask")
        inside: Any = True
        for i in axes:
            if shape[i] > 1 or self._is_split(i):
                inside &= shapes.positions(shape, i) < self._axes[i].extent
        return inside


class _Validity(trace.KernelObject):
    """`piece.valid` in a thread kernel. An index out of range gives False."""

    __slots__ = ("_piece",)

    def __init__(self, piece: Out) -> None:
        self._piece = piece

    def __getitem__(self, key: Any) -> Tile:
        piece, indices = self._piece, [operands.to_scalar_index(x) for x in operands.as_tuple(key)]
        if len(indices) != piece.ndim:
            raise CompileError(f"{piece._name} has {piece.ndim} axes, but {len(indices)} indices were given")
        inside = conversions.to_tile(True)
        for index, extent in zip(indices, piece.extent, strict=True):
            inside &= (index >= 0) & (index < extent)
        return inside & piece._has_row(indices, inside)

    def __bool__(self) -> bool:
        raise CompileError(f"a thread kernel has no tiles, so {self!r} needs an index for each axis")

    def __iter__(self) -> Any:
        raise CompileError(f"cannot iterate over {self!r}", "Index it.")

    def __repr__(self) -> str:
        return f"`{self._piece._root.label}.valid`"


class Tiles(Grid):
    """A view cut into tiles. `[i, j]` loads one, and on a piece `[i, j] = tile` stores one."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Tile:
        view, offset = self._locate(key)
        return view._load(offset, self._shape, self._fill)

    def __setitem__(self, key: Any, tile: Any) -> None:
        view, offset = self._locate(key)
        assert isinstance(view, In)
        view._require_writable()
        view._write(conversions.to_stored(tile, view.dtype, "the stored value").broadcast_to(self._shape), offset)


def whole(root: Root) -> Any:
    """Make the view that stands for a tensor parameter, for a kernel's own array or for a constant table."""
    if root.piece is not None:
        return Out(root)
    if root.table is not None:
        lengths: list[Any] = list(root.table.shape)
    else:
        lengths = [root.array.sizes[i] if root.array else _length(root, i) for i in range(root.visible_ndim)]
    axes = tuple(Axis(i, 1, length, length, root.single[i]) for i, length in enumerate(lengths))
    view_class = atomics.Atomic if root.scope else In
    return view_class(root, (0,) * len(axes), axes)


def block_index() -> tuple[Any, ...]:
    """This block's position in the grid."""
    tracing = trace.current()
    return tuple(Tile(tracing.builder.shared(BlockIndex(i), int64)) for i in range(tracing.program.rank))


def grid_shape() -> tuple[Any, ...]:
    """The number of blocks along each axis of the grid."""
    tracing = trace.current()
    return tuple(Tile(tracing.builder.argument(Argument("grid", axis=i))) for i in range(tracing.program.rank))


def is_idle(outputs: Sequence[Out]) -> Any:
    """Whether this block must run nothing: an output's splits or rows are wrong, or it has no piece of any output."""
    idle: Any = False
    for output in outputs:
        idle |= output._is_wrong
    if outputs and all(output._root.has_spare_blocks for output in outputs):
        idle |= sum(output.extent[0] for output in outputs) == 0
    return idle


def _length(root: Root, axis: int) -> Tile:
    return Tile(trace.current().builder.argument(root.length(axis)))


def _listed(table: str, index: Any, mask: Any = True) -> Tile:
    """Read a table of splits or of rows. The grid and the pieces' extents keep every index inside it."""
    view = whole(replace(trace.current().program.roots[table], unchecked=True))
    return view.gather(index, mask=mask)
