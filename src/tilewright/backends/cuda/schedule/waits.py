"""Waits for each asynchronous product as late as its dependences allow, and releases its stages only then.

Products finish in the order that they start. The pass keeps a queue of those in flight, and before each operation
waits for the youngest one that the operation depends on. A loop that only accumulates keeps its products in flight
into the next trip, whose queue then starts with them.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.backends.cuda.remarks import Cost, Refusal, Remarks
from tilewright.backends.cuda.schedule.in_flight import Overlap, find_overlap
from tilewright.backends.cuda.schedule.trips import guards_of, passed_on
from tilewright.dtypes import int32
from tilewright.ir.builder import Builder
from tilewright.ir.core import Op, Region, Value, types_of, users
from tilewright.ir.ops.control import AnyLoop, Exit, For, escapes
from tilewright.ir.ops.engines import WgmmaWait
from tilewright.ir.ops.faults import Faulted
from tilewright.ir.ops.memory import MemoryAccess
from tilewright.ir.ops.parts import CombineParts
from tilewright.ir.ops.scheduled import (
    NO_STAGE,
    AsyncDot,
    ConvertLayout,
    Product,
    ReadShared,
    Release,
    StageTile,
    SyncDot,
    WaitAgain,
    WaitFull,
    WriteShared,
)  # fmt: skip
from tilewright.ir.ops.tiles import Rearrangement
from tilewright.ir.ops.values import Pointwise
from tilewright.ir.resources import Ring
from tilewright.ir.scheduled import ScheduledProgram

_CROWDED_REGISTERS, _LARGE_READ = 192, 16  # for each thread: of a trip's results, and of a tile that it reads


@dataclass(eq=False)
class PendingMma:
    """A product in flight."""

    dot: AsyncDot
    result: Value | None  # None if a later product accumulates into its registers, and so stands for it
    releases: list[Release] = field(default_factory=list)  # put off until it has finished
    from_previous_trip: bool = False
    overlapped: bool = False  # whether work on an earlier product's result runs beside it

    def reads(self, stage: Value) -> bool:
        return not self.from_previous_trip and _reads(self.dot, stage)


def insert_waits(kernel: ScheduledProgram, remarks: Remarks) -> None:
    if any(dot.mma.engine == "wgmma" for dot in kernel.program.body.find(Product)):
        _Waits(kernel, remarks).visit(kernel.program.body)


def carried_operands(loop: For) -> dict[Op, Value]:
    """Map each operation that makes the next trip's left operand to the carried value that it replaces."""
    last = loop.body.ops[-1]
    if not isinstance(last, Exit) or last.target is not loop.label:
        return {}
    guards, run = guards_of(loop.body)
    lefts = {op.factors[0] for op in run.ops if isinstance(op, AsyncDot)}
    pairs = zip(loop.carried, passed_on(loop, guards), strict=True)
    return {_before_conversion(new).op: old for old, new in pairs if old in lefts}


def _before_conversion(tile: Value) -> Value:
    return tile.op.tile if isinstance(tile.op, ConvertLayout) else tile


def _reads(dot: Product, stage: Value) -> bool:
    return any(isinstance(factor.op, StageTile) and factor.op.stage is stage for factor in dot.factors)


def _reads_a_buffer(dot: Product) -> bool:
    return any(isinstance(factor.op, WriteShared) for factor in dot.factors)


