"""Checks and widens the integer arrays that users give as `splits`, `rows` or subscripts."""

from __future__ import annotations

from typing import Any

from tilewright.dtypes import int64, uint64
from tilewright.language.functions import minimum
from tilewright.tensors import foreign, pytorch


def index_vector(given: Any, name: str, device: str | None) -> Any:
    """Return it as a launch's argument. The usual ones of PyTorch's stay as they are, which is quicker."""
    is_plain = type(given) in pytorch.PLAIN_CLASSES and str(given.dtype) in ("torch.int32", "torch.int64")
    if is_plain and given.ndim == 1 and (str(given.device) == device if device else given.is_cuda or given.is_cpu):
        return given
    if not foreign.is_array(given):
        raise TypeError(f"`{name}` must be a tensor of integers, not {type(given).__name__}")
    vector = foreign.borrow(given)
    if not vector.dtype.is_integer or not vector.dtype.is_real:
        raise TypeError(f"`{name}` must hold integers, not {vector.dtype}")
    if vector.ndim != 1:
        raise ValueError(f"`{name}` must have one axis, not the shape {vector.shape}")
    if device and vector.device != device:
        raise ValueError(f"`{name}` is on {vector.device}, and the tensor on {device}")
    return vector


def as_int64(index: Any) -> Any:
    """An unsigned index must not wrap round to a negative one."""
    return (minimum(index, 2**63 - 1) if index.dtype is uint64 else index).astype(int64)
