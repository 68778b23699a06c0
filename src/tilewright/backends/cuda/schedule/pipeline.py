"""Turns the loads that are fetched ahead into operations on rings, and each product into one on its engine.

Both roles' operations are still in one body, and a stage is released straight after its last use, as if products were
synchronous. `roles` separates the former, and `waits` delays the latter.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.backends.cuda.schedule.choices import Choices
from tilewright.backends.cuda.schedule.prefetch import Batch
from tilewright.backends.cuda.schedule.tile_scheduler import Multicast
from tilewright.dtypes import int32
from tilewright.ir.core import Op, Value
from tilewright.ir.ops.memory import Load
from tilewright.ir.ops.scheduled import (
    Acquire,
    Advance,
    AsyncCopy,
    AsyncDot,
    Commit,
    ReadShared,
    Release,
    StageTile,
    SyncDot,
    WaitFull,
)  # fmt: skip
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter


def insert_pipeline(program: Program, choices: Choices, multicast: Multicast) -> Program:
    for load in multicast:
        choices.prefetch.ring_of[choices.prefetch.batch_of[load]].multicast = True
    return _Pipeliner(choices, multicast).run(program) if choices.mma else program


class _Pipeliner(Rewriter):
    def __init__(self, choices: Choices, multicast: Multicast) -> None:
        super().__init__()
        self.prefetch, self.mma, self.multicast = choices.prefetch, choices.mma, multicast
        self.filling: dict[Batch, Value] = {}  # the producer's stage for each batch
        self.reading: dict[Batch, Value] = {}  # and the consumer's

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        results: Sequence[Value]
        if isinstance(op, Load) and op in self.prefetch.batch_of:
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

    def _load(self, load: Load) -> Value:
        builder, batch, window = self.builder, self.prefetch.batch_of[load], load.window
        ring, inner = self.prefetch.ring_of[batch], self.prefetch.inner[load]
        if load is batch.loads[0]:
            self.filling[batch] = builder.result(Acquire(ring, sum(each.result.nbytes for each in batch.loads)), int32)
            self.reading[batch] = builder.result(WaitFull(ring), int32)
        # The view is not sliced, so it starts at zero along the tile's own axes.
        offsets = dict(zip(window.axes, load.offsets, strict=True))
        origin = [self.mapped[offsets.get(axis, start)] for axis, start in enumerate(window.starts)]
        stage, shape, sharers = self.filling[batch], load.result.shape, self.multicast.get(load, 0)
        builder.insert(AsyncCopy(stage, origin, load.root, shape, window.axes, inner, batch.offsets[load], sharers))
        if load is batch.loads[-1]:
            builder.insert(Commit(ring))
        tile = self._stage_tile(load, load.result, inner)
        return builder.result(ReadShared(tile), *tile.type) if load in self.prefetch.converted else tile

    def _stage_tile(self, load: Load, like: Value, inner: int) -> Value:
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
