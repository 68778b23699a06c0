"""Follows all the threads of a block through a kernel's branches and loops at once.

A loop with constant control is followed trip by trip. Any other is followed through two arbitrary trips, which stand
for every earlier and later pair, on values that cover all that it carries.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.dtypes import bool_
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.ops.control import AnyLoop, Control, Exit, For, If, Loop, Scope, escapes
from tilewright.ir.ops.faults import TRIPS_BETWEEN_POLLS, Faulted
from tilewright.ir.ops.groups import Collective, Sync, Vote
from tilewright.ir.ops.memory import Atomic, Write
from tilewright.ir.ops.values import Apply, Const
from tilewright.ir.program import Program
from tilewright.ir.rewrite import needed
from tilewright.ir.threads import BLOCK
from tilewright.safety.races import affine
from tilewright.safety.races.accesses import AccessLog, Barrier, can_race
from tilewright.safety.races.affine import NO_GAP, Affine, Gap, Order, Unknown
from tilewright.safety.races.budget import Budget
from tilewright.safety.races.causes import data_deciding
from tilewright.safety.races.reach import Edge, Reach, join
from tilewright.safety.races.values import PURE_KINDS, Values

QUICK_TRIPS = 64


@dataclass
class _Summary:
    """What holds in every trip of a loop."""

    level: int  # at which threads stay in the loop together
    gaps: list[Gap]  # how far each carried value may be from its initial one
    steps: dict[int, int | None]  # what each period adds to a carried integer, or None if that varies


class ControlWalk(abc.ABC):
    """Follows up to `trips` trips of a loop one by one. Up to `QUICK_TRIPS`, it does so only where a race may hide.

    `voters` maps the `faulted` of each loop that may not end by itself to the size of the groups that leave it.
    """

    def __init__(
        self, program: Program, values: Values, trips: int, voters: dict[Faulted, int], budget: Budget
    ) -> None:
        self._program = program
        self.log = AccessLog(values, budget)
        self.voters = voters
        self.generalised = False  # whether following more trips could prove more
        self._values, self._trips, self._budget = values, trips, budget
        self._jumps: list[tuple[Label, Edge]] = []  # the exits whose targets have not ended yet
        self._summaries: dict[AnyLoop, _Summary] = {}
        self._may_poll: list[bool] = []  # for each enclosing loop, whether this trip may look for a fault

    @abc.abstractmethod
    def _step(self, op: Op, reach: Reach) -> None:
        """Follow an operation that is neither control flow nor pure."""

    def _region(self, region: Region, reach: Reach) -> None:
        self._budget.spend(len(region.ops))
        for op in region.ops:
            self.log.time += 1
            if op.kind in PURE_KINDS:
                self._values.compute(op)
            elif isinstance(op, Exit):
                self._jumps.append((op.target, Edge(reach, self._values.of(op.values))))
            elif isinstance(op, Control):
                # The handler gives the threads that come out, with their results, or None if none does.
                after: Edge | None = getattr(self, "_on_" + op.kind)(op, reach)
                if after is None:
                    return
                reach = after.reach
                self._values.update(zip(op.results, after.values, strict=False))
            else:
                self._step(op, reach)

    def _collect(self, op: Control, mark: int, entry: Reach, extra: Sequence[Edge] = ()) -> Edge | None:
        """Join the `extra` edges with the jumps to `op` that were made since there were `mark` jumps."""
        jumps = self._jumps[mark:]
        escaping = [(target, edge) for target, edge in jumps if target is not op.label]
        self._jumps[mark:] = escaping
        edges = [*extra, *(edge for target, edge in jumps if target is op.label)]
        return join(edges, entry, [slot.dtype for slot in op.slots], escaped=bool(escaping))

    def _on_scope(self, op: Scope, reach: Reach) -> Edge | None:
        mark = len(self._jumps)
        self._region(op.body, reach)
        return self._collect(op, mark, reach)

    def _on_if(self, op: If, reach: Reach) -> Edge | None:
        mark = len(self._jumps)
        start = self.log.time
        taken = self._values.assuming(reach, op.condition, True)
        not_taken = self._values.assuming(reach, op.condition, False)
        synchronised = self._side(op.then, taken)
        from_then = self._passed(op, mark)
        synchronised = min(synchronised, self._side(op.otherwise, not_taken))
        if synchronised:  # a barrier on each side is as good as one outside
            self.log.barriers.append(Barrier(start, self.log.time, synchronised, reach))
        passed = self._passed(op, mark)
        after = self._collect(op, mark, reach)
        if after and (len(from_then), len(passed)) == (1, 2):
            for slot, merged, a, b in zip(op.slots, after.values, *passed, strict=True):
                if not slot.dtype.is_float:
                    affine.define_choice(merged, self._values[op.condition], a, b)
        return after

    def _passed(self, op: Control, mark: int) -> list[list[Affine]]:
        """List the values of each jump to `op` that was made since there were `mark` jumps."""
        return [edge.values for target, edge in self._jumps[mark:] if target is op.label]

    def _side(self, region: Region, reach: Reach) -> int:
        """Follow one side of an `if`. Return the size of the widest barrier that all its threads pass, or 0."""
        count = len(self.log.barriers)
        if reach.mask.any():
            self._region(region, reach)
        sizes = (
            barrier.size
            for barrier in self.log.barriers[count:]
            if barrier.reach.level_beyond(reach) == BLOCK and barrier.reach.guards == reach.guards
        )
        return max(sizes, default=0)

    def _trip(self, op: AnyLoop, reach: Reach, params: list[Affine], *, may_poll: bool = True) -> Edge | None:
        """Follow the body once, and return the threads that go round again."""
        mark = len(self._jumps)
        self._values.update(zip(op.body.params, params, strict=True))
        self._may_poll.append(may_poll)
        self._region(op.body, reach)
        self._may_poll.pop()
        return self._collect(op, mark, reach)

    def _on_loop(self, op: Loop, reach: Reach) -> None:
        state = Edge(reach, self._values.of(op.initial))
        for trip in range(self._trips):
            following = self._trip(op, state.reach, state.values, may_poll=(trip + 1) % TRIPS_BETWEEN_POLLS == 0)
            if following is None:
                return
            depends_on_data = following.reach.guards != state.reach.guards
            state = following
            # A thorough walk goes on for a while: there may be constant control besides a `break` on data.
            if depends_on_data and (self._trips <= QUICK_TRIPS or trip >= QUICK_TRIPS or self._is_for_later(op)):
                break
        self.generalised = True
        for poll in _own_polls(op):
            self.voters.setdefault(poll, BLOCK)
        self._any_trips(op, state, None, BLOCK)

    def _is_for_later(self, op: Loop) -> bool:
        """Whether to leave a nest of loops to the proof for a launch, which knows the integers that end it."""
        is_nest = any(isinstance(inner, For | Loop) for inner in op.body.walk())
        may_run_out = any(value in self._values and not self._values[value].terms for value in _ending_conditions(op))
        return is_nest and not may_run_out and not _is_ended_by_data(self._program, op)

    def _on_for(self, op: For, reach: Reach) -> Edge | None:
        mark = len(self._jumps)
        start, stop = self._values[op.start], self._values[op.stop]
        entry = Edge(reach, self._values.of(op.initial))
        span = affine.weighted((1, stop), (-1, start))
        if span is None or span.modulus:
            finished = self._any_trips(op, entry, start, affine.least_level([start, stop]))
        elif span.terms:
            finished = self._any_trips(op, entry, start, span.level)
        else:
            finished = self._counted_trips(op, entry, start, span)
        return self._collect(op, mark, reach, finished)

    def _counted_trips(self, op: For, entry: Edge, start: Affine, span: Affine) -> list[Edge]:
        """Follow a `for` whose trip count is known in each thread. Return the edges on which it runs out."""
        counts = np.where(entry.reach.mask, np.maximum(-(-span.numbers // op.step), 0), 0)
        followed = int(counts.max())
        if followed > self._trips or (self._trips <= QUICK_TRIPS and not _may_race(op)):
            followed = min(followed, 1) if _has_barrier(op) else 0
            self.generalised = True
        finished: list[Edge] = []
        state: Edge | None = entry
        trip = 0
        while state is not None:
            leaving = state.reach.among(counts <= trip)
            staying = state.reach.among(counts > trip)
            if leaving.mask.any():
                finished.append(Edge(leaving, state.values))
            if not staying.mask.any():
                break
            advanced = affine.weighted((1, start), (trip, affine.number(op.step)))
            index = affine.as_value(advanced, op.index.dtype, start.level)
            if trip == followed:
                return finished + self._any_trips(op, Edge(staying, state.values), index, span.level)
            state = self._trip(op, staying, [index, *state.values])
            trip += 1
        return finished

    def _any_trips(self, op: AnyLoop, entry: Edge, start: Affine | None, level: int) -> list[Edge]:
        """Widen the loop's summary to a fixed point. Return the edges on which a `for`, from `start`, runs out."""
        summary = self._summaries.setdefault(op, _Summary(level, [NO_GAP] * len(op.carried), {}))
        summary.level = min(summary.level, level)
        logs: list[list[Any]] = [self.log.accesses, self.log.barriers, self._jumps]
        lengths = [len(log) for log in logs]
        while True:
            before = _Summary(summary.level, list(summary.gaps), dict(summary.steps))
            finished = self._two_trips(op, entry, start, summary)
            if summary == before:
                return finished
            for log, length in zip(logs, lengths, strict=True):
                del log[length:]

    def _two_trips(self, op: AnyLoop, entry: Edge, start: Affine | None, summary: _Summary) -> list[Edge]:
        """Follow an arbitrary trip and a later one, and widen `summary` to cover what they carry."""
        dtypes = [slot.dtype for slot in op.carried]
        period = 2 if _has_barrier(op) else 1  # an even and an odd trip each time, so that buffers may alternate

        def arbitrary_trip(reach: Reach, *facts: Order) -> Edge:
            values = [affine.shifted(*row) for row in zip(entry.values, summary.gaps, dtypes, strict=True)]
            return Edge(reach.given(Unknown(summary.level, location=op.location, implies=facts)), values)

        reach = entry.reach
        finished = [arbitrary_trip(reach)]
        earlier = affine.number(-1)
        for _ in range(2 if _may_race(op) or escapes(op) else 1):
            periods = affine.unknown(BLOCK, (0, self._last_trip(op) // period))
            first = state = arbitrary_trip(reach, Order(earlier, periods, 1))
            for slot, step in summary.steps.items():
                if counted := _counted(entry.values[slot], step, periods, summary.gaps[slot]):
                    first.values[slot] = counted
            for phase in range(period):
                if isinstance(op, For) and start is not None:
                    goes_on = Unknown(summary.level, location=op.location)
                    finished.append(Edge(state.reach.given(goes_on, False), state.values))
                    index = affine.weighted((1, start), (phase, affine.number(op.step)), (period * op.step, periods))
                    if index is None:
                        index = affine.unknown(start.level)
                    goes_on.implies = _within(op, start, index, self._values[op.stop])
                    following = self._trip(op, state.reach.given(goes_on), [index, *state.values])
                else:
                    following = self._trip(op, state.reach, state.values)
                if following is None:
                    return finished
                state = following
            reach, earlier = state.reach, periods
            summary.level = min(summary.level, reach.level_beyond(entry.reach))
            for slot, row in enumerate(zip(entry.values, state.values, dtypes, strict=True)):
                summary.gaps[slot] = summary.gaps[slot].covering(affine.gap(*row))
                if dtypes[slot].is_integer:
                    step = affine.distance(first.values[slot], state.values[slot])
                    summary.steps[slot] = step if summary.steps.get(slot, step) == step else None
        return finished

    def _last_trip(self, op: AnyLoop) -> int:
        """Bound the number of a loop's last trip, counting from 0."""
        if not isinstance(op, For):
            return 2**64
        lowest, highest = self._values.range_of(op.index)
        lowest_start, highest_start = self._values.range_of(op.start)
        if op.step < 0:
            return max(highest_start - lowest, 0) // -op.step
        distance = highest - lowest_start
        limits = [op.stop]
        if isinstance(op.stop.op, Apply) and op.stop.op.kind == "minimum":
            limits += op.stop.op.inputs
        for limit in limits:
            span = affine.weighted((1, self._values[limit]), (-1, self._values[op.start]))
            if span is not None and not span.terms and span.numbers.min() >= 0:
                distance = min(distance, int(span.numbers.max()) - 1)
        return max(distance, 0) // op.step


def _counted(initial: Affine, step: int | None, periods: Affine, gap: Gap) -> Affine | None:
    return affine.weighted((1, initial), (step, periods), modulus=gap.modulus) if step else None


def _within(loop: For, start: Affine, index: Affine, stop: Affine) -> tuple[Order, Order]:
    if loop.step > 0:
        return Order(start, index, 0), Order(index, stop, 1)
    return Order(index, start, 0), Order(stop, index, 1)


@functools.lru_cache(maxsize=256)
def _may_race(loop: AnyLoop) -> bool:
    """Whether the loop has a group operation, or a write that other threads can see."""
    return any(
        isinstance(op, Collective) or (isinstance(op, (Write, Atomic)) and can_race(op.root)) for op in loop.walk()
    )


@functools.lru_cache(maxsize=256)
def _has_barrier(loop: AnyLoop) -> bool:
    return any(isinstance(op, (Sync, Vote)) for op in loop.walk())


@functools.lru_cache(maxsize=256)
def _ending_conditions(loop: Loop) -> list[Value]:
    targets = escapes(loop)
    _, values = needed(loop.body, lambda op: isinstance(op, Exit) and op.target in targets)
    return [value for value in values if value.dtype is bool_ and not isinstance(value.op, Const | Faulted)]


def _is_ended_by_data(program: Program, loop: Loop) -> bool:
    targets = escapes(loop)
    return data_deciding(program, *(op for op in loop.body.find(Exit) if op.target in targets)) is not None


def _own_polls(loop: Loop) -> set[Faulted]:
    """Find the loop's tests for a fault, leaving out those of the loops inside it."""
    return set(loop.body.find(Faulted)).difference(*(inner.walk() for inner in loop.body.find(Loop)))
