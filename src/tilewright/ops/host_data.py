"""Copies a list or a NumPy array to the device of the tensor beside it, with the type that `@` would give it."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.ops.arrays import Array, dtype_of, is_pytorch
from tilewright.runtime.devices import get_device
from tilewright.tensor_ops.mapping import as_operand

_HOST_DATA = (list, tuple, np.ndarray)


def beside_pytorch(a: Any, b: Any) -> tuple[Any, Any] | None:
    """Give two of PyTorch's tensors, or None. A NumPy array that comes first gives our tensor, as it always does."""
    kind = getattr(sys.modules.get("torch"), "Tensor", ())  # Dynamo does not trace `is_pytorch`
    if isinstance(a, kind) and isinstance(b, _HOST_DATA):
        return a, _for_pytorch(b, a)
    return (_for_pytorch(a, b), b) if isinstance(a, (list, tuple)) and isinstance(b, kind) else None


def beside_any_tensor(a: Any, b: Any) -> tuple[Any, Any] | None:
    """Give None unless just one is host data."""
    if isinstance(a, _HOST_DATA) == isinstance(b, _HOST_DATA):
        return None
    return beside_pytorch(a, b) or ((a, _as_ours(b, a)) if isinstance(b, _HOST_DATA) else (_as_ours(a, b), b))


def _as_ours(data: Any, beside: Any) -> Array:
    if not is_pytorch(beside) and hasattr(type(beside), "__dlpack__"):
        beside = tw.from_dlpack(beside)
    dtype, device = dtype_of(beside), get_device(beside.device)
    return tw.tensor(data, device=device) if isinstance(data, np.ndarray) else as_operand(data, device, dtype)


def _for_pytorch(data: Any, beside: Array) -> Array:
    """Dynamo can trace this."""
    torch = sys.modules["torch"]
    if isinstance(data, np.ndarray):
        return torch.as_tensor(data.copy(), device=beside.device)  # PyTorch takes no reversed or read-only array
    exact = torch.as_tensor(np.array(data), device=beside.device)
    if beside.dtype in (torch.float64, torch.complex128):
        return exact
    if exact.is_floating_point() or exact.is_complex():
        return exact.to(torch.complex64 if exact.is_complex() else torch.float32)
    return exact.to(torch.uint64) if beside.dtype is torch.uint64 else exact
