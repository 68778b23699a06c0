"""Checks the integer arrays that users give as `splits` or `rows`."""

from __future__ import annotations

from typing import Any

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
