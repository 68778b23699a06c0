"""Looks for two accesses to one element, by different threads, that no barrier separates.

Whole runs of accesses are compared at once, on what they have in common, and halved only while they may still meet.
Pairs of threads are taken by the size of the smallest group that holds both, because that decides which barriers
order them and which unknowns they share.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.ir.threads import BLOCK
from tilewright.safety.bounds.intervals import are_disjoint
from tilewright.safety.races.accesses import Access, AccessLog, Barrier
from tilewright.safety.races.affine import Affine
from tilewright.safety.races.budget import Budget
from tilewright.safety.races.reach import Guards
from tilewright.safety.races.relations import Relations
from tilewright.safety.races.report import Doubt

_HASH_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64  # Fibonacci hashing's, as an int64
_NARROW = 2**31  # a term that may exceed this counts as unbounded
_ELEMENTS_PER_STEP = 128


class _Pairs(NamedTuple):
    """The pairs of threads that are in one group of `size` and in different groups of `inner`, among `exposed`."""

    inner: int
    size: int
    exposed: Any


class _DoubtError(Exception):
    """Ends the search. Its argument is the doubt."""


def find_doubt(log: AccessLog, threads: int, budget: Budget) -> Doubt | None:
    by_memory: dict[object, list[Access]] = defaultdict(list)
    for access in log.accesses:
        by_memory[access.memory].append(access)
    search = _Search(log.barriers, threads, budget)
    try:
        for accesses in by_memory.values():
            for run in search.runs(accesses):
                search.within(run)
    except _DoubtError as found:
        return found.args[0]
    return None


class _Search:
    def __init__(self, barriers: Sequence[Barrier], threads: int, budget: Budget) -> None:
        self.barriers = sorted(barriers, key=lambda barrier: barrier.start)
        self.starts = [barrier.start for barrier in self.barriers]
        self.ranks = np.arange(threads)
        self.budget = budget
        self.relations = Relations(threads)

    def between(self, earlier: int, later: int, guards: Guards) -> list[Barrier]:
        """List the barriers that are sure to run between two times, where these guards hold."""
        found = self.barriers[bisect.bisect_right(self.starts, earlier) : bisect.bisect_left(self.starts, later)]
        self.budget.spend(len(found) // 16)
        return [barrier for barrier in found if barrier.end < later and barrier.reach.guards <= guards]

    def runs(self, accesses: list[Access]) -> Iterator[list[Access]]:
        """Split the accesses at each block-wide barrier that surely follows all those before it."""
        run = accesses[:1]
        guards = accesses[0].reach.guards
        for access in accesses[1:]:
            if any(barrier.size == BLOCK for barrier in self.between(run[-1].time, access.time, guards)):
                yield run
                run = []
                guards = access.reach.guards
            run.append(access)
            guards &= access.reach.guards
        yield run

    def within(self, run: list[Access]) -> None:
        """Refuse a race between any two accesses of a run, or of one with itself in other threads."""
        if len(run) == 1:
            self.across(run, run)
        elif self.may_meet(run, run):
            first, second = run[: len(run) // 2], run[len(run) // 2 :]
            self.within(first)
            self.within(second)
            self.across(first, second)

    def across(self, earlier: list[Access], later: list[Access]) -> None:
        """Refuse a race between an earlier access and a later one."""
        if not self.may_meet(earlier, later):
            return
        if len(earlier) == len(later) == 1:
            self.refuse_pair(earlier[0], later[0])
        elif len(earlier) >= len(later):
            self.across(earlier[len(earlier) // 2 :], later)
            self.across(earlier[: len(earlier) // 2], later)
        else:
            self.across(earlier, later[: len(later) // 2])
            self.across(earlier, later[len(later) // 2 :])

    def may_meet(self, earlier: list[Access], later: list[Access]) -> bool:
        """Whether a write on one side may conflict with any access on the other."""
        writes = [access for access in earlier if access.writes]
        # Within one run, the writes against all the accesses cover every pair.
        reads = [] if earlier is later else [access for access in earlier if not access.writes]
        cases = [(writes, later), (reads, [access for access in later if access.writes])]
        for a, b in cases:
            self.budget.spend(1 + (len(a) + len(b)) // 4)
            if a and b and not all(access.atomic for access in (*a, *b)):
                axes = _axes([*a, *b])
                if axes is not None and any(self.collide(a, b, axes, pairs) for pairs in self.unordered(a, b, axes)):
                    return True
        return False

    def unordered(self, a: list[Access], b: list[Access], axes: list[list[Affine]]) -> Iterator[_Pairs]:
        """Yield the classes of thread pairs that no barrier between `a` and `b` orders."""
        ours, theirs = _common_guards(a), _common_guards(b)
        barriers = self.between(a[-1].time, b[0].time, ours | theirs)
        # Threads that share a condition cannot be on both sides of it.
        inner = max((guard.level for guard, outcome in ours if (guard, not outcome) in theirs), default=1)
        levels = {unknown.level for axis in axes for value in axis for unknown in value.terms}
        for size in sorted({BLOCK, *levels, *(barrier.size for barrier in barriers)}):
            if inner < min(size, len(self.ranks)):
                exposed = np.ones(len(self.ranks), bool)
                for barrier in barriers:
                    exposed &= ~barrier.reach.mask | (barrier.size < size)
                if exposed.any():
                    yield _Pairs(inner, size, exposed)
                inner = size

    def collide(self, a: list[Access], b: list[Access], axes: list[list[Affine]], pairs: _Pairs) -> bool:
        """Whether some such pair of threads has equal indices, up to what the unknowns can make of them."""
        accesses = [*a, *b]
        self.budget.spend(8 + len(accesses) * (1 + len(self.ranks) // _ELEMENTS_PER_STEP))
        # Hash the group and the index of each access in each thread. A collision only costs a closer look.
        keys = np.tile(self.ranks // pairs.size, (len(accesses), 1))
        for axis in axes:
            stride = _free_stride(axis, pairs.size)
            numbers = np.empty_like(keys)
            for row, value in zip(numbers, axis, strict=True):
                row[:] = value.numbers
            keys = keys * _HASH_MULTIPLIER + (numbers % stride if stride else numbers)
        rows, ranks = np.nonzero(np.array([access.reach.mask for access in accesses]) & pairs.exposed)
        if len(rows) < 2:
            return False
        keys = keys[rows, ranks]
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        groups = ranks[order] // pairs.inner
        is_from_b = rows[order] >= len(a)
        # Each stretch of equal keys has its accesses from `a` first, because the sort is stable.
        firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        lasts = np.append(firsts[1:], len(keys)) - 1
        has_both_sides = ~is_from_b[firsts] & is_from_b[lasts]
        has_two_groups = np.minimum.reduceat(groups, firsts) != np.maximum.reduceat(groups, firsts)
        return bool((has_both_sides & has_two_groups).any())

    def refuse_pair(self, a: Access, b: Access) -> None:
        """Compare two accesses in every pair of threads, and end the search if any may meet."""
        axes = _axes([a, b]) or []
        t, u = self.ranks[:, None], self.ranks[None, :]
        for pairs in self.unordered([a], [b], axes):
            self.budget.spend(16 + len(self.ranks) ** 2 // (4 * _ELEMENTS_PER_STEP))
            meet = (a.reach.mask & pairs.exposed)[:, None] & b.reach.mask
            meet &= (t // pairs.size == u // pairs.size) & (t // pairs.inner != u // pairs.inner)
            for first, second in axes:
                meet &= _may_equal(first, second, pairs.size)
            if meet.any() and not self.relations.rule_out(a, b, axes, pairs.size, meet):
                raise _DoubtError(Doubt(a.op, b.op))


def _common_guards(accesses: Sequence[Access]) -> Guards:
    return frozenset.intersection(*{access.reach.guards for access in accesses})


def _axes(accesses: list[Access]) -> list[list[Affine]] | None:
    """List the quantities that are equal where two accesses meet, each with its value in every access.

    They are the coordinates, unless different arrays lie over one scratch area, and any equation that guards all the
    accesses. Return None if the ranges of a pair already show that it never meets.
    """
    axes = []
    if len({access.op.root.array for access in accesses}) == 1:
        if len(accesses) == 2 and any(map(are_disjoint, accesses[0].ranges, accesses[1].ranges)):
            return None
        axes = [list(axis) for axis in zip(*(access.coordinates for access in accesses), strict=True)]
    for guard, outcome in _common_guards(accesses):
        if guard.equation is not None and guard.equation.outcome == outcome:
            axes.append([guard.equation.difference] * len(accesses))
    return axes


def _free_stride(axis: list[Affine], size: int) -> int:
    """Find what divides the unknown part of any difference between these values, in two threads of a group."""
    values = set(axis)
    stride = 0
    for unknown in {unknown for value in values for unknown in value.terms}:
        multiples = {value.terms.get(unknown, 0) for value in values}
        cancelled = min(multiples) if unknown.level >= size else 0  # the threads share this unknown
        stride = math.gcd(stride, *(multiple - cancelled for multiple in multiples))
    return math.gcd(stride, *(value.modulus for value in values))


def _may_equal(a: Affine, b: Affine, size: int) -> Any:
    """For each pair of threads, whether `a` in one may equal `b` in the other. This also uses the unknowns' bounds."""
    difference = a.numbers.astype(np.int64)[:, None] - b.numbers.astype(np.int64)
    stride = _free_stride([a, b], size)
    if not stride:
        return difference == 0
    low = high = 0  # the range of the sum of the bounded terms
    wide = math.gcd(a.modulus, b.modulus)  # what divides the sum of the others
    for unknown in {*a.terms, *b.terms}:
        multiples = [a.terms.get(unknown, 0), -b.terms.get(unknown, 0)]
        if unknown.level >= size:
            multiples = [sum(multiples)]
        for multiple in multiples:
            ends = [multiple * end for end in unknown.bounds or ()]
            if not ends or max(map(abs, ends)) > _NARROW:
                wide = math.gcd(wide, multiple)
            else:
                low += min(ends)
                high += max(ends)
    if wide:
        return (difference % stride == 0) & ((difference + high) // wide * wide >= difference + low)
    return (difference % stride == 0) & (difference + low <= 0) & (difference + high >= 0)
