"""Indexes a Python tuple of numbers with a run-time integer."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.dtypes import float64, uint64
from tilewright.errors import CompileError
from tilewright.language import arithmetic, checks, conversions, operands, shapes, tables, trace, unsafe
from tilewright.language.tile import Tile

_MAX_SELECTED = 32  # with more constants, a read from a table is cheaper than a select for each


def item(items: tuple[Any, ...], index: Tile) -> Tile:
    """Get the item at a scalar, or the items at a tile of indices, in the type that all of them promote to."""
    if not items or not all(map(operands.is_number, items)):
        message = "a tuple's index must be a constant, unless the tuple holds numbers"
        raise CompileError(message, "Loop over the tuple itself, which unrolls.")
    shapes_held = set(map(operands.shape_of, items))
    if len(shapes_held) > 1 or (index.shape and shapes_held != {()}):
        message = f"a tuple's index must be a constant, since it holds tiles of shapes {sorted(shapes_held)}"
        raise CompileError(message, "A run-time scalar chooses among tiles of one shape.")
    at, dtype = operands.to_index(index), operands.common_type(*items)
    inside = checks.in_range(at, len(items), f"index {{0}} is out of range for a tuple of {len(items)} items")
    are_python_floats = dtype.is_float and all(map(operands.is_weak, items))

    is_long = _MAX_SELECTED < len(items) <= tables.MAX_BYTES // max(dtype.size, 8)
    if is_long and (are_python_floats or dtype.kind in ("bool", "int", "uint")) and not _has_tiles(items):
        data = np.array(items, np.float64).view(np.uint64) if are_python_floats else items
        table = tables.view_of(tables.table_of(data, uint64 if are_python_floats else dtype), "tuple")
        found = unsafe.unchecked(table).gather(at, mask=inside)
        return _python_floats(found) if are_python_floats else found
    if are_python_floats and not at.shape:
        return shapes.selected([conversions.promoted(x, float64) for x in items], at, _where_weakly)
    chosen = shapes.selected([conversions.promoted(x, dtype) for x in items], at, arithmetic.where)
    return chosen.broadcast_to(at.shape or chosen.shape)


def _has_tiles(items: tuple[Any, ...]) -> bool:
    return any(isinstance(x, Tile) for x in items)


def _python_floats(bits: Tile) -> Tile:
    """A scalar takes the type of what it meets, and a tile is untyped."""
    exact = operands.weak_scalar(trace.current().builder.bitcast(bits._value, float64))
    return conversions.to_tile(exact) if bits.shape else exact


def _where_weakly(condition: Tile, a: Tile, b: Tile) -> Tile:
    return operands.weak_scalar(trace.current().builder.where(condition._value, a._value, b._value))
