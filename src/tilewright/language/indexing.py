"""The arithmetic of subscripts on a kernel's views."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright.errors import CompileError
from tilewright.ir.ops.values import Apply
from tilewright.language import operands, shapes
from tilewright.language.tile import Tile


class Axis(NamedTuple):
    """One axis of a view. `size` is what `shape` shows; it exceeds `extent` only at the ragged edge of a piece."""

    root: int | None  # the root's axis that it moves along, or None for one that `x[None]` added
    step: int
    extent: Any
    size: Any
    single: bool  # known to have length 1, so that `load_like` can broadcast it
    is_sliced: bool = False


def names_elements(key: Any, entries: list[Any]) -> bool:
    """Whether a subscript reads elements rather than making a view: it has an index tile, or only integers."""
    if any(map(operands.shape_of, entries)):
        return True
    return key is not ... and all(map(operands.is_number, entries))


def distance(start: Any, stop: Any) -> Any:
    """Compute `stop - start`, as a constant for `x[i : i + 4]`."""
    op = stop._value.op if isinstance(stop, Tile) else None
    if isinstance(start, Tile) and isinstance(op, Apply) and op.kind == "add":
        for base, amount in (op.inputs, op.inputs[::-1]):
            if base is start._value and amount.constant is not None:
                return amount.constant
    return stop - start


def spread_indices(entries: list[Any], axes: tuple[Axis, ...]) -> list[Tile]:
    """Make one index tile for each axis, shaped so that together they broadcast to NumPy's result."""
    if any(entry is None for entry in entries):
        raise CompileError("gather does not take None", "Add the axis to its result instead.")
    chosen = [i for i, entry in enumerate(entries) if not isinstance(entry, slice)]
    sliced = [i for i in range(len(entries)) if i not in chosen]
    tiles = {i: operands.to_index(entries[i]) for i in chosen}
    rank = max((tile.ndim for tile in tiles.values()), default=0)
    # NumPy leaves adjacent index arrays in place, and moves separated ones to the front.
    are_adjacent = bool(chosen) and chosen[-1] - chosen[0] == len(chosen) - 1
    lead = chosen[0] if are_adjacent else 0  # the sliced axes that come before the index tiles' axes
    for i, tile in tiles.items():
        tiles[i] = tile.reshape(tile.shape + (1,) * (len(sliced) - lead)) if tile.shape else tile
    for place, i in enumerate(sliced):
        entry = entries[i]
        stop = axes[i].size if entry.stop is None else entry.stop
        if isinstance(operands.known(stop), Tile) and entry.stop is None:
            advice = "Give that axis an index tile too, as in (rows[:, None], tw.arange(n)), or a constant slice(n)."
            raise CompileError(f"this subscript takes all of axis {i}, whose length is known only at run time", advice)
        start, stop = (operands.constant_int(x, "a bound of a slice in gather") for x in (entry.start or 0, stop))
        trailing = len(sliced) - 1 - place
        if place < lead:
            trailing += rank
        tiles[i] = shapes.arange(start, stop, 1 if entry.step is None else entry.step).reshape((-1,) + (1,) * trailing)
    return [tiles[i] for i in range(len(entries))]
