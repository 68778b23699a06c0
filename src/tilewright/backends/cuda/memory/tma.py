"""Copies by TMA, a box at a time, and the recipes of the tensor maps that describe the boxes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from tilewright.backends.cuda.memory.shared import SharedTile, swizzle_bytes, swizzled, write_matrices
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import TMA_MAX_LENGTH
from tilewright.backends.cuda.thread_builder import Held, ThreadBuilder, vector
from tilewright.dtypes import bfloat16, float16, float32, int32, int64, uint32, uint64
from tilewright.ir.core import Value
from tilewright.ir.layout import axis_bits, is_padding, span, without
from tilewright.ir.ops.engines import ProxyFence, TmaLoad, TmaStore, TmaStoreWait
from tilewright.ir.ops.scheduled import AsyncCopy, AsyncStore
from tilewright.ir.scheduled import STORE_BOX_BYTES, TileScheduler
from tilewright.ir.threads import WARP, TensorMap

_MAX_BOX_ROWS = 256
# A tensor map's element type says how to add. As in `red`, only float32 treats subnormal numbers as zero.
ADDED_AS = {
    float32: "FLOAT32_FTZ", float16: "FLOAT16", bfloat16: "BFLOAT16",
    int32: "UINT32", uint32: "UINT32", int64: "UINT64", uint64: "UINT64",
}  # fmt: skip


def cluster_rank(emit: ThreadBuilder, scheduler: TileScheduler) -> Value:
    return emit.and_(emit.hardware("block", uint32), scheduler.cluster_size - 1)


class Tma:
    def __init__(self, emit: ThreadBuilder, setting: Setting, scheduler: TileScheduler) -> None:
        self.emit, self.setting, self.scheduler = emit, setting, scheduler
        self.maps: list[TensorMap] = []

    def _number(self, recipe: TensorMap) -> int:
        if recipe not in self.maps:
            self.maps.append(recipe)
        return self.maps.index(recipe)

    def load(self, op: AsyncCopy, origin: Sequence[Value], base: Value, barrier: Value) -> None:
        """Blocks that share a tile each fetch some of its boxes, for all of them."""
        emit, shape, dtype = self.emit, op.shape, op.root.dtype
        copied, box_rows = op.trimming or (shape, None)
        width = swizzle_bytes(shape, op.inner, dtype)
        columns, outer = width // dtype.size, [axis for axis in range(len(shape)) if axis != op.inner]
        share, moves = list(copied), []  # for each bit of a block's rank, how far it moves the block's share
        for i in range(len(self.scheduler.cluster)):
            moves.append([0] * len(shape))
            if op.sharers >> i & 1:
                axis = op.inner if share[op.inner] // columns % 2 == 0 else next(x for x in outer if share[x] > 1)
                moves[-1][axis] = share[axis] = share[axis] // 2
        box, rows = [columns] * len(shape), _MAX_BOX_ROWS
        for axis in reversed(outer):
            box[axis] = share[axis] if share[axis] <= rows else math.gcd(share[axis], rows)
            rows //= box[axis]

        order = self.setting.memory_of(op.root.name).order
        axes = [op.axes.index(axis) if axis in op.axes else None for axis in order]
        number = self._number(TensorMap(op.root.name, order, tuple(1 if x is None else box[x] for x in axes), width))

        def offset_of(corner: Sequence[int]) -> int:
            row = functools.reduce(lambda row, axis: row * shape[axis] + corner[axis], outer, 0)
            return (corner[op.inner] // columns * (box_rows or math.prod(shape) // shape[op.inner]) + row) * width

        rank = emit.cast(cluster_rank(emit, self.scheduler), int32)
        starts = [
            emit.add(
                self._coordinate(origin[own]), 0 if x is None else emit.weighted(rank, [move[x] for move in moves])
            )
            for own, x in zip(order, axes, strict=True)
        ]
        base = emit.add(base, emit.weighted(rank, [offset_of(move) for move in moves]))
        receivers, is_local = self._receivers(rank, op.sharers), not self.setting.target.multicast
        for corner in itertools.product(*(range(0, length, step) for length, step in zip(share, box, strict=True))):
            coordinates = [
                emit.add(start, 0 if x is None else corner[x]) for start, x in zip(starts, axes, strict=True)
            ]
            emit.insert(TmaLoad(emit.add(base, offset_of(corner)), barrier, receivers, coordinates, number, is_local))

    def _coordinate(self, offset: Value) -> Value:
        """TMA takes 32 bits. An offset that needs more lies outside the tensor, and stays outside."""
        emit = self.emit
        return emit.cast(emit.minimum(emit.maximum(offset, -TMA_MAX_LENGTH), TMA_MAX_LENGTH), int32)

    def _receivers(self, rank: Value, sharers: int) -> Value:
        """A mask of the blocks whose ranks differ from this one's only in the bits of `sharers`."""
        emit = self.emit
        if not sharers:
            return emit.const(0)
        group = sum(1 << other for other in range(self.scheduler.cluster_size) if not other & ~sharers)
        return emit.shl(emit.const(group), emit.and_(rank, ~sharers))

    def store(self, op: AsyncStore, tile: Held, origin: Sequence[Value], mask: Value, buffers: int) -> None:
        """A warp fills its `buffers` in turn, and hands each to TMA."""
        emit, layout, dtype = self.emit, tile.layout, op.tile.dtype
        order = self.setting.memory_of(op.root.name).order
        own = dict(zip(op.axes, axis_bits(op.tile.shape), strict=True))
        bits = [own.get(axis, []) for axis in range(op.root.ndim)]
        within = [*op.columns, *op.rows]
        sizes = tuple(1 << len(set(bits[axis]) & set(within)) for axis in order)
        added_as = ADDED_AS[dtype] if op.adds else ""
        number = self._number(TensorMap(op.root.name, order, sizes, dtype.size << len(op.columns), added_as))
        arranged = swizzled((1 << len(op.rows), 1 << len(op.columns)), 1, dtype)
        places = {bit: arranged[1 << i] for i, bit in enumerate(within)}

        weights = [{bit: 1 << i for i, bit in enumerate(bits[axis])} for axis in order]
        corner = [
            emit.add(emit.cast(origin[axis], int32), emit.linear(emit.warp, [each.get(bit, 0) for bit in layout.warps]))
            for axis, each in zip(order, weights, strict=True)
        ]
        choosing = without(layout.registers, within)
        part, first_lane = layout.lacking(choosing), emit.is_owner((WARP - 1) | layout.copies)
        base = emit.mul(emit.warp, buffers * STORE_BOX_BYTES)
        shares = emit.split(emit.renamed(tile, [*part.registers, *choosing]), 1 << len(choosing))
        real = emit.split(
            emit.broadcast(emit.lies_within(layout.lacking(within), op.tile.shape, op.sizes), vector(len(shares))),
            len(shares),
        )
        boxes = zip(shares, span(choosing), real, strict=True)
        wanted = (box for box in boxes if not (op.sizes and is_padding(box[1], op.tile.shape, op.sizes)))
        for i, (registers, index, is_real) in enumerate(wanted):
            if i == 0 or i >= buffers:  # the buffer may hold a box of the last tile, or an earlier one of this
                emit.insert(TmaStoreWait(first_lane, pending=buffers - 1 if i else 0))
                emit.barrier(WARP)
            address = emit.add(base, i % buffers * STORE_BOX_BYTES)
            write_matrices(emit, SharedTile(address, dtype, places), Held(registers, part))
            emit.insert(ProxyFence())
            emit.barrier(WARP)
            moves = [sum(step for bit, step in each.items() if index & bit) for each in weights]
            coordinates = [emit.add(start, move) for start, move in zip(corner, moves, strict=True)]
            if op.sizes:  # a box of padding goes outside the tensor, so that the waits count the same in every warp
                coordinates[-1] = emit.where(is_real, coordinates[-1], TMA_MAX_LENGTH)
            emit.insert(TmaStore(address, emit.and_(first_lane, mask), coordinates, number, op.adds))
