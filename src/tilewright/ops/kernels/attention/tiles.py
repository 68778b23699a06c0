"""The tiles of attention's forward pass. Each function lists them from the best down to the smallest."""

from __future__ import annotations

import functools
from typing import NamedTuple

import tilewright as tw
from tilewright.ops.arrays import Array, dtype_of
from tilewright.ops.fallback import halvings
from tilewright.ops.kernels.attention.checks import MAX_SIZE


class Tile(NamedTuple):
    rows: int  # that a block owns
    step: int  # the rows of the other operand in each trip
    warps: int


class Kind(NamedTuple):
    """The facts about a call's lengths that decide its tiles."""

    few_rows: int  # the rows of one tile that holds all the queries that share some keys, or 0 if there are many
    prefers_192: bool
    fills_192: bool = False  # whether 192-row tiles are full enough for float8, which gains more from them


_FEW_ROWS, _MANY_KEYS, _MANY_QUERIES = 64, 256, 1024
# By the greatest width, for 16-bit floats without `wgmma`. Operands then take registers too, and larger tiles spill.
_FORWARD = {64: Tile(128, 64, 8), 128: Tile(128, 64, 8), 256: Tile(64, 32, 8)}
# Warps with 32 rows read half as many fragments. They need every register, which only the plainest code leaves them.
_FORWARD_WITHOUT_TMA = _FORWARD | {128: Tile(128, 32, 4)}


def tile_width(*tensors: Array) -> int:
    """The size of the widest head, in whole steps of a product."""
    return tw.cdiv(max(int(x.shape[-1]) for x in tensors), 16) * 16


def kind_of(q: Array, k: Array, offsets: Array, causal: bool) -> Kind:
    if offsets is None:
        queries, keys = q.shape[2], k.shape[2]
    else:
        queries, keys = (tw.cdiv(x.shape[0], max(offsets.shape[0] - 1, 1)) for x in (q, k))
    if queries <= _FEW_ROWS and keys >= _MANY_KEYS:
        return Kind(_few_rows(queries * q.shape[1] // max(k.shape[1], 1)), False)
    fills_192 = _suits_192_rows(queries) or queries >= _MANY_QUERIES
    return Kind(0, offsets is None and not causal and _suits_192_rows(queries), fills_192)


def rows_for_a_cache(q: Array, values: Array, sequences: int) -> int:
    """Return `Kind.few_rows` for attention over a paged cache."""
    rows = tw.cdiv(q.shape[0], max(sequences, 1)) * q.shape[1] // values.shape[2]
    return _few_rows(rows) if rows <= _FEW_ROWS or tile_width(q, values) > MAX_SIZE else 0


def _few_rows(rows: int) -> int:
    return 16 if rows <= 16 else _FEW_ROWS


def _suits_192_rows(length: int) -> bool:
    """Whether 192-row tiles add little padding. Their third warpgroup hides the exponentials of small heads."""
    return -(-length // 192) * 192 <= 1.05 * (-(-length // 128) * 128)


@functools.cache
def folded(rows: int, group: int) -> tuple[int, int]:
    """Divide a tile's rows between the query heads of one `group` and tokens, and return both counts."""
    heads = next(n for n in range(min(rows, max(group, 1)), 0, -1) if group % n == 0)
    return heads, rows // tw.next_power_of_2(heads)


def for_forward(q: Array, v: Array, prefers_192: bool = False, has_large_bias: bool = False) -> list[Tile]:
    width, is_narrow = tile_width(q, v), dtype_of(q).size <= 2
    is_plainest = q.ndim == 4 and q.shape[-1] == 128 and not tw.target_info(q.device)["tma"] and not has_large_bias
    usual = [Tile(rows, rows, max(rows // 16, 4)) for rows in row_counts(q, width)]
    if is_narrow and has_large_bias:
        usual.insert(0, Tile(128, 64, 8) if width <= 128 else Tile(128, 32, 8))
    elif is_narrow and width > 128:  # the longest step that leaves registers to rotate the loop
        usual.insert(0, Tile(128, 96 if width <= 192 else 64, 8))
    elif is_narrow and prefers_192 and width <= 96:
        usual.insert(0, Tile(192, 128, 12))
    return suited(q, width, _FORWARD_WITHOUT_TMA if is_plainest else _FORWARD, usual)


def for_float8(prefers_192: bool, has_large_bias: bool) -> list[Tile]:
    """List the tiles of the native route, on which tensor cores multiply float8 directly."""
    return [Tile(192, 128, 12) if prefers_192 else Tile(128, 64 if has_large_bias else 128, 8), Tile(64, 32, 4)]


def for_few_rows(q: Array, v: Array, rows: int) -> list[Tile]:
    """A few rows are memory-bound, so take the longest step that leaves room for a few stages."""
    room = tw.target_info(q.device)["shared_bytes"] // 3
    row_bytes = sum(tw.next_power_of_2(tile_width(x)) for x in (q, v)) * dtype_of(q).size
    steps = halvings(128 if dtype_of(q).size <= 2 else 32, 1)
    return [Tile(min(rows, max(step, 2)), step, 4) for step in steps if step * row_bytes <= room or step <= 16]


def row_counts(q: Array, width: int) -> list[int]:
    if dtype_of(q).size > 2:
        return halvings(32, 2)
    return halvings(128 if width <= 128 else 64, 2)


def suited(q: Array, width: int, without_wgmma: dict[int, Tile], usual: list[Tile]) -> list[Tile]:
    if dtype_of(q).size > 2 or tw.target_info(q.device)["wgmma"]:
        return usual
    best = next(tile for most, tile in without_wgmma.items() if width <= most)
    return [best, *(tile for tile in usual if tile.rows < best.rows and tile.step <= best.step)]
