"""The operands of a contraction, described by a stride for each label, and the views that a plan takes of them.

Plans are made from descriptions alone, and run on our tensors or on PyTorch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.dtypes import DType
from tilewright.runtime.device import Device
from tilewright.tensors.geometry import Geometry, geometry, row_major_strides
from tilewright.tensors.tensor import Tensor, view_of

Array = Any
Label = int | str
Run = tuple[Label, ...]  # labels that merge into one axis, the slowest first. An empty run is an axis of length 1.
Allocate = Callable[..., Array]  # (like, shape, dtype=None) gives a new array of the first one's library and device
Launch = Callable[[Array, Array, Array, Allocate], None]  # takes the result, and then the two operands


class Factor(NamedTuple):
    dtype: DType
    strides: Mapping[Label, int]  # it lacks the labels of length 1

    @staticmethod
    def of(x: Geometry, labels: Sequence[Label]) -> Factor:
        """A repeated label walks along a diagonal."""
        strides: dict[Label, int] = {}
        for label, length, stride in zip(labels, x.shape, x.strides, strict=True):
            if length != 1:
                strides[label] = strides.get(label, 0) + stride
        return Factor(x.dtype, strides)

    def stride(self, run: Run) -> int:
        return self.strides.get(run[-1], 0) if run else 0

    def slowest_first(self, labels: Iterable[Label]) -> list[Label]:
        return sorted(labels, key=lambda label: -abs(self.strides.get(label, 0)))


class Space(NamedTuple):
    """The length of each label, and the device of the factors."""

    lengths: Mapping[Label, int]
    device: Device

    def length(self, labels: Iterable[Label]) -> int:
        return math.prod(self.lengths[label] for label in labels)

    def nbytes(self, x: Factor) -> int:
        return self.length(label for label, stride in x.strides.items() if stride) * x.dtype.size

    def dense(self, dtype: DType, labels: Sequence[Label]) -> Factor:
        strides = row_major_strides(tuple(self.lengths[label] for label in labels))
        return Factor(dtype, dict(zip(labels, strides, strict=True)))

    def runs(self, labels: Iterable[Label], *factors: Factor) -> list[Run]:
        """Merge labels into as few axes as the strides of all the factors allow."""
        found: list[Run] = []
        for label in sorted(labels, key=lambda label: [-abs(x.stride((label,))) for x in factors]):
            if found and all(x.stride(found[-1]) == x.stride((label,)) * self.lengths[label] for x in factors):
                found[-1] += (label,)
            else:
                found.append((label,))
        return found

    def view(self, x: Factor, runs: Sequence[Run]) -> Geometry:
        return geometry(self.device, x.dtype, tuple(map(self.length, runs)), tuple(map(x.stride, runs)), 0, False)


def restrided(old: Geometry, shape: Iterable[int], strides: Iterable[int], dtype: DType | None = None) -> Geometry:
    return geometry(old.device, dtype or old.dtype, tuple(shape), tuple(strides), 0, False)


def viewed(x: Array, view: Geometry) -> Array:
    """View the memory from the first element of `x`, with its own type or, if it is complex, that of its parts."""
    if x.__class__ is Tensor:
        return view_of(x._storage, view.at(x._pointer), view.dtype, None, readonly=x._geometry.readonly)
    return (x if view.dtype.kind == "complex" else x.real).as_strided(view.shape, view.strides)
