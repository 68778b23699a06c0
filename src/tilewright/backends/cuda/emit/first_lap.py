"""A producer that copies its early inputs for a ring's first lap before it waits, and skips those copies afterwards.

The other copies of each stage, and the arrival that completes it, come after the wait as usual.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.backends.cuda.emit.grid import Grid, Place
from tilewright.backends.cuda.emit.tiles import TileEmitter
from tilewright.backends.cuda.memory.access import Accesses
from tilewright.backends.cuda.memory.tma import Tma
from tilewright.backends.cuda.schedule.early_start import ring_of
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.ops import scheduled
from tilewright.ir.ops.control import If, Scope
from tilewright.ir.rewrite import relabel
from tilewright.ir.scheduled import ScheduledProgram


class _LapProducer(TileEmitter):
    """The variable `ahead` counts the stages whose early copies have been made, and whose other copies have not."""

    def __init__(self, kernel: ScheduledProgram, accesses: Accesses, grid: Grid, tma: Tma, ahead: Value) -> None:
        super().__init__(kernel, accesses, grid, tma, produces=True)
        self.ahead = ahead
        self.ring = ring_of(kernel.early_reads[0])

    def _copy_if_due(self, op: Op, copy: Callable[[], None]) -> None:
        raise NotImplementedError

    def on_async_copy(self, op: scheduled.AsyncCopy) -> None:
        self._copy_if_due(op, lambda: TileEmitter.on_async_copy(self, op))

    def on_copy_tile(self, op: scheduled.CopyTile | scheduled.CopyRows) -> None:
        self._copy_if_due(op, lambda: TileEmitter.on_copy_tile(self, op))


class BeforeTheWait(_LapProducer):
    def run_lap(self, ops: Sequence[Op]) -> None:
        emit, self._done = self.emit, Label()
        with emit.inside(Region()) as body:
            self.run(ops)
            emit.exit(self._done)
        relabel(body, {self._done: self._done})
        emit.insert(Scope(body, self._done))

    def on_for_each_piece(self, op: scheduled.ForEachPiece) -> None:
        def run_piece(place: Place) -> None:
            self.position, self.reporter.number, self.part = place
            self.run(op.body.ops[:-1])

        self.grid.for_first_piece(run_piece)

    def _copy_if_due(self, op: Op, copy: Callable[[], None]) -> None:
        if op in self.kernel.early_reads:
            copy()

    def on_acquire(self, op: scheduled.Acquire) -> Value:
        return self.emit.get(self.ahead)

    def on_commit(self, op: scheduled.Commit) -> None:
        if op.ring is not self.ring:
            return
        emit, sides, label = self.emit, (Region(), Region()), Label()
        emit.set(self.ahead, count := emit.add(emit.get(self.ahead), 1))
        for side, target in zip(sides, (self._done, label), strict=True):
            with emit.inside(side):
                emit.exit(target)
        emit.insert(If(emit.eq(count, self.kernel.allocation.stages[self.ring]), *sides, label))


class AfterTheWait(_LapProducer):
    def _copy_if_due(self, op: Op, copy: Callable[[], None]) -> None:
        emit = self.emit
        emit.branch(emit.eq(emit.get(self.ahead), 0) if op in self.kernel.early_reads else emit.true(), copy)

    def on_commit(self, op: scheduled.Commit) -> None:
        super().on_commit(op)
        if op.ring is self.ring:
            self.emit.set(self.ahead, self.emit.maximum(self.emit.sub(self.emit.get(self.ahead), 1), 0))