class _Waits:
    def __init__(self, kernel: ScheduledProgram, remarks: Remarks) -> None:
        self.kernel, self.remarks, body = kernel, remarks, kernel.program.body
        self.builder = Builder(Region(), share=False)
        self.users = users(body)
        self.overwrites = {op: old for loop in body.find(For) for op, old in carried_operands(loop).items()}
        self.late_reads = {read: use for loop in body.find(For) for read, use in self._late_reads(loop).items()}
        self.finished: dict[Value, Value] = {}  # what a wait gave for each result
        self.queue: list[PendingMma] = []
        self.between_trips: dict[Region, list[PendingMma]] = {}  # in flight at its start, and once visited at its end

    def visit(self, region: Region) -> None:
        previous_trip = self.between_trips.get(region, [])
        outer, self.queue = self.queue, list(previous_trip)
        ops, region.ops = region.ops, []
        with self.builder.inside(region):
            for op in ops:
                self.builder.location = op.location
                if not (previous_trip and op is ops[-1]):
                    self._wait_for(self._last_dependence(op))
                op.set_operands([self.finished.get(operand, operand) for operand in op.operands])
                self._place(op)
        self.between_trips[region], self.queue = self.queue, outer

    def _place(self, op: Op) -> None:
        if isinstance(op, Release) and (readers := [each for each in self.queue if each.reads(op.stage)]):
            readers[-1].releases.append(op)
        elif isinstance(op, AnyLoop) and (overlap := self._overlap_of(op)):
            self._overlap_trips(overlap)
        else:
            for region in op.regions:
                self.visit(region)
            self.builder.region.ops.append(op)
        if isinstance(op, AsyncDot):
            for pending in self.queue:
                if pending.result is op.accumulator:
                    pending.result = None
            self.queue.append(PendingMma(op, op.result))
            # This bounds what is in flight, and frees the last trip's stages.
            self._wait_for(next((each for each in self.queue if each.from_previous_trip and each.dot is op), None))

    def _last_dependence(self, op: Op) -> PendingMma | None:
        found = [pending for pending in self.queue if self._depends(op, pending)]
        if isinstance(op, WaitFull):
            found += self._holding_next_stage(op.ring)
        return max(found, key=self.queue.index, default=None)

    def _depends(self, op: Op, pending: PendingMma) -> bool:
        """Whether `op` cannot start until the product has finished."""
        dot = pending.dot
        if isinstance(op, Exit) or (isinstance(op, SyncDot) and op.mma.promoted):  # the latter waits for all by itself
            return True
        # The count that a wait takes must be the same on every path.
        if op.regions and (escapes(op) or any(isinstance(inner, Product | WaitFull) for inner in op.walk())):
            return True
        if any(self.overwrites.get(op) is x for x in dot.factors):
            return True
        # To the allocator and to the barriers, an operand's buffer is free once the product has started.
        if _reads_a_buffer(dot) and any(map(self._may_use_buffer_or_barrier, op.walk())):
            return True
        if op in self.late_reads and pending.result in self.late_reads[op].operands:
            return True
        if self._continues(op, dot):
            return False
        return any(pending.result in inner.operands for inner in op.walk())

    def _late_reads(self, loop: For) -> dict[Op, Op]:
        """Map a crowded trip's reads of stages to their uses. ptxas can interleave the two if no wait lies between."""
        layouts = self.kernel.layouts
        count = {op: layouts[op.result].count for op in loop.body.ops if isinstance(op, AsyncDot | ReadShared)}
        if sum(n for op, n in count.items() if isinstance(op, AsyncDot)) < _CROWDED_REGISTERS:
            return {}
        return {op: self._first_use(op) for op, n in count.items() if isinstance(op, ReadShared) and n >= _LARGE_READ}

    def _first_use(self, op: Op) -> Op:
        """Where a tile first meets another, once it has been rearranged or converted."""
        user, *others = self.users.get(op.result, [op])
        is_alone = isinstance(user, Rearrangement | Pointwise) and sum(bool(x.shape) for x in user.operands) == 1
        return self._first_use(user) if is_alone and not others else user

    def _may_use_buffer_or_barrier(self, op: Op) -> bool:
        if isinstance(op, Product):
            return _reads_a_buffer(op)
        return isinstance(op, WriteShared | MemoryAccess | Faulted | CombineParts) or op in self.kernel.scratch

    def _continues(self, op: Op, dot: AsyncDot) -> bool:
        """Whether `op` only accumulates into the result of `dot`, which it may do with no wait between them."""
        is_alike = isinstance(op, AsyncDot) and op.accumulator is dot.result and op.mma == dot.mma
        return is_alike and self.users[dot.result] == [op]

    def _holding_next_stage(self, ring: Ring) -> list[PendingMma]:
        """The producer cannot fill a ring's next stage while products hold all of them."""
        holders = [pending for pending in self.queue for release in pending.releases if release.ring is ring]
        return holders[: max(len(holders) - self.kernel.allocation.stages[ring] + 1, 0)]

    def _wait_for(self, last: PendingMma | None) -> None:
        if last is None:
            return
        count = self.queue.index(last) + 1
        done, self.queue = self.queue[:count], self.queue[count:]
        results = [pending.result for pending in done if pending.result]
        if held := [release.stage for pending in done if pending.overlapped for release in pending.releases]:
            self.builder.insert(WaitAgain(held[0]))  # or ptxas would hoist the wait above the work that it overlaps
        for pending in self.queue:
            pending.overlapped |= bool(results)
        self._wait(results, len(self.queue))
        self.builder.region.ops += [release for pending in done for release in pending.releases]

    def _wait(self, results: list[Value], pending: int) -> None:
        wait = self.builder.insert(WgmmaWait(results, pending), types_of(results))
        for old, new in zip(results, wait.results, strict=True):
            self.finished[old], self.kernel.layouts[new] = new, self.kernel.layouts[old]

    def _overlap_of(self, loop: AnyLoop) -> Overlap | None:
        own = set(loop.body.find(Product)) - loop.body.looped()
        is_rotated = isinstance(loop, For) and carried_operands(loop)
        if is_rotated or not any(dot.mma.engine == "wgmma" for dot in own):
            return None
        found = find_overlap(loop, self.users)
        if not isinstance(found, Refusal):
            return found
        self.remarks.note(loop, f"each trip waits for its products: {found.reason}")
        cost = Cost.TENTHS if len(own) == 1 else Cost.PERCENTS  # several hide one another's waits
        self.remarks.limit(loop, cost, f"tensor cores idle between trips: {found.reason}")
        return None

    def _overlap_trips(self, overlap: Overlap) -> None:
        """The loop also carries the stages that its products still read, and the next trip's products release them."""
        builder, loop, run = self.builder, overlap.loop, overlap.run
        previous_trip = [PendingMma(op, None, from_previous_trip=True) for op in run.ops if isinstance(op, AsyncDot)]
        no_stage = builder.const(NO_STAGE)
        carried: dict[Release, Value] = {}  # each release that is put off, and its stage as the next trip sees it
        for release in run.ops:
            if isinstance(release, Release) and (readers := [x for x in previous_trip if _reads(x.dot, release.stage)]):
                carried[release] = Value(int32)
                readers[-1].releases.append(Release(carried[release], release.ring))

        self.between_trips[run] = previous_trip
        self.visit(loop.body)
        held = [release for pending in self.between_trips[run] for release in pending.releases]
        builder.region.ops.append(loop)
        builder.location = loop.location
        self._wait(overlap.totals, pending=0)  # at once, since ptxas cannot follow a product further
        for release, stage in carried.items():
            last_stage = _carry(overlap, stage, no_stage, release.stage if release in held else no_stage)
            builder.insert(Release(last_stage, release.ring))
        if all(self.kernel.allocation.stages[release.ring] > 1 for release in carried):
            self.remarks.note(loop, "pipeline: products stay in flight from one trip into the next")


def _carry(overlap: Overlap, carried: Value, initial: Value, passed: Value) -> Value:
    """Add a carried value, which only a trip that runs its products changes. Give what it is after the loop."""
    loop, last = overlap.loop, overlap.loop.body.ops[-1]
    assert isinstance(last, Exit)
    for _, branch, taken, skipped in reversed(overlap.guards):
        taken.values.append(passed)
        skipped.values.append(carried)
        passed = branch.add_result(carried.dtype)
    loop.initial.append(initial)
    loop.body.params.append(carried)
    last.values.append(passed)
    return loop.add_result(carried.dtype)
