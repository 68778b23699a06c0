"""The data of a `tw.constant`, which is part of each kernel that reads it."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.dtypes import DType, words_of
from tilewright.lazy import cached_property

ALIGNMENT = 16  # bytes, so that a table is read in vectors as a tensor is


@dataclass(frozen=True, repr=False)
class Table:
    """Elements in row-major order. Two tables are equal if their types, shapes and bits are."""

    dtype: DType
    shape: tuple[int, ...]
    _bytes: bytes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tw.constant with no axes has no length")
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        raise TypeError("a tw.constant is read only in kernels; on the host, index the data that it was made from")

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("a tw.constant cannot be changed; make a new one")

    def __repr__(self) -> str:
        return f"<tw.constant of {self.dtype}, with shape {self.shape} and digest {self._digest[:16]}>"

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(self._bytes).hexdigest()


def stored_as(table: Table) -> tuple[DType, tuple[int, ...]]:
    """Give the real type and the shape of a table's memory. An element of several words adds an axis."""
    word, count = (table.dtype, 1) if table.dtype.is_real else words_of(table.dtype)
    return word, (*table.shape, count) if count > 1 else table.shape


def strides_of(table: Table) -> tuple[int, ...]:
    _, shape = stored_as(table)
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def bits_of(table: Table) -> np.ndarray:
    """Copy a table into aligned memory, as raw unsigned words."""
    word, shape = stored_as(table)
    room = np.zeros(len(table._bytes) + ALIGNMENT, np.uint8)
    memory = room[-room.ctypes.data % ALIGNMENT :][: len(table._bytes)]
    memory[:] = np.frombuffer(table._bytes, np.uint8)
    return memory.view(f"u{word.size}").reshape(shape)
