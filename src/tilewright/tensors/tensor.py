"""The host's handle on device memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.runtime.device import Device
from tilewright.runtime.devices import get_device
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.overlap import Strided
from tilewright.runtime.storage import Storage
from tilewright.tensors import dlpack, views
from tilewright.tensors.geometry import Cut, Geometry, Shape, geometry, row_major_strides

# The methods that launch kernels. `tilewright.ops` fills this in, because kernels in turn need tensors.
OPERATIONS: dict[str, Callable[..., Any]] = {}
_new = object.__new__


class Tensor:
    """A strided view of memory on one device. Make one with `tw.tensor`, `tw.zeros`, `tw.from_dlpack` and the like."""

    __slots__ = ("__weakref__", "_geometry", "_pointer", "_storage")
    _geometry: Geometry
    _pointer: int
    _storage: Storage

    def __init__(self, *args: Any, **options: Any) -> None:
        raise TypeError("make a tensor with tw.tensor, tw.zeros or tw.from_dlpack")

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
        self._storage.expose(self._geometry.device.stream.get(), write=False)
        return self._pointer

    def partition(self, shape: Any) -> Partition:
        """This tensor cut into pieces of `shape`, one for each block. A size of None takes the whole axis."""
        partition = _new(Partition)
        try:
            partition._cut = self._geometry.cuts[shape]
        except (KeyError, TypeError):
            partition._cut = self._geometry.cut(shape)
        partition._tensor = self
        return partition

    def _view(self, shape: Shape, strides: Shape, offset: int = 0) -> Tensor:
        old = self._geometry
        region = Strided(self._pointer + offset * old.dtype.size, shape, strides, old.dtype.size)
        return view_of(self._storage, region, old.dtype, readonly=old.readonly)

    @property
    def _region(self) -> Strided:
        return self._geometry.at(self._pointer)

    def __getitem__(self, key: Any) -> Tensor:
        return self._view(*views.index(self._geometry, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        OPERATIONS["assign"](self[key], value)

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
        return self.astype(self.dtype)

    def astype(self, dtype: Any) -> Tensor:
        """A converted copy. Floats round to nearest even; float to integer truncates, saturates and maps NaN to 0."""
        return OPERATIONS["astype"](self, storable(dtype))

    def to(self, device: Any) -> Tensor:
        """This tensor if it is on `device` already, and else a copy there."""
        target = get_device(device)
        return self if target is self._geometry.device else from_array(self.numpy(), target)

    def numpy(self) -> Any:
        """Wait for this tensor, and copy it to a NumPy array."""
        own, region = self._geometry, self._region
        if own.high - own.low > 2 * own.size * own.dtype.size + 4096:  # mostly gaps: gather it on the device first
            return self.copy().numpy()
        raw = np.empty(own.high - own.low, np.uint8)
        stream = own.device.stream.get()
        with own.device.lock:
            self._storage.expose(stream, write=False)
            if own.size:
                own.device.download(raw.ctypes.data, self._pointer + own.low, raw.nbytes, stream)
        self._storage.raise_if_damaged(region)
        if own.strides == row_major_strides(own.shape):
            bits = raw.view(f"u{own.dtype.size}").reshape(own.shape)
        else:
            bits = own.at(raw.ctypes.data - own.low).as_array(raw).copy()
        return np.asarray(bits != 0) if own.dtype is dtypes.bool_ else bits.view(own.dtype.numpy)

    def item(self) -> Any:
        """Wait for a tensor of one element, and give that as a Python number."""
        if self.size != 1:
            raise ValueError(f"item() needs exactly one element, and this tensor has shape {self.shape}")
        return self.numpy().item()

    def tolist(self) -> Any:
        """Wait for this tensor, and give it as nested lists."""
        return self.numpy().tolist()

    def sync(self) -> Tensor:
        """Wait until this tensor has been computed, and raise the fault of a kernel that it came from."""
        if self._storage.writer is not None:
            self._geometry.device.drain(self._storage.writer)
        self._storage.raise_if_damaged(self._region)
        return self

    def ready(self) -> bool:
        """Whether `sync` would return at once."""
        return self._storage.writer is None or self._geometry.device.is_idle(self._storage.writer)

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

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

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
        own = self._geometry
        if dl_device is not None and tuple(dl_device) != own.device.dlpack_id:
            if copy is False or dl_device[0] != 1:
                raise BufferError(f"a tensor on {self.device} cannot be shared with DLPack device {dl_device}")
            return self.to("cpu").__dlpack__(max_version=max_version)
        if copy:
            return self.copy().__dlpack__(stream=stream, max_version=max_version)
        self._export(stream)
        described = dlpack.Described(self._region, own.dtype, own.readonly)
        return dlpack.make(described, own.device.dlpack_id, self._storage, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        own = self._geometry
        if not isinstance(own.device, CudaDevice):
            raise AttributeError("only a tensor on a GPU has __cuda_array_interface__")
        self._export(None)
        return {
            "version": 3,
            "shape": own.shape,
            "typestr": own.dtype.numpy.str,
            "data": (self._pointer if own.size else 0, own.readonly),
            "strides": tuple(stride * own.dtype.size for stride in own.strides),
            "stream": 1,
        }

    def _export(self, handle: int | None) -> None:
        """Make this tensor complete for another library's stream, given as DLPack numbers them."""
        device = self._geometry.device
        self._storage.raise_if_damaged(self._region)
        if isinstance(device, CudaDevice) and handle != -1:
            stream = device.foreign_stream(handle or 0)
            self._storage.expose(stream, write=not self._geometry.readonly)
            device.mark(stream)
        else:
            self._storage.expose(self._storage.writer or device.stream.get(), write=False)


class Partition:
    """A tensor cut into pieces, to pass for a `tw.Out`. One block runs for each piece."""

    __slots__ = ("_cut", "_tensor")
    _cut: Cut
    _tensor: Tensor

    def __init__(self, *args: Any, **options: Any) -> None:
        raise TypeError("make a partition with tensor.partition(shape)")

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape of each piece."""
        return self._cut.piece

    @property
    def grid(self) -> Shape:
        """The number of pieces along each axis."""
        return self._cut.grid

    def __repr__(self) -> str:
        return f"Partition(of shape {self._cut.geometry.shape}, into pieces of {self.shape})"


def storable(dtype: Any) -> DType:
    dtype = dtypes.as_dtype(dtype)
    if dtype is dtypes.tfloat32:
        raise TypeError("tfloat32 exists only in kernels; keep the tensor in float32")
    return dtype


def view_of(storage: Storage, region: Strided, dtype: DType, *, readonly: bool = False) -> Tensor:
    tensor = _new(Tensor)
    tensor._geometry = geometry(storage.device, dtype, region.shape, region.strides, region.pointer % 16, readonly)
    tensor._storage, tensor._pointer = storage, region.pointer
    return tensor


def allocate(shape: Shape, dtype: DType, device: Device) -> Tensor:
    """A row-major tensor of zeros."""
    tensor = _new(Tensor)
    tensor._geometry = own = geometry(device, dtype, shape, row_major_strides(shape), 0, False)
    tensor._storage = Storage.allocate(device, own.high)
    tensor._pointer = tensor._storage.address
    return tensor


def from_array(array: Any, device: Device) -> Tensor:
    """A copy of a NumPy array."""
    dtype = dtypes.as_dtype(array.dtype)
    array = np.asarray(array.view(np.uint8) != 0 if dtype is dtypes.bool_ else array, order="C")
    tensor = allocate(array.shape, dtype, device)
    if array.size:
        tensor._storage.upload(array.ctypes.data)
    return tensor
