"""Copies, conversions and assignment."""

from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.runtime.devices import get_device
from tilewright.tensor_ops import mapping
from tilewright.tensors import foreign, transfer
from tilewright.tensors.geometry import MAX_RANK
from tilewright.tensors.tensor import Tensor, allocate


def _unchanged(x: Any) -> Any:
    return x


def _replaced(old: Any, new: Any) -> Any:
    return new


def _store(out: Tensor, source: Any) -> None:
    """Write `source` to `out`. It is a number, or a tensor that does not overlap `out`."""
    if isinstance(source, Tensor):
        dtypes.require_convertible(source.dtype, out.dtype)
        if source.dtype is out.dtype and not out.dtype.is_real and out.ndim < MAX_RANK:
            # Complex and composite elements are copied as plain words, which may take one more axis.
            out, source = out._in_words(), source._in_words()
    key = ("store", out._geometry, mapping.key_of(source))
    run = mapping.PREPARED.get(key) or mapping.prepare(key, mapping.in_place(_replaced, out, source, out.dtype))
    run(out, source, out)


def copy(x: Tensor) -> Tensor:
    out = allocate(x.shape, x.dtype, x._geometry.device)
    _store(out, x)
    return out


def astype(x: Tensor, dtype: DType) -> Tensor:
    dtypes.require_convertible(x.dtype, dtype)
    return mapping.converted(_unchanged, x, dtype) if dtypes.is_numeric(dtype) else copy(x)


def assign(out: Tensor, value: Any) -> None:
    """`out[...] = value`, which converts as `astype` does, and reads an overlapping value as it was."""
    device = out._geometry.device
    if out.dtype.has_atomic:
        raise TypeError(f"a tensor of {out.dtype} is written only by atomic operations; move it back with into_plain()")
    if isinstance(value, int | float | complex | np.generic) and dtypes.is_numeric(out.dtype):
        _store(out, value)
        return
    shareable = foreign.is_array(value) and not isinstance(value, np.ndarray)
    source = foreign.from_dlpack(value) if shareable else transfer.tensor_of(value, out.dtype, device)
    while source.ndim > out.ndim and source.shape[0] == 1:
        source = source._borrow(source.shape[1:], source.strides[1:])
    if source._geometry.device is not device:
        transfer.assign_across(out, source)
    elif not out._overlaps(source):
        _store(out, source)
    elif source._geometry is not out._geometry or source._pointer != out._pointer or out._geometry.readonly:
        _store(out, copy(source))
    else:  # `t[key] += x` ends by assigning the updated view to itself
        out._storage.refuse_if_shared()


def tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """A copy of an array, of nested lists or of a value. An array keeps its dtype, and Python floats give float32."""
    if dtype is not None:
        dtype = dtypes.storable(dtype)
    if foreign.is_array(data) and not isinstance(data, np.ndarray):
        source = foreign.from_dlpack(data).to(get_device(device))
        return copy(source) if dtype is None else astype(source, dtype)
    return transfer.tensor_of(data, dtype, get_device(device))
