"""Proves a kernel free of races for one launch's integers, where that could not be done for all arguments.

It tries ever narrower *cases* that hold the launch, so that one proof serves as many launches as it can. Only the
absence of races is taken from these proofs. The code that runs is the same for every launch.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tilewright.errors import DivergenceError, compiling
from tilewright.ir.program import Program
from tilewright.ir.roots import Argument
from tilewright.safety.bounds.intervals import Interval
from tilewright.safety.races.budget import WorkLimitError
from tilewright.safety.races.case_ranges import Blocks, Given, case_ranges
from tilewright.safety.races.causes import deciding_arguments
from tilewright.safety.races.prove import attempt
from tilewright.safety.races.report import Doubt

Case = tuple[Interval | None, ...]  # the range of each deciding argument, or None for any
_MAGNITUDES = (2**20, 2**30)  # below which products of three and of two cannot wrap
_MAX_CASES = 1024
_MAX_SPLIT_AXES = 3


class Finding(NamedTuple):
    """The last case that was tried for a launch, and what is still in doubt there."""

    case: dict[Argument, Interval | None]
    doubt: Doubt | None


class LaunchProofs:
    def __init__(self, program: Program, doubt: Doubt) -> None:
        """`program` has been through `prove_threads`, which left this `doubt`."""
        self._program, self._doubt = program, doubt
        self._deciding = deciding_arguments(program)
        self.scalars = {which.name for which in self._deciding if which.kind == "scalar"}
        self._remembered = functools.lru_cache(_MAX_CASES)(self._prove)

    def find(self, argument: Callable[[Argument], Any], pinned: Callable[[Any], int]) -> Finding:
        """`argument` gives a launch's numbers, or None for any. It only compares them, unless it asks `pinned`."""
        for case, thorough in self._cases([argument(which) for which in self._deciding], pinned):
            with compiling(self._program.location):
                doubt = self._remembered(case, thorough)
            if doubt is None:
                break
        return Finding(dict(zip(self._deciding, case, strict=True)), doubt)

    def _cases(self, numbers: list[Any], pinned: Callable[[Any], int]) -> Iterator[tuple[Case, bool]]:
        """Yield each case, with whether it settles loops that are worth following trip by trip."""
        case = list(map(_of_its_magnitude, numbers))
        yield tuple(case), False
        for kinds in (("scalar",), ("shape", "grid")):
            chosen = [i for i, which in enumerate(self._deciding) if which.kind in kinds and numbers[i] is not None]
            for i in chosen:
                case[i] = (int(pinned(numbers[i])),) * 2
            if chosen:
                yield tuple(case), True

    def _prove(self, case: Case, thorough: bool) -> Doubt | None:
        given = dict(zip(self._deciding, case, strict=True))
        for blocks in self._kinds_of_block(given):
            ranges = case_ranges(self._program, given, blocks)
            try:
                doubt = attempt(self._program, ranges, thorough=thorough).doubt
            except WorkLimitError as too_long:
                doubt = self._doubt._replace(limit=too_long.message)
            except DivergenceError:  # there is none, as the proof for all arguments has shown
                doubt = self._doubt
            if doubt is not None:
                return doubt
        return None

    def _kinds_of_block(self, given: Given) -> Iterator[Blocks]:
        """Along each axis of a known grid, take the last block apart from the others, whose pieces are all whole."""
        choices: list[list[Interval | None]] = []
        for axis in range(self._program.rank):
            low, high = given[Argument("grid", axis=axis)] or (0, 0)
            is_split = low == high > 1 and axis < _MAX_SPLIT_AXES
            choices.append([(0, high - 2), (high - 1, high - 1)] if is_split else [None])
        return itertools.product(*choices)


def _of_its_magnitude(number: Any) -> Interval | None:
    if number is None or number < 0:
        return None
    if number < 1:
        return 0, 0
    return next(((1, limit - 1) for limit in _MAGNITUDES if number < limit), None)
