"""Looks for two accesses to one element, by different threads, that no barrier separates.

Whole runs of accesses are compared at once, on what they have in common, and halved only while they may still meet.
Pairs of threads are taken by the size of the smallest group that holds both, because that decides which barriers
order them and which unknowns they share.
"""

from __future__ import annotations

import bisect
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import RaceError
from tilewright.ir.threads import BLOCK
from tilewright.safety.races.affine import Affine
from tilewright.safety.races.reach import Barrier, Budget, Guards, Touch

_MIX = 0x9E3779B97F4A7C15 - 2**64
_NARROW = 1 << 31
_ELEMENTS_PER_STEP = 128


class _Pairs(NamedTuple):
    """The pairs of threads that are in one group of `size` and in different groups of `inner`, among `exposed`."""

    inner: int
    size: int
    exposed: Any


def refuse_races(
    touches: Sequence[tuple[object, Touch]], barriers: Sequence[Barrier], threads: int, budget: Budget
) -> None:
    by_memory: dict[object, list[Touch]] = defaultdict(list)
    for memory, touch in touches:
        by_memory[memory].append(touch)
    search = _Search(barriers, threads, budget)
    for accesses in by_memory.values():
        for run in search.runs(accesses):
            search.within(run)


class _Search:
    def __init__(self, barriers: Sequence[Barrier], threads: int, budget: Budget) -> None:
        self.barriers = sorted(barriers, key=lambda barrier: barrier.start)
        self.starts = [barrier.start for barrier in self.barriers]
        self.ranks, self.budget = np.arange(threads), budget

    def between(self, earlier: int, later: int, guards: Guards) -> list[Barrier]:
        """The barriers that are sure to run between two times, where these guards hold."""
        found = self.barriers[bisect.bisect_right(self.starts, earlier) : bisect.bisect_left(self.starts, later)]
        self.budget.spend(len(found) // 16)
        return [barrier for barrier in found if barrier.end < later and barrier.reach.guards <= guards]

    def runs(self, touches: list[Touch]) -> Iterator[list[Touch]]:
        """Cut at the block's barriers that follow everything before them."""
        run, guards = touches[:1], touches[0].reach.guards
        for touch in touches[1:]:
            if any(barrier.size == BLOCK for barrier in self.between(run[-1].time, touch.time, guards)):
                yield run
                run, guards = [], touch.reach.guards
            run.append(touch)
            guards &= touch.reach.guards
        yield run

    def within(self, run: list[Touch]) -> None:
        if len(run) == 1:
            self.across(run, run)
        elif self.may_meet(run, run):
            first, second = run[: len(run) // 2], run[len(run) // 2 :]
            self.within(first)
            self.within(second)
            self.across(first, second)

    def across(self, earlier: list[Touch], later: list[Touch]) -> None:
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

    def may_meet(self, earlier: list[Touch], later: list[Touch]) -> bool:
        writes, reads = ([touch for touch in earlier if touch.writes == kind] for kind in (True, False))
        cases = [(writes, later), (reads if earlier is not later else [], [touch for touch in later if touch.writes])]
        for a, b in cases:
            self.budget.spend(1 + (len(a) + len(b)) // 4)
            if a and b and not all(touch.atomic for touch in (*a, *b)):
                axes = _axes([*a, *b])
                if axes is not None and any(self.collide(a, b, axes, pairs) for pairs in self.unordered(a, b, axes)):
                    return True
        return False

    def unordered(self, a: list[Touch], b: list[Touch], axes: list[list[Affine]]) -> Iterator[_Pairs]:
        ours, theirs = _common_guards(a), _common_guards(b)
        barriers = self.between(a[-1].time, b[0].time, ours | theirs)
        # Threads that share a condition cannot be on both sides of it.
        parted = max((guard.level for guard, outcome in ours if (guard, not outcome) in theirs), default=1)
        levels = {unknown.level for axis in axes for value in axis for unknown in value.terms}
        inner = parted
        for size in sorted({BLOCK, *levels, *(barrier.size for barrier in barriers)}):
            if inner < min(size, len(self.ranks)):
                exposed = np.ones(len(self.ranks), bool)
                for barrier in barriers:
                    exposed &= ~barrier.reach.mask | (barrier.size < size)
                if exposed.any():
                    yield _Pairs(inner, size, exposed)
                inner = size

    def collide(self, a: list[Touch], b: list[Touch], axes: list[list[Affine]], pairs: _Pairs) -> bool:
        """Whether some such pair of threads has equal indices, up to what the unknowns can make of them."""
        touches = [*a, *b]
        self.budget.spend(8 + len(touches) * (1 + len(self.ranks) // _ELEMENTS_PER_STEP))
        keys = np.tile(self.ranks // pairs.size, (len(touches), 1))
        for axis in axes:
            stride, numbers = _free_stride(axis, pairs.size), np.empty_like(keys)
            for row, value in zip(numbers, axis, strict=True):
                row[:] = value.numbers
            keys = keys * _MIX + (numbers % stride if stride else numbers)
        rows, ranks = np.nonzero(np.array([touch.reach.mask for touch in touches]) & pairs.exposed)
        keys, groups, is_later = keys[rows, ranks], ranks // pairs.inner, rows >= len(a)
        order = np.argsort(keys, kind="stable")
        keys, groups, is_later = keys[order], groups[order], is_later[order]
        if len(keys) < 2:
            return False
        firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        both = is_later[np.append(firsts[1:], len(keys)) - 1] & ~is_later[firsts]
        return bool((both & (np.minimum.reduceat(groups, firsts) != np.maximum.reduceat(groups, firsts))).any())

    def refuse_pair(self, a: Touch, b: Touch) -> None:
        axes = _axes([a, b]) or []
        t, u = self.ranks[:, None], self.ranks[None, :]
        for pairs in self.unordered([a], [b], axes):
            self.budget.spend(16 + len(self.ranks) ** 2 // (4 * _ELEMENTS_PER_STEP))
            meet = (a.reach.mask & pairs.exposed)[:, None] & b.reach.mask
            meet &= (t // pairs.size == u // pairs.size) & (t // pairs.inner != u // pairs.inner)
            for first, second in axes:
                meet &= _may_equal(first, second, pairs.size)
            if meet.any():
                raise _race(a, b, *divmod(int(meet.argmax()), len(self.ranks)))


def _common_guards(touches: Sequence[Touch]) -> Guards:
    return frozenset.intersection(*{touch.reach.guards for touch in touches})


def _axes(touches: list[Touch]) -> list[list[Affine]] | None:
    """Each touch's value for each thing that must be equal if two meet, or None if a pair surely does not.

    Arrays that lie over one scratch area have nothing in common. An equation that guards them all is one more axis.
    """
    axes = []
    if len({touch.op.attrs["root"].array for touch in touches}) == 1:
        axes = [list(axis) for axis in zip(*(touch.place for touch in touches), strict=True)]
        spans = zip(*(touch.spans for touch in touches), strict=True) if len(touches) == 2 else ()
        if any(first[1] < second[0] or second[1] < first[0] for first, second in spans):
            return None
    for guard, outcome in _common_guards(touches):
        axes += [[guard.equation[1]] * len(touches)] if guard.equation and guard.equation[0] == outcome else []
    return axes


def _free_stride(axis: list[Affine], size: int) -> int:
    """What divides the part of a difference that is unknown. Threads of one group cancel what they share."""
    stride, values = 0, set(axis)
    for unknown in {unknown for value in values for unknown in value.terms}:
        multiples = {value.terms.get(unknown, 0) for value in values}
        stride = math.gcd(stride, *(m - (min(multiples) if unknown.level >= size else 0) for m in multiples))
    return math.gcd(stride, *(value.modulus for value in values))


def _may_equal(a: Affine, b: Affine, size: int) -> Any:
    """For each pair of threads. Beyond `_free_stride`, this uses the bounds of the unknowns that have narrow ones."""
    difference, stride = a.numbers.astype(np.int64)[:, None] - b.numbers.astype(np.int64), _free_stride([a, b], size)
    if not stride:
        return difference == 0
    low, high, wide = 0, 0, math.gcd(a.modulus, b.modulus)
    for unknown in {*a.terms, *b.terms}:
        multiples = [a.terms.get(unknown, 0), -b.terms.get(unknown, 0)]
        for multiple in [sum(multiples)] if unknown.level >= size else multiples:
            ends = [multiple * end for end in unknown.bounds or (_NARROW * 2,)]
            if max(map(abs, ends)) > _NARROW:
                wide = math.gcd(wide, multiple)
            else:
                low, high = low + min(ends), high + max(ends)
    if wide:
        return (difference % stride == 0) & ((difference + high) // wide * wide >= difference + low)
    return (difference % stride == 0) & (difference + low <= 0) & (difference + high >= 0)


def _race(a: Touch, b: Touch, t: int, u: int) -> RaceError:
    root = b.op.attrs["root"]
    places = [_place([(first, t), (second, u)]) for first, second in zip(a.place, b.place, strict=True)]
    element = f"{root.label}[{', '.join(places)}]"
    if root.array and root.array.area:
        element, advice = (
            f"the scratch area `{root.label}`",
            "Put block.sync() between calls by different kinds of group.",
        )
    elif a.op is b.op and (a.time == b.time or "?" in places):
        advice = "Give each thread elements of its own, or let one thread write, as in `if block.rank == 0:`."
    else:
        advice = f"Put block.sync() between these lines{' in each trip' * _is_next_trip(a, b)}."
    if "?" in places and not (root.array and root.array.area):
        advice += " An index that is known only at run time may be any; atomic memory takes such writes."
    rows = [
        (
            f"{os.path.basename(place.file)}:{place.line}",
            place.text.strip(),
            f"thread {rank} {'writes' if touch.writes else 'reads'}",
        )
        for touch, rank in ((a, t), (b, u))
        if (place := touch.op.location)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  " + "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    ]
    message = "\n".join([f"threads {t} and {u} may touch {element} with no barrier between them", *lines])
    return RaceError(message, advice, b.op.location)


def _is_next_trip(a: Touch, b: Touch) -> bool:
    first, second = a.op.location, b.op.location
    return bool(first and second and first.function == second.function and first.line >= second.line)


def _place(candidates: list[tuple[Affine, int]]) -> str:
    """An index as far as it is known, which for an output is within the piece."""
    known = [(value, rank) for value, rank in candidates if all(each.level == BLOCK for each in value.terms)]
    if not known:
        return "?"
    value, rank = min(known, key=lambda candidate: len(candidate[0].terms))
    return str(int(value.numbers[rank % len(value.numbers)]))
