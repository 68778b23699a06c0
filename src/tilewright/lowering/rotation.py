"""Moves a loop's last products into its next trip, where they run beside that trip's element-wise work.

    for j:                              s = first(0); p, a = between(s, acc)
        s = first(j)                    for j from 1:
        p, a = between(s, acc)    ->        s = first(j); acc = a + p @ load(j - 1)
        acc = a + p @ load(j)               p, a = between(s, acc)      # what needs `acc` comes last
                                        acc = a + p @ load(last)

A product cannot simply stay in flight across the loop's back edge: ptxas then serialises every one of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.dtypes import unsigned
from tilewright.ir.core import Label, Op, Region, Value, types_of, users
from tilewright.ir.program import Program, root_of
from tilewright.ir.rewrite import Rewriter, has_effect, prune, relabel
from tilewright.lowering.plan import Plan
from tilewright.lowering.streams import tile_bytes

_SPARE_REGISTERS = 48  # for addresses, counters and the element-wise work


class Rotation(NamedTuple):
    """A loop's body in parts. `fetch` loads the right operands of the `deferred` products."""

    deferred: list[Op]
    fetch: list[Op]
    head: list[Op]
    rest: list[Op]


def rotate(plan: Plan) -> tuple[Program, list[tuple[Op, str]]]:
    """The program, and a note for each loop in which one product feeds another."""
    rotations: dict[Op, Rotation] = {}
    notes = []
    for loop in (op for op in plan.ops if op.kind == "for"):
        dots = [op for op in loop.regions[0].ops if op.kind == "dot"]
        if any(set(dots) & _upstream(loop, dot.args[:2]) for dot in dots):
            found = _analyse(plan, loop, dots)
            rotations |= {loop: found} if isinstance(found, Rotation) else {}
            done = "the loop is rotated, so its last product runs beside the next trip's element-wise work"
            notes.append((loop, done if loop in rotations else f"the loop is not rotated: {found}"))
    if not rotations:
        return plan.program, notes
    rotator = _Rotator(rotations)
    rotator.inline(plan.program.body.ops)
    relabel(rotator.builder.region)
    prune(rotator.builder.region)
    return replace(plan.program, body=rotator.builder.region), notes


def _inputs(op: Op) -> set[Value]:
    return {arg for inner in op.walk() for arg in inner.args}


def _upstream(loop: Op, values: Iterable[Value]) -> set[Op]:
    """The operations of the body that these values are computed from."""
    wanted, found = set(values), set()
    for op in reversed(loop.regions[0].ops):
        if not wanted.isdisjoint(op.results):
            found.add(op)
            wanted |= _inputs(op)
    return found


def _downstream(loop: Op, values: Iterable[Value]) -> set[Op]:
    tainted, found = set(values), set()
    for op in loop.regions[0].ops[:-1]:
        if not tainted.isdisjoint(_inputs(op)):
            found.add(op)
            tainted.update(op.results)
    return found


