"""The tiles of attention's backward pass. Each function lists them from the best down to the smallest."""

from __future__ import annotations

import tilewright as tw
from tilewright.ops.arrays import Array, dtype_of
from tilewright.ops.kernels.attention.scores import Form
from tilewright.ops.kernels.attention.tiles import Tile, row_counts, suited, tile_width

# By the greatest width, for 16-bit floats without `wgmma`. Operands then take registers too, and larger tiles spill.
_FOR_QUERIES = {64: Tile(128, 64, 8), 128: Tile(64, 64, 8), 256: Tile(64, 32, 8)}
_FOR_KEYS = {64: Tile(64, 64, 8), 128: Tile(64, 32, 8), 256: Tile(32, 32, 4)}


def for_keys(q: Array, v: Array, form: Form) -> list[Tile]:
    """The longest step whose two tiles of scores fit in registers beside the two sums."""
    sums = tile_width(q) + tile_width(v)
    step = 128 if sums <= 128 and not form.scaled else 64 if sums <= 256 else 32
    best = Tile(128, step, 8) if sums <= 320 else Tile(64, 32 if form.bias_by_query else 64, 8)
    return suited(q, tile_width(q, v), _FOR_KEYS, _from(best, q, v, 2))


def for_queries(q: Array, v: Array, form: Form) -> list[Tile]:
    sums = tile_width(q) + tile_width(v)
    step = 128 if tile_width(q, v) <= 128 and not form.scaled else 64 if sums <= (256 if form.scaled else 384) else 32
    return suited(q, tile_width(q, v), _FOR_QUERIES, _from(Tile(128, step, 8), q, v, 1))


def for_bias(q: Array, v: Array) -> list[Tile]:
    width = tile_width(q, v)
    best = Tile(128 if width <= 128 else 64, 128 if width <= 64 else 64, 8)
    return suited(q, width, _FOR_KEYS, _from(best, q, v, 2))


def for_stored(q: Array, for_keys: Tile) -> tuple[int, int]:
    """The rows and the step of the product that reads what `for_keys` stored. Its step divides that tile's rows."""
    if dtype_of(q).size > 2:
        return for_keys.rows, for_keys.rows
    if tw.target_info(q.device)["wgmma"]:
        return 128, min(for_keys.rows, 64)
    return 128 if tile_width(q) <= 128 else 64, min(for_keys.rows, 32)


def _from(best: Tile, q: Array, v: Array, rows_to_step: int) -> list[Tile]:
    """List `best` and then smaller tiles. Types wider than 16 bits get only the usual small ones."""
    usual = [Tile(rows, rows // rows_to_step, 8 if rows > 32 else 4) for rows in row_counts(q, tile_width(q, v))]
    return usual if dtype_of(q).size > 2 else [best, *(tile for tile in usual if tile.rows <= 64 and tile != best)]
