"""Tensors that are cut into pieces."""

from __future__ import annotations

from typing import Any

from tilewright.tensors.base import TensorBase
from tilewright.tensors.geometry import Cut, Shape, piece_count
from tilewright.tensors.listings import Listing


class Partition:
    """A tensor cut into pieces, to pass for a `tw.Out`. One block runs for each piece."""

    __slots__ = ("_cut", "_tensor")
    _cut: Cut
    _tensor: TensorBase

    def __init__(self, *args: Any, **options: Any) -> None:
        raise TypeError("make a partition with tensor.partition(shape)")

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape of each piece."""
        return self._cut.piece

    @property
    def grid(self) -> Shape:
        """The number of pieces along each axis."""
        return self._cut.grid

    def __repr__(self) -> str:
        return f"Partition(of shape {self._cut.geometry.shape}, into pieces of {self.shape})"


class ListedPartition(Partition):
    """A partition with splits or rows. A launch passes its `_parts` instead: a plain partition, and the tables."""

    __slots__ = ("_listing", "_plain")

    def __init__(self, plain: Partition, listing: Listing) -> None:
        self._tensor, self._plain, self._listing = plain._tensor, plain, listing

    def _parts(self) -> tuple[Partition, Listing]:
        return self._plain, self._listing

    @property
    def shape(self) -> tuple[int | None, ...]:
        return self._plain.shape

    @property
    def grid(self) -> Shape:
        """With splits and a size along axis 0, the first count is a bound. The blocks that are left over do nothing."""
        splits, rows, _ = self._listing
        return piece_count(len(rows), self.shape[0]) if splits is None else len(splits), *self._plain.grid[1:]

    def __repr__(self) -> str:
        given = [name for name in ("splits", "rows") if getattr(self._listing, name) is not None]
        return repr(self._plain).removesuffix(")") + f", with {' and '.join(given)})"
