"""The log of accesses and barriers that the walk keeps, and that the search for races reads."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from tilewright.ir.ops.memory import Atomic, Read, Write
from tilewright.ir.roots import Array, Root
from tilewright.safety.bounds.intervals import Interval
from tilewright.safety.races import affine
from tilewright.safety.races.affine import Affine
from tilewright.safety.races.budget import Budget
from tilewright.safety.races.reach import Reach
from tilewright.safety.races.values import Values


class Access(NamedTuple):
    """One element that each thread in `reach` reads or writes. Two `atomic` accesses never race."""

    op: Read | Write | Atomic
    memory: object  # equal for the accesses that may alias
    time: int
    reach: Reach
    coordinates: list[Affine]
    ranges: list[Interval]  # of each coordinate, over all threads
    writes: bool
    atomic: bool


class Barrier(NamedTuple):
    """Groups of `size` that get here wait for each other, somewhere between two times."""

    start: int
    end: int
    size: int
    reach: Reach


def can_race(root: Root) -> bool:
    return root.writable and root.space != "local" and not root.scope and not root.unchecked


class AccessLog:
    """`time` counts the operations that the walk has followed."""

    def __init__(self, values: Values, budget: Budget) -> None:
        self.time = 0
        self.accesses: list[Access] = []
        self.barriers: list[Barrier] = []
        self._values, self._budget = values, budget
        self._allocations: dict[Array | None, int] = defaultdict(int)

    def allocate(self, root: Root) -> None:
        """From now on the array is other memory, which no earlier access can alias."""
        self._allocations[root.array] += 1

    def barrier(self, size: int, reach: Reach) -> None:
        self.barriers.append(Barrier(self.time, self.time, size, reach))

    def access(self, op: Read | Write | Atomic, reach: Reach, count: int) -> None:
        """Log each element of a run of `count` numbers."""
        root = op.root
        if not can_race(root):
            return
        reach = self._values.assuming(reach, op.mask, True)
        if reach.mask.any():
            is_one_element = isinstance(op, Atomic) or op.axis == root.visible_ndim  # the words of one element
            for position in range(1 if is_one_element else count):
                self.accesses.append(self._element(op, reach, position))
        self._budget.spend(count)

    def _element(self, op: Read | Write | Atomic, reach: Reach, position: int) -> Access:
        coordinates = op.coordinates[: op.root.visible_ndim]
        index = [value if value.is_small else affine.unknown(1) for value in self._values.of(coordinates)]
        ranges = [self._values.range_of(coordinate) for coordinate in coordinates]
        if position > 0 and not isinstance(op, Atomic) and op.axis is not None:
            distance = position * op.step
            moved = affine.weighted((1, index[op.axis]), (1, affine.number(distance)))
            index[op.axis] = affine.unknown(1) if moved is None else moved
            low, high = ranges[op.axis]
            ranges[op.axis] = low + distance, high + distance
        writes = not isinstance(op, Read)
        return Access(op, self._memory(op.root), self.time, reach, index, ranges, writes, isinstance(op, Atomic))

    def _memory(self, root: Root) -> object:
        if root.array is None:
            return root.name
        return root.array.area or root.array, self._allocations[root.array]
