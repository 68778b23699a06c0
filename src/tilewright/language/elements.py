"""One thread's reads and writes of a view's elements. Callers have checked the indices, and pass the outcome."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.dtypes import bool_, int64
from tilewright.ir.core import Value
from tilewright.ir.ops.memory import Read, Write
from tilewright.language import checks, conversions, operands, packing, trace
from tilewright.language.tile import Tile
from tilewright.language.windows import View

INVALID = "is invalid: tw.coop.load had no element for it, and no `default`"


class _Run(NamedTuple):
    """The numbers that one `read` or `write` moves."""

    coordinates: list[Value]
    length: int
    axis: int | None
    step: int


def read(view: View, indices: Sequence[Any], mask: Any, count: int = 1, step: int = 1) -> list[Tile]:
    """Read `count` elements that lie `step` apart along the view's last axis. They are zeros unless `mask` holds."""
    root = view._root
    allowed = operands.to_value(mask & view._enabled, bool_)
    words: list[Tile] = []
    for run in _runs(view, indices, count, step):
        op = Read(allowed, run.coordinates, root, run.axis, run.step)
        trace.current().builder.insert(op, [(root.dtype, ())] * run.length)
        words += map(Tile, op.results)
    if view.dtype.is_real:
        return words
    size = _words_in(view)
    return [packing.decode(view.dtype, (), words[i * size :].__getitem__, root.dtype) for i in range(count)]


def write(view: View, indices: Sequence[Any], mask: Any, values: Sequence[Tile], step: int = 1) -> None:
    words = [word._value for value in values for word in view._words(value)]
    allowed = operands.to_value(mask & view._enabled, bool_)
    for run in _runs(view, indices, len(values), step):
        op = Write(allowed, run.coordinates, words[: run.length], view._root, run.axis, run.step)
        trace.current().builder.insert(op)
        del words[: run.length]


def validity(view: View) -> View | None:
    """For cooperative items that may lack values, return the same view of the flags that say which have one."""
    array = view._root.array
    if array is None or array.validity is None:
        return None
    flags = replace(array.validity, unchecked=view._root.unchecked)
    return type(view)(flags, view._starts, view._axes, view._enabled)


def read_valid(view: View, indices: Sequence[Any], mask: Tile) -> Tile:
    """Read one element, and check that it holds a value."""
    flags = validity(view)
    if flags is not None and not view._root.unchecked:
        (holds,) = read(flags, indices, mask)
        item = view._coordinates(indices)[-1]
        checks.require(holds | ~(mask & view._enabled), "bounds", f"item {{0}} of {view._name} {INVALID}", item)
    return read(view, indices, mask)[0]


def write_valid(view: View, indices: Sequence[Any], mask: Any, value: Tile) -> None:
    """Write one element, and mark that it holds a value."""
    write(view, indices, mask, [value])
    if (flags := validity(view)) is not None:
        write(flags, indices, mask, [conversions.to_tile(True)])


def _words_in(view: View) -> int:
    return view.dtype.size // view._root.dtype.size


def _runs(view: View, indices: Sequence[Any], count: int, step: int) -> list[_Run]:
    """Cover the elements with as few runs as can be. An element of several words is a run by itself."""
    root = view._root

    def coordinates(number: int, *word: int) -> list[Value]:
        moved = [*indices[:-1], indices[-1] + number * step] if number else indices
        return [operands.to_value(x, int64) for x in (*view._coordinates(moved), *word)]

    if root.has_word_axis:
        if not view.dtype.size:
            return []
        return [_Run(coordinates(i, 0), _words_in(view), root.ndim - 1, 1) for i in range(count)]
    if count == 1 or view._axes[-1].root is None:
        return [_Run(coordinates(i), 1, None, 1) for i in range(count)]
    last = view._axes[-1]
    return [_Run(coordinates(0), count, last.root, last.step * step)]
