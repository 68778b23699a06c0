"""How kernels take any number of index arrays, of any strides, and read them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import DType, uint8
from tilewright.language.arithmetic import where
from tilewright.runtime.devices import get_device
from tilewright.tensor_ops.arrangement import merged_axes
from tilewright.tensor_ops.index_vectors import as_int64
from tilewright.tensor_ops.joining import stack
from tilewright.tensors import foreign, transfer, views
from tilewright.tensors.geometry import Geometry, Shape, geometry, row_major_strides
from tilewright.tensors.tensor import Tensor

_SEPARATE = 3  # index arrays with a parameter of their own. The others are the rows of one more.


def as_tensor(x: Any, beside: Any = None) -> Tensor:
    """Share another library's array, or copy host data to the device of `beside`, if that is a tensor."""
    if isinstance(x, Tensor):
        return x
    if foreign.is_array(x) and not isinstance(x, np.ndarray):
        return foreign.from_dlpack(x)
    return transfer.tensor_of(x, None, beside._geometry.device if isinstance(beside, Tensor) else get_device(None))


def merged(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Merge the axes of some operands of one shape, and keep their elements in row-major order."""
    sizes, (_, *steps) = merged_axes(shape, [row_major_strides(shape), *strides])
    return sizes, steps


def regrouped(old: Geometry, dtype: DType, shape: Shape, strides: Shape) -> Geometry:
    """Describe another view that starts at the same address."""
    return geometry(old.device, dtype, shape, strides, old.skew, old.readonly)


@functools.lru_cache(maxsize=1024)
def _flattest(shape: Shape, *arrays: Geometry) -> list[Geometry]:
    sizes, strides = merged(shape, [views.broadcast(array, shape)[1] for array in arrays])
    return [regrouped(array, array.dtype, sizes, steps) for array, steps in zip(arrays, strides, strict=True)]


def flattest(arrays: Sequence[Tensor], shape: Shape) -> list[Tensor]:
    """Broadcast tensors to `shape`, and view them with as few axes as they all allow."""
    return list(map(Tensor._borrow_as, arrays, _flattest(shape, *[array._geometry for array in arrays])))


def shape_carrier(shape: Shape, lender: Tensor) -> Tensor:
    """Make an empty view that takes any number of sizes to a kernel, as all but the last of its own."""
    return lender._borrow_as(geometry(lender._geometry.device, uint8, (*shape, 0), (1,) * (len(shape) + 1), 0, True))


def as_arguments(arrays: Sequence[Tensor]) -> tuple[Any, ...]:
    """Give index arrays of one shape as a kernel's parameters `first`, `second`, `third` and `others`."""
    separate, others = arrays[:_SEPARATE], arrays[_SEPARATE:]
    if len(others) > 1:
        return *separate, stack([as_int64(array) for array in others], 0)
    return *separate, *[None] * (_SEPARATE - len(separate)), others[0][None] if others else None


def from_arguments(first: Any, second: Any, third: Any, others: Any, count: int) -> Any:
    """In a kernel, undo `as_arguments`."""
    return [*(first, second, third)[:count], *[others[row] for row in range(count - _SEPARATE)]]


def from_start(index: Any, size: Any) -> tuple[Any, Any]:
    """In a kernel, count an index from the start of its axis, and say whether it is in range."""
    signed = as_int64(index)
    place = where(signed < 0, signed + size, signed)
    return place, (place >= 0) & (place < size)


def unravel(number: Any, shape: Any) -> Any:
    """In a kernel, the coordinates of the element with this row-major number."""
    if len(shape) == 1:
        return (number,)
    return *unravel(number // shape[-1], shape[:-1]), number % shape[-1]


def element(array: Any, number: Any) -> Any:
    """In a kernel, the elements with these row-major numbers. Those outside the array read as zero."""
    coordinates = unravel(number, array.shape)
    return array.gather(coordinates, mask=(coordinates[0] >= 0) & (coordinates[0] < array.shape[0]))


def size_of(array: Any) -> Any:
    return math.prod(array.shape)
