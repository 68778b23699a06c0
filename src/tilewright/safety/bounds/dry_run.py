"""Looks for a fault that a launch is sure to meet, so that it can be raised before anything is written.

It follows the grid's corner blocks, and their first and last threads, through the first and last trip of each loop, as
far as that needs no memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import bool_
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.evaluate import EVALUATORS, first_failure
from tilewright.ir.ops.control import Control, Exit, For, If, Loop, Scope, escapes
from tilewright.ir.ops.faults import Check, Fallible, Faulted, Require
from tilewright.ir.ops.groups import ThreadRank
from tilewright.ir.ops.tiles import Arange, BlockIndex, Stepped
from tilewright.ir.ops.values import Const, LaunchArgument
from tilewright.ir.program import Program
from tilewright.ir.rewrite import needed
from tilewright.ir.roots import Argument
from tilewright.safety.bounds import intervals
from tilewright.safety.bounds.intervals import FALSE, TRUE, Interval
from tilewright.safety.bounds.ranges import exact_range

_ANY_FLOAT = -math.inf, math.inf
_MAX_CORNERS = 16
_MAX_STEPS = 20_000
_ALSO_EVALUATED = (Check, Require, LaunchArgument, BlockIndex, ThreadRank, Faulted)


class _FoundError(Exception):
    """Stops the run at a fault. Its arguments are the site and the numbers to report."""


class _UnsettledError(Exception):
    """Stops a run on intervals where they cannot tell what the run on numbers does."""


class _Jump(NamedTuple):
    """Where control may go from a region or an operation. With no `targets`, it goes on to the next operation."""

    targets: set[Label]
    values: list[Any] | None = None  # what it passes, if it surely jumps to one place


def without_message(op: Op) -> list[Value]:
    """List an operation's operands, apart from those that an assert only shows."""
    return [op.condition, op.first, op.second] if isinstance(op, Require) else op.operands


class DryRun:
    def __init__(self, program: Program, sites: Collection[int]) -> None:
        self._program = program
        checks = {op for op in _checks_without_memory(program.body, set()) if op.site in sites} if sites else set()
        if any(root.has_spare_blocks for root in program.roots.values()):  # a corner block may not run
            checks = {op for op in checks if program.sites[op.site].kind == "shape"}
        self._relevant = needed(program.body, checks.__contains__)[0] if checks else set()
        # Other blocks are skipped only if the launch's splits or rows are wrong, which is a fault as well.
        self._relevant -= {op for op in program.body.find(If) if op.skips_block}

    def find(self, argument: Callable[[Argument], Any], grid: Sequence[int]) -> Exception | None:
        with np.errstate(all="ignore"):
            for block, thread in self._corners(grid):
                try:
                    _Block(self._relevant, argument, block, thread).run(self._program.body)
                except _FoundError as found:
                    site, numbers = found.args
                    return self._program.sites[site].error(numbers, block, thread)
        return None

    def is_clear(self, argument: Callable[[Argument], Any], grid: Sequence[int]) -> bool:
        """Whether intervals show that `find` would find nothing."""
        try:
            for block, thread in self._corners(grid):
                _IntervalBlock(self._relevant, argument, block, thread).run(self._program.body)
        except _UnsettledError:
            return False
        return True

    def _corners(self, grid: Sequence[int]) -> Iterator[tuple[tuple[int, ...], int | None]]:
        if self._relevant:
            blocks = itertools.islice(itertools.product(*map(_ends, grid)), _MAX_CORNERS)
            yield from itertools.product(blocks, _ends(self._program.block_size) if self._program.threads else [None])


def _ends(count: int) -> list[int]:
    return [0] if count == 1 else [0, count - 1]


def _checks_without_memory(region: Region, known: set[Value]) -> Iterator[Fallible]:
    """Yield the checks whose operands a dry run may know. `known` collects the values that it may."""
    for op in region.ops:
        if isinstance(op, Control):
            if known.issuperset(op.deciding):
                known.update(op.results)
                for inner in op.regions:
                    known.update(inner.params)
                    yield from _checks_without_memory(inner, known)
        elif (op.kind in EVALUATORS or isinstance(op, _ALSO_EVALUATED)) and known.issuperset(without_message(op)):
            known.update(op.results)
            if isinstance(op, Fallible):
                yield op


