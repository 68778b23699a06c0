"""Turns the loads that are fetched ahead into operations on rings, and each product into one on its engine.

Both roles' operations are still in one body, and a stage is released straight after its last use, as if products were
synchronous. `roles` separates the former, and `waits` delays the latter. Without a producer, `multistage` does both.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.backends.cuda.schedule.choices import Choices
from tilewright.backends.cuda.schedule.rings import Batch
from tilewright.backends.cuda.schedule.tile_scheduler import Multicast
from tilewright.backends.cuda.schedule.transport import TileRead, copy_layout, sliced_axes
from tilewright.dtypes import int32
from tilewright.ir.core import Op, Value
from tilewright.ir.ops.memory import Load
from tilewright.ir.ops.scheduled import (
    Acquire,
    Advance,
    AsyncCopy,
    AsyncDot,
    Commit,
    CopyRows,
    CopyTile,
    ReadShared,
    Release,
    StageTile,
    SyncDot,
    WaitFull,
)  # fmt: skip
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.scheduled import copying_threads


def insert_pipeline(program: Program, choices: Choices, multicast: Multicast) -> Program:
    for load in multicast:
        choices.prefetch.ring_of[choices.prefetch.batch_of[load]].multicast = True
    return _Pipeliner(choices, multicast).run(program) if choices.mma else program


class _Pipeliner(Rewriter):
    def __init__(self, choices: Choices, multicast: Multicast) -> None:
        super().__init__()
        self.prefetch, self.mma, self.multicast = choices.prefetch, choices.mma, multicast
        self.threads = choices.threads
        self.filling: dict[Batch, Value] = {}  # the producer's stage for each batch
        self.reading: dict[Batch, Value] = {}  # and the consumer's

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        results: Sequence[Value]
        if isinstance(op, TileRead) and op in self.prefetch.batch_of:
            results = [self._load(op)]
        elif isinstance(op, Dot):
            results = [self._product(op)]
        else:
            results = super().rewrite(op, operands)
        for batch, ring in self.prefetch.ring_of.items():
            if batch.last_use is op:
                self.builder.insert(Release(self.reading[batch], ring))
                self.builder.insert(Advance(ring))
        return results

    def _load(self, load: TileRead) -> Value:
        builder, batch, transport = self.builder, self.prefetch.batch_of[load], self.prefetch.transports[load]
        ring = self.prefetch.ring_of[batch]
        if load is batch.loads[0]:
            self.filling[batch] = builder.result(Acquire(ring, sum(each.result.nbytes for each in batch.loads)), int32)
            self.reading[batch] = builder.result(WaitFull(ring), int32)
        if isinstance(load, Load) and transport.by_tma:
            builder.branch(self._is_interior(load), lambda: self._by_tma(load), lambda: self._by_threads(load))
        else:
            self._by_threads(load)
        if load is batch.loads[-1]:
            builder.insert(Commit(ring))
        tile = self._stage_tile(load, load.result, transport.inner)
        return builder.result(ReadShared(tile), *tile.type) if load in self.prefetch.converted else tile

    def _is_interior(self, load: Load) -> Value:
        """Whether the tile lies inside the view wherever that is a slice, so that nothing needs clipping to it."""
        builder, window = self.builder, load.window
        inside = builder.true()
        for axis in sliced_axes(window):
            offset, extent = self.mapped[load.offsets[axis]], self.mapped[window.extents[axis]]
            last_start = builder.sub(extent, load.result.shape[axis])
            inside = builder.and_(inside, builder.and_(builder.le(0, offset), builder.le(offset, last_start)))
        return inside

    def _by_tma(self, load: Load) -> None:
        builder, window, batch = self.builder, load.window, self.prefetch.batch_of[load]
        origin = [self.mapped[start] for start in window.starts]
        for axis, offset in zip(window.axes, load.offsets, strict=True):
            assert axis is not None
            origin[axis] = builder.add(origin[axis], self.mapped[offset])
        stage, inner, sharers = self.filling[batch], self.prefetch.transports[load].inner, self.multicast.get(load, 0)
        shape, offset_bytes = load.result.shape, batch.offsets[load]
        builder.insert(AsyncCopy(stage, origin, load.root, shape, window.axes, inner, offset_bytes, sharers))

    def _by_threads(self, load: TileRead) -> None:
        batch, transport = self.prefetch.batch_of[load], self.prefetch.transports[load]
        access, stage, view = transport.access, self.filling[batch], self.mapped[load.view]
        layout = copy_layout(access, copying_threads(self.threads, self.prefetch.has_producer), self.threads)
        target = load.result.shape, transport.inner, batch.offsets[load], layout.registers, layout.threads, access.width
        if isinstance(load, Load):
            offsets = [self.mapped[offset] for offset in load.offsets]
            self.builder.insert(CopyTile(stage, view, offsets, load.forward, access.whole, *target))
        else:
            indices = [self.mapped[index] for index in load.indices]
            self.builder.insert(CopyRows(stage, view, self.mapped[load.mask], indices, *target))

    def _stage_tile(self, load: TileRead, like: Value, inner: int) -> Value:
        batch = self.prefetch.batch_of[load]
        return self.builder.result(StageTile(self.reading[batch], batch.offsets[load], inner), *like.type)

    def _product(self, dot: Dot) -> Value:
        mma, builder = self.mma[dot], self.builder

        def operand(value: Value) -> Value:
            load, inner = self.prefetch.in_place(value), self.prefetch.source_of(value).inner
            if load is None or inner is None:
                return builder.cast(self.mapped[value], mma.dtype)
            tile = self._stage_tile(load, value, inner)  # a transposition changes only which axis is contiguous
            if tile.dtype is mma.dtype:
                return tile
            return builder.cast(builder.result(ReadShared(tile), *tile.type), mma.dtype)

        kind = AsyncDot if mma.is_asynchronous else SyncDot
        product = kind(operand(dot.left), operand(dot.right), self.mapped[dot.accumulator], mma, dot.subtracts)
        return builder.result(product, *dot.result.type)
