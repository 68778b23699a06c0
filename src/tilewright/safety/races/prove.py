"""The proofs about a block's threads: groups reach their operations together, and no two accesses race."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.dtypes import bool_
from tilewright.errors import DivergenceError, RaceError
from tilewright.ir.core import Op, Value, types_of
from tilewright.ir.ops.faults import Faulted
from tilewright.ir.ops.groups import Agree, Collective
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter
from tilewright.safety.bounds.ranges import Ranges, any_launch
from tilewright.safety.races.budget import Budget, WorkLimitError
from tilewright.safety.races.conflicts import refuse_races
from tilewright.safety.races.control import QUICK_TRIPS
from tilewright.safety.races.walk import Walk

MAX_FOLLOWED_TRIPS = 4096


class Proof(NamedTuple):
    """`program` says which groups arrive together, and has lost the tests for faults that its loops do not need."""

    program: Program
    passing: frozenset[int]  # the checks that were seen to pass in every thread and trip


def prove_threads(program: Program) -> Proof:
    """Most kernels need only their short loops followed, so that is tried first."""
    ranges = Ranges(program, any_launch, program.checks)
    try:
        walk = _attempt(program, ranges, QUICK_TRIPS)
    except WorkLimitError as too_long:
        try:
            walk = _attempt(program, ranges, 1)
        except (RaceError, DivergenceError):
            raise too_long from None
    return Proof(_Annotator(walk).run(program), program.checks - walk.doubtful)


def _attempt(program: Program, ranges: Ranges, trips: int) -> Walk:
    """Walk until the groups that leave each loop stop shrinking, and then look for races."""
    voters: dict[Faulted, int] = {}
    budget = Budget(program.location)
    while True:
        assumed = dict(voters)
        walk = Walk(program, ranges, trips, voters, budget)
        try:
            walk.run()
            if voters == assumed:
                refuse_races(walk.log, program.block_size, budget)
                return walk
        except (RaceError, DivergenceError) as error:
            if trips != QUICK_TRIPS or not walk.generalised:
                raise
            try:
                return _attempt(program, ranges, MAX_FOLLOWED_TRIPS)
            except WorkLimitError as too_long:
                error.advice += f"\nFollowing its loops trip by trip might rule this out, but {too_long.message}."
                raise error from None


class _Annotator(Rewriter):
    """Writes what the walk proved into the program."""

    def __init__(self, walk: Walk) -> None:
        super().__init__()
        self.walk = walk

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, Agree):
            return []
        if isinstance(op, Faulted):
            if op not in self.walk.voters:
                return [self.builder.const(False, bool_)]
            return [self.builder.result(Faulted(self.walk.voters[op]), bool_)]
        if isinstance(op, Collective) and op in self.walk.present:
            copy = op.with_operands(operands)
            copy.present = max(self.walk.present[op], op.size)
            return self.builder.insert(copy, types_of(op.results)).results
        return super().rewrite(op, operands)
