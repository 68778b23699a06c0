"""Scans long rows in one pass over memory, with the same bits each time.

Tiles' totals are published in a tree with 32 children to a node, so what precedes a tile is at most 31 nodes of each
level, always combined in one order. A block totals the tile that lies some way ahead of the one that it scans. So it
seldom waits for other blocks, and finds its own tile in the L2 cache.
"""

from __future__ import annotations

from typing import Any

from tilewright.dtypes import uint32, uint64
from tilewright.language.arithmetic import where
from tilewright.language.atomics import Atomic
from tilewright.language.functions import cdiv
from tilewright.language.views import In, Out, block_index
from tilewright.launch.decorators import kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops.arrays import Array, dtype_of, empty
from tilewright.tensor_ops.creation import arange
from tilewright.tensor_ops.scanning.scan_rules import Scan, terms
from tilewright.tensors.foreign import partition

_TILE, _WARPS = 4096, 4
_LEAD_BYTES = 8 << 20  # far enough for its totals to be ready, and near enough for the cache
_FAN_BITS, _USUAL_LEVELS = 5, 4
_READY = 1 << 32  # beside each 32 bits of a total, so that no word needs ordering with another


def _publish(tree: Any, level: int, node: Any, total: Any, scan: Scan) -> None:
    words = total.reinterpret(scan.words)
    for i in tuple(range(scan.words.count)):
        tree.store((level, node, i), words[i].astype(uint64) | _READY, mask=(node >= 0) & (node < tree.shape[1]))


def _earlier_siblings(tree: Any, tile: Any, level: Any, scan: Scan) -> Any:
    """Combine the nodes before this tile's, under the same parent, on one level or on a column of them."""
    node = tile >> _FAN_BITS * level
    others = (node >> _FAN_BITS << _FAN_BITS) + arange(1 << _FAN_BITS)
    exists = (others >= 0) & (others < node) & (others < tree.shape[1])

    def read() -> tuple[Any, Any]:
        words = [tree.load((level, others, i), mask=exists) for i in range(scan.words.count)]
        ready = sum(word >> 32 for word in words)
        return scan.words(*[word.astype(uint32) for word in words]), (exists & (ready < len(words))).any()

    words, is_early = read()
    while is_early:
        words, is_early = read()
    return scan.reduce(where(exists, words.reinterpret(scan.working), scan.identity))


def _publish_tile(trees: Any, row: Any, tile: Any, items: Any, scan: Scan, levels: int) -> None:
    """The last tile under a node also publishes that node."""
    if 0 <= row < trees.shape[0]:
        tree, total = trees[row], scan.reduce(terms(items, scan))
        _publish(tree, 0, tile, total, scan)
        for level in tuple(range(1, levels)):
            if (tile + 1) % (1 << _FAN_BITS * level) == 0:
                total = scan.combine(_earlier_siblings(tree, tile, level - 1, scan), total)
                _publish(tree, level, tile >> _FAN_BITS * level, total, scan)


def _numbered_tile(x: In, number: Any, tiles: Any, size: int, scan: Scan) -> tuple[Any, Any, Any]:
    """Tiles are numbered through all the rows."""
    row, tile = divmod(number, tiles)
    return row, tile, x.load((row, tile * size), (1, size), fill=scan.identity)


@kernel(ordered=True)
def _publish_first_tiles(trees: Atomic, x: In, SCAN: Const, LEVELS: Const, SIZE: Const) -> None:
    _publish_tile(trees, *_numbered_tile(x, block_index()[0], trees.shape[2], SIZE, SCAN), SCAN, LEVELS)


@kernel(ordered=True)
def _scan_tiles(y: Out, trees: Atomic, x: In, lead: int, SCAN: Const, LEVELS: Const) -> None:
    (row, tile), tiles = y.index, trees.shape[2]
    ahead = _numbered_tile(x, row * tiles + tile + lead, tiles, y.shape[1], SCAN)
    items = x.load_like(y)
    _publish_tile(trees, *ahead, SCAN, LEVELS)
    before = _earlier_siblings(trees[row], tile, arange(LEVELS)[:, None], SCAN)
    y.store(SCAN.combine(before, SCAN.running(terms(items, SCAN), 1)).astype(y.dtype))


def scan_rows(y: Array, x: Array, scan: Scan) -> None:
    size = _TILE * 8 // max(scan.working.size, 8)
    rows, tiles = x.shape[0], cdiv(x.shape[1], size)
    levels = max(cdiv((tiles - 1).bit_length(), _FAN_BITS), _USUAL_LEVELS)
    trees = empty(x, (rows, levels, tiles, scan.words.count), uint64, zeroed=True)
    lead = _LEAD_BYTES // (size * max(dtype_of(x).size, scan.result.size))
    _publish_first_tiles.using(grid=min(lead, rows * tiles), warps=_WARPS)(trees, x, scan, levels, size)
    _scan_tiles.using(warps=_WARPS)(partition(y, (1, size)), trees, x, lead, scan, levels)
