"""Takes a loop's trips in pairs if each works on its own product, so that the second product runs beside that work.

    for k:                          for k, in steps of two:
        s = a(k) @ b(k)       ->        s, t = a(k) @ b(k), a(k + 1) @ b(k + 1)
        acc += s * scale(k)             acc += s * scale(k)
                                        acc += t * scale(k + 1)

An odd last trip is paired with itself, and the second result is dropped. This is for a block of one warpgroup: with
more, one's product already runs beside another's work, and pairs are slower.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.backends.cuda.remarks import Remarks
from tilewright.backends.cuda.schedule.choices import Choices
from tilewright.backends.cuda.schedule.reordering import fit_in_registers, reads_an_output
from tilewright.backends.cuda.schedule.transport import SMALL_TILE
from tilewright.dtypes import unsigned
from tilewright.ir.core import Effect, Op, Region, Value, types_of
from tilewright.ir.ops.control import For
from tilewright.ir.ops.faults import Check
from tilewright.ir.ops.tiles import Dot, is_zeros
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter, downstream, has_effect, upstream
from tilewright.ir.threads import WARPGROUP


class _Trip(NamedTuple):
    head: list[Op]  # the product, with its operands and any small tiles, which all follow from the trip's number
    work: list[Op]  # arithmetic only
    passed: list[Value]


def pair_trips(program: Program, choices: Choices, remarks: Remarks) -> Program:
    """If no loop gains, this gives `program` itself."""
    if choices.threads > WARPGROUP:
        return program
    trips = {loop: trip for loop in program.body.find(For) if (trip := _analyse(loop, choices))}
    for loop in trips:
        remarks.note(loop, "trips run in pairs, so the second's product runs beside the work on the first's")
    return _Pairer(trips).run(program) if trips else program


def _analyse(loop: For, choices: Choices) -> _Trip | None:
    *body, last = loop.body.ops
    dots = loop.body.find(Dot)
    has_pairs = loop.trips not in (0, 1) and 2 * abs(loop.step) <= loop.index.dtype.limits[1]
    if not loop.is_straight or len(dots) != 1 or not has_pairs:
        return None
    (dot,) = dots
    in_place = choices.prefetch.in_place(dot.left) and choices.prefetch.in_place(dot.right)
    if not (in_place and is_zeros(dot.accumulator) and choices.mma[dot].is_asynchronous):
        return None
    if not fit_in_registers(sum(tile.nbytes for tile in loop.carried) + 2 * dot.result.nbytes, choices):
        return None

    dependent = downstream(loop.body, [dot.result, *loop.carried])
    small = (x for op in body if op not in dependent for x in op.results if x.size <= SMALL_TILE)
    head = upstream(loop.body, [dot.result, *small])
    work = [op for op in body if op not in head]
    acts = any(has_effect(op) and not isinstance(op, Check) for op in head) or reads_an_output(head)
    if acts or head & dependent or any(op.effects is not Effect.NONE for op in work):
        return None
    return _Trip([op for op in body if op in head], work, list(last.operands))


class _Pairer(Rewriter):
    def __init__(self, trips: dict[For, _Trip]) -> None:
        super().__init__()
        self.trips = trips

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, For) or op not in self.trips:
            return super().rewrite(op, operands)
        builder, trip, outer = self.builder, self.trips[op], self.mapped
        start, stop, *initial = operands

        def begin(index: Value) -> dict[Value, Value]:
            self.mapped = outer | {op.index: index}
            self.inline(trip.head)
            return self.mapped

        def finish(begun: dict[Value, Value], carried: Sequence[Value]) -> list[Value]:
            self.mapped = begun | dict(zip(op.carried, carried, strict=True))
            self.inline(trip.work)
            return [self.mapped[value] for value in trip.passed]

        with builder.inside(Region([Value(*param.type) for param in op.body.params])) as body:
            index, *carried = body.params
            has_next = self._has_next(op, index, stop)
            first, second = begin(index), begin(builder.where(has_next, builder.add(index, op.step), index))
            between = finish(first, carried)
            builder.exit(op.label, builder.branch(has_next, lambda: finish(second, between), lambda: between))
        self.mapped, builder.location = outer, op.location
        return builder.insert(For(start, stop, initial, body, op.label, 2 * op.step), types_of(initial)).results

    def _has_next(self, loop: For, index: Value, stop: Value) -> Value:
        builder = self.builder
        if loop.trips is not None and loop.trips % 2 == 0:
            return builder.true()
        distance = builder.sub(stop, index) if loop.step > 0 else builder.sub(index, stop)
        return builder.lt(abs(loop.step), builder.cast(distance, unsigned(index.dtype.size)))
