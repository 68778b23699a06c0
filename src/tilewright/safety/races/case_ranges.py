"""The ranges of a kernel's integers in some blocks of some launches, with those that its loops carry."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.ir.core import Value
from tilewright.ir.ops.control import AnyLoop, Exit, For, Loop
from tilewright.ir.ops.tiles import BlockIndex
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument
from tilewright.safety.bounds.intervals import Interval, within
from tilewright.safety.bounds.ranges import Ranges, any_launch

Given = Mapping[Argument, Interval | None]
Blocks = Sequence[Interval | None]  # the block's index along each axis
_End = tuple[Value, int]  # the low (0) or high (1) end of a carried value's range


def case_ranges(program: Program, given: Given, blocks: Blocks) -> Ranges:
    """Suppose that carried values stay within their initial ranges, and give up each end that some trip passes."""
    given_up: set[_End] = set()
    while (ranges := _CaseRanges(program, given, blocks, given_up)).passed:
        given_up |= ranges.passed
    return ranges


class _CaseRanges(Ranges):
    def __init__(self, program: Program, given: Given, blocks: Blocks, given_up: set[_End]) -> None:
        self.passed: set[_End] = set()
        self._blocks, self._given_up = blocks, given_up
        super().__init__(program, lambda which: given.get(which) or any_launch(which), program.checks)

    def _on_block_index(self, op: BlockIndex) -> None:
        super()._on_block_index(op)
        self.found[op.result] = self._blocks[op.axis] or self.found[op.result]

    def _on_loop(self, op: Loop) -> bool:
        supposed = self._suppose_carried(op)
        goes_on = super()._on_loop(op)
        self._check_carried(op, supposed)
        return goes_on

    def _on_for(self, op: For) -> None:
        supposed = self._suppose_carried(op)
        super()._on_for(op)
        self._check_carried(op, supposed)

    def _suppose_carried(self, op: AnyLoop) -> list[int]:
        """Give each carried integer a range, and return the slots whose ranges are only supposed."""
        supposed = []
        for slot, (carried, initial) in enumerate(zip(op.carried, op.initial, strict=True)):
            if isinstance(op, For) and (found := self._counter_range(op, slot)):
                self.found[carried] = found
            elif carried.dtype.is_integer:
                widest, first = carried.dtype.limits, self.of(initial)
                low, high = (widest[end] if (carried, end) in self._given_up else first[end] for end in (0, 1))
                self.found[carried] = low, high
                supposed.append(slot)
        return supposed

    def _check_carried(self, op: AnyLoop, supposed: list[int]) -> None:
        following = self._exit_ranges.get(op.label)
        if following is None:
            return
        for slot in supposed:
            carried = op.carried[slot]
            (low, high), (next_low, next_high) = self.found[carried], following[slot] or carried.dtype.limits
            self.passed |= {(carried, end) for end, passes in enumerate((next_low < low, next_high > high)) if passes}

    def _counter_range(self, op: For, slot: int) -> Interval | None:
        """The range of a value to which each trip adds something, if all the trips together cannot make it wrap."""
        carried = op.carried[slot]
        sums = {jump.values[slot].op for jump in op.body.find(Exit) if jump.target is op.label}
        if not carried.dtype.is_integer or len(sums) != 1:
            return None
        (total,) = sums
        if total.kind != "add" or list(total.operands).count(carried) != 1:
            return None
        (added,) = (operand for operand in total.operands if operand is not carried)
        step = self.of(added) if added.constant is None else (int(added.constant),) * 2  # it may be made in the loop
        first, end, (low, high) = self.of(op.start), self.of(op.stop), self.of(op.initial[slot])
        trips = max(end[1] - first[0] if op.step > 0 else first[1] - end[0], 0) // abs(op.step) + 1
        found = low + trips * min(step[0], 0), high + trips * max(step[1], 0)
        return found if within(found, carried.dtype.limits) else None
