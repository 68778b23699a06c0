"""Strided memory, and whether two such regions share a byte."""

from __future__ import annotations

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

_MAX_WORK = 1_000_000
_ANY_ADDRESS = 1 << 20


def reach(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """The offsets of the first byte and of that after the last, from the first element."""
    if 0 in shape:
        return 0, 0
    spans = [(size - 1) * stride * itemsize for size, stride in zip(shape, strides, strict=True)]
    below = sum(span for span in spans if span < 0)
    return below, sum(spans) - below + itemsize


_reach = functools.lru_cache(maxsize=1024)(reach)


class Strided(NamedTuple):
    """A strided region of memory. `strides` are in elements."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def bounds(self) -> tuple[int, int]:
        """The first byte's address, and that after the last."""
        low, high = _reach(self.shape, self.strides, self.itemsize)
        return self.pointer + low, self.pointer + high

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether each byte between the bounds belongs to exactly one element."""
        low, high = self.bounds
        return high - low == self.nbytes and not self.overlaps_itself()

    def as_array(self, owner: Any = None, *, readonly: bool = False) -> Any:
        """View the region as a NumPy array of raw bits, which keeps `owner` alive. On a GPU it must never be read."""
        interface = {
            "version": 3,
            "data": (self.pointer or self.itemsize, readonly),  # NumPy takes no null pointer
            "shape": self.shape,
            "strides": tuple(stride * self.itemsize for stride in self.strides),
            "typestr": f"<u{self.itemsize}" if self.itemsize in (1, 2, 4, 8) else f"|V{self.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))

    def overlaps(self, other: Strided) -> bool:
        """Whether the regions share a byte. A question that is too hard to settle counts as an overlap."""
        (low, high), (other_low, other_high) = self.bounds, other.bounds
        if max(low, other_low) >= min(high, other_high):
            return False
        try:
            return bool(np.shares_memory(self.as_array(), other.as_array(), max_work=_MAX_WORK))  # type: ignore[arg-type]
        except (np.exceptions.TooHardError, OverflowError):
            return True

    def overlaps_itself(self) -> bool:
        if 0 in self.shape:
            return False
        axes = self._sorted_axes()
        spanned = 0
        for i, (stride, size) in enumerate(axes):
            if stride <= spanned:
                # Two elements whose slowest differing axis is this one: one is at index 0 along it, the other beyond.
                strides, sizes = zip(*axes[: i + 1], strict=True)
                first = Strided(_ANY_ADDRESS, (*sizes[:-1], 1), strides, 1)
                if first.overlaps(Strided(_ANY_ADDRESS + stride, (*sizes[:-1], size - 1), strides, 1)):
                    return True
            spanned += stride * (size - 1)
        return False

    def covers(self, other: Strided) -> bool:
        """Whether `other` surely lies wholly in this region."""
        (low, high), (other_low, other_high) = self.bounds, other.bounds
        return low <= other_low and other_high <= high and (self.is_dense or self._canonical() == other._canonical())

    def _canonical(self) -> Any:
        return self.bounds, self._sorted_axes(), self.itemsize

    def _sorted_axes(self) -> list[tuple[int, int]]:
        """The stride and size of each axis longer than 1, fastest first."""
        return sorted((abs(stride), size) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1)
