"""Moves a loop's last products into its next trip, where they run beside that trip's element-wise work.

    for j:                              s = first(0); p, a = between(s, acc)
        s = first(j)                    for j from 1:
        p, a = between(s, acc)    ->        s = first(j); acc = a + p @ load(j - 1)
        acc = a + p @ load(j)               p, a = between(s, acc)      # what needs `acc` comes last
                                        acc = a + p @ load(last)

If a branch may skip whole trips, the first trip is the first that runs, and the loop carries the number of the latest.
A product that starts from zero takes with it what adds it to its sum, which then comes last.
A product cannot simply stay in flight across the loop's back edge: ptxas then serialises every one of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.backends.cuda.remarks import Cost, Refusal, Remarks
from tilewright.backends.cuda.schedule.choices import Choices
from tilewright.backends.cuda.schedule.promotion import promotion_of, sum_of
from tilewright.backends.cuda.schedule.reordering import (
    fit_in_registers,
    independent_products,
    reads_an_output,
    trip_head,
)
from tilewright.backends.cuda.schedule.repeatable import can_repeat
from tilewright.backends.cuda.schedule.trips import Guard, guards_of, passed_on, skips_everything
from tilewright.dtypes import bool_, unsigned
from tilewright.ir.core import Label, Op, Region, Value, types_of, users
from tilewright.ir.ops.control import Exit, For, If, Scope, escapes
from tilewright.ir.ops.faults import Fallible
from tilewright.ir.ops.memory import Gather, Load
from tilewright.ir.ops.tiles import Broadcast, Dot
from tilewright.ir.ops.values import Cast
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter, downstream, has_effect, prune, relabel, upstream

_SPARE_REGISTERS = 48  # for addresses, counters and the element-wise work
_SPARE_BESIDE_PROMOTIONS = 24  # whose products' registers serve the element-wise work too
_SPARE_IN_THREE = 32  # with three warpgroups, which have few


class Rotation(NamedTuple):
    """A loop's body in parts. `fetch` loads the right operands of the `deferred` products."""

    deferred: list[Dot]
    promotions: list[Op]  # which add to their sums those of them that start from zero
    held: dict[Value, Value]  # for each sum that they finish, what it is until then
    pending: list[Value]  # all else that they need of their own trip: left operands, and scales
    fetch: list[Op]
    head: list[Op]
    rest: list[Op]
    late: list[Op]  # what needs the last trip's sums, or the registers of its products
    passed: list[Value]  # to the next trip
    guards: list[Guard]  # `head`, `rest` and `late` lie behind these


def rotate_loops(program: Program, choices: Choices, remarks: Remarks) -> Program:
    """Rotate each loop in which one product feeds another. If there is none, this gives `program` itself."""
    rotations: dict[Op, Rotation] = {}
    for loop in program.body.find(For):
        guards, run = guards_of(loop.body)
        dots = [op for op in run.ops if isinstance(op, Dot)]
        if all(choices.mma[dot].engine != "wgmma" for dot in dots):  # nothing could run beside anything
            continue
        if not any(set(dots) & upstream(run, [dot.left, dot.right]) for dot in dots):
            continue
        found = _why_not(program, loop, guards, dots, choices) or _analyse(loop, guards, run, choices)
        if isinstance(found, Refusal):
            remarks.note(loop, f"the loop is not rotated: {found.reason}")
            remarks.limit(loop, Cost.TENTHS, f"tensor cores wait for the element-wise work: {found.reason}")
        else:
            rotations[loop] = found
            remarks.note(loop, "the loop is rotated, so its last product runs beside the next trip's element-wise work")
    if not rotations:
        return program
    rotator = _Rotator(rotations)
    rotator.inline(program.body.ops)
    relabel(rotator.builder.region)
    prune(rotator.builder.region)
    return replace(program, body=rotator.builder.region)


def _why_not(program: Program, loop: For, guards: list[Guard], dots: list[Dot], choices: Choices) -> Refusal | None:
    *body, last = loop.body.ops
    if not all(choices.mma[dot].is_asynchronous for dot in loop.body.find(Dot)):
        return Refusal("its products do not all run asynchronously")
    if not isinstance(last, Exit) or escapes(loop) or any(map(escapes, body)):
        return Refusal("a trip may end early")
    if loop.body.find(Dot) != dots:
        return Refusal("some of its products are in a branch or an inner loop")
    deciding = [inner for guard in guards for op in guard.before for inner in op.walk()]
    acts = any(has_effect(op) and not isinstance(op, Fallible) for op in deciding) or reads_an_output(deciding)
    if acts or not skips_everything(loop, guards):
        return Refusal("a trip that skips its products has other work")
    inputs = {value for op in (*deciding, *(guard.branch for guard in guards)) for value in op.operands}
    if guards and not (inputs.isdisjoint(loop.carried) and can_repeat(program, [guards[-1].branch])):
        return Refusal("whether a trip runs depends on what the block computes")
    return None


