"""Sorts rows that one block can hold. A row gets as few threads as it needs, so short ones share a block."""

from __future__ import annotations

from typing import Any

from tilewright.dtypes import int32
from tilewright.ir.threads import WARP
from tilewright.language.arithmetic import where
from tilewright.language.arrays import local
from tilewright.language.coop.sort import sort
from tilewright.language.functions import cdiv, next_power_of_2
from tilewright.language.groups import this_block, this_warp
from tilewright.language.views import In, Out
from tilewright.launch.decorators import thread_kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops.arrays import Array
from tilewright.tensor_ops.ordering.order import Order, last_key
from tilewright.tensors.foreign import partition

_ITEMS = 8  # for each thread
_SHARED_BLOCK, _MOST_THREADS = 128, 512
LONGEST = _MOST_THREADS * _ITEMS


@thread_kernel(threads=_SHARED_BLOCK)
def _sort_rows(values: Out, places: Out, x: In, ORDER: Const, THREADS: Const) -> None:
    """Each group of `THREADS` sorts a row, and keeps as many of its first elements as the outputs have room for."""
    group = this_block() if THREADS > WARP else this_warp().group_by(THREADS)
    piece = places if values is None else values
    if group.index >= piece.extent[0]:
        return
    row, first = x[piece.offset[0] + group.index], group.rank * _ITEMS
    padding = last_key(ORDER, x.dtype)
    keys, origins = local(_ITEMS, padding.dtype), local(_ITEMS, int32)
    for i in range(_ITEMS):
        exists = first + i < row.shape[0]
        keys[i], origins[i] = where(exists, ORDER(row.gather(first + i, mask=exists)), padding), first + i
    _, origins = sort(group, keys, origins)
    for i, origin in enumerate(origins):
        if values is not None and first + i < values.extent[1]:
            values[group.index, first + i] = _element(row, origin)
        if places is not None and first + i < places.extent[1]:
            places[group.index, first + i] = origin


def _element(row: In, place: Any) -> Any:
    """Gather from the row. The mask is always true, but it lets the compiler drop the bounds check."""
    return row.gather(place, mask=(place >= 0) & (place < row.shape[0]))


def sort_rows(values: Array, places: Array, x: Array, order: Order) -> None:
    """Either output may be None, or shorter than the rows of `x`."""
    threads = next_power_of_2(cdiv(x.shape[1], _ITEMS))
    block = threads if threads > WARP else _SHARED_BLOCK
    pieces = (None if y is None else partition(y, (block // threads, threads * _ITEMS)) for y in (values, places))
    _sort_rows.using(threads=block)(*pieces, x, order, threads)