class _Block:
    """Runs one block, or one thread of it. A value is an array as in `ir.evaluate`, or None if it is not known."""

    def __init__(
        self, relevant: set[Op], argument: Callable[[Argument], Any], index: tuple[int, ...], thread: int | None
    ) -> None:
        self.relevant, self.argument, self.index, self.thread = relevant, argument, index, thread
        self.known: dict[Value, Any] = {}
        self.steps = _MAX_STEPS

    def run(self, region: Region) -> _Jump:
        """Run as far as control surely goes."""
        for op in region.ops:
            if op not in self.relevant:
                continue
            self.steps -= 1
            if isinstance(op, Exit):
                return _Jump({op.target}, self._arrays(op.values))
            self._bind(op.results, ())
            if isinstance(op, Control):
                jump = self._control(op)
                if jump.targets and jump.values is not None:
                    return jump
                if jump.targets:
                    later = region.ops[region.ops.index(op) + 1 :]
                    return _Jump(jump.targets.union(*map(escapes, later)))
                continue
            arrays = self._arrays(without_message(op))
            if all(array is not None for array in arrays):
                self._bind(op.results, [self._evaluate(op, arrays)])
        return _Jump(set())

    def _arrays(self, values: Sequence[Value]) -> list[Any]:
        return [self.known.get(value) for value in values]

    def _bind(self, values: Sequence[Value], arrays: Sequence[Any]) -> None:
        """The values beyond the last array become unknown."""
        self.known.update(zip(values, itertools.chain(arrays, itertools.repeat(None)), strict=False))

    def _number(self, value: Value) -> Any:
        return self.known[value].item()

    def _from_number(self, number: int) -> Any:
        return np.array([number])

    def _evaluate(self, op: Op, arrays: list[Any]) -> Any:
        if op.kind in EVALUATORS:
            return EVALUATORS[op.kind](op, *arrays)
        match op:
            case Check():
                self._stop_if_failing(op, arrays, [])
                return np.ones((1, *op.result.shape), bool)
            case Require():
                self._stop_if_failing(op, arrays, op.shown)
            case LaunchArgument():
                number = self.argument(op.which)
                return None if number is None else np.array([number], op.result.dtype.numpy)
            case BlockIndex():
                return np.array([self.index[op.axis]], np.int64)
            case ThreadRank():
                return np.array([self.thread], np.int32)
            case Faulted():
                return np.array([False])
        return None

    def _stop_if_failing(self, op: Check | Require, arrays: list[Any], shown: list[Value]) -> None:
        failure = first_failure(op, arrays)
        if failure is not None:
            _, numbers = failure
            shown_bits = [None if bits is None else bits.item() for bits in self._arrays(shown)]
            raise _FoundError(op.site, (*numbers, *shown_bits))

    def _control(self, op: Control) -> _Jump:
        if self.steps <= 0 or any(array is None for array in self._arrays(op.deciding)):
            return _Jump(escapes(op))
        match op:
            case If():
                return self._run_once(op, op.then if self._number(op.condition) else op.otherwise)
            case Scope():
                return self._run_once(op, op.body)
            case For():
                return self._run_first_and_last_trips(op)
            case Loop():
                self._bind(op.carried, self._arrays(op.initial))
                self.run(op.body)
        return _Jump(escapes(op))

    def _run_once(self, op: If | Scope, region: Region) -> _Jump:
        targets, values = self.run(region)
        if targets == {op.label} and values is not None:
            self._bind(op.results, values)
        return _Jump(targets - {op.label}, values)

    def _run_first_and_last_trips(self, op: For) -> _Jump:
        start = self._number(op.start)
        trips = -((start - self._number(op.stop)) // op.step)
        initial = self._arrays(op.initial)
        if trips <= 0:
            self._bind(op.results, initial)
            return _Jump(set())
        self._bind(op.body.params, [self._from_number(start), *initial])
        self.run(op.body)
        targets = escapes(op)
        if not targets and trips > 1:  # a loop that may be left early may never reach its last trip
            self._bind(op.body.params, [self._from_number(start + (trips - 1) * op.step)])
            self.run(op.body)
        return _Jump(targets)


class _IntervalBlock(_Block):
    """The same run, with an interval for each array. It knows a value exactly when `_Block` does."""

    def _number(self, value: Value) -> Any:
        low, high = self.known[value]
        if low != high:
            raise _UnsettledError
        return low

    def _from_number(self, number: int) -> Any:
        return number, number

    def _evaluate(self, op: Op, arrays: list[Any]) -> Any:
        match op:
            case Check():
                (low, high), (limit, _), active = arrays
                if active != FALSE and not (low >= 0 and high < limit):
                    raise _UnsettledError
                return TRUE
            case Require():
                if arrays[0] != TRUE:
                    raise _UnsettledError
                return None
            case LaunchArgument():
                if (number := self.argument(op.which)) is None:
                    return None
                return _ANY_FLOAT if op.result.dtype.is_float else self._from_number(number)
            case BlockIndex():
                return self._from_number(self.index[op.axis])
            case ThreadRank():
                return self.thread, self.thread
            case Faulted():
                return FALSE
        if op.kind not in EVALUATORS:
            return None
        return _ANY_FLOAT if op.result.dtype.is_float else self._interval(op, arrays) or op.result.dtype.limits

    def _interval(self, op: Op, arrays: list[Any]) -> Interval | None:
        match op:
            case Const():
                return self._from_number(int(op.constant))
            case Stepped():
                return arrays[0]
            case Arange() if op.result.size <= op.result.dtype.limits[1]:
                return 0, op.result.size - 1
        if op.kind == "not" and op.result.dtype is bool_:
            return intervals.opposite(arrays[0])
        if op.kind == "where":
            condition, if_true, if_false = arrays
            return (
                if_true if condition == TRUE else if_false if condition == FALSE else intervals.hull(if_true, if_false)
            )
        return exact_range(op, self.known.__getitem__) if op.kind in intervals.RULES else None
