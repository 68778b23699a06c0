"""Memory in which a block of the backward pass keeps tiles for itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tilewright.dtypes import DType, int64
from tilewright.errors import Location
from tilewright.ir.core import Shape, Value
from tilewright.ir.ops.control import For
from tilewright.ir.ops.memory import Atomic
from tilewright.ir.roots import Argument, Root
from tilewright.language import operands, shapes, trace
from tilewright.language.tile import Tile
from tilewright.language.views import Out
from tilewright.transforms.gradients.names import add_root
from tilewright.transforms.gradients.writing import stored_as


class Scratch(NamedTuple):
    """A tensor with an axis for each of the grid's, then one of slots for each of `loops`, and then the tile's own.

    A "tape" has what a loop carried, a "log" what a load read from an output, and "sums" a scatter's.
    """

    root: Root
    kind: Literal["tape", "log", "sums"]
    loops: tuple[For, ...]
    dtype: DType
    shape: Shape
    location: Location | None

    @staticmethod
    def add(kind: Literal["tape", "log", "sums"], loops: Sequence[For], dtype: DType, shape: Shape) -> Scratch:
        program, location = trace.current().program, trace.current().builder.location
        piece = (*[1] * program.rank, *[None] * len(loops), *shape)
        grid_axes = (*range(program.rank), *[None] * (len(loops) + len(shape)))
        root = add_root(program, kind, stored_as(dtype), len(piece), piece=piece, grid_axes=grid_axes)
        return Scratch(root, kind, tuple(loops), dtype, shape, location)

    def slots(self, depth: int = 0) -> Tile:
        tracing = trace.current()
        return Tile(tracing.builder.argument(Argument("shape", self.root.name, tracing.program.rank + depth)))

    def store(self, slots: Sequence[Tile], tile: Tile, mask: Tile | bool = True) -> None:
        Out(self.root).store(tile.astype(self.root.dtype), offset=self._offset(slots), mask=mask)

    def load(self, slots: Sequence[Tile]) -> Tile:
        shape = (*[1] * (self.root.ndim - len(self.shape)), *self.shape)
        return Out(self.root).load(self._offset(slots), shape).reshape(self.shape).astype(self.dtype)

    def scatter(self, indices: Sequence[Value], terms: Tile) -> Tile:
        """A tile of zeros, to which each term is added at its indices. One that is out of range adds nothing."""
        self.store([], shapes.zeros(self.shape, self.dtype))
        places = [Tile(index).astype(int64) for index in indices]
        is_inside = shapes.full((), True)
        for place, size in zip(places, self.shape, strict=True):
            is_inside &= (place >= 0) & (place < size)
        block = Out(self.root).offset[: self.root.ndim - len(places)]
        add_atomically(self.root, [*block, *places], is_inside, terms)
        return self.load([])

    def _offset(self, slots: Sequence[Tile]) -> tuple[Tile | int, ...]:
        return (*[0] * trace.current().program.rank, *slots, *[0] * len(self.shape))


def add_atomically(root: Root, coordinates: Sequence[Tile | int], mask: Tile, terms: Tile) -> None:
    places = [operands.to_value(coordinate, int64, terms.shape) for coordinate in coordinates]
    atomic = Atomic(operands.to_mask(mask, terms.shape), terms._value, terms._value, places, root, "add", "relaxed")
    trace.current().builder.result(atomic, terms.dtype, terms.shape)
