"""Other libraries' arrays, as tensors that share their memory."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.runtime.device import Device
from tilewright.runtime.devices import get_device
from tilewright.runtime.driver import LEGACY_STREAM
from tilewright.runtime.overlap import Strided
from tilewright.runtime.recording import current_recording
from tilewright.runtime.storage import Lender, foreign_storage
from tilewright.tensors import dlpack, lenders, pytorch
from tilewright.tensors.geometry import piece_shape
from tilewright.tensors.listings import Listing, listing_of
from tilewright.tensors.ownership import Handle
from tilewright.tensors.partitions import ListedPartition, Partition
from tilewright.tensors.tensor import Tensor, view_of

_new = object.__new__
_PIECES: dict[Any, tuple[int | None, ...]] = {}  # the checked ones, as users spell them
_MAX_PIECES = 1024
_from_pytorch_dtype = functools.cache(dtypes.as_dtype)


class ForeignPartition:
    """A partition of another library's array, which is looked at afresh in each launch."""

    __slots__ = ("_array", "shape")

    def __init__(self, array: Any, shape: Any) -> None:
        _require_array(array)
        self._array = array
        if pytorch.TRACING.get():
            self.shape = shape
            return
        self.shape = piece_shape(shape, array.shape if hasattr(array, "shape") else from_dlpack(array).shape)
        if len(_PIECES) >= _MAX_PIECES:
            _PIECES.clear()
        _PIECES[shape if type(shape) is int else self.shape] = self.shape


class ForeignListedPartition:
    """A foreign partition with splits or rows. A launch passes its `_parts` instead, as for a `ListedPartition`."""

    __slots__ = ("_array", "_length", "_listing", "_plain")

    def __init__(self, array: Any, shape: Any, splits: Any, rows: Any) -> None:
        self._array, self._plain = array, partition(array, shape)
        if pytorch.TRACING.get():
            return
        own = array if pytorch.is_tensor(array) else from_dlpack(array)
        whole_shape = own.shape
        self._listing = listing_of(array, whole_shape, self._plain.shape, device_name(own), splits, rows)
        self._length = whole_shape[0]

    def _parts(self) -> tuple[Any, Listing]:
        if (length := getattr(self._array, "shape", [self._length])[0]) != self._length:
            verb = "partitioned" if self._listing.splits is None else "split"
            raise ValueError(f"this array had {self._length} rows when it was {verb}, and now has {length}")
        return self._plain, self._listing

    @property
    def shape(self) -> tuple[int | None, ...]:
        return self._plain.shape


LISTED: frozenset[Any] = frozenset((ListedPartition, ForeignListedPartition))


def device_name(x: Any) -> str:
    return x.device if isinstance(x, Tensor) else f"cuda:{x.get_device()}" if x.is_cuda else "cpu"


def partition(
    x: Any, shape: Any, *, splits: Any = None, rows: Any = None
) -> Partition | ForeignPartition | ForeignListedPartition:
    """A tensor or any DLPack array, cut into pieces of `shape`, to pass for a `tw.Out`. See `Tensor.partition`."""
    if x.__class__ in pytorch.PLAIN_CLASSES and splits is None and rows is None:
        try:
            piece = _PIECES[shape]
        except (KeyError, TypeError):
            piece = None
        if piece is not None and len(piece) == x.ndim and (shape.__class__ is int or _has_only_ints(shape)):
            made = _new(ForeignPartition)
            made._array, made.shape = x, piece
            return made
    if isinstance(x, Tensor):
        return x.partition(shape, splits=splits, rows=rows)
    if (interceptor := pytorch.interceptor()) and (traced := interceptor.partition(x, shape, splits, rows)):
        return traced
    if splits is None and rows is None:
        return ForeignPartition(x, shape)
    return ForeignListedPartition(x, shape, splits, rows)


def _has_only_ints(shape: Any) -> bool:
    """A float may equal a size that was checked."""
    if shape.__class__ is not tuple:
        return False
    for size in shape:  # noqa: SIM110, since a generator is slower
        if size.__class__ is not int and size is not None:
            return False
    return True


def whole(value: Any) -> Any:
    """Return the tensor or array that a partition cuts, and any other value as it is."""
    if isinstance(value, Partition):
        return value._tensor
    return value._array if isinstance(value, ForeignPartition | ForeignListedPartition) else value


def is_array(x: Any) -> bool:
    return hasattr(type(x), "__dlpack__")


