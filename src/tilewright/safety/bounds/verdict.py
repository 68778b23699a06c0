"""Sorts a kernel's checks into those that are proved, those that a launch settles, and those left to the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.dtypes import int32, int64
from tilewright.ir.ops.faults import Fallible
from tilewright.ir.ops.values import LaunchArgument
from tilewright.ir.program import Program
from tilewright.ir.rewrite import needed
from tilewright.ir.roots import Argument
from tilewright.safety.bounds.dry_run import DryRun, without_message
from tilewright.safety.bounds.intervals import Interval, within
from tilewright.safety.bounds.ranges import Ranges, any_launch, exactly
from tilewright.safety.bounds.specialise import index_values, specialise

_SMALL = 1024  # the largest size or integer of a launch that counts as small


class Verdict(NamedTuple):
    """What one launch's arguments allow."""

    device_checks: frozenset[int]
    narrow: bool  # whether the indices fit in 32 bits


def _small_launch(which: Argument) -> Interval | None:
    if which.kind == "words":
        return None
    return (0 if which.kind == "scalar" else 1), _SMALL


class Bounds:
    """A kernel's checks: what is proved of them once, and what each launch's arguments add."""

    def __init__(self, program: Program, passing: frozenset[int] = frozenset()) -> None:
        """`passing` has the checks that another proof has settled."""
        self.program = program
        self.sites = program.checks
        self.unproved = frozenset(Ranges(program, any_launch, self.sites - passing).doubtful)
        # The values worth narrowing are those that fit on small tensors. Each launch then asks if they all still do.
        small = Ranges(program, _small_launch, ()).found
        self.narrowable = {v for v, found in small.items() if v.dtype is int64 and within(found, int32.limits)}
        self.narrowable &= index_values(program.body, self.narrowable)
        self._dry_runs: dict[frozenset[int], DryRun] = {}

    def deciding_scalars(self) -> set[str]:
        """Name the scalar parameters on which a verdict depends."""
        _, values = needed(
            self.program.body, lambda op: isinstance(op, Fallible) and op.site in self.unproved, without_message
        )
        integers = (value for value in values | self.narrowable if not value.dtype.is_float)
        arguments = (value.op.which for value in integers if isinstance(value.op, LaunchArgument))
        return {which.name for which in arguments if which.kind == "scalar"}

    def judge(self, argument: Callable[[Argument], Any]) -> Verdict:
        """`argument` gives a launch's numbers, and None for a scalar that does not decide anything."""
        ranges = Ranges(self.program, exactly(argument), self.unproved)
        found = [ranges.found.get(value, int64.limits) for value in self.narrowable & ranges.reached]
        return Verdict(frozenset(ranges.doubtful), all(within(each, int32.limits) for each in found))

    def certain_fault(self, verdict: Verdict, argument: Callable[[Argument], Any], grid: Sequence[int]) -> Any:
        """Return the exception of a fault that this launch is sure to meet, or None."""
        return self._dry_run(verdict).find(argument, grid)

    def rules_out_certain_fault(
        self, verdict: Verdict, argument: Callable[[Argument], Any], grid: Sequence[int]
    ) -> bool:
        """Whether `certain_fault` would surely find none. Unlike that, it needs only integer arithmetic."""
        return self._dry_run(verdict).is_clear(argument, grid)

    def _dry_run(self, verdict: Verdict) -> DryRun:
        sites = verdict.device_checks
        if sites not in self._dry_runs:
            self._dry_runs[sites] = DryRun(self.program, sites)
        return self._dry_runs[sites]

    def specialise(self, verdict: Verdict) -> Program:
        """Copy the program with only the verdict's checks, and with 32-bit indices if it allows them."""
        return specialise(self.program, verdict.device_checks, self.narrowable if verdict.narrow else set())
