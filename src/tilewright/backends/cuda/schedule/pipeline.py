"""Turns the loads that are fetched ahead into operations on rings, and each product into one on its engine.

Both roles' operations are still in one body, and a stage is released straight after its last use, as if products were
synchronous. `roles` separates the former, and `waits` delays the latter. Without a producer, `multistage` does both.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tilewright.backends.cuda.schedule.choices import Choices, is_chained
from tilewright.backends.cuda.schedule.rings import Batch
from tilewright.backends.cuda.schedule.tile_scheduler import Multicast
from tilewright.backends.cuda.schedule.transport import TileRead, copy_layout
from tilewright.dtypes import int32, tfloat32
from tilewright.ir.core import Op, Region, Shape, Value, users
from tilewright.ir.ops.control import If
from tilewright.ir.ops.memory import Load, partial_axes
from tilewright.ir.ops.scheduled import (
    Acquire,
    Advance,
    AsyncCopy,
    AsyncDot,
    Commit,
    CopyRows,
    CopyTile,
    FinishCopies,
    ReadShared,
    ReadShifted,
    Release,
    StageTile,
    SyncDot,
    WaitFull,
)  # fmt: skip
from tilewright.ir.ops.tiles import Dot, Permute, Reshape
from tilewright.ir.program import Program
from tilewright.ir.resources import CopyPlan
from tilewright.ir.rewrite import Rewriter


def insert_pipeline(program: Program, choices: Choices, multicast: Multicast) -> Program:
    for load in multicast:
        choices.prefetch.ring_of[choices.prefetch.batch_of[load]].multicast = True
    if not choices.mma and not choices.prefetch.rings:
        return program
    pipelined = _Pipeliner(choices, multicast).run(program)
    _delay_reads(pipelined.body)
    _sink_reads(pipelined.body)
    return pipelined


def _delay_reads(region: Region) -> None:
    """Move each read of a stage, with its rearrangements, down to its first use or to the stage's release."""
    ops, region.ops = region.ops, []
    stage_of: dict[Op, Value] = {}  # for each operation that is yet to be placed
    for op in ops:
        if isinstance(op, StageTile):
            stage_of[op] = op.stage
        elif isinstance(op, ReadShared | ReadShifted | Permute | Reshape) and op.operands[0].op in stage_of:
            stage_of[op] = stage_of[op.operands[0].op]
        else:
            due = {operand.op for inner in op.walk() for operand in inner.operands}
            for delayed, stage in reversed(stage_of.items()):
                if delayed in due or (isinstance(op, Release) and op.stage is stage):
                    due |= {delayed, delayed.operands[0].op}
            region.ops += [*(delayed for delayed in stage_of if delayed in due), op]
            stage_of = {delayed: stage for delayed, stage in stage_of.items() if delayed not in due}
            for inner in op.regions:
                _delay_reads(inner)


def _sink_reads(body: Region) -> None:
    """Move a read of a stage that only one side of the next branch needs, with its rearrangements, into that side."""
    readers = users(body)
    for region in [body, *(region for op in body.walk() for region in op.regions)]:
        for branch in [op for op in region.ops if isinstance(op, If)]:
            for side in branch.regions:
                inside, earlier = set(side.walk()), reversed(region.ops[: region.ops.index(branch)])
                for op in itertools.takewhile(lambda op: isinstance(op, StageTile) or _is_read(op), earlier):
                    if _is_read(op) and inside.issuperset(readers.get(op.result, [])):
                        region.ops.remove(op)
                        side.ops.insert(0, op)
                        inside.add(op)


def _is_read(op: Op) -> bool:
    return isinstance(op, ReadShared) or (isinstance(op, Permute | Reshape) and _is_read(op.source.op))


