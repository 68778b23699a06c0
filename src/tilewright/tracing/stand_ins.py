"""What host code makes while it is traced, in place of objects that cannot hold a symbolic size or a fake tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilewright.dtypes import DType


@dataclass(frozen=True, eq=False)
class TracedPartition:
    """The result of `tw.partition`. Its `splits` and `rows` are copies already."""

    array: Any
    shape: tuple[Any, ...]
    splits: Any = None
    rows: Any = None


@dataclass(frozen=True, eq=False)
class TracedIndices:
    """The result of `tw.distinct` or `tw.segments`, with its `limit` or `padded`. The array is a copy already."""

    function: str
    array: Any
    option: Any


@dataclass(frozen=True, eq=False)
class TracedValue:
    """The result of calling an element type, as in `tw.uint32(n)`."""

    dtype: DType
    parts: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class TracedGrids:
    """A tuned kernel's `grid` function, as its result for each configuration."""

    grids: tuple[Any, ...]
