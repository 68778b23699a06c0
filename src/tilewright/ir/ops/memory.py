"""Operations on a kernel's tensors and arrays, before they have addresses. Masks hold the bounds checks' results."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dtypes import int64
from tilewright.ir.core import Effect, Level, Op, Shape, Value, operation
from tilewright.ir.ops.rules import are_flags, are_integers, are_scalars, fit, is_mask
from tilewright.ir.ops.values import LaunchArgument
from tilewright.ir.roots import Argument, Root


@operation("view", Level.TILED)
class View(Op):
    """A window on a tensor. `starts` has an entry for each axis of the root, and `extents` for each of the view.

    Index `i` along view axis `a` moves `i * steps[a]` along root axis `axes[a]`, from the element at `starts`.
    An axis of None is one that `x[None]` added. Nothing is touched unless `enabled`, which a failed check clears.
    `is_piece` says that this is the block's whole piece of an output, rather than a subscript or chosen rows.
    """

    enabled: Value
    starts: list[Value]
    extents: list[Value]
    root: Root
    axes: tuple[int | None, ...]
    steps: tuple[int, ...]
    is_piece: bool
    sliced: tuple[int, ...] = ()  # the view's axes that a slice has narrowed

    def is_well_typed(self) -> bool:
        fits = len(self.starts) == self.root.ndim and len(self.extents) == len(self.axes) == len(self.steps)
        fits = fits and all(axis is None or 0 <= axis < self.root.ndim for axis in self.axes)
        return fits and are_flags(self.enabled) and are_scalars(int64, *self.starts, *self.extents)


def partial_axes(window: View) -> list[int]:
    """The view's axes that may not span the tensor's."""

    def is_whole(axis: int | None, extent: object) -> bool:
        if axis is None or window.starts[axis].constant != 0:
            return False
        return isinstance(extent, LaunchArgument) and extent.which == Argument("shape", window.root.name, axis)

    return [i for i, axis in enumerate(window.axes) if not is_whole(axis, window.extents[i].op)]


class MemoryAccess(Op):
    """An operation that reads or writes the elements of `root`."""

    root: Root


class ViewAccess(MemoryAccess):
    view: Value

    @property
    def window(self) -> View:
        assert isinstance(self.view.op, View)
        return self.view.op

    @property
    def root(self) -> Root:  # type: ignore[override]
        return self.window.root

    def _indexes_view(self, indices: list[Value]) -> bool:
        is_view = isinstance(self.view.op, View)
        return is_view and len(indices) == len(self.window.axes) and all(index.dtype is int64 for index in indices)

    def _places(self, tile: Value, offsets: list[Value]) -> bool:
        """Whether `tile` can lie at these offsets in the view."""
        located = self._indexes_view(offsets) and are_integers(*offsets)
        return located and len(tile.shape) == len(offsets) and tile.dtype.size == self.root.dtype.size


@operation("load", Level.TILED, Effect.READS)
class Load(ViewAccess):
    """The tile at `offsets`, with `fill` outside the view. `forward` promises that no offset is negative.

    It may give the tensor's words as another type of their size.
    """

    view: Value
    fill: Value
    offsets: list[Value]
    forward: bool
    sizes: Shape = ()  # the real ones, if the tile is padded

    @property
    def tile(self) -> Value:
        return self.result

    @property
    def shape(self) -> Shape:
        return self.result.shape

    def is_well_typed(self) -> bool:
        return self._places(self.result, self.offsets) and are_scalars(self.result.dtype, self.fill)


@operation("store", Level.TILED, Effect.WRITES)
class Store(ViewAccess):
    """Writes, or atomically `adds`, the part of `tile` that lies inside the view. The rest is as in `load`."""

    view: Value
    tile: Value
    mask: Value
    offsets: list[Value]
    forward: bool
    adds: bool
    sizes: Shape = ()

    @property
    def shape(self) -> Shape:
        return self.tile.shape

    @property
    def covers_piece(self) -> bool:
        """Whether it surely writes every element of its block's piece, but for its mask."""
        window, root = self.window, self.root
        if root.piece is None or root.splits or not window.is_piece or window.enabled.constant is not True:
            return False
        # An element of several words is stored a word at a time, each under the same conditions.
        return self.shape == root.piece[: root.visible_ndim] and all(x.constant == 0 for x in self.offsets)

    def is_well_typed(self) -> bool:
        located = self._places(self.tile, self.offsets) and is_mask(self.mask, self.tile.shape)
        return located and self.tile.dtype is self.root.dtype


@operation("gather", Level.TILED, Effect.READS)
class Gather(ViewAccess):
    """The elements at an index tile for each axis, or `fill` where `mask` is false. It does not clip to the view."""

    view: Value
    mask: Value
    fill: Value
    indices: list[Value]

    def is_well_typed(self) -> bool:
        shape = self.result.shape
        located = self._indexes_view(self.indices) and is_mask(self.mask, shape) and fit(shape, *self.indices)
        return located and self.result.dtype is self.root.dtype and are_scalars(self.root.dtype, self.fill)


@operation("read", Level.TILE, Effect.READS)
class Read(MemoryAccess):
    """A run of elements that lie `step` apart along `axis`, one for each result. Where `mask` is false they are 0.

    `coordinates` locate the first element in the root. A run of one element needs no `axis`.
    """

    mask: Value
    coordinates: list[Value]
    root: Root
    axis: int | None
    step: int

    def is_well_typed(self) -> bool:
        located = are_flags(self.mask) and len(self.coordinates) == self.root.ndim and are_integers(*self.coordinates)
        return located and _is_run(self.root, self.axis, self.results)


@operation("write", Level.TILE, Effect.WRITES)
class Write(MemoryAccess):
    """The counterpart of `read`."""

    mask: Value
    coordinates: list[Value]
    values: list[Value]
    root: Root
    axis: int | None
    step: int

    def is_well_typed(self) -> bool:
        located = are_flags(self.mask) and len(self.coordinates) == self.root.ndim and are_integers(*self.coordinates)
        return located and _is_run(self.root, self.axis, self.values)


def _is_run(root: Root, axis: int | None, elements: Sequence[Value]) -> bool:
    has_direction = len(elements) <= 1 if axis is None else 0 <= axis < root.ndim
    return has_direction and are_scalars(root.dtype, *elements)


@operation("atomic", Level.TILED, Effect.READS | Effect.WRITES)
class Atomic(MemoryAccess):
    """Applies `operation` to each element with `value`, and gives the old ones.

    `operation` names a method of `tw.Atomic`, without a final underscore, and `order` is a C++ memory order.
    Only "compare_exchange" uses `expected`.
    """

    mask: Value
    value: Value
    expected: Value
    coordinates: list[Value]
    root: Root
    operation: str
    order: str

    def is_well_typed(self) -> bool:
        located = is_mask(self.mask, self.result.shape) and len(self.coordinates) == self.root.ndim
        typed = all(value.dtype is self.root.dtype for value in (self.value, self.expected, self.result))
        return located and typed and fit(self.result.shape, *self.operands)


@operation("allocate", Level.TILE | Level.THREAD, Effect.WRITES)
class Allocate(Op):
    """Clears one of a thread kernel's own arrays."""

    root: Root

    def is_well_typed(self) -> bool:
        return self.root.array is not None