def _analyse(loop: For, guards: list[Guard], run: Region, choices: Choices) -> Rotation | Refusal:
    deciding, last = [op for guard in guards for op in guard.before], Exit(passed_on(loop, guards), loop.label)
    trip, body = Region(loop.body.params), [*deciding, *run.ops[:-1]]
    trip.ops = [*body, last]
    dots, readers = trip.find(Dot), users(trip)
    chains = {dot: promotion_of(dot, readers) for dot in dots}
    sums = {dot: [dot, *chains[dot]][-1].result for dot in dots}
    deferred = [
        dot
        for dot in dots
        if readers[sums[dot]] == [last]
        and (not chains[dot] or sum_of(dot, chains[dot]) in loop.carried)
        and choices.prefetch.in_place(dot.right)
        and set(dots) & upstream(trip, [dot.left])
    ]
    if not deferred:
        return Refusal("no product is like attention's `acc + p @ v`, with `v` fetched ahead and the sum not used")

    fetch = upstream(trip, [dot.right for dot in deferred])
    tiles = {op for op in fetch if op.results and choices.prefetch.in_place(op.result)}
    unrepeatable = any(op.regions or (isinstance(op, Load | Gather) and op.root.writable) for op in fetch)
    if unrepeatable or fetch & downstream(trip, loop.carried):
        return Refusal("where its last product's operand lies depends on more than the trip's number")
    if any(user not in tiles and user not in deferred for op in tiles for user in readers[op.result]):
        return Refusal("its last product's operand has other uses")

    promotions, held, scales = _promotions(trip, {dot: chains[dot] for dot in deferred})
    finishing = {*deferred, *(op for dot in deferred for op in chains[dot])}
    late = downstream(trip, [loop.carried[last.values.index(sums[dot])] for dot in deferred]) - finishing
    firsts = independent_products(trip, dots)
    if not firsts or late & set(firsts) or any(has_effect(inner) for op in late for inner in op.walk()):
        return Refusal("a trip needs the last one's result too soon")
    live_bytes = sum(dot.real_bytes for dot in dots) + sum(_left_bytes(dot) for dot in deferred)
    live_bytes += sum(dot.real_bytes for dot in deferred if chains[dot])
    spare = _SPARE_IN_THREE if choices.idle_threads else _SPARE_REGISTERS
    if not fit_in_registers(live_bytes, choices, _SPARE_BESIDE_PROMOTIONS if promotions else spare):
        return Refusal("the tiles that are then alive together would not fit in registers")

    # A left operand is made last too, so that it can take the registers of the one that was in flight.
    late |= {dot.left.op for dot in deferred if readers[dot.left] == [dot] and isinstance(dot.left.op, Cast)}
    head = trip_head(trip, firsts, late | set(dots))
    if isinstance(head, Refusal):
        return head
    if reads_an_output(head | late):
        return Refusal("it reads an output")
    own = run.ops[:-1]
    moved = {*tiles, *finishing}
    for check in fetch:  # The next trip checks a gather's indices. If this one did too, it would have to read them.
        is_of_tile = isinstance(check, Fallible) and any(x.shape for x in check.results)
        if is_of_tile and (following := downstream(trip, check.results)) <= {*fetch, *finishing}:
            moved |= {check, *following}
    others = [op for op in own if op not in head and op not in moved]
    rest, ending = [op for op in others if op not in late], [op for op in others if op in late]
    pending = [*(dot.left for dot in deferred), *scales]
    fetching, leading = [op for op in body if op in fetch], [op for op in own if op in head]
    return Rotation(deferred, promotions, held, pending, fetching, leading, rest, ending, last.values, guards)


def _promotions(trip: Region, chains: dict[Dot, list[Op]]) -> tuple[list[Op], dict[Value, Value], list[Value]]:
    """The operations that follow these products, what each sum is before them, and the other values that they read."""
    ops = [op for chain in chains.values() for op in chain]
    held = {chain[-1].result: sum_of(dot, chain) for dot, chain in chains.items() if chain}
    held |= {dot.result: dot.accumulator for dot, chain in chains.items() if not chain}
    ops[:0] = dict.fromkeys(x.op for op in ops for x in op.operands if isinstance(x.op, Broadcast))  # cheaper to carry
    made = {*held.values(), *(op.result for op in (*chains, *ops))}
    own = {*trip.params, *(result for op in trip.ops for result in op.results)}
    return ops, held, list(dict.fromkeys(x for op in ops for x in op.operands if x in own - made))


def _left_bytes(dot: Dot) -> int:
    *rows, _, depth = dot.real_sizes
    return math.prod(rows) * depth * dot.left.dtype.size


