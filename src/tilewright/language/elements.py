"""One thread's reads and writes of a view's elements. Callers have checked the indices, and pass the outcome."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.dtypes import bool_, int64
from tilewright.ir.core import Value
from tilewright.language import checks, composite, operands, trace
from tilewright.language.tile import Tile
from tilewright.language.windows import View

INVALID = "is invalid: tw.coop.load had no element for it, and no `default`"


def read(view: View, indices: Sequence[Any], mask: Any, count: int = 1, step: int = 1) -> list[Tile]:
    """`count` elements that lie `step` apart along the view's last axis. They are zeros unless `mask` holds."""
    root, words = view._root, _words_in(view)
    found: list[Value] = []
    for args, length, attrs in _runs(view, indices, mask, count, step):
        found += trace.current().builder.emit("read", args, [(root.dtype, ())] * length, **attrs).results
    tiles = [Tile(value) for value in found]
    if view.dtype.is_real:
        return tiles
    return [composite.decode(view.dtype, (), tiles[i * words :].__getitem__, root.dtype) for i in range(count)]


def write(view: View, indices: Sequence[Any], mask: Any, values: Sequence[Tile], step: int = 1) -> None:
    words = [word._value for value in values for word in view._words(value)]
    for args, length, attrs in _runs(view, indices, mask, len(values), step):
        trace.current().builder.emit("write", [*args, *words[:length]], **attrs)
        del words[:length]


def validity(view: View) -> View | None:
    """For cooperative items that may lack values, the same view of the flags that say which have one."""
    flags = view._root.array and view._root.array.validity
    if not flags:
        return None
    return type(view)(replace(flags, unchecked=view._root.unchecked), view._starts, view._axes, view._enabled)


def read_valid(view: View, indices: Sequence[Any], mask: Tile) -> Tile:
    flags = validity(view)
    if flags is not None and not view._root.unchecked:
        (holds,), item = read(flags, indices, mask), view._coordinates(indices)[-1]
        checks.require(holds | ~(mask & view._enabled), "bounds", f"item {{0}} of {view._name} {INVALID}", item)
    return read(view, indices, mask)[0]


def write_valid(view: View, indices: Sequence[Any], mask: Any, value: Tile) -> None:
    write(view, indices, mask, [value])
    if (flags := validity(view)) is not None:
        write(flags, indices, mask, [operands.to_tile(True)])


def _words_in(view: View) -> int:
    return view.dtype.size // view._root.dtype.size


def _runs(
    view: View, indices: Sequence[Any], mask: Any, count: int, step: int
) -> list[tuple[list[Value], int, dict[str, Any]]]:
    """The operands, length and attributes of each operation. An element of several words is a run by itself."""
    root, allowed = view._root, operands.to_value(mask & view._enabled, bool_)

    def start(number: int, *word: int) -> list[Value]:
        moved = [*indices[:-1], indices[-1] + number * step] if number else indices
        return [allowed, *(operands.to_value(x, int64) for x in (*view._coordinates(moved), *word))]

    if root.has_word_axis:
        attrs = {"root": root, "axis": root.ndim - 1, "step": 1}
        return [(start(i, 0), _words_in(view), attrs) for i in range(count if view.dtype.size else 0)]
    if count == 1 or view._axes[-1].root is None:
        return [(start(i), 1, {"root": root, "axis": None, "step": 1}) for i in range(count)]
    return [(start(0), count, {"root": root, "axis": view._axes[-1].root, "step": view._axes[-1].step * step})]
