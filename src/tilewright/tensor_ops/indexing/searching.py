"""`searchsorted`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType, float64, int64, uint64
from tilewright.language.arithmetic import where
from tilewright.language.shapes import arange
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops import mapping
from tilewright.tensor_ops.indexing import index_checks, subscript_keys
from tilewright.tensor_ops.indexing.index_arrays import as_tensor, element, flattest, from_start
from tilewright.tensors.foreign import is_array
from tilewright.tensors.tensor import Tensor, allocate

_PIECE = 512


def _precedes(a: Any, b: Any, dtype: DType) -> Any:
    """Whether `a` sorts before `b`, with NaN last."""
    x, y = a.astype(dtype), b.astype(dtype)
    if dtype is uint64 and a.dtype.kind == "int":
        return (a < 0) | (x < y)
    if dtype is uint64 and b.dtype.kind == "int":
        return (b >= 0) & (x < y)
    return (x < y) | ((y != y) & (x == x))


@kernel
def _search(out: Out, a: In, v: In, sorter: In, RIGHT: Const, TYPE: Const) -> None:
    sought = element(v, out.offset[0] + arange(_PIECE))

    def lies_after(place: Any) -> Any:
        if sorter is not None:
            place = from_start(element(sorter, place), a.shape[0])[0]
        found = element(a, place)
        return ~_precedes(sought, found, TYPE) if RIGHT else _precedes(found, sought, TYPE)

    # Each answer is from `low` to `low + length`, so every search takes the same steps.
    low, length = 0 * arange(_PIECE), a.shape[0]
    while length > 1:
        half = length // 2
        low = where(lies_after(low + half - 1), low + half, low)
        length -= half
    out.store(low + lies_after(low))


def _compared_in(a: DType, b: DType) -> DType:
    """Choose a type that holds both, or float64 as NumPy does. `_precedes` mends a uint64 beside a signed type."""
    for dtype in (a, b):
        if dtypes.require_numeric(dtype).kind == "complex":
            raise TypeError(f"{dtype} has no order, so it cannot be searched")
    if a.is_float != b.is_float:
        return float64
    return uint64 if uint64 in (a, b) else dtypes.widened(dtypes.promote(a, b))


def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
    """For each element of `v`, the int64 position in the ascending vector `a` at which it could be inserted.

    That is before equal elements, or after them if `side` is "right". NaN is last. With `sorter`, `a[sorter]` ascends.
    """
    if side not in ("left", "right"):
        raise ValueError(f'side must be "left" or "right", not {side!r}')
    a, v = (x if is_array(x) else np.asarray(x) for x in (a, v))  # so Python's floats keep all their bits
    a = as_tensor(a, v)
    v = as_tensor(v, a)
    if a.ndim != 1:
        raise ValueError(f"searchsorted searches a tensor with one axis, not one of shape {a.shape}")
    dtype, device = _compared_in(a.dtype, v.dtype), mapping.common_device((a, v))
    if sorter is not None:
        sorter = _checked_sorter(sorter, a)
    out = allocate(v.shape, int64, device)
    if a.size and v.size:
        _search(out.reshape(-1).partition(_PIECE), a, *flattest([v], v.shape), sorter, side == "right", dtype)
    return out


def _checked_sorter(given: Any, a: Tensor) -> Tensor:
    device = a._geometry.device
    sorter = subscript_keys.on_device(subscript_keys.index_array(given, device), device)
    if sorter.dtype is dtypes.bool_:
        raise TypeError("`sorter` must hold integers, not bools")
    if sorter.shape != a.shape:
        raise ValueError(f"`sorter` must have the searched tensor's shape, {a.shape}, not {sorter.shape}")
    if a.size:
        index_checks.Check([index_checks.IndexedAxis(0, a.size, 1, sorter)], a.shape).finish()
    return sorter
