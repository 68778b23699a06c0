"""Has each of a piece's blocks run one part of a loop that only accumulates, and one of them the rest of the kernel.

acc = first                       acc = first if part == 0 else 0
for k in range(n):          ->    for k in this part of range(n):
    acc += term(k)                    acc += term(k)
store(acc)                        acc, finishes = combine_parts(acc)
                                  if finishes: store(acc)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.dtypes import bool_, float32, uint32, unsigned
from tilewright.ir.core import Op, Value, types_of
from tilewright.ir.ops.control import Exit
from tilewright.ir.ops.parts import CombineParts, PartCount, PartIndex, identity
from tilewright.ir.ops.tiles import is_zeros
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter
from tilewright.transforms.accumulation import Accumulation


class Costs(NamedTuple):
    """In trips of the loop."""

    handover: float  # for a part to write its sums, and for the owner to learn of that
    reading: float  # for the owner to add one other part's sums
    stagger: float  # between one part's end and the next one's; 0 if the owner reads several at once

    @property
    def fewest_trips(self) -> float:
        """With fewer, two parts gain too little."""
        return 4 * (self.handover + self.reading)


def split_loop(program: Program, found: Accumulation, costs: Costs, *, adapts: bool) -> Program:
    """If it `adapts`, a piece uses only as many of its blocks as its own trips pay for."""
    return _Splitter(found, costs, adapts).run(program)


class _Splitter(Rewriter):
    def __init__(self, found: Accumulation, costs: Costs, adapts: bool) -> None:
        super().__init__()
        self.found, self.loop, self.costs, self.adapts = found, found.loop, costs, adapts

    def inline(self, ops: Sequence[Op]) -> None:
        if self.loop not in ops:
            return super().inline(ops)
        at = ops.index(self.loop)
        end = len(ops) - isinstance(ops[-1], Exit)
        super().inline(ops[:at])
        self.builder.branch(self._run_part(), lambda: self.inline(ops[at + 1 : end]))
        return super().inline(ops[end:])

    def _run_part(self) -> Value:
        """Give whether this block finishes the piece."""
        builder, loop, kinds = self.builder, self.loop, self.found.kinds
        builder.location = loop.location
        part, parts = builder.shared(PartIndex(), uint32), builder.shared(PartCount(), uint32)
        start, stop = self.mapped[loop.start], self.mapped[loop.stop]
        trips = self._trips(start, stop)
        if self.adapts:
            parts = builder.minimum(parts, self._parts_that_pay(trips))
        first, last = (self._first_trip(each, parts, trips) for each in (part, builder.add(part, 1)))

        def index_of(trip: Value) -> Value:
            return builder.add(start, builder.mul(builder.cast(trip, start.dtype), loop.step))

        # The index after the last trip may not fit its type.
        own_stop = builder.where(builder.eq(last, trips), stop, index_of(last))
        own_stop = builder.where(builder.eq(first, last), index_of(first), own_stop)
        initial = [self._initial(self.mapped[x], kind, part) for x, kind in zip(loop.initial, kinds, strict=True)]
        sums = list(self.rewrite(loop, [index_of(first), own_stop, *initial]))
        combine = CombineParts(parts, sums, kinds, tuple(each.shape for each in sums))
        *totals, finishes = builder.insert(combine, [*types_of(sums), (bool_, ())]).results
        self.mapped.update(zip(loop.results, totals, strict=True))
        return finishes

    def _trips(self, start: Value, stop: Value) -> Value:
        builder, step = self.builder, self.loop.step
        low, high = (start, stop) if step > 0 else (stop, start)
        distance = builder.cast(builder.sub(high, low), unsigned(start.dtype.size))
        return builder.where(
            builder.lt(low, high), builder.add(builder.floordiv(builder.sub(distance, 1), abs(step)), 1), 0
        )

    def _parts_that_pay(self, trips: Value) -> Value:
        """The time is `trips / parts + parts * reading`, which is least at a square root."""
        builder, count = self.builder, self.builder.cast(trips, float32)
        best = builder.cast(builder.apply("sqrt", builder.mul(count, 1 / self.costs.reading)), uint32)
        return builder.where(builder.lt(count, self.costs.fewest_trips), 1, best)

    def _first_trip(self, part: Value, parts: Value, trips: Value) -> Value:
        """Each part should arrive just as the owner wants it, so the owner and the later parts get more trips."""
        builder = self.builder
        part, parts = (builder.cast(each, trips.dtype) for each in (builder.minimum(part, parts), parts))

        def steps_before(number: Value) -> Value:
            """Part 1 has none, and each later part one more."""
            return builder.shr(builder.mul(builder.sub(number, 1), builder.sub(number, 2)), 1)

        spare = builder.shr(builder.floordiv(trips, parts), 1)
        lead = builder.minimum(spare, round(self.costs.handover))
        step = builder.minimum(builder.floordiv(builder.shl(spare, 1), parts), round(self.costs.stagger))
        shared = builder.sub(builder.sub(trips, lead), builder.mul(step, steps_before(parts)))
        each = builder.floordiv(shared, parts)
        longer = builder.minimum(part, builder.sub(shared, builder.mul(each, parts)))
        extra = builder.add(builder.add(lead, longer), builder.mul(step, steps_before(part)))
        return builder.where(builder.eq(part, 0), 0, builder.add(builder.mul(part, each), extra))

    def _initial(self, value: Value, kind: str, part: Value) -> Value:
        """What only the owner starts from, unless counting it twice changes nothing."""
        if kind not in ("add", "xor") or is_zeros(value) or value.constant == 0:
            return value
        return self.builder.where(self.builder.eq(part, 0), value, identity(kind, value.dtype))
