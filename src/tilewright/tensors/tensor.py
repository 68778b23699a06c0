"""`Tensor`: its views, its ownership, and the functions that make one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType, composites
from tilewright.errors import OwnershipError
from tilewright.runtime.device import Device
from tilewright.runtime.overlap import Strided
from tilewright.runtime.storage import Storage, allocate_storage
from tilewright.tensors import display, ownership, views
from tilewright.tensors.base import TensorBase
from tilewright.tensors.exporting import Exporting
from tilewright.tensors.geometry import Geometry, Shape, geometry, row_major_strides
from tilewright.tensors.listings import listing_of
from tilewright.tensors.operators import Arithmetic
from tilewright.tensors.ownership import Handle
from tilewright.tensors.partitions import ListedPartition, Partition
from tilewright.tensors.protocols import Protocols

_new = object.__new__


class Tensor(Arithmetic, Protocols, Exporting):
    """A strided view of memory on one device. Make one with `tw.tensor`, `tw.zeros`, `tw.from_dlpack` and the like."""

    __slots__ = ()

    def __init__(self, *args: Any, **options: Any) -> None:
        raise TypeError("make a tensor with tw.tensor, tw.zeros or tw.from_dlpack")

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            raise TypeError("Tensor cannot be subclassed; wrap one, and see tw.unsafe.register_argument")

    def partition(self, shape: Any, *, splits: Any = None, rows: Any = None) -> Partition:
        """This tensor cut into pieces of `shape`, one for each block. A size of None takes the whole axis.

        With `splits`, an ascending integer tensor `[0, ..., n]`, pieces start afresh along axis 0 at each entry.
        With `rows`, a tensor of distinct indices or -1, what is cut up is `self[rows]`, where it lies.
        Both are copied and checked now, on the device, unless they come from `tw.segments` or `tw.distinct`.
        """
        if splits is not None or rows is not None:
            plain, own = self.partition(shape), self._geometry
            return ListedPartition(plain, listing_of(self, own.shape, plain.shape, own.device.name, splits, rows))
        if self._storage.share is not None:
            self._storage.refuse_if_shared()
        partition = _new(Partition)
        try:
            partition._cut = self._geometry.cuts[shape]
        except (KeyError, TypeError):
            partition._cut = self._geometry.cut(shape)
        partition._tensor = self
        return partition

    def try_partition(self, shape: Any, *, splits: Any = None, rows: Any = None) -> Partition | None:
        """Like `partition`, but None if this tensor is shared."""
        return None if self._storage.is_shared() else self.partition(shape, splits=splits, rows=rows)

    def share(self) -> Tensor:
        """A read-only alias that keeps its values: while it or a view of it is alive, the storage cannot be written.

        Memory that another library can write is copied first.
        """
        self._refuse_atomic("shared")
        handle = ownership.share(self._storage, self._handle)
        if handle is None:
            return self.copy().share()
        return view_of(self._storage, self._region, self.dtype, handle, readonly=True)

    def into_atomic(self, scope: str = "device") -> Tensor:
        """Move this tensor's memory, with no copy, to a tensor of atomics. This must be its only handle."""
        return self._move(composites.atomic(self.dtype, scope))

    def into_plain(self) -> Tensor:
        """Move an atomic tensor's memory, with no copy, back to a plain one. This must be its only handle."""
        if self.dtype.kind != "atomic":
            raise TypeError(f"into_plain needs an atomic tensor, and this one holds {self.dtype}")
        return self._move(self.dtype.fields[0].dtype)

    def _move(self, dtype: DType) -> Tensor:
        storage, region = self._storage, self._region
        with storage.device.lock:
            if self._geometry.readonly or region.overlaps_itself():
                storage.refuse_if_shared()
                raise OwnershipError("a view that is read-only, or that overlaps itself, cannot be moved; move a copy")
            ownership.refuse_unless_sole_owner(self, storage)
            self.__class__ = _Moved
            try:  # again, now that no other thread can start a view
                ownership.refuse_unless_sole_owner(self, storage)
            except OwnershipError:
                self.__class__ = Tensor
                raise
            vars(TensorBase)["_storage"].__delete__(self)  # through the slot, which `_Moved` hides
            storage.moves += 1
        return view_of(storage, region, dtype, Handle())

    def _refuse_atomic(self, what: str) -> None:
        if self.dtype.has_atomic:
            raise TypeError(f"a tensor of {self.dtype} cannot be {what}; move it back with into_plain()")

    def reinterpret(self, dtype: Any) -> Tensor:
        """A view of the same bytes as another type, which regroups the last axis if the sizes differ.

        It is read-only unless every bit pattern is a value of both types, and neither has padding.
        """
        handle = self._handle  # first, so that a move on another thread sees this view
        own = self._geometry
        target = dtypes.storable(dtype)
        region = Strided(self._pointer, *views.reinterpret(own, self._pointer, target), target.size)
        writable = not own.readonly and own.dtype.any_bits and target.no_padding
        if not own.dtype.any_bits and self._storage.is_foreign:
            return self.copy().reinterpret(target)  # another library's bools may hold any bytes
        return view_of(self._storage, region, target, handle, readonly=not writable)

    def can_reinterpret(self, dtype: Any) -> bool:
        """Whether `reinterpret(dtype)` would succeed."""
        try:
            views.reinterpret(self._geometry, self._pointer, dtypes.storable(dtype))
        except (TypeError, ValueError):
            return False
        return True

    @property
    def real(self) -> Tensor:
        """A view of the real parts."""
        return self._part(0) if dtypes.require_numeric(self.dtype).kind == "complex" else self[...]

    @property
    def imag(self) -> Tensor:
        """A view of the imaginary parts, or zeros."""
        is_complex = dtypes.require_numeric(self.dtype).kind == "complex"
        return self._part(1) if is_complex else allocate(self.shape, self.dtype, self._geometry.device)

    def _part(self, which: int) -> Tensor:
        return self[..., None].reinterpret(self.dtype.fields[which].dtype)[..., which]

    def _view(self, shape: Shape, strides: Shape, offset: int = 0) -> Tensor:
        handle = self._handle  # first, so that a move on another thread sees this view
        old = self._geometry
        region = Strided(self._pointer + offset * old.dtype.size, shape, strides, old.dtype.size)
        return view_of(self._storage, region, old.dtype, handle, readonly=old.readonly)

    def _borrow(self, shape: Shape, strides: Shape) -> Tensor:
        """Make a view for an operation's own use, which does not count as a handle."""
        view = self._view(shape, strides)
        view._handle = None
        return view

    def _borrow_as(self, layout: Geometry) -> Tensor:
        """Like `_borrow`, for a geometry that is known already."""
        view = _new(Tensor)
        view._geometry, view._storage, view._pointer, view._handle = layout, self._storage, self._pointer, None
        return view

    def _in_words(self) -> Tensor:
        """View the same memory as real numbers, so that a kernel can copy elements of any type."""
        self._refuse_atomic("copied")
        words = self._geometry.in_words()
        return view_of(self._storage, words.at(self._pointer), words.dtype, None, readonly=words.readonly)

    def __getitem__(self, key: Any) -> Tensor:
        try:
            return self._view(*views.index(self._geometry, key))
        except (TypeError, IndexError):
            if views.is_basic(key):
                raise
        return self._kernels.read(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        try:
            view = self._view(*views.index(self._geometry, key))
        except (TypeError, IndexError):
            if views.is_basic(key):
                raise
        else:
            view._handle = None
            self._kernels.assign(view, value)
            return
        self._kernels.write(self, key, value)

    @property
    def T(self) -> Tensor:
        """The view with its axes reversed."""
        return self._view(self.shape[::-1], self.strides[::-1])

    def permute(self, *order: Any) -> Tensor:
        """The view whose axis i is axis `order[i]` of this tensor."""
        return self._view(*views.permute(self._geometry, order[0] if len(order) == 1 else order))

    def broadcast_to(self, shape: Any) -> Tensor:
        """A view that repeats this tensor along new leading axes and along axes of size 1."""
        return self._view(*views.broadcast(self._geometry, shape))

    def reshape(self, *shape: Any) -> Tensor:
        """The same elements in row-major order: a view where the strides allow one, as in NumPy, and else a copy."""
        sizes, strides = views.reshape(self._geometry, shape[0] if len(shape) == 1 else shape)
        if strides is None:
            return self.copy()._view(sizes, row_major_strides(sizes))
        return self._view(sizes, strides)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return display.format_tensor(self._geometry, lambda shape, strides: self._borrow(shape, strides).numpy())

    def __copy__(self) -> Tensor:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.copy()


class _Moved(Tensor):
    """What a tensor becomes when its memory has been moved."""

    __slots__ = ()

    def _gone(self) -> Any:
        raise OwnershipError("this tensor was moved; use the one that into_atomic() or into_plain() gave")

    _geometry = _pointer = _storage = property(_gone)

    def __repr__(self) -> str:
        return "tensor(<moved>)"


def view_of(
    storage: Storage, region: Strided, dtype: DType, handle: Handle | None, *, readonly: bool = False
) -> Tensor:
    tensor = _new(Tensor)
    tensor._geometry = geometry(storage.device, dtype, region.shape, region.strides, region.pointer % 16, readonly)
    tensor._storage = storage
    tensor._pointer = region.pointer
    tensor._handle = handle
    return tensor


def allocate(shape: Shape, dtype: DType, device: Device) -> Tensor:
    """Allocate a row-major tensor of zeros."""
    return allocate_as(geometry(device, dtype, shape, row_major_strides(shape), 0, False))


def allocate_as(dense: Geometry) -> Tensor:
    """Allocate a tensor of zeros with a geometry that has no gaps."""
    tensor = _new(Tensor)
    tensor._geometry = dense
    tensor._handle = Handle()
    tensor._storage = storage = allocate_storage(dense.device, dense.high, dense.dtype.align)
    tensor._pointer = storage.address
    return tensor


def allocate_unfilled(shape: Shape, dtype: DType, device: Device) -> Tensor:
    """Allocate a row-major tensor that the caller will overwrite, in any number of launches, before anybody sees it."""
    tensor = allocate(shape, dtype, device)
    storage = tensor._storage
    if not storage.born_in:  # a graph's tensor can be read before the graph has run
        storage.unfilled = False
        if storage.uses is device.written_by_default:  # so its first launch takes the fast path
            storage.readable_on = storage.writable_on = device.default_queue
    return tensor
