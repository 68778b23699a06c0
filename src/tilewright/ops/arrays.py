"""Helpers that let one host function serve our tensors and PyTorch's. PyTorch only allocates and views its own."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import tilewright as tw

Array = Any


def is_pytorch(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def dtype_of(x: Array) -> tw.DType:
    if not is_pytorch(x) and not isinstance(x, tw.Tensor):
        raise TypeError(f"expected a tensor, not {type(x).__name__}")
    dtype = getattr(tw, str(x.dtype).removeprefix("torch."), None) if is_pytorch(x) else x.dtype
    if dtype is None:
        raise TypeError(f"{x.dtype} is not an element type")
    return dtype


def wide(dtype: tw.DType) -> tw.DType:
    """The float type that statistics are kept in."""
    return tw.float64 if dtype == tw.float64 else tw.float32


def empty(
    like: Array, shape: Sequence[int] | None = None, dtype: tw.DType | None = None, *, zeroed: bool = False
) -> Array:
    """Allocate an array of the same library and device as `like`, and by default of its shape and type."""
    shape = tuple(like.shape if shape is None else shape)
    if dtype is None:
        dtype = dtype_of(like)
    if not is_pytorch(like):
        return tw.empty(shape, dtype, like.device)
    allocate = like.new_zeros if zeroed else like.new_empty
    return allocate(shape, dtype=getattr(sys.modules["torch"], dtype.name))


def strides_of(x: Array) -> tuple[int, ...]:
    return x.stride() if is_pytorch(x) else x.strides


def reshaped(x: Array, *shape: int) -> Array:
    """`x.reshape`, but checked: where PyTorch must copy, it reads the storage without asking if it is still there."""
    if type(x).__name__ in ("Tensor", "Parameter") and is_pytorch(x) and not x.is_contiguous():
        last = x.storage_offset() + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        if x.untyped_storage().nbytes() <= last * x.element_size():
            tw.from_dlpack(x)  # raises the error that a launch would
    return x.reshape(shape)


def as_rows(x: Array) -> Array:
    """Reshape to a matrix, with a row for each run along the last axis."""
    require_tensor(x)
    require(x.ndim, "this needs a tensor with at least one axis")
    return reshaped(x, math.prod(x.shape[:-1]), x.shape[-1])


def swapped(x: Array, axis: int) -> Array:
    """Exchange `axis` and the last axis, as a view."""
    require_tensor(x)
    require(-x.ndim <= axis < x.ndim, f"axis {axis} is out of range for {x.ndim} axes")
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
    if tuple(x.shape) != tuple(shape):
        raise ValueError(f"`{name}` must have the shape {tuple(shape)}, not {tuple(x.shape)}")


def require_floats(**named: Array) -> None:
    """Require floats, all of one type."""
    types = {name: dtype_of(x) for name, x in named.items()}
    if len(set(types.values())) > 1 or not all(dtype.is_float for dtype in types.values()):
        raise TypeError(f"this needs floats of one type, but {' and '.join(f'`{n}` is {t}' for n, t in types.items())}")


def require_integers(name: str, x: Array) -> None:
    if not dtype_of(x).is_integer:
        raise TypeError(f"`{name}` must hold integers, not {dtype_of(x)}")
