"""Subscripts of tiles, with constants and with run-time values."""

from __future__ import annotations

import functools
import operator
from typing import Any

from tilewright.axes import expand_key
from tilewright.dtypes import int32
from tilewright.errors import CompileError
from tilewright.hints import TileOrTensor
from tilewright.language import arithmetic, checks, conversions, operands, reductions, shapes
from tilewright.language.dispatch import also_on_tensors
from tilewright.language.tile import Tile


def index(x: Tile, key: Any) -> Tile:
    """NumPy's basic indexing. An integer may be a run-time scalar, and a slice's bounds are constants."""
    entries = expand_key(key, x.ndim)
    places = [place for place, entry in enumerate(entries) if entry is not None]  # of each axis's entry
    chosen: dict[int, Tile] = {}
    for axis, place in enumerate(places):
        entry = operands.known(entries[place])
        if operands.shape_of(entry):
            raise CompileError(f"an index into a tile must be a scalar, not {entry!r}", "Use tw.take_along_axis.")
        if isinstance(entry, slice):
            _refuse_run_time_bounds(entry, axis)
        if isinstance(entry, Tile):
            chosen[axis] = _checked(entry, x, axis)
            entries[place] = slice(None)
    if not chosen:
        return shapes.sliced(x, key)
    # The constants go first, so that less is left to choose from.
    rest = shapes.sliced(x, tuple(entries))
    kept = [place for place, entry in enumerate(entries) if entry is None or isinstance(entry, slice)]
    wanted = {kept.index(places[axis]): at for axis, at in chosen.items()}
    hits = (shapes.positions(rest.shape, axis).astype(int32) == at for axis, at in wanted.items())
    return reductions.only_hit(rest, functools.reduce(operator.and_, hits), tuple(wanted))


@also_on_tensors
def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> TileOrTensor:
    """The elements of a tile or a tensor at `indices` along `axis`, as in NumPy. The other axes broadcast."""
    tile = conversions.to_tile(x)
    if axis is None:
        tile, axis = tile.reshape(-1), 0
    axis = operands.axis_number(axis, tile.ndim)
    at = operands.to_index(indices)
    if at.ndim != tile.ndim:
        raise CompileError(f"the tile has {tile.ndim} axes, so its indices need as many, not the shape {at.shape}")
    return shapes.taken(tile, _checked(at, tile, axis), axis)


def _refuse_run_time_bounds(entry: slice, axis: int) -> None:
    for bound in map(operands.known, (entry.start, entry.stop)):
        if isinstance(bound, Tile):
            one = f"tile[{':, ' * axis}j]"
            advice = f"For one position, write `{one}`, and for several use tw.take_along_axis, or load just that part."
            raise CompileError(f"a tile's slice must be a compile-time constant, not {bound!r}", advice)


def _checked(given: Tile, tile: Tile, axis: int) -> Tile:
    """An index that fails becomes 0, since the proofs count on getting one of the tile's own elements."""
    at, size = operands.to_index(given), tile.shape[axis]
    message = f"index {{0}} is out of range for axis {axis} of a tile, which has size {size}"
    return arithmetic.where(checks.in_range(at, size, message), at.astype(int32), 0)
