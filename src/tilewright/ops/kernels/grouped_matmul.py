"""Matrix products of uneven groups of rows, as in a mixture of experts."""

from __future__ import annotations

from typing import Any

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, dtype_of, empty, require_shape, wide
from tilewright.ops.fallback import depths_from, launch_first_that_fits
from tilewright.ops.kernels.matmul import choose_chunk
from tilewright.tensor_ops.products.gemm import mainloop
from tilewright.tensor_ops.products.gemm_costs import LINE_BYTES, Tile
from tilewright.tensor_ops.products.gemm_tiles import least_side
from tilewright.tensors.listings import NamedOffsets

_CLEARING_BLOCKS = 64
_CLEARED = 1024  # elements at a time
_ENOUGH_PIECES = 96  # to keep most of a large GPU busy
_PIECES = {4: [(128, 128), (64, 64)], 8: [(64, 64)]}  # by the element's size
_NARROW_PIECES = [(128, 256), (128, 128), (64, 128)]


def choose_tile(dtype: tw.DType, groups: int, m: int, n: int) -> Tile:
    """The largest that makes enough pieces. Only the device knows the groups' lengths, so `m` is their mean."""
    for rows, columns in _PIECES.get(dtype.size, _NARROW_PIECES):
        if groups * tw.cdiv(m, rows) * tw.cdiv(n, columns) >= _ENOUGH_PIECES:
            break
    return Tile(least_side(m, rows), least_side(n, columns), LINE_BYTES // dtype.size)


@tw.kernel
def _grouped(c: tw.Out, a: tw.In, b: tw.In, BK: tw.Const) -> None:
    BM, BN = c.shape
    top, left = c.offset
    weights = b[c.segment]

    def product(step: Any) -> Any:
        return a.load((top, step * BK), (BM, BK)) @ weights.load((step * BK, left), (BK, BN))

    c.store(mainloop(product, tw.cdiv(a.shape[1], BK), c.shape, wide(a.dtype), choose_chunk(a.dtype)))


@tw.kernel
def _clear_unless_ascending(c: tw.Atomic, offsets: tw.In, rows: int) -> None:
    """With bad offsets the product writes nothing, and PyTorch would let its fresh memory be read all the same."""
    last = offsets.shape[0] - 1
    tiles = c.tiles(_CLEARED)
    ascends = offsets[0] == 0 and tw.int64(offsets[last]) == rows
    for start in range(0, last, _CLEARED):
        own, following = (offsets.load(start + shift, _CLEARED).astype(tw.int64) for shift in (0, 1))
        ascends &= ((own <= following) | (start + tw.arange(_CLEARED) >= last)).all()
    if not ascends:
        for i in range(tw.block_index()[0], tiles.count[0], _CLEARING_BLOCKS):
            tiles.store(i, 0)


def check_grouped_matmul(a: Array, b: Array, offsets: Array) -> None:
    arrays.require_floats(a=a, b=b)
    if a.ndim != 2 or b.ndim != 3 or a.shape[1] != b.shape[1]:
        raise ValueError(f"`a` must be (M, K) and `b` (groups, K, N), not {tuple(a.shape)} and {tuple(b.shape)}")
    arrays.require_integers("offsets", offsets)
    require_shape("offsets", offsets, (b.shape[0] + 1,))


def grouped_matmul(a: Array, b: Array, offsets: Array) -> Array:
    check_grouped_matmul(a, b, offsets)
    c = empty(a, (a.shape[0], b.shape[2]))
    groups, _, n = b.shape
    tile = choose_tile(dtype_of(a), groups, tw.cdiv(a.shape[0], max(groups, 1)), n)
    if arrays.is_pytorch(c):
        _clear_unless_ascending.using(grid=_CLEARING_BLOCKS)(c.reshape(-1), offsets, a.shape[0])
    pieces = tw.partition(c, (tile.m, tile.n), splits=NamedOffsets(offsets, "offsets"))

    def launch(depth: int) -> None:
        _grouped(pieces, a, b, depth)

    launch_first_that_fits(launch, depths_from(tile.k), _grouped, a.device, a.dtype, tile)
    return c


@tw.kernel
def _sum_over_group(c: tw.Out, a: tw.In, b: tw.In, offsets: tw.In, BK: tw.Const) -> None:
    """Loads clip to the group's rows, so that not even a NaN of the next group counts. An empty group gives zeros."""
    _, BM, BN = c.shape
    group, top, left = c.offset
    start, stop = tw.int64(offsets[group]), tw.int64(offsets[group + 1])
    own_a, own_b = a[start:stop], b[start:stop]

    def product(step: Any) -> Any:
        return own_a.load((step * BK, top), (BK, BM)).T @ own_b.load((step * BK, left), (BK, BN))

    c.store(mainloop(product, tw.cdiv(own_a.shape[0], BK), (BM, BN), wide(a.dtype), choose_chunk(a.dtype)))


def grouped_outer(a: Array, b: Array, offsets: Array) -> Array:
    """For each group, its rows of `a`, transposed, times its rows of `b`. That is the gradient of the weights."""
    arrays.require_floats(a=a, b=b)
    require_shape("b", b, (a.shape[0], b.shape[-1]))
    c = empty(a, (offsets.shape[0] - 1, a.shape[1], b.shape[1]))
    tile = choose_tile(dtype_of(a), *c.shape)
    pieces = tw.partition(c, (1, tile.m, tile.n))

    def launch(depth: int) -> None:
        _sum_over_group(pieces, a, b, offsets, depth)

    launch_first_that_fits(launch, depths_from(tile.k), _sum_over_group, a.device, a.dtype, tile)
    return c
