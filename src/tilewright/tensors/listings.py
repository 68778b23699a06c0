"""The tables of partitions with `splits` or `rows`, and the checked indices that partitions may share.

A table is a tensor that no user can reach, so nothing changes it after its check.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from tilewright.axes import MAX_LENGTH
from tilewright.runtime.device import Device
from tilewright.runtime.recording import current_recording
from tilewright.tensors import pytorch
from tilewright.tensors.base import TensorBase
from tilewright.tensors.geometry import Shape

_MAX_TABLES = 64  # of one `Segments`


class Listing(NamedTuple):
    """A partition's tables, either of which may be None."""

    splits: Any
    rows: Any
    has_spare_blocks: bool  # it has splits, and only the device knows how many pieces they give


class Distinct:
    """What `tw.distinct` gives."""

    __slots__ = ("_limit", "_table")

    def __init__(self, indices: Any, limit: int) -> None:
        self._limit = limit
        self._table = TensorBase._kernels.row_table(indices, limit, None, indices)

    def __len__(self) -> int:
        return self._table.size

    def __repr__(self) -> str:
        return f"<{len(self)} distinct indices below {self._limit}>"

    def _table_for(self, length: int, device: str) -> Any:
        if self._limit > length:
            raise ValueError(f"`rows` was checked against a limit of {self._limit}, and the tensor has {length} rows")
        _require_on(device, "rows", self._table)
        return self._table


class Segments:
    """What `tw.segments` gives. It keeps the table for each length and size of piece that it has been used with."""

    __slots__ = ("_is_padded", "_is_replayed", "_offsets", "_tables")

    def __init__(self, offsets: Any, is_padded: bool) -> None:
        self._offsets = TensorBase._kernels.checked_offsets(offsets)
        self._is_padded = is_padded
        self._is_replayed = _capture_on(self._offsets._geometry.device) is not None  # so the offsets may change
        self._tables: dict[tuple[int, int | None, Any], Any] = {}

    def __len__(self) -> int:
        return self._offsets.size - 1

    def __repr__(self) -> str:
        return f"<{len(self)} segments{', padded' * self._is_padded}>"

    def _table_for(self, length: int, size: int | None, device: str, beside: Any) -> Any:
        """A table that a graph makes is filled only by a replay, so it serves that graph alone."""
        _require_on(device, "splits", self._offsets)
        if (table := self._tables.get((length, size, None))) is not None:
            return table
        capture = _capture_on(self._offsets._geometry.device)
        if (table := self._tables.get((length, size, capture))) is not None:
            return table
        table = TensorBase._kernels.piece_table(self._offsets, length, size, self._is_padded, device, beside)
        # CuPy's stream was current only while the table was made, and may be recording too.
        if capture is not None or not (self._is_replayed or table._storage.written_in):
            if len(self._tables) >= _MAX_TABLES:
                self._tables.clear()
            self._tables[length, size, capture] = table
        return table


class NamedOffsets:
    """An operation's argument, as the `splits` of the partitions in one call, which spares a copy. Errors name it."""

    __slots__ = ("_name", "_offsets", "_tables")

    def __init__(self, offsets: Any, name: str) -> None:
        self._offsets, self._name = offsets, name
        self._tables: dict[tuple[int, int | None], Any] = {}

    def _table_for(self, length: int, size: int | None, device: str, beside: Any) -> Any:
        if (table := self._tables.get((length, size))) is None:
            table = TensorBase._kernels.piece_table(self._offsets, length, size, False, device, beside, self._name)
            self._tables[length, size] = table
        return table


def distinct(indices: Any, limit: int) -> Distinct:
    """Copy and check indices once, on the device, to pass as the `rows` of any number of partitions.

    Each must be -1, or below `limit` and unlike the others. The tensors must have at least `limit` rows.
    """
    if (interceptor := pytorch.interceptor()) and (traced := interceptor.indices("distinct", indices, limit)):
        return traced
    if pytorch.TRACING.get():
        return indices
    try:
        limit = operator.index(limit)
    except TypeError:
        raise TypeError(f"`limit` must be an integer, not {limit!r}") from None
    if not 0 <= limit <= MAX_LENGTH:
        raise ValueError(f"`limit` is a number of rows, from 0 to 2**56, not {limit}")
    return Distinct(indices, limit)


def segments(offsets: Any, padded: bool = False) -> Segments:
    """Copy and check offsets once, on the device, to pass as the `splits` of any number of partitions.

    With `padded`, they may end before the axis does, and the later rows are left alone.
    """
    if (interceptor := pytorch.interceptor()) and (traced := interceptor.indices("segments", offsets, bool(padded))):
        return traced
    return offsets if pytorch.TRACING.get() else Segments(offsets, bool(padded))


def listing_of(array: Any, shape: Shape, piece: tuple[int | None, ...], device: str, splits: Any, rows: Any) -> Listing:
    """Make or find the tables for a partition of `array`, which has this shape and is on this device."""
    if not shape:
        raise ValueError(f"a tensor with no axes {'cannot be split' if rows is None else 'has no rows'}")
    length, kernels = shape[0], TensorBase._kernels
    if rows is not None:
        is_shared = rows.__class__ is Distinct
        rows = rows._table_for(length, device) if is_shared else kernels.row_table(rows, length, device, array)
        length = rows._geometry.size
    if splits.__class__ in (Segments, NamedOffsets):
        splits = splits._table_for(length, piece[0], device, array)
    elif splits is not None:
        splits = kernels.piece_table(splits, length, piece[0], False, device, array)
    return Listing(splits, rows, splits is not None and piece[0] is not None)


def _require_on(device: str, name: str, table: TensorBase) -> None:
    if table._geometry.device.name != device:
        raise ValueError(f"`{name}` is on {table.device}, and the tensor on {device}")


def _capture_on(device: Device) -> Any:
    """Identify the graph, ours or another library's, that this thread's work goes into. Give None if it runs."""
    return current_recording() or device.foreign_capture(device.queue.get())
