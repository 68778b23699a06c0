"""Lets the kernels that `ops` shares with tensors take ours or PyTorch's, and allocate in the same library."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.tensors import pytorch
from tilewright.tensors.taping import noted
from tilewright.tensors.tensor import Tensor, allocate

Array = Any
is_pytorch = pytorch.is_tensor
_OUR_DTYPES = {f"torch.{value.name}": value for value in vars(dtypes).values() if isinstance(value, DType)}


def dtype_of(x: Array) -> DType:
    if isinstance(x, Tensor):
        return x.dtype
    if not is_pytorch(x):
        raise TypeError(f"expected a tensor, not {type(x).__name__}")
    dtype = _OUR_DTYPES.get(str(x.dtype))
    if dtype is None:
        raise TypeError(f"{x.dtype} is not an element type")
    return dtype


def empty(
    like: Array, shape: Sequence[int] | None = None, dtype: DType | None = None, *, zeroed: bool = False
) -> Array:
    """Allocate an array of the same library and device as `like`, and by default of its shape and type."""
    if isinstance(like, Tensor):
        return allocate(like.shape if shape is None else tuple(shape), dtype or like.dtype, like._geometry.device)
    torch = sys.modules["torch"]
    if shape is None and dtype is None and not zeroed and like.is_contiguous():
        return noted(torch.empty_like(like))  # the quickest way
    make, kind = torch.zeros if zeroed else torch.empty, like.dtype if dtype is None else getattr(torch, dtype.name)
    sizes = like.shape if shape is None else shape
    # PyTorch reads separate sizes faster than a tuple.
    return noted(make(*sizes or [()], dtype=kind, device=like.device), is_zeroed=zeroed)
