"""The host's handle on device memory."""

from __future__ import annotations

import operator
from collections.abc import Generator, Iterator
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType, composites, host_data
from tilewright.errors import OwnershipError
from tilewright.runtime import foreign_capture, streams
from tilewright.runtime.device import Device, Queue
from tilewright.runtime.devices import get_device
from tilewright.runtime.overlap import Strided
from tilewright.runtime.recording import CAPTURES, CaptureError, current_recording
from tilewright.runtime.storage import Storage, allocate_storage
from tilewright.tensors import display, exporting, ownership, reading, views
from tilewright.tensors.geometry import Geometry, Shape, geometry, row_major_strides
from tilewright.tensors.operators import OPERATIONS, Arithmetic
from tilewright.tensors.ownership import Handle
from tilewright.tensors.partitions import Partition, SplitPartition

_new = object.__new__


class Tensor(Arithmetic):
    """A strided view of memory on one device. Make one with `tw.tensor`, `tw.zeros`, `tw.from_dlpack` and the like."""

    __slots__ = ("__weakref__", "_geometry", "_handle", "_lent_copy", "_pointer", "_storage")
    _geometry: Geometry
    _handle: Handle | None
    _lent_copy: Tensor  # what `__cuda_array_interface__` describes, if it could not be this tensor
    _pointer: int
    _storage: Storage

    def __init__(self, *args: Any, **options: Any) -> None:
        raise TypeError("make a tensor with tw.tensor, tw.zeros or tw.from_dlpack")

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            raise TypeError("Tensor cannot be subclassed; wrap one, and see tw.unsafe.register_argument")

    @property
    def shape(self) -> Shape:
        return self._geometry.shape

    @property
    def strides(self) -> Shape:
        """In elements."""
        return self._geometry.strides

    @property
    def dtype(self) -> DType:
        return self._geometry.dtype

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._geometry.device.name

    @property
    def ndim(self) -> int:
        return len(self._geometry.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._geometry.size

    @property
    def data_ptr(self) -> int:
        """The address of the first element."""
        self._expose(self._geometry.device.queue.get(), write=False)
        return self._pointer

    def _expose(self, queue: Queue, *, write: bool) -> None:
        """Make the contents real and complete for work that someone else will put on `queue`."""
        storage = self._storage
        with storage.device.lock:
            if storage.lender:
                storage.lender.check()
            if (capture := storage.device.foreign_capture(queue)) and storage.born_in == capture:
                foreign_capture.adopt(capture, storage)
            storage.prepare(queue, *self._region.bounds, write=write)

    def _writers(self) -> set[Queue]:
        storage = self._storage
        capture = storage.written_in and storage.device.foreign_capture(storage.device.queue.get())
        if capture and capture.identity == storage.written_in:
            raise CaptureError("cannot wait for a tensor that the graph being recorded writes, since nothing runs yet")
        with storage.device.lock:
            return storage.writers(*self._region.bounds)

    def _raise_if_damaged(self) -> None:
        if self._storage.damage:
            self._storage.raise_if_damaged(self._region)

    def partition(self, shape: Any, *, splits: Any = None) -> Partition:
        """This tensor cut into pieces of `shape`, one for each block. A size of None takes the whole axis.

        With `splits`, an ascending integer tensor `[0, ..., n]`, pieces start afresh along axis 0 at each entry.
        It is copied and checked now, on the device.
        """
        if splits is not None:
            return SplitPartition(self.partition(shape), splits)
        if self._storage.share is not None:
            self._storage.refuse_if_shared()
        partition = _new(Partition)
        try:
            partition._cut = self._geometry.cuts[shape]
        except (KeyError, TypeError):
            partition._cut = self._geometry.cut(shape)
        partition._tensor = self
        return partition

    def try_partition(self, shape: Any, *, splits: Any = None) -> Partition | None:
        """Like `partition`, but None if this tensor is shared."""
        return None if self._storage.is_shared() else self.partition(shape, splits=splits)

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
            vars(Tensor)["_storage"].__delete__(self)
            storage.moves += 1
        return view_of(storage, region, dtype, Handle())

    def _refuse_atomic(self, what: str) -> None:
        if self.dtype.has_atomic:
            raise TypeError(f"a tensor of {self.dtype} cannot be {what}; move it back with into_plain()")

    def reinterpret(self, dtype: Any) -> Tensor:
        """A view of the same bytes as another type, which regroups the last axis if the sizes differ.

        It is read-only unless every bit pattern is a value of both types, and neither has padding.
        """
        handle, own, target = self._handle, self._geometry, dtypes.storable(dtype)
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
        handle, old = self._handle, self._geometry  # in this order, so that a move on another thread sees this view
        region = Strided(self._pointer + offset * old.dtype.size, shape, strides, old.dtype.size)
        return view_of(self._storage, region, old.dtype, handle, readonly=old.readonly)

    def _borrow(self, shape: Shape, strides: Shape) -> Tensor:
        """A view for an operation's own use, which does not count as a handle."""
        view = self._view(shape, strides)
        view._handle = None
        return view

    def _in_words(self) -> Tensor:
        self._refuse_atomic("copied")
        words = self._geometry.in_words()
        return view_of(self._storage, words.at(self._pointer), words.dtype, None, readonly=words.readonly)

    def _broadcast_strides(self, shape: Shape) -> Shape:
        return views.broadcast(self._geometry, shape)[1]

    def _overlaps(self, other: Tensor) -> bool:
        own, theirs = self._geometry, other._geometry
        near = theirs.low - own.high < self._pointer - other._pointer < theirs.high - own.low
        return near and own.device is theirs.device and self._region.overlaps(other._region)

    @property
    def _region(self) -> Strided:
        return self._geometry.at(self._pointer)

    def __getitem__(self, key: Any) -> Tensor:
        return self._view(*views.index(self._geometry, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        view = self[key]
        view._handle = None
        OPERATIONS["assign"](view, value)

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
        return self.copy()._view(sizes, row_major_strides(sizes)) if strides is None else self._view(sizes, strides)

    def copy(self) -> Tensor:
        """A row-major copy."""
        return OPERATIONS["copy"](self)

    def astype(self, dtype: Any) -> Tensor:
        """A converted copy. Floats round to nearest even; float to integer truncates, saturates and maps NaN to 0."""
        return OPERATIONS["astype"](self, dtypes.storable(dtype))

    def to(self, device: Any) -> Tensor:
        """This tensor if it is on `device` already, and else a copy there."""
        target = get_device(device)
        return self if target is self._geometry.device else OPERATIONS["to"](self, target)

    def numpy(self) -> Any:
        """Wait for this tensor, and copy it to a NumPy array. Padding reads as zeros."""
        return reading.to_numpy(self)

    def item(self) -> Any:
        """Wait for a tensor of one element, and give that as a Python value."""
        if self.size != 1:
            raise ValueError(f"item() needs exactly one element, and this tensor has shape {self.shape}")
        return self._borrow((), ()).tolist()

    def tolist(self) -> Any:
        """Wait for this tensor, and give it as nested lists."""
        return host_data.to_python(self.numpy(), self.dtype)

    def sync(self) -> Tensor:
        """Wait until this tensor has been computed, and raise the fault of a kernel that it came from."""
        streams.wait(streams.positions(self._writers()))
        self._raise_if_damaged()
        return self

    def ready(self) -> bool:
        """Whether `sync` would return at once."""
        return all(queue.device.is_idle(queue) for queue in self._writers())

    def __await__(self) -> Generator[Any, None, Tensor]:
        yield from streams.wait_asynchronously(streams.positions(self._writers(), sleepy=True)).__await__()
        self._raise_if_damaged()
        return self

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is neither true nor false")
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or not self.dtype.is_integer:
            raise TypeError("only an integer tensor with no axes is an index")
        return operator.index(self.item())

    def __repr__(self) -> str:
        return display.format_tensor(self)

    def __reduce__(self) -> Any:
        raise TypeError("a tensor cannot be pickled; save its .numpy() instead")

    def __copy__(self) -> Tensor:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("converting a tensor to NumPy copies it; numpy.from_dlpack shares one that is on the CPU")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._geometry.device.dlpack_id

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        return exporting.to_dlpack(self, stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return exporting.cuda_array_interface(self)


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
    tensor._storage, tensor._pointer, tensor._handle = storage, region.pointer, handle
    return tensor


def allocate(shape: Shape, dtype: DType, device: Device) -> Tensor:
    """A row-major tensor of zeros."""
    return allocate_as(geometry(device, dtype, shape, row_major_strides(shape), 0, False))


def allocate_as(dense: Geometry) -> Tensor:
    tensor = _new(Tensor)
    tensor._geometry, tensor._handle = dense, Handle()
    tensor._storage = storage = allocate_storage(dense.device, dense.high, dense.dtype.align)
    tensor._pointer = storage.address
    return tensor


def tensor_of(data: Any, dtype: DType | None, device: Device) -> Tensor:
    """A checked copy of host data."""
    array, dtype = host_data.to_array(data, dtype)
    tensor = allocate(host_data.element_shape(array, dtype), dtype, device)
    if array.nbytes:
        queue, storage = device.queue.get(), tensor._storage
        queue = device.default_queue if device.foreign_capture(queue) else queue
        with device.lock:
            storage.born_in = None
            storage.prepare(queue, *tensor._region.bounds, write=True, replaces_all=True)
            device.upload(queue.handle, storage.address, array.ctypes.data, array.nbytes)
    # Each replay of a graph must start from this data, whatever the graph goes on to do with the tensor.
    is_recorded = (CAPTURES and current_recording()) or device.foreign_capture(device.queue.get())
    return tensor.copy() if is_recorded else tensor
