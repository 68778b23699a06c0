"""The arithmetic of subscripts on a kernel's views."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright.errors import CompileError
from tilewright.language import operands, shapes
from tilewright.language.tile import Tile


class Axis(NamedTuple):
    """One axis of a view. `size` is what `shape` shows; it exceeds `extent` only at the ragged edge of a piece."""

    root: int | None
    step: int
    extent: Any
    size: Any
    single: bool  # known to have length 1, so that `load_like` can broadcast it


def distance(start: Any, stop: Any) -> Any:
    """`stop - start`, as a constant for `x[i : i + 4]`."""
    if isinstance(start, Tile) and isinstance(stop, Tile) and stop._value.op.kind == "add":
        for base, amount in (stop._value.op.args, stop._value.op.args[::-1]):
            if base is start._value and amount.constant is not None:
                return amount.constant
    return stop - start


def spread_indices(entries: list[Any], axes: tuple[Axis, ...]) -> list[Tile]:
    """One index tile for each axis, shaped so that together they broadcast to NumPy's result."""
    if any(entry is None for entry in entries):
        raise CompileError("gather does not take None", "Add the axis to its result instead.")
    chosen = [i for i, entry in enumerate(entries) if not isinstance(entry, slice)]
    sliced = [i for i in range(len(entries)) if i not in chosen]
    tiles = {i: operands.to_index(entries[i]) for i in chosen}
    rank = max((tile.ndim for tile in tiles.values()), default=0)
    # NumPy leaves adjacent index arrays in place, and moves separated ones to the front.
    lead = chosen[0] if chosen and chosen[-1] - chosen[0] == len(chosen) - 1 else 0
    for i, tile in tiles.items():
        tiles[i] = tile.reshape(tile.shape + (1,) * (len(sliced) - lead)) if tile.shape else tile
    for place, i in enumerate(sliced):
        entry = entries[i]
        stop = axes[i].size if entry.stop is None else entry.stop
        if isinstance(operands.known(stop), Tile) and entry.stop is None:
            advice = "Give that axis an index tile too, as in (rows[:, None], tw.arange(n)), or a constant slice(n)."
            raise CompileError(f"this subscript takes all of axis {i}, whose length is known only at run time", advice)
        start, stop = (operands.constant_int(x, "a bound of a slice in gather") for x in (entry.start or 0, stop))
        trailing = len(sliced) - 1 - place + rank * (place < lead)
        tiles[i] = shapes.arange(start, stop, 1 if entry.step is None else entry.step).reshape((-1,) + (1,) * trailing)
    return [tiles[i] for i in range(len(entries))]
