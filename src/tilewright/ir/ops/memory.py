"""Operations on a kernel's tensors and arrays, before they have addresses. Masks hold the bounds checks' results."""

from __future__ import annotations

from tilewright.dtypes import int64
from tilewright.ir.core import Effect, Level, Op, Value, operation
from tilewright.ir.ops.rules import are_flags, are_integers, are_scalars, fit, is_mask
from tilewright.ir.roots import Root


@operation("view", Level.TILED)
class View(Op):
    """A window on a tensor. `starts` has an entry for each axis of the root, and `extents` for each of the view.

    Index `i` along view axis `a` moves `i * steps[a]` along root axis `axes[a]`, from the element at `starts`.
    An axis of None is one that `x[None]` added. Nothing is touched unless `enabled`, which a failed check clears.
    """

    enabled: Value
    starts: list[Value]
    extents: list[Value]
    root: Root
    axes: tuple[int | None, ...]
    steps: tuple[int, ...]
    is_piece: bool

    def is_well_typed(self) -> bool:
        fits = len(self.starts) == self.root.ndim and len(self.extents) == len(self.axes) == len(self.steps)
        return fits and are_flags(self.enabled) and are_scalars(int64, *self.starts, *self.extents)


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


@operation("load", Level.TILED, Effect.READS)
class Load(ViewAccess):
    """The tile at `offsets`, with `fill` outside the view. `forward` promises that no offset is negative."""

    view: Value
    fill: Value
    offsets: list[Value]
    forward: bool

    @property
    def tile(self) -> Value:
        return self.result

    def is_well_typed(self) -> bool:
        return self._indexes_view(self.offsets) and are_scalars(self.result.dtype, self.fill)


@operation("store", Level.TILED, Effect.WRITES)
class Store(ViewAccess):
    """Writes, or atomically `adds`, the part of `tile` that lies inside the view."""

    view: Value
    tile: Value
    mask: Value
    offsets: list[Value]
    forward: bool
    adds: bool

    def is_well_typed(self) -> bool:
        return self._indexes_view(self.offsets) and is_mask(self.mask, self.tile.shape)


@operation("gather", Level.TILED, Effect.READS)
class Gather(ViewAccess):
    """It does not clip, but trusts its mask."""

    view: Value
    mask: Value
    fill: Value
    indices: list[Value]

    def is_well_typed(self) -> bool:
        shape = self.result.shape
        return self._indexes_view(self.indices) and is_mask(self.mask, shape) and fit(shape, *self.indices)


@operation("read", Level.TILE, Effect.READS)
class Read(MemoryAccess):
    """A run of elements that lie `step` apart along `axis`, one for each result. Where `mask` is false they are 0."""

    mask: Value
    coordinates: list[Value]
    root: Root
    axis: int | None
    step: int

    def is_well_typed(self) -> bool:
        located = are_flags(self.mask) and len(self.coordinates) == self.root.ndim and are_integers(*self.coordinates)
        return located and are_scalars(self.root.dtype, *self.results)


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
        return located and are_scalars(self.root.dtype, *self.values)


@operation("atomic", Level.TILED, Effect.READS | Effect.WRITES)
class Atomic(MemoryAccess):
    """Gives the old values. Only `compare_exchange` uses `expected`."""

    mask: Value
    value: Value
    expected: Value
    coordinates: list[Value]
    root: Root
    operation: str
    order: str

    def is_well_typed(self) -> bool:
        located = is_mask(self.mask, self.result.shape) and len(self.coordinates) == self.root.ndim
        return located and fit(self.result.shape, *self.operands) and self.value.dtype is self.root.dtype


@operation("allocate", Level.TILE | Level.THREAD, Effect.WRITES)
class Allocate(Op):
    """Clears one of a thread kernel's own arrays."""

    root: Root

    def is_well_typed(self) -> bool:
        return self.root.array is not None
