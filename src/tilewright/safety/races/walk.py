"""Follows all the threads of a block through a kernel at once, refusing group operations that they may reach apart.

A loop with constant control is followed trip by trip. Any other is followed through two arbitrary trips, which stand
for every earlier and later pair, on values that cover all that it carries.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import DivergenceError
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.evaluate import EVALUATORS
from tilewright.ir.operations import GROUP_OPERATIONS
from tilewright.ir.program import Program
from tilewright.ir.threads import BLOCK
from tilewright.safety.bounds.intervals import Interval
from tilewright.safety.bounds.ranges import Ranges
from tilewright.safety.races import affine
from tilewright.safety.races.affine import Affine, Unknown
from tilewright.safety.races.reach import Barrier, Budget, Edge, Reach, Touch, join

QUICK_TRIPS = 64


@dataclass
class _Summary:
    """For a loop: the level at which threads stay in it, and for each carried value its `affine.gap` from the first."""

    level: int
    gaps: list[tuple[int, int, int]]


class Walk:
    """Loops of up to `trips` trips are followed one by one; with few, only those with a write or a group operation.

    `voters` has the `faulted` of each loop that may not end by itself, with the group that decides to leave it.
    """

    def __init__(self, program: Program, ranges: Ranges, trips: int, voters: dict[Op, int], budget: Budget) -> None:
        self.threads, self.voters = program.block_size, voters
        self.touches: list[tuple[object, Touch]] = []  # each with the memory that it is in
        self.barriers: list[Barrier] = []
        self.present: dict[Op, int] = {}  # the widest group that always arrives together
        self.doubtful: set[int] = set()
        self.generalised = False  # whether following more trips could prove more
        self._program, self._ranges, self._trips, self._budget = program, ranges, trips, budget
        self._values: dict[Value, Affine] = {}
        self._computed: dict[tuple[Any, ...], Affine] = {}
        self._jumps: list[tuple[Label, Edge]] = []
        self._summaries: dict[Op, _Summary] = {}
        self._allocations: dict[object, int] = defaultdict(int)
        self._first_trips: list[bool] = []  # for each loop that is open
        self._time = 0

    def run(self) -> None:
        with np.errstate(all="ignore"):
            self._region(self._program.body, Reach(np.ones(self.threads, bool)))

    def _region(self, region: Region, reach: Reach) -> None:
        self._budget.spend(len(region.ops))
        for op in region.ops:
            self._time += 1
            args = [self._values[arg] for arg in op.args]
            if op.kind == "exit":
                self._jumps.append((op.attrs["target"], Edge(reach, args)))
            elif op.regions:
                after = getattr(self, "_on_" + op.kind)(op, reach, args)
                if after is None:
                    return
                reach = after.reach
                self._values.update(zip(op.results, after.values, strict=False))
            elif op.kind in EVALUATORS or op.kind in ("argument", "block_index", "thread_rank"):
                key = (op, *args)
                self._values[op.result] = self._computed.get(key) or self._computed.setdefault(
                    key, self._pure(op, args)
                )
            else:
                if op.kind in GROUP_OPERATIONS:
                    self._require_together(op, reach)
                method = getattr(self, "_on_" + op.kind, None)
                outcome = (method and method(op, reach, args)) or 1
                for result in op.results:
                    self._values[result] = outcome if isinstance(outcome, Affine) else self._unknown(result, outcome)

    def _range(self, value: Value) -> Interval:
        return self._ranges.found.get(value) or value.dtype.limits

    def _unknown(self, value: Value, level: int) -> Affine:
        return affine.unknown(level, None if value.dtype.is_float else self._range(value), value.op.location)

    def _pure(self, op: Op, args: list[Affine]) -> Affine:
        if op.kind == "thread_rank":
            return Affine(np.arange(self.threads, dtype=np.int32))
        if op.kind not in EVALUATORS:
            return self._unknown(op.result, BLOCK)
        bounds = None if op.result.dtype.is_float else self._range(op.result)
        return affine.evaluate(op, args, bounds, exact=op.result in self._ranges.exact)

    def _assuming(self, reach: Reach, condition: Value, outcome: bool) -> Reach:
        value, kind, args = self._values[condition], condition.op.kind, condition.op.args
        reach = reach.among(value.may_be(outcome))
        if not (reach.mask & value.may_be(not outcome)).any():
            return reach
        self._budget.spend(1)
        if kind == "not":
            return self._assuming(reach, args[0], not outcome)
        if kind == ("and" if outcome else "or"):
            return self._assuming(self._assuming(reach, args[0], outcome), args[1], outcome)
        (guard,) = value.terms
        guard.location = guard.location or condition.op.location
        return reach.given(guard, outcome)

    # Control. Each method gives the threads and the values that come out.

    def _collect(
        self, op: Op, mark: int, entry: Reach, slots: Sequence[Value], extra: Sequence[Edge] = ()
    ) -> Edge | None:
        label, jumps = op.attrs["label"], self._jumps[mark:]
        self._jumps[mark:] = [jump for jump in jumps if jump[0] is not label]
        edges = [*extra, *(edge for target, edge in jumps if target is label)]
        return join(edges, entry, [slot.dtype for slot in slots], escaped=len(self._jumps) > mark)

    def _on_scope(self, op: Op, reach: Reach, args: list[Affine]) -> Edge | None:
        mark = len(self._jumps)
        self._region(op.regions[0], reach)
        return self._collect(op, mark, reach, op.results)

    def _on_if(self, op: Op, reach: Reach, args: list[Affine]) -> Edge | None:
        mark, start, surely_synced = len(self._jumps), self._time, []
        for side, region in zip([self._assuming(reach, op.args[0], x) for x in (True, False)], op.regions, strict=True):
            count = len(self.barriers)
            if side.mask.any():
                self._region(region, side)
            whole = (
                b.size
                for b in self.barriers[count:]
                if b.reach.level_beyond(side) == BLOCK and b.reach.guards == side.guards
            )
            surely_synced.append(max(whole, default=0))
        if min(surely_synced):
            self.barriers.append(Barrier(start, self._time, min(surely_synced), reach))
        return self._collect(op, mark, reach, op.results)

    def _trip(self, op: Op, reach: Reach, params: list[Affine], *, first: bool = False) -> Edge | None:
        mark = len(self._jumps)
        self._values.update(zip(op.regions[0].params, params, strict=True))
        self._first_trips.append(first)
        self._region(op.regions[0], reach)
        self._first_trips.pop()
        return self._collect(op, mark, reach, op.carried)

    def _on_loop(self, op: Op, reach: Reach, args: list[Affine]) -> None:
        state: Edge | None = Edge(reach, args)
        for trip in range(self._trips):
            before, state = state, state and self._trip(op, *state, first=not trip)
            if before is None or state is None:
                return
            # It may still have constant control, besides a `break` that depends on data.
            if state.reach.guards != before.reach.guards and (self._trips <= QUICK_TRIPS or trip >= QUICK_TRIPS):
                break
        assert state is not None
        self.generalised = True
        for poll in _own_polls(op):
            self.voters.setdefault(poll, BLOCK)
        self._any_trips(op, state, None)

    def _on_for(self, op: Op, reach: Reach, args: list[Affine]) -> Edge | None:
        mark, (start, stop, *carried), step = len(self._jumps), args, op.attrs["step"]
        dtype, span = op.args[0].dtype, affine.weighted((1, stop), (-1, start))
        state: Edge | None = Edge(reach, carried)
        finished: list[Edge] = []
        if span is not None and not span.terms and not span.modulus:
            counts = np.maximum(-(-span.numbers // step), 0) * reach.mask
            followed = int(counts.max())
            if followed > self._trips or (self._trips <= QUICK_TRIPS and not _matters(op)):
                followed, self.generalised = min(followed, _has_barrier(op)), True
            for trip in range(followed + 1):
                assert state is not None
                leaving, staying = state.reach.among(counts <= trip), state.reach.among(counts > trip)
                finished += [Edge(leaving, state.values)] * bool(leaving.mask.any())
                state = Edge(staying, state.values) if staying.mask.any() else None
                index = affine.settled(affine.weighted((1, start), (trip, affine.number(step))), dtype, start.level)
                state = state and self._trip(op, staying, [index, *state.values]) if trip < followed else state
                if state is None:
                    break
            start = index
        if state is not None:
            finished += self._any_trips(
                op, state, start, span.level if span and not span.modulus else affine.least_level(args[:2])
            )
        return self._collect(op, mark, reach, op.carried, finished)

    def _any_trips(self, op: Op, entry: Edge, start: Affine | None, level: int = BLOCK) -> list[Edge]:
        """Widen the loop's summary until its trips keep to it. Gives the edges on which a `for` runs out."""
        summary = self._summaries.setdefault(op, _Summary(level, [(0, BLOCK, 0)] * len(op.carried)))
        summary.level = min(summary.level, level)
        logs: list[list[Any]] = [self.touches, self.barriers, self._jumps]
        lengths = list(map(len, logs))
        while True:
            before = _Summary(summary.level, list(summary.gaps))
            finished = self._two_trips(op, entry, start, summary)
            if summary == before:
                return finished
            for log, length in zip(logs, lengths, strict=True):
                del log[length:]

    def _two_trips(self, op: Op, entry: Edge, start: Affine | None, summary: _Summary) -> list[Edge]:
        """With a barrier, an even and an odd trip are followed each time, so that buffers may alternate."""
        dtypes, period = [slot.dtype for slot in op.carried], 1 + _has_barrier(op)

        def anywhere(reach: Reach) -> Edge:
            rows = zip(entry.values, summary.gaps, dtypes, strict=True)
            values = [
                affine.shifted(first, stride, level, dtype, modulus) for first, (stride, level, modulus), dtype in rows
            ]
            return Edge(reach.given(Unknown(summary.level, location=op.location)), values)

        finished, reach = [anywhere(entry.reach)], entry.reach
        for _ in range(2 if _matters(op) or op.escapes() else 1):
            state, laps = anywhere(reach), affine.unknown(BLOCK, (0, self._most_trips(op) // period))
            for phase in range(period):
                params = state.values
                if start is not None:
                    runs, step = Unknown(summary.level, location=op.location), op.attrs["step"]
                    finished.append(Edge(state.reach.given(runs, False), state.values))
                    index = affine.weighted((1, start), (phase, affine.number(step)), (period * step, laps))
                    state, params = (
                        Edge(state.reach.given(runs), params),
                        [index or affine.unknown(start.level), *params],
                    )
                following = self._trip(op, state.reach, params)
                if following is None:
                    return finished
                state = following
            reach = state.reach
            summary.level = min(summary.level, reach.level_beyond(entry.reach))
            for slot, row in enumerate(zip(entry.values, state.values, dtypes, strict=True)):
                (stride, level, modulus), known = affine.gap(*row), summary.gaps[slot]
                summary.gaps[slot] = math.gcd(stride, known[0]), min(level, known[1]), math.gcd(modulus, known[2])
        return finished

    def _most_trips(self, op: Op) -> int:
        """A bound on the number of a trip."""
        if op.kind != "for":
            return 1 << 64
        (start, stop), step = op.args[:2], op.attrs["step"]
        low, high = self._range(op.regions[0].params[0])
        widths = [high - self._range(start)[0] if step > 0 else self._range(start)[1] - low]
        for end in [stop, *(stop.op.args if stop.op.kind == "minimum" else ())] if step > 0 else ():
            span = affine.weighted((1, self._values[end]), (-1, self._values[start]))
            widths += [int(span.numbers.max()) - 1] if span and not span.terms and span.numbers.min() >= 0 else []
        return max(min(widths), 0) // abs(step)

    def _on_faulted(self, op: Op, reach: Reach, args: list[Affine]) -> Affine | int:
        if op not in self.voters or self._first_trips[-1]:
            return Affine(np.zeros(1, bool))
        self.voters[op] = min(self.voters[op], reach.level)
        return self.voters[op]

    # Other operations. Each method gives its results' level, if that is above 1.

    def _needed(self, size: int) -> int:
        """The level that is enough for groups of this size. A small block is one group of its warp."""
        return min(size, 1 << (self.threads - 1).bit_length())

    def _require_together(self, op: Op, reach: Reach) -> None:
        size, name, level = op.attrs["size"], op.attrs["name"], reach.level
        self.present[op] = min(self.present.get(op, BLOCK), level)
        whole = self.threads // size * size
        if size < BLOCK and not op.attrs["ragged"] and reach.mask[whole:].any():
            left = self.threads - whole
            message = f"{name} needs {size} threads, but in a block of {self.threads} the last group has {left}"
            raise DivergenceError(message, f"Use a multiple of {size} threads, or keep the others out.", op.location)
        if level < self._needed(size):
            raise _divergence(op, name, reach, self._needed(size))

    def _on_sync(self, op: Op, reach: Reach, args: list[Affine]) -> None:
        self.barriers.append(Barrier(self._time, self._time, op.attrs["size"], reach))

    def _on_vote(self, op: Op, reach: Reach, args: list[Affine]) -> int:
        if op.attrs["size"] == BLOCK:
            self._on_sync(op, reach, args)
        return op.attrs["size"]

    def _on_shuffle(self, op: Op, reach: Reach, args: list[Affine]) -> int:
        size, (value, source) = op.attrs["size"], args
        is_broadcast = op.attrs["mode"] == "index" and source.level >= size
        return size if is_broadcast or (value.level >= size and not op.attrs["ragged"]) else 1

    def _on_agree(self, op: Op, reach: Reach, args: list[Affine]) -> None:
        if args[0].level < self._needed(op.attrs["size"]):
            advice = "Compute it from parameters and the group's index, or pass it through the group's broadcast."
            raise DivergenceError(f"{op.attrs['name']} may differ between the members of a group", advice, op.location)

    def _on_allocate(self, op: Op, reach: Reach, args: list[Affine]) -> None:
        root = op.attrs["root"]
        self._allocations[root.array] += 1
        if root.space == "shared" and self._first_trips and reach.level < self._needed(BLOCK):
            raise _divergence(op, "`tw.shared`, which the block clears on each trip", reach, self._needed(BLOCK))

    def _on_check(self, op: Op, reach: Reach, args: list[Affine]) -> Affine | int:
        index, limit, _ = args
        if index.terms or limit.terms:
            self.doubtful.add(op.attrs["site"])
            return affine.least_level(args[:2])
        inside = (index.numbers >= 0) & (index.numbers < limit.numbers)
        if (reach.mask & ~inside & args[2].may_be(True)).any():
            self.doubtful.add(op.attrs["site"])
        # A check that is dropped gives True, which is the same wherever it is active.
        return Affine(inside) if args[2].constant == 1 or not (reach.mask & ~inside).any() else affine.level_of(inside)

    def _on_require(self, op: Op, reach: Reach, args: list[Affine]) -> None:
        if (reach.mask & args[0].may_be(False)).any():
            self.doubtful.add(op.attrs["site"])

    def _on_read(self, op: Op, reach: Reach, args: list[Affine]) -> int:
        root = op.attrs["root"]
        self._touch(op, reach, op.args[1:], len(op.results))
        return 1 if root.space == "local" or root.scope else affine.least_level(args)

    def _on_write(self, op: Op, reach: Reach, args: list[Affine]) -> None:
        ndim = op.attrs["root"].ndim
        self._touch(op, reach, op.args[1 : 1 + ndim], len(op.args) - 1 - ndim)

    def _on_atomic(self, op: Op, reach: Reach, args: list[Affine]) -> None:
        self._touch(op, reach, op.args[3:], 1)

    def _touch(self, op: Op, reach: Reach, places: Sequence[Value], count: int) -> None:
        root = op.attrs["root"]
        if not _can_race(op):
            return
        reach, axis = self._assuming(reach, op.args[0], True), op.attrs.get("axis")
        memory = (root.array.area or root.array, self._allocations[root.array]) if root.array else root.name
        places = places[: root.visible_ndim]
        for i in range(count if reach.mask.any() and axis != root.visible_ndim else int(reach.mask.any())):
            index, spans = [self._values[place] for place in places], [self._range(place) for place in places]
            index = [value if value.is_small else affine.unknown(1) for value in index]
            if i and axis is not None:
                distance = i * op.attrs["step"]
                index[axis] = affine.weighted((1, index[axis]), (1, affine.number(distance))) or affine.unknown(1)
                spans[axis] = spans[axis][0] + distance, spans[axis][1] + distance
            self.touches.append(
                (memory, Touch(op, self._time, reach, index, spans, op.kind != "read", op.kind == "atomic"))
            )
        self._budget.spend(count)


def _can_race(op: Op) -> bool:
    root = op.attrs["root"]
    return bool(root.writable and root.space != "local" and not root.scope and not root.unchecked)


@functools.lru_cache(maxsize=256)
def _matters(loop: Op) -> bool:
    return any(op.kind in GROUP_OPERATIONS or (op.kind in ("write", "atomic") and _can_race(op)) for op in loop.walk())


@functools.lru_cache(maxsize=256)
def _has_barrier(loop: Op) -> bool:
    return any(op.kind in ("sync", "vote") for op in loop.walk())


def _own_polls(loop: Op) -> set[Op]:
    polls = {op for op in loop.walk() if op.kind == "faulted"}
    return polls.difference(*(inner.walk() for inner in loop.regions[0].walk() if inner.kind == "loop"))


def _divergence(op: Op, name: str, reach: Reach, level: int) -> DivergenceError:
    ranks = np.arange(len(reach.mask))
    odd = np.flatnonzero(reach.mask != reach.mask[ranks & -level])
    if len(odd):
        inside, outside = sorted((int(odd[0]), int(odd[0]) & -level), key=lambda rank: not reach.mask[rank])
        cause = f"thread {inside} may, and thread {outside} does not"
    else:
        places = [guard.location for guard, _ in reach.guards if guard.level < level and guard.location]
        place = min(places, key=lambda place: place.line, default=None)
        cause = f"they may part at line {place.line}, `{place.text.strip()}`" if place else "they may part before it"
    advice = "Move it out of the branch or loop, or make the condition the same for all, as the group's `any` does."
    return DivergenceError(f"only some members of the group may reach {name}: {cause}", advice, op.location)
