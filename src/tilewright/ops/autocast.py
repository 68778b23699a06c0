"""The casts of `torch.autocast`. Importing this imports PyTorch."""

from __future__ import annotations

import functools
from typing import Any

import torch

from tilewright.ops.declaration import Autocast

KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


@functools.cache
def devices_of(rule: Autocast) -> tuple[str, ...]:
    """Ask PyTorch where it casts for its own operator, since that changes from one version to the next."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return tuple(device for device, key in KEYS.items() if has_kernel(f"aten::{rule.like}", key))


def cast(rule: Autocast, args: tuple[Any, ...]) -> tuple[Any, ...]:
    device = "cuda" if args[0] is not None and args[0].is_cuda else "cpu"
    if device not in devices_of(rule) or not torch.is_autocast_enabled(device):
        return args
    types = {x.dtype for x in args[: rule.first] if _is_eligible(x)}
    if rule.to == "narrow":
        dtype = torch.get_autocast_dtype(device)
    elif rule.to == "second" and _is_eligible(args[1]) and args[1].element_size() > 1:
        dtype = args[1].dtype
    elif rule.to == "float32" or len(types) > 1:
        dtype = torch.float32
    else:
        return args
    if types == {dtype}:
        return args
    return *(x.to(dtype) if _is_eligible(x) else x for x in args[: rule.first]), *args[rule.first :]


def _is_eligible(x: Any) -> bool:
    return x is not None and x.dtype.is_floating_point and x.dtype is not torch.float64
