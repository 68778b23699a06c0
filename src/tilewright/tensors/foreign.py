"""Other libraries' arrays, as tensors that share their memory."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.runtime.device import Device, Stream
from tilewright.runtime.devices import get_device
from tilewright.runtime.gpu import CudaDevice
from tilewright.runtime.overlap import Strided
from tilewright.runtime.storage import Storage
from tilewright.tensors import dlpack
from tilewright.tensors.ownership import Handle
from tilewright.tensors.tensor import Partition, Tensor, view_of

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13


class ForeignPartition:
    """A partition of another library's array, which is looked at afresh in each launch."""

    __slots__ = ("_array", "grid", "shape")

    def __init__(self, array: Any, shape: Any) -> None:
        checked = from_dlpack(array).partition(shape)
        self._array, self.shape, self.grid = array, checked.shape, checked.grid


def partition(x: Any, shape: Any) -> Partition | ForeignPartition:
    """A tensor or any DLPack array, cut into pieces of `shape`, to pass for a `tw.Out`."""
    return x.partition(shape) if isinstance(x, Tensor) else ForeignPartition(x, shape)


def is_array(x: Any) -> bool:
    return hasattr(type(x), "__dlpack__")


def _is_instance(x: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(x, getattr(sys.modules[module], name, ()))


def is_torch(x: Any) -> bool:
    return _is_instance(x, "torch", "Tensor")


def library_stream(x: Any) -> tuple[CudaDevice, Stream] | None:
    """The current stream of PyTorch or CuPy, if `x` is one of their GPU arrays."""
    if is_torch(x) and x.is_cuda:
        ordinal, handle = x.device.index, sys.modules["torch"].cuda.current_stream(x.device).cuda_stream
    elif _is_instance(x, "cupy", "ndarray"):
        ordinal, handle = x.device.id, sys.modules["cupy"].cuda.get_current_stream(x.device.id).ptr
    else:
        return None
    device = get_device(f"cuda:{ordinal}")
    assert isinstance(device, CudaDevice)
    return device, device.foreign_stream(handle)


def from_dlpack(x: Any) -> Tensor:
    """A tensor that shares the memory of a NumPy, PyTorch, CuPy, JAX or other DLPack array."""
    if isinstance(x, Tensor):
        return x[...]
    if not is_array(x):
        raise TypeError(f"expected a tensor or a DLPack array, not {type(x).__name__}; tw.tensor copies other data")
    if isinstance(x, np.ndarray):
        return _shared(get_device("cpu"), _describe_numpy(x), x)
    x = x.detach() if is_torch(x) else x
    kind, ordinal = x.__dlpack_device__()
    if kind not in (_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED):
        raise ValueError(f"an array on DLPack device type {int(kind)} is on neither the CPU nor a CUDA GPU")
    device = get_device("cpu" if kind in (_CPU, _CUDA_HOST) else f"cuda:{ordinal}")
    stream = device.stream.get()
    options = {}
    if isinstance(device, CudaDevice):
        options["stream"] = stream.handle or 1
        device.end_leases()
    if is_torch(x):
        _refuse_unusual(x)
    try:
        capsule = x.__dlpack__(max_version=dlpack.VERSION, **options)
    except TypeError:  # an exporter from before DLPack 1.0
        capsule = x.__dlpack__(**options)
    described = dlpack.read(capsule)
    immutable = type(x).__module__.startswith("jax")
    tensor = _shared(device, described._replace(readonly=described.readonly or immutable), capsule)
    tensor._storage.writer = stream  # the exporter has ordered its work before this stream's
    return tensor


def borrow(x: Any) -> Tensor:
    """Like `from_dlpack`, for one launch on the array's own stream, where PyTorch keeps its memory alive itself."""
    if not is_torch(x) or not x.is_cuda:
        return from_dlpack(x)
    _refuse_unusual(x)
    dtype = dtypes.as_dtype(x.dtype)
    region = Strided(x.data_ptr(), tuple(x.shape), x.stride(), dtype.size)
    return _shared(get_device(f"cuda:{x.device.index}"), dlpack.Described(region, dtype, False), None)


def _refuse_unusual(x: Any) -> None:
    if x.layout is not sys.modules["torch"].strided or x.is_neg() or x.is_conj():
        raise ValueError("a PyTorch tensor must be strided, with no pending negation or conjugation")


def _describe_numpy(array: Any) -> dlpack.Described:
    """Directly, because NumPy's own DLPack does not know bfloat16 or float8."""
    dtype = dtypes.as_dtype(array.dtype)
    if not dtype.size or not (dtype.any_bits or dtype is dtypes.bool_):
        raise TypeError(f"an array of {dtype} cannot be shared, since nothing keeps it valid; copy it with tw.tensor")
    if any(stride % dtype.size and size > 1 for size, stride in zip(array.shape, array.strides, strict=True)):
        raise ValueError(f"the strides {array.strides} are misaligned for {dtype}")
    strides = tuple(stride // dtype.size for stride in array.strides)
    return dlpack.Described(
        Strided(array.ctypes.data, array.shape, strides, dtype.size), dtype, not array.flags.writeable
    )


def _shared(device: Device, described: dlpack.Described, owner: Any) -> Tensor:
    region, dtype, readonly = described
    low, high = region.bounds
    if high > low and (region.pointer % dtype.align or not region.pointer):
        raise ValueError(
            f"the pointer {region.pointer:#x} is misaligned for {dtype}" if region.pointer else "a null pointer"
        )
    return view_of(Storage(device, low, high - low, owner), region, dtype, Handle(), readonly=readonly)
