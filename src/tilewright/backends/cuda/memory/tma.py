"""Copies by TMA, a box at a time, and the recipes of the tensor maps that describe the boxes."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.backends.cuda.memory.shared import SharedTile, swizzle_bytes, swizzled, write_matrices
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import TMA_MAX_LENGTH
from tilewright.backends.cuda.thread_builder import Held, ThreadBuilder
from tilewright.dtypes import bfloat16, float16, float32, int32, int64, uint32, uint64
from tilewright.ir.core import Value
from tilewright.ir.layout import axis_bits, log2, span, without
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
        bits, places = axis_bits(shape), swizzled(shape, op.inner, dtype)
        width = swizzle_bytes(shape, op.inner, dtype)
        all_rows = (dtype.size << len(places)) // width
        rows = min(all_rows >> op.sharers.bit_count(), _MAX_BOX_ROWS)
        box = [width // dtype.size] * len(shape)
        for axis in reversed(range(len(shape))):
            if axis != op.inner:
                box[axis] = min(shape[axis], rows)
                rows //= box[axis]

        order = self.setting.memory_of(op.root.name).order
        axes = [op.axes.index(axis) if axis in op.axes else None for axis in order]
        sizes = tuple(1 if axis is None else box[axis] for axis in axes)
        number = self._number(TensorMap(op.root.name, order, sizes, width))

        def coordinates_of(index: int) -> list[int]:
            return [0 if axis is None or not bits[axis] else index // bits[axis][0] % shape[axis] for axis in axes]

        # The index bits that choose a box. The highest are taken from the block's rank, and the rest are unrolled.
        choosing = [bit for axis, size in zip(bits, box, strict=True) for bit in axis[log2(size) :]]
        by_rank = [choosing.pop() if op.sharers >> i & 1 else 0 for i in range(len(self.scheduler.cluster))]
        clamped = [self._coordinate(origin[axis]) for axis in order]
        rank = emit.cast(cluster_rank(emit, self.scheduler), int32)
        corner = [
            emit.add(start, emit.linear(rank, [coordinates_of(bit)[i] for bit in by_rank]))
            for i, start in enumerate(clamped)
        ]
        base = emit.add(base, emit.linear(rank, [places.get(bit, 0) for bit in by_rank]))
        receivers, is_local = self._receivers(rank, op.sharers), not self.setting.target.multicast
        for index, offset in zip(span(choosing), span(places[bit] for bit in choosing), strict=True):
            coordinates = [emit.add(start, move) for start, move in zip(corner, coordinates_of(index), strict=True)]
            emit.insert(TmaLoad(emit.add(base, offset), barrier, receivers, coordinates, number, is_local))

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
        for i, (registers, index) in enumerate(zip(shares, span(choosing), strict=True)):
            if i == 0 or i >= buffers:  # the buffer may hold a box of the last tile, or an earlier one of this
                emit.insert(TmaStoreWait(first_lane, pending=buffers - 1 if i else 0))
                emit.barrier(WARP)
            address = emit.add(base, i % buffers * STORE_BOX_BYTES)
            write_matrices(emit, SharedTile(address, dtype, places), Held(registers, part))
            emit.insert(ProxyFence())
            emit.barrier(WARP)
            moves = [sum(step for bit, step in each.items() if index & bit) for each in weights]
            coordinates = [emit.add(start, move) for start, move in zip(corner, moves, strict=True)]
            emit.insert(TmaStore(address, emit.and_(first_lane, mask), coordinates, number, op.adds))
