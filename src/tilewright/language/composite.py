"""Takes apart tiles of complex numbers, structs and the rest. Each real part, or leaf, is a tile of its own."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from tilewright import wording
from tilewright.dtypes import DType
from tilewright.ir.core import Shape, Value
from tilewright.language.tile import Composite, Tile

_MAX_LEAVES = 256
_COMPONENTS = {"x": "0", "y": "1", "z": "2", "w": "3"}


@functools.cache
def leaf_layout(dtype: DType) -> tuple[tuple[DType, int], ...]:
    """List the real numbers in an element, each with its byte offset."""
    if dtype.is_real:
        return ((dtype, 0),)
    if dtype.has_atomic:
        raise TypeError(f"a kernel cannot hold a value of {dtype}")
    if not dtype.size:
        return ()
    leaves: list[tuple[DType, int]] = []
    for part in dtype.parts:
        leaves += [(leaf, part.offset + offset) for leaf, offset in leaf_layout(part.dtype)]
        if len(leaves) > _MAX_LEAVES:
            raise TypeError(
                f"{wording.a(dtype)} has more than {_MAX_LEAVES} numbers, which is too many for a kernel's registers"
            )
    return tuple(leaves)


def assemble(dtype: DType, shape: Shape, leaves: Sequence[Tile]) -> Tile:
    """Make a tile of any type from its leaves, broadcasting each."""
    spread = tuple(leaf.broadcast_to(shape) for leaf in leaves)
    return spread[0] if dtype.is_real else Composite(dtype, shape, spread)


def from_values(dtype: DType, shape: Shape, values: Iterator[Value]) -> Tile:
    """Make a tile from as many of the next IR values as its type has leaves."""
    return assemble(dtype, shape, [Tile(next(values)) for _ in leaf_layout(dtype)])


def values_of(tile: Tile) -> list[Value]:
    return [leaf._value for leaf in tile._leaves]


def parts_of(tile: Tile) -> dict[str, Tile]:
    leaves = iter(values_of(tile))
    return {part.name: from_values(part.dtype, tile.shape, leaves) for part in tile.dtype.parts}


def part_name(dtype: DType, attribute: str) -> str:
    """A vector's parts are numbered, and `x`, `y`, `z` and `w` name the first four."""
    return _COMPONENTS.get(attribute, attribute) if dtype.kind == "vector" else attribute


def member(tile: Tile, name: str) -> Tile | None:
    """Get a struct's field or a vector's component, if there is one of that name."""
    if tile.dtype.kind not in ("struct", "vector"):
        return None
    return parts_of(tile).get(part_name(tile.dtype, name))
