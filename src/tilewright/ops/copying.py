"""Copies, conversions and assignment."""

from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.language.views import In, Out
from tilewright.launch.kernel import kernel
from tilewright.launch.signature import Const
from tilewright.ops.arrangement import merged_axes, piece_for
from tilewright.runtime.devices import get_device
from tilewright.tensors import foreign
from tilewright.tensors.tensor import OPERATIONS, Tensor, allocate, from_array, storable


@kernel
def _convert(out: Out, x: In) -> None:
    out.store(x.load_like(out).astype(out.dtype))


@kernel
def _fill(out: Out, bits: dtypes.uint64, WORD: Const) -> None:  # type: ignore[valid-type]
    word = bits.astype(WORD)  # type: ignore[attr-defined]
    out.store(word != 0 if out.dtype == dtypes.bool_ else word.reinterpret(out.dtype))


def _arranged(out: Tensor, *inputs: Tensor) -> list[Any]:
    tensors = [out, *(x.broadcast_to(out.shape) for x in inputs)]
    shape, strides = merged_axes(out.shape, [x.strides for x in tensors])
    first, *rest = (x._view(shape, steps) for x, steps in zip(tensors, strides, strict=True))
    return [first.partition(piece_for(shape, strides, max(x.dtype.size for x in tensors))), *rest]


def astype(x: Tensor, dtype: DType) -> Tensor:
    out = allocate(x.shape, dtype, x._geometry.device)
    _convert(*_arranged(out, x))
    return out


def assign(out: Tensor, value: Any) -> None:
    """`out[...] = value`, which converts as `astype` does, and reads an overlapping value as it was."""
    if isinstance(value, int | float | np.generic):
        word = dtypes.unsigned(out.dtype.size)
        _fill(*_arranged(out), dtypes.literal(value, out.dtype).view(word.numpy), word)
        return
    source = foreign.from_dlpack(value) if foreign.is_array(value) else tensor(value, out.dtype, out.device)
    while source.ndim > out.ndim and source.shape[0] == 1:
        source = source[0]
    source = source.to(out._geometry.device)
    _convert(*_arranged(out, source.copy() if source._region.overlaps(out._region) else source))


def tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """A copy of an array, of nested lists or of a number. An array keeps its dtype, and Python floats give float32."""
    dtype = dtype if dtype is None else storable(dtype)
    if foreign.is_array(data) and not isinstance(data, np.ndarray):
        source = foreign.from_dlpack(data)
        return source.to(get_device(device)).astype(dtype or source.dtype)
    array = _host_array(data, dtype)
    return from_array(array if dtype is None else dtypes.convert(array, dtype), get_device(device))


def _host_array(data: Any, dtype: DType | None) -> Any:
    if isinstance(data, np.ndarray | np.generic) or hasattr(data, "__array__"):
        array = np.asarray(data)
        return array.astype(array.dtype.newbyteorder("=")) if array.dtype.byteorder == ">" else array
    array = np.array(data)
    if dtype is not None and dtype.is_integer or array.dtype.kind in "fO":
        items = np.array(data, object).ravel().tolist()
        if items and all(type(item) is int for item in items) and not (dtype and dtype.is_float):
            # NumPy would wrap these, or turn them into floats.
            exact = dtype if dtype and dtype.is_integer else dtypes.int64
            return np.array([dtypes.literal(item, exact) for item in items], exact.numpy).reshape(array.shape)
        if dtype is None and array.dtype == np.float64 and not any(isinstance(item, np.float64) for item in items):
            return dtypes.convert(array, dtypes.float32)
    return array


OPERATIONS.update(astype=astype, assign=assign)
