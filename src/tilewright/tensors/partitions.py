"""Tensors that are cut into pieces."""

from __future__ import annotations

from typing import Any

from tilewright.tensors.base import TensorBase
from tilewright.tensors.geometry import Cut, Shape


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


class SplitPartition(Partition):
    """A partition whose pieces along axis 0 are listed in a table.

    A launch passes its `_parts` instead: a plain partition, and the table.
    """

    __slots__ = ("_parts",)

    def __init__(self, plain: Partition, splits: Any) -> None:
        tensor = plain._tensor
        self._list(plain, tensor._kernels.piece_table(splits, tensor.shape, plain.shape, tensor.device))

    @classmethod
    def _with_table(cls, plain: Partition, table: Any) -> SplitPartition:
        """Split `plain` as another partition of the same shapes is."""
        split = cls.__new__(cls)
        split._list(plain, table)
        return split

    def _list(self, plain: Partition, table: Any) -> None:
        self._tensor, self._parts = plain._tensor, (plain, table)

    @property
    def shape(self) -> tuple[int | None, ...]:
        return self._parts[0].shape

    @property
    def grid(self) -> Shape:
        """Along axis 0 this is a bound. The blocks that are left over do nothing."""
        plain, table = self._parts
        return table.shape[0], *plain.grid[1:]

    def __repr__(self) -> str:
        return repr(self._parts[0]).removesuffix(")") + ", with splits)"