class _Rotator(Rewriter):
    def __init__(self, rotations: dict[Op, Rotation]) -> None:
        super().__init__()
        self.rotations = rotations

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, For) or op not in self.rotations:
            return super().rewrite(op, operands)
        start, stop, *initial = operands
        if self.rotations[op].guards:
            runs, start = self._first_to_run(op, start, stop)
        else:
            runs = self.builder.lt(start, stop) if op.step > 0 else self.builder.lt(stop, start)
        return self.builder.branch(runs, lambda: self._all_trips(op, start, stop, initial), lambda: initial)

    def _first_to_run(self, loop: For, start: Value, stop: Value) -> Sequence[Value]:
        """Whether any trip runs its products, and the index of the first that does."""
        builder, guards, found, label = self.builder, self.rotations[loop].guards, Label(), Label()
        with builder.inside(Region()) as search:
            with builder.inside(Region([Value(*start.type)])) as body:
                (self.mapped[loop.index],) = body.params
                (runs,) = self._guarded(guards, lambda: [builder.true()], [builder.const(False, bool_)])
                sides = Region(), Region()
                sides[0].ops.append(Exit([runs, *body.params], found))
                sides[1].ops.append(Exit([], going_on := Label()))
                builder.insert(If(runs, *sides, going_on))
                builder.exit(label)
            builder.location = loop.location
            builder.insert(For(start, stop, [], body, label, loop.step))
            values = builder.exit(found, [builder.const(False, bool_), start]).values
        return builder.insert(Scope(search, found), types_of(values)).results

    def _guarded(self, guards: list[Guard], run: Callable[[], list[Value]], unchanged: list[Value]) -> list[Value]:
        if not guards:
            return run()
        guard, *inner = guards
        self.inline(guard.before)
        sides = [lambda: self._guarded(inner, run, unchanged), lambda: unchanged]
        return self.builder.branch(self.mapped[guard.branch.condition], *(sides[::-1] if guard.is_negated else sides))

    def _all_trips(self, loop: For, start: Value, stop: Value, initial: list[Value]) -> list[Value]:
        builder, rotation, label = self.builder, self.rotations[loop], Label()
        last = self._last_index(start, stop, loop.step)
        self.mapped.update(zip(loop.body.params, [start, *initial], strict=True))
        self.inline([*(op for guard in rotation.guards for op in guard.before), *rotation.head])
        self.inline([*rotation.rest, *rotation.late])
        state = [start, *self._state(rotation)]
        with builder.inside(Region([Value(*value.type) for value in (start, *state)])) as body:
            previous, latest, *carried = body.params
            latest = latest if rotation.guards else previous  # which spares the loop a counter
            index = builder.add(previous, loop.step)
            self.mapped.update(zip(loop.body.params, [index, *carried], strict=False))

            def trip() -> list[Value]:
                self.inline(rotation.head)
                started = self._start(loop, latest, carried)
                self.inline(rotation.rest)
                self.mapped.update(zip(loop.carried, self._finish(loop, started, carried), strict=True))
                self.inline(rotation.late)
                return [index, *self._state(rotation)]

            builder.exit(label, self._guarded(rotation.guards, trip, [latest, *carried]))
        builder.location = loop.location
        latest, *results = builder.insert(For(start, last, state, body, label, loop.step), types_of(state)).results
        return self._finish(loop, self._start(loop, latest if rotation.guards else last, results), results)

    def _last_index(self, start: Value, stop: Value, step: int) -> Value:
        builder = self.builder
        low, high = (start, stop) if step > 0 else (stop, start)
        distance = builder.cast(builder.sub(builder.sub(high, low), 1), unsigned(start.dtype.size))
        later_trips = builder.cast(builder.floordiv(distance, abs(step)), start.dtype)
        return builder.add(start, builder.mul(later_trips, step))

    def _state(self, rotation: Rotation) -> list[Value]:
        """What a trip passes on, with its sums unfinished, and then what is needed to finish them."""
        passed = [rotation.held.get(value, value) for value in rotation.passed]
        return [self.mapped[value] for value in (*passed, *rotation.pending)]

    def _start(self, loop: For, index: Value, state: Sequence[Value]) -> dict[Value, Value]:
        """Emit the deferred products of the trip at `index`, and give that trip's values."""
        builder, rotation, kept = self.builder, self.rotations[loop], self.mapped
        self.mapped = kept | {loop.index: index}
        self.inline(rotation.fetch)
        unfinished = zip(rotation.passed, state, strict=False)
        self.mapped |= {rotation.held[total]: value for total, value in unfinished if total in rotation.held}
        self.mapped.update(zip(rotation.pending, state[len(rotation.passed) :], strict=True))
        for dot in rotation.deferred:
            builder.location = dot.location
            if dot.result in rotation.held:
                accumulator = self.mapped[dot.accumulator]
            else:
                accumulator = builder.broadcast(builder.const(0, dot.result.dtype), dot.result.shape)
            product = dot.with_operands([self.mapped[dot.left], self.mapped[dot.right], accumulator])
            self.mapped[dot.result] = builder.result(product, *dot.result.type)
        started, self.mapped = self.mapped, kept
        return started

    def _finish(self, loop: For, started: dict[Value, Value], state: Sequence[Value]) -> list[Value]:
        """The values that the original loop carries out of the trip whose products have `started`."""
        rotation, kept = self.rotations[loop], self.mapped
        self.mapped = started
        self.inline(rotation.promotions)
        self.mapped = kept
        pairs = zip(rotation.passed, state, strict=False)
        return [started[total] if total in rotation.held else value for total, value in pairs]
