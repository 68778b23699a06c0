"""The tiles of attention's three kernels. Each function lists them from the best down to the smallest."""

from __future__ import annotations

from typing import NamedTuple

import tilewright as tw
from tilewright.ops.arrays import Array, dtype_of
from tilewright.ops.fallback import halvings


class Tile(NamedTuple):
    rows: int  # that a block owns
    step: int  # the rows of the other operand in each trip
    warps: int


# By the greatest width, for 16-bit floats without `wgmma`. Operands then take registers too, and larger tiles spill.
_FORWARD = {64: Tile(128, 64, 8), 128: Tile(128, 64, 8), 256: Tile(64, 32, 8)}
_QUERY_GRADIENT = {64: Tile(128, 64, 8), 128: Tile(64, 64, 8), 256: Tile(64, 32, 8)}
_KEY_GRADIENTS = {64: Tile(64, 64, 8), 128: Tile(64, 32, 8), 256: Tile(32, 32, 4)}
# Warps with 32 rows read half as many fragments. They need every register, which only the plainest code leaves them.
_FORWARD_WITHOUT_TMA = _FORWARD | {128: Tile(128, 32, 4)}


def tile_width(q: Array) -> int:
    """The size of a head, in whole steps of a product."""
    return tw.cdiv(int(q.shape[-1]), 16) * 16


def for_forward(q: Array, prefers_192: bool) -> list[Tile]:
    is_plainest = q.ndim == 4 and q.shape[-1] == 128 and not tw.target_info(q.device)["tma"]
    best = _FORWARD_WITHOUT_TMA if is_plainest else _FORWARD
    usual = [Tile(rows, rows, max(rows // 16, 4)) for rows in _row_counts(q)]
    if tile_width(q) > 128 and dtype_of(q).size == 2:  # the longest step that leaves registers to rotate the loop
        usual.insert(0, Tile(128, 96 if tile_width(q) <= 192 else 64, 8))
    elif dtype_of(q).size == 2 and prefers_192 and q.ndim == 4 and tile_width(q) <= 96:
        usual.insert(0, Tile(192, 128, 12))
    return _suited(q, best, usual)


def suits_192_rows(length: int) -> bool:
    """Small heads wait for their exponentials, which a third warpgroup hides, unless its rows go to waste."""
    return -(-length // 192) * 192 <= 1.05 * (-(-length // 128) * 128)


def for_query_gradient(q: Array) -> list[Tile]:
    return _suited(q, _QUERY_GRADIENT, [Tile(rows, rows, 8 if rows > 32 else 4) for rows in _row_counts(q)])


def for_key_gradients(q: Array) -> list[Tile]:
    return _suited(q, _KEY_GRADIENTS, [Tile(rows, rows // 2, 8 if rows > 32 else 4) for rows in _row_counts(q)])


def _row_counts(q: Array) -> list[int]:
    if dtype_of(q).size != 2:
        return halvings(32, 2)
    return halvings(128 if tile_width(q) <= 128 else 64, 2)


def _suited(q: Array, without_wgmma: dict[int, Tile], usual: list[Tile]) -> list[Tile]:
    if dtype_of(q).size != 2 or tw.target_info(q.device)["wgmma"]:
        return usual
    best = next(tile for width, tile in without_wgmma.items() if tile_width(q) <= width)
    return [best, *(tile for tile in usual if tile.rows < best.rows and tile.step <= best.step)]
