"""Makes tensors of other objects, sharing their memory where that is allowed."""

from __future__ import annotations

from typing import Any

import numpy as np

import tilewright as tw
from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.runtime.devices import get_device
from tilewright.tensors import foreign
from tilewright.tensors.tensor import Tensor

__all__ = ["asarray", "from_dlpack"]


def asarray(obj: Any, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor of an array, a buffer, a number or nested sequences, which shares memory where `copy` lets it.

    Tensors and other libraries' arrays stay on their device. Host data, NumPy's too, goes to the default one.
    """
    if dtype is not None:
        dtype = dtypes.storable(dtype)
    if isinstance(obj, Tensor):
        return _converted(obj, dtype, device, copy)
    if foreign.is_array(obj) and not isinstance(obj, np.ndarray | np.generic):
        return _converted(tw.from_dlpack(obj), dtype, device, copy)
    if (array := _as_numpy(obj)) is not None:
        return _from_numpy(array, dtype, device, copy)
    if copy is False:
        raise ValueError(f"copy=False, but a tensor cannot share the memory of {type(obj).__name__!r} objects")
    if (first := _first_tensor(obj)) is not None:
        parts = [asarray(part, dtype=dtype, device=first.device if device is None else device) for part in obj]
        return tw.stack(parts)
    return tw.tensor(obj, dtype, device)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of a DLPack array, or a copy if `copy` or another `device` asks for one."""
    if not foreign.is_array(x):
        raise AttributeError(f"{type(x).__name__!r} objects have no __dlpack__; asarray takes other data")
    return _converted(tw.from_dlpack(x), None, device, copy)


def _converted(x: Tensor, dtype: DType | None, device: Any, copy: bool | None) -> Tensor:
    converts = dtype is not None and dtype is not x.dtype
    moves = device is not None and get_device(device).name != x.device
    if not converts and not moves:
        return x.copy() if copy else x
    if copy is False:
        change = f"convert {x.dtype} to {dtype}" if converts else f"move from {x.device} to {device}"
        raise ValueError(f"copy=False, but it takes a copy to {change}")
    if moves and (x.device == "cpu" or not converts):  # so that a GPU does the converting
        x = x.to(device)
    if converts:
        x = x.astype(dtype)
    return x.to(device) if moves else x


def _as_numpy(obj: Any) -> Any:
    """View an object that has the buffer protocol, or return None."""
    if isinstance(obj, np.ndarray):
        return obj
    if isinstance(obj, np.generic):
        return None
    try:
        return np.asarray(memoryview(obj))
    except TypeError:
        return None


def _from_numpy(array: Any, dtype: DType | None, device: Any, copy: bool | None) -> Tensor:
    may_share = copy is False or (copy is None and get_device(device).name == "cpu")
    if may_share and (copy is False or dtype is None or dtype == array.dtype):
        try:
            shared = tw.from_dlpack(array)
        except (TypeError, ValueError) as error:  # it is misaligned, say, or has its bytes in the other order
            if copy is False:
                raise ValueError(f"copy=False, but {error}") from None
        else:
            return _converted(shared, dtype, device, copy)
    return tw.tensor(array, dtype, device)


def _first_tensor(obj: Any) -> Tensor | None:
    """Nested sequences that start with a tensor are stacked on its device."""
    while isinstance(obj, list | tuple) and obj:
        obj = obj[0]
    return obj if isinstance(obj, Tensor) else None
