"""Looking up the rows of a table, and the table's gradient."""

from __future__ import annotations

import math

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, dtype_of, empty, require_shape, reshaped, wide
from tilewright.ops.kernels.rows import widened
from tilewright.ops.kernels.sizes import rows_within, tile_size

_BLOCK = 4096
_CLAIMS = 256  # by one block


@tw.kernel
def _embed(y: tw.Out, ids: tw.In, table: tw.In) -> None:
    y.store(table[ids[y.index[0]]].load(y.offset[1], y.shape[1]))


def check_embedding(ids: Array, table: Array) -> None:
    arrays.require_integers("ids", ids)
    arrays.require_tensor(table)
    if table.ndim != 2:
        raise ValueError(f"`table` must be a matrix, not of shape {tuple(table.shape)}")


def embedding(ids: Array, table: Array) -> Array:
    check_embedding(ids, table)
    count, width = math.prod(ids.shape), table.shape[1]
    y = empty(table, (*ids.shape, width))
    _embed(tw.partition(y.reshape(count, width), (1, min(tile_size(width), _BLOCK))), reshaped(ids, count), table)
    return y


@tw.kernel
def _claim_slots(slots: tw.Atomic, ids: tw.In) -> None:
    """Give each id that occurs the number of its last token, counted from 1."""
    first = tw.block_index()[0] * _CLAIMS
    tokens = first + tw.arange(_CLAIMS)
    slots.max(ids.load(first, _CLAIMS), tokens + 1, mask=tokens < ids.shape[0])


@tw.kernel
def _accumulate(sums: tw.Atomic, grad: tw.In, ids: tw.In, slots: tw.In, SIZE: tw.Const) -> None:
    token, chunk = tw.block_index()
    row = ids[token] if slots is None else slots[ids[token]]
    sums[row].tiles(SIZE).add(chunk, widened(grad[token].load(chunk * SIZE, SIZE)))


@tw.kernel
def _narrow(dtable: tw.Out, sums: tw.In, slots: tw.In) -> None:
    if slots is None:
        dtable.store(sums.load_like(dtable))
    else:
        (first, start), (count, size) = dtable.offset, dtable.shape
        rows, columns = slots.load(first, count)[:, None], start + tw.arange(size)
        dtable.store(sums.gather((rows, columns), mask=(rows > 0) & (columns < sums.shape[1])))


def embedding_gradient(grad: Array, ids: Array, rows: int) -> Array:
    """Add each token's gradient to its row of a table, atomically and in float32 at least.

    A narrow table with more rows than there are tokens is summed in a slot for each token, which spares a whole table
    of float32.
    """
    require_shape("ids", ids, grad.shape[:-1])
    count, width, dtype = math.prod(ids.shape), grad.shape[-1], dtype_of(grad)
    flat, size, slots = reshaped(ids, count), min(tile_size(width), _BLOCK // 2), None
    if dtype != wide(dtype) and count < rows:
        slots = empty(grad, (rows,), tw.int64, zeroed=True)
        _claim_slots.using(grid=tw.cdiv(count, _CLAIMS))(slots, flat)
    sums = empty(grad, (rows if slots is None else count + 1, width), wide(dtype), zeroed=True)
    _accumulate.using(grid=(count, tw.cdiv(width, size)))(sums, reshaped(grad, count, width), flat, slots, size)
    if dtype == wide(dtype):
        return sums
    dtable = empty(grad, (rows, width))
    _narrow(tw.partition(dtable, (rows_within(_BLOCK, size), size)), sums, slots)
    return dtable