def _is_cupy(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _require_array(x: Any) -> None:
    if not is_array(x):
        raise TypeError(f"expected a tensor or a DLPack array, not {type(x).__name__}; tw.tensor copies other data")


@contextlib.contextmanager
def on_their_stream(values: Iterable[Any]) -> Iterator[None]:
    """Make current the stream of the first PyTorch or CuPy array on a GPU among these."""
    for x in values:
        if pytorch.is_tensor(x) and x.is_cuda:
            ordinal = x.get_device()
            handle = pytorch.current_stream()(ordinal)
        elif _is_cupy(x):
            ordinal = x.device.id
            handle = sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr
        else:
            continue
        device: Any = get_device(f"cuda:{ordinal}")
        token = device.queue.set(device.foreign_queue(handle))
        try:
            yield
        finally:
            device.queue.reset(token)
        return
    yield


def from_dlpack(x: Any) -> Tensor:
    """A tensor that shares the memory of a NumPy, PyTorch, CuPy, JAX or other DLPack array."""
    if isinstance(x, Tensor):
        return x[...]
    _require_array(x)
    if isinstance(x, np.ndarray):
        described = _describe_numpy(x)
        return imported(get_device("cpu"), described, x, lenders.NumPyLender(x, described.region.bounds))
    if pytorch.is_tensor(x):
        described, lender = _describe_pytorch(x)
        lender.array = x = x.detach()  # which keeps this storage, whatever the tensor is later set to
        with sys.modules["torch"].cuda.device(x.device if x.is_cuda else -1):  # it exports only on its current GPU
            device, _, owner = _through_dlpack(x)
        return imported(device, described, owner, lender)
    device, described, owner = _through_dlpack(x)
    span = described.region.bounds
    if span[0] < span[1] and _is_cupy(x) and x.data.mem.size:
        lenders.require_covered(span, (x.data.mem.ptr, x.data.mem.ptr + x.data.mem.size))
    elif span[0] < span[1] and described.region.pointer:
        lenders.require_mapped(span, device)
    immutable = type(x).__module__.startswith("jax")
    return imported(device, described._replace(readonly=described.readonly or immutable), owner)


def _through_dlpack(x: Any) -> tuple[Device, dlpack.Described, Any]:
    """Import an array by its `__dlpack__`. Its library orders our current stream after its own work."""
    kind, ordinal = x.__dlpack_device__()
    if kind not in (dlpack.CPU, dlpack.CUDA, dlpack.CUDA_HOST, dlpack.CUDA_MANAGED):
        raise ValueError(f"an array on DLPack device type {int(kind)} is on neither the CPU nor a CUDA GPU")
    device = get_device("cpu" if kind in (dlpack.CPU, dlpack.CUDA_HOST) else f"cuda:{ordinal}")
    queue = device.queue.get()
    if capture := device.foreign_capture(queue):
        queue = capture.queue
    options = {} if device.is_synchronous else {"stream": queue.handle or LEGACY_STREAM}
    try:
        capsule = x.__dlpack__(max_version=dlpack.VERSION, **options)
    except TypeError:  # an exporter from before DLPack 1.0
        capsule = x.__dlpack__(**options)
    return device, *dlpack.consume(capsule)


def borrow(x: Any) -> Tensor:
    """Like `from_dlpack`, for one launch on the array's own stream, where PyTorch keeps its memory alive itself."""
    if not pytorch.is_tensor(x) or not x.is_cuda or current_recording():
        return from_dlpack(x)
    described, lender = _describe_pytorch(x)
    device = get_device(f"cuda:{x.get_device()}")
    if (handle := pytorch.current_stream()(x.get_device())) != device.queue.get().handle:
        return from_dlpack(x)  # another library's array chose the stream
    if handle:
        pytorch.keep_for(handle, (x,))
    return imported(device, described, None, lender)


def _describe_pytorch(x: Any) -> tuple[dlpack.Described, lenders.PyTorchLender]:
    pytorch.refuse_unusual(x)
    dtype = _from_pytorch_dtype(x.dtype)
    region = Strided(pytorch.address_of(x), tuple(x.shape), x.stride(), dtype.size)
    return dlpack.Described(region, dtype, False), lenders.PyTorchLender(x, region.bounds)


def _describe_numpy(array: Any) -> dlpack.Described:
    """Describe an array without DLPack, since NumPy's does not know bfloat16 or float8."""
    dtype = dtypes.as_dtype(array.dtype)
    if not dtype.size or not (dtype.any_bits or dtype is dtypes.bool_):
        raise TypeError(f"an array of {dtype} cannot be shared, since nothing keeps it valid; copy it with tw.tensor")
    if any(stride % dtype.size and size > 1 for size, stride in zip(array.shape, array.strides, strict=True)):
        raise ValueError(f"the strides {array.strides} are misaligned for {dtype}")
    strides = tuple(stride // dtype.size for stride in array.strides)
    return dlpack.Described(
        Strided(array.ctypes.data, array.shape, strides, dtype.size), dtype, not array.flags.writeable
    )


def imported(device: Device, described: dlpack.Described, owner: Any, lender: Lender | None = None) -> Tensor:
    region, dtype, readonly = described
    low, high = region.bounds
    if high > low and not region.pointer:
        raise ValueError("a null pointer")
    if high > low and region.pointer % dtype.align:
        raise ValueError(f"the pointer {region.pointer:#x} is misaligned for {dtype}")
    return view_of(foreign_storage(device, low, high, owner, lender), region, dtype, Handle(), readonly=readonly)
