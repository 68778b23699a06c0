"""Set functions. Values come in ascending order, each NaN is one of its own, and all wait for the count of values."""

from __future__ import annotations

from typing import NamedTuple

import tilewright as tw
from tilewright.array_api.conversion import asarray
from tilewright.tensors.tensor import Tensor

__all__ = ["unique_all", "unique_counts", "unique_inverse", "unique_values"]


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: Tensor, /) -> UniqueAllResult:
    """The distinct `values`, the flat `indices` where each first occurs, the `inverse_indices` and the `counts`."""
    x = asarray(x)
    values, indices, inverse, counts = tw.unique(x, True, True, True, equal_nan=False)
    return UniqueAllResult(values, indices, inverse.reshape(x.shape), counts)


def unique_counts(x: Tensor, /) -> UniqueCountsResult:
    """The distinct `values`, and their `counts`."""
    return UniqueCountsResult(*tw.unique(asarray(x), return_counts=True, equal_nan=False))


def unique_inverse(x: Tensor, /) -> UniqueInverseResult:
    """The distinct `values`, and the `inverse_indices`: each element's position among them."""
    x = asarray(x)
    values, inverse = tw.unique(x, return_inverse=True, equal_nan=False)
    return UniqueInverseResult(values, inverse.reshape(x.shape))


def unique_values(x: Tensor, /) -> Tensor:
    """The distinct values."""
    return tw.unique(asarray(x), equal_nan=False)
