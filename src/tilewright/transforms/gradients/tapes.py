"""Chooses, for one launch, how many slots each tape and each log gets.

A tape has a slot for every trip if they all fit. If not, its slots are spaced out, and the backward pass replays the
trips between them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.ir.core import Shape
from tilewright.ir.ops.control import For
from tilewright.ir.ops.memory import MemoryAccess
from tilewright.ir.program import Program
from tilewright.ir.rewrite import needed
from tilewright.ir.roots import Argument
from tilewright.lazy import cached_property
from tilewright.safety.bounds.ranges import Ranges, exactly
from tilewright.transforms.gradients.scratch import Scratch

_FACTOR, _LEAST_BYTES = 4, 64 << 20  # tapes may take so many times the tensors' bytes, or else this much
_MOST_COUNTED = 2**31  # trips; more mean that a bound is not known


class TapeBudget:
    def __init__(
        self, forward: Program, grid: Shape, shapes: Mapping[str, Shape], argument: Callable[[Argument], Any]
    ) -> None:
        self._forward, self._blocks, self._argument = forward, max(math.prod(grid), 1), argument
        tensor_bytes = sum(math.prod(shape) * forward.roots[name].dtype.size for name, shape in shapes.items())
        self._budget = max(_FACTOR * tensor_bytes, _LEAST_BYTES)
        # Where only the data bound a loop, it most likely walks along some axis.
        self._longest = max([1, *(length for shape in shapes.values() for length in shape)])

    def holds_every_trip(self, scratch: Sequence[Scratch]) -> bool:
        return sum(self._bytes(each) for each in scratch if each.kind == "tape") <= self._budget

    def slots(self, scratch: Sequence[Scratch]) -> dict[Scratch, Shape]:
        """For each loop around each of these. The tapes share the budget, and each of the others has it whole."""
        tapes = [each for each in scratch if each.kind == "tape"]
        slot_bytes, tapes_fit = sum(map(self._slot_bytes, tapes)), self.holds_every_trip(tapes)

        def of_tape(loop: For) -> int:
            if tapes_fit:
                return self._most_trips(loop)
            likely = self._likely_trips(loop)
            # With fewer than the square root, replaying would take most of the time.
            return min(likely, max(self._budget // slot_bytes, math.isqrt(likely)))

        def counter(each: Scratch) -> Callable[[For], int]:
            if each.kind == "tape":
                return of_tape
            return self._most_trips if self._bytes(each) <= self._budget else self._likely_trips

        return {each: tuple(map(counter(each), each.loops)) for each in scratch}

    def lacks_slots(self, tape: Scratch, slots: Shape) -> bool:
        return tape.kind == "tape" and slots[0] < self._most_trips(tape.loops[0])

    def _likely_trips(self, loop: For) -> int:
        trips = self._most_trips(loop)
        return min(trips, self._longest) if trips > _MOST_COUNTED or self._follows_data(loop) else trips

    def _follows_data(self, loop: For) -> bool:
        deciding, _ = needed(self._forward.body, lambda op: op is loop)
        return any(isinstance(op, MemoryAccess) for op in deciding)

    def _bytes(self, scratch: Scratch) -> int:
        return self._slot_bytes(scratch) * math.prod(map(self._most_trips, scratch.loops))

    def _slot_bytes(self, scratch: Scratch) -> int:
        return self._blocks * math.prod(scratch.shape) * scratch.root.dtype.size

    def _most_trips(self, loop: For) -> int:
        low, high = self._ranges.found.get(loop.index, (0, 0))
        return (high - low) // abs(loop.step) + 1

    @cached_property
    def _ranges(self) -> Ranges:
        return Ranges(self._forward, exactly(self._argument), ())
