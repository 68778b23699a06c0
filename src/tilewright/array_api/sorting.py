"""Sorting functions. They are stable whatever `stable` says, and put NaN last in either direction."""

from __future__ import annotations

import tilewright as tw
from tilewright.array_api.conversion import asarray
from tilewright.tensors.tensor import Tensor

__all__ = ["argsort", "sort"]


def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions that sort `x` along `axis`, as int64. Equal elements keep their order."""
    return tw.argsort(asarray(x), axis, descending=descending)


def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """A copy that is sorted along `axis`, with NaN last."""
    return tw.sort(asarray(x), axis, descending=descending)