def _analyse(plan: Plan, loop: Op, dots: list[Op]) -> Rotation | str:
    *body, last = loop.regions[0].ops
    readers = users(loop.regions[0])
    if any(plan.engines[op] != "wgmma" or op in plan.promoted for op in loop.walk() if op.kind == "dot"):
        return "its products do not all run asynchronously"
    if last.kind != "exit" or loop.escapes() or any(op.escapes() for op in body):
        return "a trip may end early"
    if any(inner.kind == "dot" for op in body if op.regions for inner in op.walk()):
        return "it has a product in a branch or an inner loop"
    deferred = [
        dot
        for dot in dots
        if readers[dot.result] == [last]
        and plan.streams.is_streamed(dot.args[1])
        and set(dots) & _upstream(loop, dot.args[:1])
    ]
    if not deferred:
        return "no product takes a computed left operand and a loaded right one, and only accumulates"
    fetch = _upstream(loop, [dot.args[1] for dot in deferred])
    tiles = {op for op in fetch if op.result.shape}
    if fetch & _downstream(loop, loop.carried) or any(
        op.regions or (op.kind == "gather" and root_of(op).writable) for op in fetch
    ):
        return "where its last product's operand lies depends on more than the trip's number"
    if any(user not in tiles and user not in deferred for op in tiles for user in readers[op.result]):
        return "its last product's operand has other uses"
    late = _downstream(loop, [loop.carried[last.args.index(dot.result)] for dot in deferred]) - set(deferred)
    firsts = [dot for dot in dots if dot not in deferred and not set(dots) & _upstream(loop, dot.args)]
    if not firsts or late & set(firsts) or any(has_effect(inner) for op in late for inner in op.walk()):
        return "a trip needs the last one's result too soon"
    held = sum(tile_bytes(dot.result) for dot in dots) + sum(tile_bytes(dot.args[0]) for dot in deferred)
    if held // 4 // plan.threads > plan.registers - _SPARE_REGISTERS:
        return "the tiles that are then alive together would not fit in registers"
    # A left operand is made last too, so that it can take the registers of the one that was in flight.
    late |= {dot.args[0].op for dot in deferred if readers[dot.args[0]] == [dot] and dot.args[0].op.kind == "cast"}
    head = _upstream(loop, [dot.result for dot in firsts])
    if any(
        op.kind in ("load", "gather", "atomic") and root_of(op).writable
        for each in (*head, *late)
        for op in each.walk()
    ):
        return "it reads an output"
    rest = [op for op in body if op not in head and op not in tiles and op not in deferred]
    rest.sort(key=late.__contains__)
    return Rotation(deferred, [op for op in body if op in fetch], [op for op in body if op in head], rest)


class _Rotator(Rewriter):
    def __init__(self, rotations: dict[Op, Rotation]) -> None:
        super().__init__()
        self.rotations = rotations

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op not in self.rotations:
            return super().rewrite(op, args)
        start, stop, *initial = args
        runs = self.builder.lt(start, stop) if op.attrs["step"] > 0 else self.builder.lt(stop, start)
        return self.builder.branch(runs, lambda: self._all_trips(op, start, stop, initial), lambda: initial)

    def _all_trips(self, loop: Op, start: Value, stop: Value, initial: list[Value]) -> list[Value]:
        builder, rotation, step, label = self.builder, self.rotations[loop], loop.attrs["step"], Label()
        ends = (start, stop) if step > 0 else (stop, start)
        distance = builder.cast(builder.sub(builder.sub(ends[1], ends[0]), 1), unsigned(start.dtype.size))
        last = builder.add(start, builder.mul(builder.cast(builder.floordiv(distance, abs(step)), start.dtype), step))
        self.mapped.update(zip(loop.regions[0].params, [start, *initial], strict=True))
        self.inline(rotation.head + rotation.rest)
        state = self._state(loop)
        with builder.inside(Region([Value(*kind) for kind in types_of([start, *state])])) as body:
            previous, *carried = body.params
            self.mapped.update(zip(loop.regions[0].params, [builder.add(previous, step), *carried], strict=False))
            self.inline(rotation.head)
            self.mapped.update(zip(loop.carried, self._finish(loop, previous, carried), strict=True))
            self.inline(rotation.rest)
            builder.exit(label, self._state(loop))
        builder.location = loop.location
        rotated = builder.emit("for", [start, last, *state], types_of(state), [body], label=label, step=step)
        return self._finish(loop, last, rotated.results)

    def _state(self, loop: Op) -> list[Value]:
        """What a trip passes on: addends in place of the deferred results, and then the left operands."""
        deferred, passed = self.rotations[loop].deferred, loop.regions[0].ops[-1].args
        values = [value.op.args[2] if value.op in deferred else value for value in passed]
        return [self.mapped[value] for value in (*values, *(dot.args[0] for dot in deferred))]

    def _finish(self, loop: Op, index: Value, state: Sequence[Value]) -> list[Value]:
        """The values that the original loop carries out of the trip at `index`."""
        rotation, passed, kept = self.rotations[loop], loop.regions[0].ops[-1].args, self.mapped
        self.mapped = kept | {loop.regions[0].params[0]: index}
        self.inline(rotation.fetch)
        results = list(state[: len(passed)])
        for dot, left in zip(rotation.deferred, state[len(passed) :], strict=True):
            slot, self.builder.location = passed.index(dot.result), dot.location
            operands = [left, self.mapped[dot.args[1]], state[slot]]
            results[slot] = self.builder.value("dot", operands, dot.result.dtype, dot.result.shape)
        self.mapped = kept
        return results
