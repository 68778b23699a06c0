"""Has the computing warps fill their own rings, where no producer can: each batch starts the copies of a later one.

    for k:                      copy(0); copy(1)
        copy(k)           ->    for k:
        use(k)                      wait for k; barrier; copy(k + 2); use(k)

A trip may have several batches, which take the ring's stages in turn. The one barrier both publishes the batch that
has landed, and frees the stage of the batch before. Between a ring's first barrier and its last, nothing else may use
its memory.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.backends.cuda.memory.allocate import DEFAULT_WITHOUT_PRODUCER, only_streams
from tilewright.backends.cuda.setting import Setting
from tilewright.dtypes import bool_, int32, unsigned
from tilewright.ir.builder import Builder
from tilewright.ir.core import Op, Region, Value, types_of, users
from tilewright.ir.ops.control import Exit, For
from tilewright.ir.ops.copies import CpAsyncCommit, CpAsyncWait
from tilewright.ir.ops.faults import Check
from tilewright.ir.ops.memory import ViewAccess
from tilewright.ir.ops.scheduled import (
    Acquire,
    Advance,
    Commit,
    FinishCopies,
    Release,
    Stage,
    StageTile,
    ThreadCopy,
    WaitFull,
)
from tilewright.ir.ops.threads import Barrier
from tilewright.ir.ops.values import Apply
from tilewright.ir.resources import Ring
from tilewright.ir.rewrite import has_effect, prune, upstream
from tilewright.ir.scheduled import ScheduledProgram


class _Batch(NamedTuple):
    acquire: Acquire
    fetch: list[Op]  # its copies, after all that they need of the loop's body
    finishes: bool  # whether any passes through registers
    wait: WaitFull
    first_use: Op


def insert_multistage(kernel: ScheduledProgram, moved_sites: Collection[int], setting: Setting) -> None:
    """A check whose site has moved is reported as its tile is fetched, and any other where it stood."""
    if kernel.rings and not kernel.has_producer:
        scheduler = _Multistage(kernel, moved_sites, setting)
        scheduler.visit(kernel.program.body)
        prune(kernel.program.body, lambda op: has_effect(op) and op not in scheduler.replaced)


class _Multistage:
    def __init__(self, kernel: ScheduledProgram, moved_sites: Collection[int], setting: Setting) -> None:
        self.kernel, self.moved_sites = kernel, moved_sites
        stages = max(kernel.allocation.stages.values())
        # A deep ring has many fetches past the loop's end. A long loop's starts with no branch, and so early.
        self.skips_in_loop = stages > DEFAULT_WITHOUT_PRODUCER and only_streams(kernel)
        expects_many_trips = setting.hints.stages or setting.blocks_per_sm
        self.skips_at_start = self.skips_in_loop and not expects_many_trips and stages > DEFAULT_WITHOUT_PRODUCER + 1
        self.builder, self.users = Builder(Region()), users(kernel.program.body)
        self.replaced: set[Op] = set()

    def visit(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        with self.builder.inside(region):
            for op in ops:
                self._place(op)

    def _place(self, op: Op) -> None:
        """A tile that a whole loop reuses has one stage, and is copied where it was loaded."""
        builder = self.builder
        builder.location = op.location
        match op:
            case For() if any(isinstance(inner, Acquire) and inner.ring.deep for inner in op.body.ops):
                self._pipeline(op)
            case Acquire():
                self._barrier()
                self._name_stage(op, builder.const(0))
            case WaitFull():
                self._name_stage(op, builder.const(0))
            case Commit():
                builder.insert(CpAsyncCommit())
                self._wait(pending=0)
            case Release():
                self._barrier()
            case Advance():
                pass
            case _:
                for inner in op.regions:
                    self.visit(inner)
                builder.region.ops.append(op)

    def _barrier(self) -> None:
        self.builder.insert(Barrier(self.kernel.threads))

    def _wait(self, pending: int) -> None:
        self.builder.insert(CpAsyncWait(pending))
        self._barrier()

    def _name_stage(self, op: Acquire | WaitFull, number: Value) -> None:
        """Have the result of `op` come from a `stage` instead."""
        stage = self.builder.insert(Stage(number, op.ring))
        stage.results, op.result.op = op.results, stage

    def _pipeline(self, loop: For) -> None:
        builder, batches = self.builder, self._batches_of(loop)
        self._barrier()
        for step in range(self.kernel.allocation.stages[batches[0].wait.ring] - 1):
            self._finish(self._fetch(loop, batches, loop.start, step, builder.const(step)))
        loop.initial.append(builder.const(0))
        loop.body.params.append(Value(int32))
        loop.add_result(int32)
        self._trip(loop, batches)
        builder.region.ops.append(loop)
        self._wait(pending=0)

    def _trip(self, loop: For, batches: list[_Batch]) -> None:
        """The loop's last carried value is the number of the stage that is read next."""
        builder, ring, number = self.builder, batches[0].wait.ring, loop.carried[-1]
        ahead = self.kernel.allocation.stages[ring] - 1
        # With a stage to spare, copies go after a batch's reads, where ptxas mixes them with its last products.
        # Loads into registers go before them, and are written to their stage after them.
        copies_late = ahead > 1 and not any(batch.finishes for batch in batches)
        own = {op for op in loop.body.ops if _belongs_to(op, ring)}
        position, unfinished = 0, None

        def fetch() -> Value | None:
            freed = builder.where(builder.eq(number, 0), ahead, builder.sub(number, 1))
            return self._fetch(loop, batches, loop.index, position + ahead, freed)

        ops, loop.body.ops = loop.body.ops, []
        with builder.inside(loop.body):
            for op in ops:
                if position < len(batches) and op is batches[position].first_use:
                    builder.location = batches[position].wait.location
                    self._wait(pending=max(ahead - 1, 0))
                    if not copies_late:
                        unfinished = fetch()
                    if not ahead:
                        self._finish(unfinished)
                        self._wait(pending=0)
                    self._name_stage(batches[position].wait, number)
                if isinstance(op, Release) and op in own:
                    if copies_late:
                        fetch()
                    elif ahead:
                        self._finish(unfinished)
                    number = builder.where(builder.eq(number, ahead), 0, builder.add(number, 1))
                    position += 1
                if isinstance(op, Exit):
                    op.values.append(number)
                if op not in own:
                    self._place(op)

    def _fetch(self, loop: For, batches: list[_Batch], index: Value, step: int, number: Value) -> Value | None:
        """Start the batch that is `step` batches on from the trip at `index`. Give its stage, if that needs finishing.

        Past the loop's end a deep ring skips it. Otherwise it writes the fill, so that ptxas can mix it with products.
        """
        builder, (trips, position) = self.builder, divmod(step, len(batches))
        batch = batches[position]
        stage = builder.result(Stage(number, batch.wait.ring), int32)
        later = builder.add(index, builder.mul(builder.const(trips, index.dtype), loop.step))  # it may wrap
        mapped = {loop.index: later, batch.acquire.result: stage}
        has_trip = self._has_trip(loop, index, trips)
        if (
            self.skips_in_loop if index is loop.index else self.skips_at_start
        ) and trips >= DEFAULT_WITHOUT_PRODUCER - 1:
            builder.branch(has_trip, lambda: self._repeat(batch.fetch, mapped, builder.true()))
        else:
            self._repeat(batch.fetch, mapped, has_trip)
        builder.insert(CpAsyncCommit())
        return stage if batch.finishes else None

    def _finish(self, stage: Value | None) -> None:
        if stage:
            self.builder.insert(FinishCopies(stage))

    def _has_trip(self, loop: For, index: Value, trips: int) -> Value:
        builder, dtype = self.builder, unsigned(index.dtype.size)
        low, high = (index, loop.stop) if loop.step > 0 else (loop.stop, index)
        distance = min(trips * abs(loop.step), dtype.limits[1])
        runs = builder.true() if index is loop.index else builder.lt(low, high)
        return builder.and_(runs, builder.lt(distance, builder.cast(builder.sub(high, low), dtype)))

    def _repeat(self, ops: Sequence[Op], mapped: dict[Value, Value], enabled: Value) -> None:
        """Append copies of these operations, which read and report nothing unless `enabled`."""
        builder, layouts, location = self.builder, self.kernel.layouts, self.builder.location
        for op in ops:
            copy = op.with_operands([mapped.get(operand, operand) for operand in op.operands])
            if isinstance(copy, ViewAccess):
                window = replace(copy.window, enabled=builder.and_(copy.window.enabled, enabled))
                copy.view = builder.shared(window, *copy.view.type)
            elif isinstance(copy, Check) and copy.site in self.moved_sites:
                copy.active = self._both(copy.active, enabled)
                self.replaced.add(op)
            elif isinstance(copy, Check):
                copy.active = builder.const(False, bool_)
            builder.location = op.location
            for old, new in zip(op.results, builder.insert(copy, types_of(op.results)).results, strict=True):
                mapped[old] = new
                if old.shape:
                    layouts[new] = layouts[old]
        builder.location = location

    def _both(self, mask: Value, flag: Value) -> Value:
        both = self.builder.result(Apply("and", [mask, flag]), *mask.type)
        if mask.shape:
            self.kernel.layouts[both] = self.kernel.layouts[mask]
        return both

    def _batches_of(self, loop: For) -> list[_Batch]:
        """In the order of their first uses."""
        ops = loop.body.ops
        acquires = [op for op in ops if isinstance(op, Acquire) and op.ring.deep]
        waits = [op for op in ops if isinstance(op, WaitFull) and op.ring.deep]
        batches = []
        for acquire, wait in zip(acquires, waits, strict=True):
            copies = [op for op in self.users[acquire.result] if isinstance(op, ThreadCopy)]
            needed = upstream(loop.body, (operand for copy in copies for operand in copy.operands)).union(copies)
            fetch = [op for op in ops if op in needed and op is not acquire]
            tiles = {op for op in self.users[wait.result] if isinstance(op, StageTile)}
            first_use = next(op for op in ops if not tiles.isdisjoint(op.walk()))
            batches.append(_Batch(acquire, fetch, any(copy.plan.by_registers for copy in copies), wait, first_use))
        return sorted(batches, key=lambda batch: ops.index(batch.first_use))


def _belongs_to(op: Op, ring: Ring) -> bool:
    if isinstance(op, ThreadCopy | FinishCopies):
        op = op.stage.op
    return isinstance(op, Acquire | Commit | WaitFull | Release | Advance) and op.ring is ring
