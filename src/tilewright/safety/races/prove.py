"""The proofs about a block's threads: groups reach their operations together, and no two accesses race."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.dtypes import bool_
from tilewright.errors import DivergenceError
from tilewright.ir.core import Op, Value, types_of
from tilewright.ir.ops.faults import Faulted
from tilewright.ir.ops.groups import Agree, Collective
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter
from tilewright.safety.bounds.ranges import Ranges, any_launch
from tilewright.safety.races.budget import Budget, WorkLimitError
from tilewright.safety.races.conflicts import find_doubt
from tilewright.safety.races.control import QUICK_TRIPS
from tilewright.safety.races.report import Doubt
from tilewright.safety.races.walk import Walk

MAX_FOLLOWED_TRIPS = 4096


class Proof(NamedTuple):
    """`program` says which groups arrive together, and has lost the tests for faults that its loops do not need."""

    program: Program
    passing: frozenset[int]  # the checks that were seen to pass in every thread and trip
    doubt: Doubt | None  # a race that could not be ruled out for all arguments


class Attempt(NamedTuple):
    walk: Walk
    doubt: Doubt | None


def prove_threads(program: Program) -> Proof:
    walk, doubt = attempt(program, Ranges(program, any_launch, program.checks), thorough=True)
    return Proof(_Annotator(walk).run(program), program.checks - walk.doubtful, doubt)


def attempt(program: Program, ranges: Ranges, *, thorough: bool) -> Attempt:
    """Most kernels need only their short loops followed, so that is tried first."""
    try:
        return _follow(program, ranges, QUICK_TRIPS, thorough=thorough)
    except WorkLimitError as too_long:
        try:
            walk, doubt = _follow(program, ranges, 1, thorough=False)
        except DivergenceError:
            raise too_long from None
        return Attempt(walk, doubt and doubt._replace(limit=too_long.message))


def _follow(program: Program, ranges: Ranges, trips: int, *, thorough: bool) -> Attempt:
    """Walk until the groups that leave each loop stop shrinking, and then look for races."""
    voters = {op: op.voters for op in program.body.find(Faulted) if op.voters}  # which an earlier proof has kept
    budget = Budget(program.location)
    assumed = None
    while voters != assumed:
        assumed = dict(voters)
        walk = Walk(program, ranges, trips, voters, budget)
        try:
            walk.run()
        except DivergenceError as error:
            if not (thorough and walk.generalised):
                raise
            try:
                return _follow(program, ranges, MAX_FOLLOWED_TRIPS, thorough=False)
            except WorkLimitError as too_long:
                error.advice += f"\nFollowing its loops trip by trip might rule this out, but {too_long.message}."
                raise error from None
    doubt = find_doubt(walk.log, program.block_size, budget)
    if doubt and thorough and walk.generalised:
        try:
            with contextlib.suppress(DivergenceError):
                return _follow(program, ranges, MAX_FOLLOWED_TRIPS, thorough=False)
        except WorkLimitError as too_long:
            doubt = doubt._replace(limit=too_long.message)
    return Attempt(walk, doubt)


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
