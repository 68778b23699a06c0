"""Runs several trips of a loop as one, where each would wait for its reductions, as in an online softmax.

    for k in range(n):            for k in range(0, last, 2):
        trip(k)             ->        trip(k); trip(k + 1)
                                  for k in range(last, n):
                                      trip(k)

Those trips' reductions can then be merged, so that the threads meet once for them all.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dtypes import unsigned
from tilewright.ir.core import Op, Value
from tilewright.ir.ops.control import Control, Exit, For
from tilewright.ir.ops.memory import Load
from tilewright.ir.ops.tiles import Reduce
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter, downstream, has_effect, relabel
from tilewright.transforms.accumulation import carries_a_total

_MOST_TRIPS, _MOST_ELEMENTS = 4, 8192  # that one group of trips may run, and may load
_FEWEST_ELEMENTS = 512  # that a trip loads. Fewer may not be prefetched, which would change the order of additions.


def interleave_trips(program: Program, most_bytes: int) -> Program:
    """Trips that run together load at most `most_bytes`."""
    counts = {loop: count for loop in program.body.find(For) if (count := _trips_at_once(loop, most_bytes)) > 1}
    # More padded tiles would get more threads, which would change the order of additions.
    is_padded = any(result.size.bit_count() > 1 for op in program.body.walk() for result in op.results)
    if not counts or is_padded:
        return program
    interleaved = _Interleaver(counts).run(program)
    relabel(interleaved.body)
    return interleaved


def _trips_at_once(loop: For, most_bytes: int) -> int:
    """Return a power of two. It is 1 for a plain running total, whose reduction is better deferred past the loop."""
    *ops, end = loop.body.ops
    is_straight = isinstance(end, Exit) and end.target is loop.label and not loop.body.find(Control)
    if not is_straight or any(map(has_effect, ops)) or abs(loop.step) * _MOST_TRIPS > loop.index.dtype.limits[1]:
        return 1
    free = set(loop.body.find(Reduce)) - downstream(loop.body, loop.carried)
    loaded = sum(load.result.size for load in loop.body.find(Load))
    largest = max((result.size for op in ops for result in op.results), default=1)
    if not free or loaded < _FEWEST_ELEMENTS or carries_a_total(loop):
        return 1
    nbytes = sum(load.result.nbytes for load in loop.body.find(Load))
    count = min(_MOST_ELEMENTS // max(loaded, largest), most_bytes // nbytes, _MOST_TRIPS)
    return 1 << max(count.bit_length() - 1, 0)


class _Interleaver(Rewriter):
    def __init__(self, counts: dict[For, int]) -> None:
        super().__init__()
        self.counts = counts

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, For) or not (count := self.counts.get(op)):
            return super().rewrite(op, operands)
        start, stop, *initial = operands
        last = self._start_of_last(start, stop, op.step, count)
        carried = self.rebuild(op, [start, last, *initial], lambda: self._trips(op, count))
        together = self.builder.region.ops[-1]
        assert isinstance(together, For)
        together.step *= count
        return super().rewrite(op, [last, stop, *carried])

    def _start_of_last(self, start: Value, stop: Value, step: int, count: int) -> Value:
        """Return the index at which the last group of trips starts. That group is never empty, so this cannot wrap."""
        builder = self.builder
        low, high = (start, stop) if step > 0 else (stop, start)
        distance = builder.cast(builder.sub(high, low), unsigned(start.dtype.size))
        groups = builder.where(builder.lt(low, high), builder.floordiv(builder.sub(distance, 1), abs(step) * count), 0)
        return builder.add(start, builder.mul(builder.cast(groups, start.dtype), step * count))

    def _trips(self, loop: For, count: int) -> None:
        *ops, end = loop.body.ops
        first, carried = self.mapped[loop.index], [self.mapped[value] for value in loop.carried]
        for trip in range(count):
            self.mapped[loop.index] = self.builder.add(first, trip * loop.step)
            self.mapped.update(zip(loop.carried, carried, strict=True))
            self.inline(ops)
            carried = [self.mapped[value] for value in end.operands]
        self.builder.exit(loop.label, carried)
