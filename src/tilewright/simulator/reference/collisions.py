"""Looks for a race that really happens, by running one block of a thread kernel on invented data.

No tensor is read or written. Finding nothing proves nothing.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.diagnostics import Site
from tilewright.errors import DeviceError
from tilewright.ir.ops.groups import Collective, Sync, Vote
from tilewright.ir.ops.memory import Allocate, Atomic, Read, Write
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument, Root
from tilewright.ir.threads import BLOCK
from tilewright.safety.races.accesses import can_race
from tilewright.safety.races.causes import data_deciding
from tilewright.safety.races.report import Collision
from tilewright.simulator.control_flow import BasicBlock
from tilewright.simulator.errors import MachineError
from tilewright.simulator.interpreter import Mask
from tilewright.simulator.reference.blocks import Blocks
from tilewright.simulator.reference.core import CheckFailedError, Launch, Outline

Fill = tuple[int, int]  # tensors hold numbers in this range, both ends included
FILLS: tuple[Fill, ...] = ((0, 0), (1, 1), (3, 3), (0, 3), (2, 9), (40, 40), (0, 63), (100, 250), (-2, 2))
_MAX_STEPS = 800_000  # for all the runs, or for eight. A step is one element that a thread touches.
_STEPS_OF_AN_OPERATION = 4
_Touch = tuple[int, int, Read | Write | Atomic]  # a thread, a time and an operation


class _StopError(Exception):
    """Ends a run."""


def find_collision(program: Program, argument: Callable[[Argument], Any]) -> Collision | Site | None:
    """Run the grid's first block and its last, on several kinds of data if data matters.

    With no collision, give the check that ended a run, if one did and data cannot be the cause. A scalar for which
    `argument` gives None counts as data.
    """
    accesses = [op for op in program.body.walk() if isinstance(op, Collective | Read | Write | Atomic)]
    fills = FILLS if data_deciding(program, *accesses) else FILLS[:1]
    grid = [argument(Argument("grid", axis=axis)) for axis in range(program.rank)]
    runs = list(itertools.product(fills, sorted({0, math.prod(grid) - 1}) if all(grid) else ()))
    failed = None
    for fill, number in runs:
        launch = Launch(Outline(program), {}, functools.partial(_given_or, fill[1] % 128, argument), grid)
        block = _WatchedBlock(launch, number, fill, _MAX_STEPS // min(len(runs), 8))
        with np.errstate(all="ignore"), contextlib.suppress(_StopError, DeviceError, MachineError):
            try:
                for _ in block.run():
                    pass
            except CheckFailedError as error:
                failed = program.sites[error.failure.site]
        if block.collision:
            return block.collision
    return failed if len(fills) == 1 else None


def _given_or(default: int, argument: Callable[[Argument], Any], which: Argument) -> Any:
    return default if (given := argument(which)) is None else given


def invented(fill: Fill, coordinates: Sequence[Any]) -> Any:
    """Return the numbers that a tensor holds at these coordinates."""
    mixed = np.ones(1, np.uint64)
    for coordinate in coordinates:
        mixed = (mixed + np.asarray(coordinate).astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    low, high = fill
    return low + (mixed % np.uint64(high - low + 1)).astype(np.int64)


class _WatchedBlock(Blocks):
    """A tensor is here a flat array of the elements that have been touched, in that order."""

    def __init__(self, launch: Launch, number: int, fill: Fill, steps: int) -> None:
        super().__init__(launch, range(number, number + 1))
        self.collision: Collision | None = None
        self._fill, self._steps, self._time = fill, steps, 0
        self._places: dict[str, dict[tuple[int, ...], int]] = {}
        self._barriers: dict[int, Any] = {}  # for each size of group, when each thread last passed a barrier of it
        self._touches: dict[object, dict[tuple[int, ...], tuple[list[_Touch], dict[int, _Touch]]]] = {}

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _StopError

    def _leave(self, block: BasicBlock, active: Mask) -> None:
        self._spend(_STEPS_OF_AN_OPERATION * (1 + len(block.ops)))
        super()._leave(block, active)

    def on_sync(self, op: Sync, active: Mask) -> None:
        self._pass_barrier(op.size, active)

    def on_vote(self, op: Vote, active: Mask) -> np.ndarray:
        if op.size == BLOCK:
            self._pass_barrier(BLOCK, active)
        return super().on_vote(op, active)

    def on_allocate(self, op: Allocate, active: Mask) -> None:
        if op in self.outline.looped and op.root.array:
            self._touches.pop(op.root.array.area or op.root.array, None)
        super().on_allocate(op, active)

    def _pass_barrier(self, size: int, active: Mask) -> None:
        self._time += 1
        self._barriers.setdefault(size, np.zeros(len(active), np.int64))[active] = self._time
        if size == BLOCK:
            self._touches.clear()

    def _locate_run(
        self, op: Read | Write, chosen: Mask, count: int
    ) -> Iterator[tuple[np.ndarray, tuple[np.ndarray, ...]]]:
        for memory, (owners, *index) in super()._locate_run(op, chosen, count):
            if can_race(op.root):
                self._watch(op, np.flatnonzero(chosen), index)
            yield memory, (owners, *self._placed(op.root, index, len(owners)))

    def atomic(self, op: Atomic, active: Mask, value: np.ndarray) -> np.ndarray:
        chosen = active & self.values[op.mask]
        coordinates = [np.broadcast_to(array, chosen.shape) for array in self.arrays(op.coordinates)]
        if can_race(op.root):
            self._watch(op, np.flatnonzero(chosen), [array[chosen] for array in coordinates])
        placed = self._placed(op.root, coordinates, len(chosen))
        return self._update(op.root, op.operation, active, chosen, placed, value, self.values[op.expected])

    def _memory(self, root: Root) -> tuple[np.ndarray, np.ndarray]:
        if root.array is None and root.name not in self.tensors:
            self.tensors[root.name] = np.zeros(self._steps, f"u{root.dtype.size}")
        return super()._memory(root)

    def _placed(self, root: Root, index: list[np.ndarray], count: int) -> list[np.ndarray]:
        """Find elements in the flat array, and invent the contents of those that are new."""
        if root.array or root.table is not None:
            return index
        (memory,), _ = self._memory(root)
        self._spend(count)
        known = self._places.setdefault(root.name, {})
        before = len(known)
        places = np.array([known.setdefault(element, len(known)) for element in _elements(index, count)], np.int64)
        contents = np.broadcast_to(invented(self._fill, index), count).astype(root.dtype.numpy)
        memory[places[places >= before]] = contents.view(memory.dtype)[places >= before]
        return [places]

    def _watch(self, op: Read | Write | Atomic, threads: np.ndarray, index: list[np.ndarray]) -> None:
        """Keep each element's last write, and each thread's last read of it. Stop at the lowest pair that collides."""
        self._spend(len(threads))
        array, index = op.root.array, index[: op.root.visible_ndim]
        if array and array.area:  # its arrays all start at its first word
            index = [np.ravel_multi_index(index, array.sizes)]
        touches = self._touches.setdefault((array.area or array) if array else op.root.name, {})
        found = []
        for thread, element in zip(threads.tolist(), _elements(index, len(threads)), strict=True):
            write, reads = touches.setdefault(element, ([], {}))
            earlier = write if isinstance(op, Read) else [*write, *reads.values()]
            found += [(touch, thread, element) for touch in earlier if not self._is_ordered(touch, thread, op)]
            if isinstance(op, Read):
                reads[thread] = thread, self._time, op
            else:
                write[:] = [(thread, self._time, op)]
                reads.clear()
        if found:
            (first, _, other), second, element = min(found, key=lambda each: (each[0][0], each[1]))
            block = tuple(map(int, np.unravel_index(self.numbers[0], self.launch.grid)))
            self.collision = Collision(other, op, (first, second), element, block)
            raise _StopError

    def _is_ordered(self, earlier: _Touch, thread: int, op: Read | Write | Atomic) -> bool:
        """Groups nest, so any chain of barriers from one thread to another has a barrier that holds both."""
        other, time, other_op = earlier
        if other == thread or (isinstance(op, Atomic) and isinstance(other_op, Atomic)):
            return True
        return any(other // size == thread // size and last[thread] > time for size, last in self._barriers.items())


def _elements(index: list[np.ndarray], count: int) -> list[tuple[int, ...]]:
    return list(zip(*(array.tolist() for array in index), strict=True)) if index else [()] * count
