"""What a tensor is made of, and how its uses are ordered with the work on its storage."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, ClassVar, Self

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.on_host import OnHost
from tilewright.runtime import foreign_capture, streams
from tilewright.runtime.device import Queue
from tilewright.runtime.devices import get_device
from tilewright.runtime.overlap import Strided
from tilewright.runtime.recording import CaptureError
from tilewright.runtime.storage import Storage
from tilewright.tensors import views
from tilewright.tensors.geometry import Geometry, Shape
from tilewright.tensors.kernels import TensorKernels
from tilewright.tensors.ownership import Handle


class TensorBase(OnHost):
    """The fields of `Tensor`. Its arithmetic, reading and exporting are mixins that build on this class."""

    __slots__ = ("__weakref__", "_geometry", "_handle", "_pointer", "_storage")
    _geometry: Geometry
    _handle: Handle | None
    _pointer: int
    _storage: Storage
    _kernels: ClassVar[TensorKernels[Any]]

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
        """Zero fresh memory and order `queue` after our work, before someone else uses the tensor there."""
        storage = self._storage
        with storage.device.lock:
            if storage.lender:
                storage.lender.check()
            if (capture := storage.device.foreign_capture(queue)) and storage.born_in == capture:
                foreign_capture.adopt(capture, storage)
            storage.prepare(queue, *self._region.bounds, write=write)

    def _writers(self) -> set[Queue]:
        """Return the streams that may still be writing this tensor."""
        storage = self._storage
        capture = storage.device.foreign_capture(storage.device.queue.get()) if storage.written_in else None
        if capture and capture.identity == storage.written_in:
            raise CaptureError("cannot wait for a tensor that the graph being recorded writes, since nothing runs yet")
        with storage.device.lock:
            return storage.writers(*self._region.bounds)

    def _raise_if_damaged(self) -> None:
        if self._storage.damage:
            self._storage.raise_if_damaged(self._region)

    def _broadcast_strides(self, shape: Shape) -> Shape:
        return views.broadcast(self._geometry, shape)[1]

    def _overlaps(self, other: TensorBase) -> bool:
        own, theirs = self._geometry, other._geometry
        near = theirs.low - own.high < self._pointer - other._pointer < theirs.high - own.low
        return near and own.device is theirs.device and self._region.overlaps(other._region)

    @property
    def _region(self) -> Strided:
        return self._geometry.at(self._pointer)

    def copy(self) -> Self:
        """A row-major copy."""
        return self._kernels.copy(self)

    def astype(self, dtype: Any) -> Self:
        """A converted copy. Floats round to nearest even; float to integer truncates, saturates and maps NaN to 0."""
        return self._kernels.astype(self, dtypes.storable(dtype))

    def to(self, device: Any) -> Self:
        """This tensor if it is on `device` already, and else a copy there."""
        target = get_device(device)
        return self if target is self._geometry.device else self._kernels.moved_to(self, target)

    def sync(self) -> Self:
        """Wait until this tensor has been computed, and raise the fault of a kernel that it came from."""
        streams.wait(streams.positions(self._writers()))
        self._raise_if_damaged()
        return self

    def ready(self) -> bool:
        """Whether `sync` would return at once."""
        return all(queue.device.is_idle(queue) for queue in self._writers())

    def __await__(self) -> Generator[Any, None, Self]:
        yield from streams.wait_asynchronously(streams.positions(self._writers(), sleepy=True)).__await__()
        self._raise_if_damaged()
        return self
