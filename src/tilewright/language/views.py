"""A kernel's view of a tensor argument, and the tiles that it loads and stores."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilewright.axes import expand_key
from tilewright.dtypes import int64
from tilewright.errors import CompileError, describe
from tilewright.hints import TileOrView
from tilewright.ir.core import Shape
from tilewright.ir.ops.tiles import BlockIndex
from tilewright.ir.roots import Argument, Root
from tilewright.language import arithmetic, atomics, checks, conversions, elements, functions, operands, shapes, trace
from tilewright.language.indexing import Axis, names_elements
from tilewright.language.tile import Tile
from tilewright.language.windows import Grid, View

SPLIT_COLUMNS = ("start", "extent", "segment", "index")  # of the table that lists a split output's pieces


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
                advice = "Declare it tw.Atomic, whose store(indices, values) is the safe scatter."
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

    __slots__ = ("_index", "_segment")

    def __init__(self, root: Root) -> None:
        assert root.piece is not None
        block = block_index()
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
                index.append(block[i] if i < len(block) else 0)
                starts.append(index[i] * size)
                extent = 1 if size == 1 else functions.minimum(length - starts[i], size)
                axes.append(Axis(i, 1, extent, size, size == 1))
        self._segment = None
        if root.splits:
            table = whole(trace.current().program.roots[root.splits])
            table._root = replace(table._root, unchecked=True)  # the grid has one block for each row
            start, extent, self._segment, index[0] = (table[block[0], i] for i in range(len(SPLIT_COLUMNS)))
            # These change nothing, and tell the proofs that the piece lies inside its tensor.
            starts[0] = functions.clip(start, 0, _length(root, 0))
            extent = functions.clip(extent, 0, functions.minimum(_length(root, 0) - starts[0], axes[0].size))
            axes[0] = axes[0]._replace(extent=extent, size=extent if root.piece[0] is None else root.piece[0])
        super().__init__(root, tuple(starts), tuple(axes))
        self._index = tuple(index)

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


def _length(root: Root, axis: int) -> Tile:
    return Tile(trace.current().builder.argument(Argument("shape", root.name, axis)))
