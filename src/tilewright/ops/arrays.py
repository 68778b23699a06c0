"""Helpers that let one host function serve our tensors and PyTorch's. PyTorch only allocates and views its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright.tensor_ops.arrays import Array as Array
from tilewright.tensor_ops.arrays import dtype_of as dtype_of
from tilewright.tensor_ops.arrays import empty as empty
from tilewright.tensor_ops.arrays import is_pytorch as is_pytorch


def wide(dtype: tw.DType) -> tw.DType:
    """The float type that statistics are kept in."""
    return tw.float64 if dtype == tw.float64 else tw.float32


def name_of(dtype: Any) -> str:
    """Of our element type or PyTorch's, as an operator takes it."""
    return dtype.name if isinstance(dtype, tw.DType) else str(dtype).removeprefix("torch.")


def strides_of(x: Array) -> tuple[int, ...]:
    return x.strides if isinstance(x, tw.Tensor) else x.stride()


def is_transposed(strides: Sequence[int]) -> bool:
    return len(strides) > 1 and strides[-1] != 1 and strides[-2] == 1


def reshaped(x: Array, *shape: int) -> Array:
    """`x.reshape`, but checked: where PyTorch must copy, it reads the storage without asking if it is still there."""
    if not isinstance(x, tw.Tensor) and not x.is_contiguous() and type(x).__name__ in ("Tensor", "Parameter"):
        last = x.storage_offset() + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        if x.untyped_storage().nbytes() <= last * x.element_size():
            tw.from_dlpack(x)  # raises the error that a launch would
    return x.reshape(*shape) if shape else x.reshape(shape)  # PyTorch reads separate sizes faster


def as_rows(x: Array) -> Array:
    """Reshape to a matrix, with a row for each run along the last axis."""
    if is_pytorch(x) and x.ndim >= 2 and x.is_contiguous():
        return x.flatten(0, -2)
    require_tensor(x)
    require(x.ndim, "this needs a tensor with at least one axis")
    return x if x.ndim == 2 else reshaped(x, math.prod(x.shape[:-1]), x.shape[-1])


def unstacked(x: Array) -> Sequence[Array]:
    """The views along the first axis."""
    return list(x) if isinstance(x, tw.Tensor) else x.unbind()


def swapped(x: Array, axis: int) -> Array:
    """Exchange `axis` and the last axis, as a view."""
    require_tensor(x)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis {axis} is out of range for {x.ndim} axes")
    if axis == -1:
        return x
    order = list(range(x.ndim))
    order[axis], order[-1] = order[-1], order[axis]
    return x if order[-1] == x.ndim - 1 else x.permute(*order)


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_tensor(x: Array) -> None:
    dtype_of(x)  # raises for anything but a tensor of a known type


def require_shape(name: str, x: Array | None, shape: Sequence[int]) -> None:
    if x is None:
        return
    require_tensor(x)
    if x.shape != tuple(shape):
        raise ValueError(f"`{name}` must have the shape {tuple(shape)}, not {tuple(x.shape)}")


def require_floats(**named: Array) -> None:
    """Require floats, all of one type."""
    first = None
    for dtype in map(dtype_of, named.values()):
        if not dtype.is_float or dtype is not (first := first or dtype):
            if len(named) == 1:
                raise TypeError(f"this needs floats, but `{next(iter(named))}` is {dtype}")
            types = " and ".join(f"`{name}` is {dtype_of(x)}" for name, x in named.items())
            raise TypeError(f"this needs floats of one type, but {types}")


def require_16_bits(name: str, x: Array) -> None:
    """For an operation that keeps intermediate results in its input's type."""
    if dtype_of(x).size < 2:
        raise TypeError(f"this needs floats of 16 bits or more, but `{name}` is {dtype_of(x)}")


def require_integers(name: str, x: Array) -> None:
    if not dtype_of(x).is_integer:
        raise TypeError(f"`{name}` must hold integers, not {dtype_of(x)}")
