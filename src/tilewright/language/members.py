"""Indexes vectors, arrays and tuples, and replaces the parts of composite values."""

from __future__ import annotations

from typing import Any

from tilewright import wording
from tilewright.language import arithmetic, checks, composite, conversions, operands, shapes
from tilewright.language.tile import Composite, Tile


def component(tile: Tile, index: Any) -> Tile:
    """Get one element of a vector, an array or a tuple. Only a tuple's index must be a constant."""
    parts = list(composite.parts_of(tile).values())
    position = _constant_position(tile, index, len(parts))
    if position is not None:
        return parts[position]
    at = operands.to_index(index)
    _check_position(tile, at, len(parts))
    result = shapes.zeros(tile.shape, tile.dtype.fields[0].dtype)
    for i, part in enumerate(parts):
        result = arithmetic.where(at == i, part, result)
    return result


def with_part(tile: Composite, key: Any, value: Any) -> Tile:
    """Copy `tile`, with `value` for the member that `key` names or the element that it numbers."""
    parts = composite.parts_of(tile)
    if isinstance(key, str):
        if composite.member(tile, key) is None:
            raise AttributeError(f"{tile!r} has no field `{key}` to assign")
        parts[composite.part_name(tile.dtype, key)] = value
    elif not tile._is_sequence:
        raise TypeError(f"{tile!r} has no numbered elements")
    elif (position := _constant_position(tile, key, len(parts))) is not None:
        parts[list(parts)[position]] = value
    else:
        at = operands.to_index(key)
        new = conversions.to_stored(value, tile.dtype.fields[0].dtype, "the stored value")
        _check_position(tile, at, len(parts))
        parts = {name: arithmetic.where(at == i, new, old) for i, (name, old) in enumerate(parts.items())}
    return conversions.construct(tile.dtype, *parts.values())


def _constant_position(tile: Tile, index: Any, count: int) -> int | None:
    """Return the index as an integer, or None if it needs a check at run time."""
    number = operands.known(index)
    if tile.dtype.kind == "tuple" or (isinstance(number, int) and 0 <= number < count):
        return operands.constant_int(index, "a tuple's index")
    return None


def _check_position(tile: Tile, index: Tile, count: int) -> None:
    checks.in_range(index, count, f"index {{0}} is out of range for {wording.a(tile.dtype)}")
