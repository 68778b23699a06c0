"""Tracks which bytes of one storage hold the results of a kernel that failed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.runtime.overlap import Strided

Fault = Callable[[], Exception]  # makes the exception afresh for each time that it is raised


class Damage(list[tuple[Strided, Fault]]):
    """The damaged regions. Once part of one has been overwritten, a flag for each byte says what is left of them."""

    __slots__ = ("_address", "_flags", "_nbytes")

    def __init__(self, address: int, nbytes: int) -> None:
        self._address, self._nbytes = address, nbytes
        self._flags: Any = None

    def fault_in(self, region: Strided) -> Fault | None:
        fault = next((fault for damaged, fault in reversed(self) if damaged.overlaps(region)), None)
        return fault if fault and (self._flags is None or self._flags_of(region).any()) else None

    def add(self, region: Strided, fault: Fault) -> None:
        self[:] = [*(old for old in self if not region.covers(old[0])), (region, fault)]
        if self._flags is not None:
            self._flags_of(region)[...] = True

    def heal(self, region: Strided, where: Any = True) -> None:
        """Clear the damage from the overwritten elements of `region`: all, or those that the mask `where` selects."""
        if where is True:
            self[:] = [old for old in self if not region.covers(old[0])]
        if self._flags is None and any(damaged.overlaps(region) for damaged, _ in self):
            self._flags = np.zeros(self._nbytes, bool)
            for damaged, _ in self:
                self._flags_of(damaged)[...] = True
        if self._flags is not None:
            np.copyto(self._flags_of(region), False, where=np.asarray(where)[..., None])
            self[:] = [old for old in self if not old[0].overlaps(region) or self._flags_of(old[0]).any()]
            if not self:
                self._flags = None

    def _flags_of(self, region: Strided) -> Any:
        """View the flags of a region, with one more axis over each element's bytes."""
        strides = [stride * region.itemsize for stride in region.strides]
        offset = region.pointer - self._address if region.nbytes else 0
        return np.ndarray((*region.shape, region.itemsize), bool, self._flags, offset, (*strides, 1))