class _Pipeliner(Rewriter):
    def __init__(self, choices: Choices, multicast: Multicast) -> None:
        super().__init__()
        self.prefetch, self.mma, self.multicast = choices.prefetch, choices.mma, multicast
        self.threads, self.copying_threads = choices.threads, choices.copying_threads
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
            self.filling[batch] = builder.result(
                Acquire(ring, min(sum(map(self.prefetch.copied_bytes, batch.loads)), batch.nbytes)), int32
            )
            self.reading[batch] = builder.result(WaitFull(ring), int32)
        if isinstance(load, Load) and transport.by_tma:
            builder.branch(self._is_interior(load), lambda: self._by_tma(load), lambda: self._by_threads(load))
        else:
            self._by_threads(load)
        if load is batch.loads[-1]:
            if any(self.prefetch.transports[each].by_registers for each in batch.loads):
                builder.insert(FinishCopies(self.filling[batch]))
            builder.insert(Commit(ring))
        tile = self._stage_tile(load, transport.access.shape, transport.inner)
        if isinstance(load, Load) and transport.staging:
            view, offsets = self.mapped[load.view], [self.mapped[offset] for offset in load.offsets]
            return builder.result(ReadShifted(tile, view, offsets, load.forward, load.sizes), *tile.type)
        return builder.reshape(builder.result(ReadShared(tile), *tile.type), load.result.shape)

    def _is_interior(self, load: Load) -> Value:
        """Whether the tile lies inside the view wherever that is a slice, so that nothing needs clipping to it."""
        builder, window = self.builder, load.window
        inside = builder.true()
        for axis in partial_axes(window):
            offset, extent = self.mapped[load.offsets[axis]], self.mapped[window.extents[axis]]
            last_start = builder.sub(extent, (load.sizes or load.shape)[axis])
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
        builder.insert(
            AsyncCopy(
                stage, origin, load.root, shape, window.axes, inner, offset_bytes, sharers, self.prefetch.trimming(load)
            )
        )

    def _by_threads(self, load: TileRead) -> None:
        batch, transport = self.prefetch.batch_of[load], self.prefetch.transports[load]
        access, stage, view = transport.access, self.filling[batch], self.mapped[load.view]
        starts, fill = copy_layout(access, self.copying_threads, self.threads), self.mapped[load.fill]
        means = transport.by_registers, transport.stores_fill, self.prefetch.trimming(load), bool(transport.staging)
        plan = CopyPlan(access.shape, transport.inner, batch.offsets[load], access.width, starts, *means)
        if isinstance(load, Load):
            offsets = [self.mapped[offset] for offset in load.offsets]
            self.builder.insert(CopyTile(stage, view, fill, offsets, load.forward, access.whole, load.sizes, plan))
        else:
            indices = [self.mapped[index] for index in load.indices]
            self.builder.insert(CopyRows(stage, view, fill, self.mapped[load.mask], indices, plan))

    def _stage_tile(self, load: TileRead, shape: Shape, inner: int, factor: Value | None = None) -> Value:
        batch = self.prefetch.batch_of[load]
        box_rows = trimming.box_rows if (trimming := self.prefetch.trimming(load)) else None
        if staging := self.prefetch.transports[load].staging:
            box_rows = staging.rows
        places = None if factor is None else self.prefetch.regrouping(factor)
        return self.builder.result(
            StageTile(self.reading[batch], batch.offsets[load], inner, box_rows, places), load.result.dtype, shape
        )

    def _product(self, dot: Dot) -> Value:
        mma, builder = self.mma[dot], self.builder

        def operand(value: Value) -> Value:
            dtype = value.dtype if mma.dtype is dot.left.dtype else mma.dtype  # float8 may be of both types
            load, inner = self.prefetch.factors.get(value), self.prefetch.source_of(value).inner
            if load is None or inner is None:
                return builder.cast(self.mapped[value], dtype)
            # A transposition changes only which axis is contiguous.
            tile = self._stage_tile(load, value.shape, inner % len(value.shape), value)
            if tile.dtype is dtype:
                return tile
            return builder.cast(builder.result(ReadShared(tile), *tile.type), dtype)

        left, right = operand(dot.left), operand(dot.right)
        if mma.dtype is tfloat32 and mma.engine != "fma" and is_chained(dot):
            left, right = self._evens_first(left, len(left.shape) - 1), self._evens_first(right, len(right.shape) - 2)
        kind = AsyncDot if mma.is_asynchronous else SyncDot
        return builder.result(
            kind(left, right, self.mapped[dot.accumulator], mma, dot.subtracts, dot.sizes), *dot.result.type
        )

    def _evens_first(self, factor: Value, k_axis: int) -> Value:
        """Reorder each step of K, which changes no sum, so that a result lies as a 4-byte left operand must.

        A thread holds a result's columns 2t and 2t + 1, and tensor cores take its columns t and t + 4.
        """
        builder, shape = self.builder, factor.shape
        outer, inner = math.prod(shape[: k_axis + 1]) // 8, math.prod(shape[k_axis + 1 :])
        pairs = builder.reshape(factor, (outer, 4, 2, inner))
        return builder.reshape(builder.result(Permute(pairs, (0, 2, 1, 3)), factor.dtype, (outer, 2, 4, inner)), shape)
