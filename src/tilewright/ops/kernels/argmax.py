"""The position of a row's greatest element. NaN is the greatest."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.ops.arrays import Array, as_rows, empty, require, swapped
from tilewright.ops.kernels.sizes import rows_within, tile_size

_SCAN_TILE = 2048  # what one block takes at a time
_LONGEST_SCAN = 2**15  # and in all
_ENOUGH_BLOCKS = 512


def _least(dtype: tw.DType) -> Any:
    if dtype.is_float:
        return -math.inf
    return -(2 ** (8 * dtype.size - 1)) if dtype.name.startswith("int") else 0


def _less(a: Any, b: Any) -> Any:
    return (a < b) | ((a == a) & (b != b))


@tw.kernel
def _argmax(best: tw.Out, at: tw.Out, x: tw.In, places: tw.In, scan: int, BLOCK: tw.Const) -> None:
    """Each block takes `scan` elements of some rows. `places` has the positions that an earlier pass found."""
    first, part = best.offset
    shape = (best.shape[0], BLOCK)
    top = tw.full(shape, _least(x.dtype), x.dtype)
    top_start = tw.zeros(shape, tw.int32)  # of the chunk that each lane's top came from
    for start in range(0, min(x.shape[1] - part * scan, scan), BLOCK):
        chunk = x.load((first, part * scan + start), shape, fill=_least(x.dtype))
        is_better = _less(top, chunk)
        top = tw.where(is_better, chunk, top)
        top_start = tw.where(is_better, tw.int32(start), top_start)
    value = top.max(axis=1, keepdims=True)
    candidates = tw.where(_less(top, value), _LONGEST_SCAN, top_start + tw.arange(BLOCK, dtype=tw.int32))
    within = candidates.min(axis=1, keepdims=True)
    place = part * scan + within
    best.store(value)
    at.store(place if places is None else places.gather((first + tw.arange(shape[0])[:, None], place), mask=at.valid))


def check_argmax(x: Array, axis: int) -> None:
    require(swapped(x, axis).shape[-1] > 0, "argmax of no elements has no value")


def _scan_length(rows: int, length: int) -> int:
    """Rows that take two passes anyway are cut finer if they are few."""
    if length <= _LONGEST_SCAN:
        return _LONGEST_SCAN
    return min(max(tw.cdiv(rows * length, _ENOUGH_BLOCKS * _SCAN_TILE), 1) * _SCAN_TILE, _LONGEST_SCAN)


def argmax(x: Array, axis: int) -> Array:
    check_argmax(x, axis)
    moved = swapped(x, axis)
    rows = as_rows(moved)
    places = None
    while places is None or rows.shape[1] > 1:
        block = min(tile_size(rows.shape[1]), _SCAN_TILE)
        scan = _scan_length(*rows.shape)
        shape = rows.shape[0], tw.cdiv(rows.shape[1], scan)
        best = empty(x, shape)
        at = empty(x, shape, tw.int64)
        piece = (rows_within(_SCAN_TILE, block), 1)
        pieces = tw.partition(best, piece), tw.partition(at, piece)
        _argmax.using(stages=1)(*pieces, rows, places, scan, block)  # compute-bound, so a ring is no help
        rows, places = best, at
    result_shape = [size for i, size in enumerate(x.shape) if i != axis % x.ndim]
    return swapped(places.reshape(*moved.shape[:-1], 1), axis).reshape(result_shape)
