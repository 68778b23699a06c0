"""Checks the options that are numbers, under the names that callers know. These also take a tracer's symbols."""

from __future__ import annotations

import math
import reprlib
import sys
from typing import Any


def number(name: str, x: Any, kind: type = float) -> Any:
    """Return `x` if it is a number of this `kind`, which is float or int."""
    if isinstance(x, (int, kind)):
        return x
    if _is_tensor(x):
        raise TypeError(f"`{name}` must be {_wanted(kind)}, not a tensor of shape {tuple(x.shape)}")
    if not hasattr(type(x), "__index__" if kind is int else "__float__"):
        raise TypeError(f"`{name}` must be {_wanted(kind)}, not {reprlib.repr(x)}")
    return x


def number_or_item(name: str, x: Any, kind: type = float, *, is_constant: bool = False) -> Any:
    """Take a tensor of one element too. `is_constant` says that the operation has no gradient for it to miss."""
    if isinstance(x, (int, kind)):
        return x
    if _is_tensor(x) and math.prod(x.shape) == 1:
        if not is_constant and getattr(x, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
            raise TypeError(f"`{name}` is read as a number, so it would get no gradient; detach it")
        x = x.item()
    return number(name, x, kind)


def _is_tensor(x: Any) -> bool:
    """NumPy's scalars have a shape too."""
    return hasattr(x, "shape") and (type(x).__module__ != "numpy" or x.shape != ())


def _wanted(kind: type) -> str:
    return "an integer" if kind is int else "one number"
