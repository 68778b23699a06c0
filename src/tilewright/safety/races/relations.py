"""The closer look at two accesses that residues and bounds do not keep apart.

It follows how unknowns are related: by the comparisons that guard the accesses, and as products and quotients.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from tilewright.safety.races.accesses import Access
from tilewright.safety.races.affine import Affine
from tilewright.safety.races.constraints import Constraints, Split, equal
from tilewright.safety.races.elimination import Pairs, Solver, System, as_pairs

_WORK_FOR_A_PAIR = 100_000
_WORK_FOR_A_KERNEL = 2_000_000


class Relations:
    """Past its limits on work, it rules nothing out."""

    def __init__(self, threads: int) -> None:
        self._solver = Solver(threads)
        self._limit = 0

    def rule_out(self, a: Access, b: Access, axes: list[list[Affine]], size: int, candidates: Any) -> bool:
        """Whether no pair of threads in the matrix of `candidates`, each within a group of `size`, meets."""
        self._limit = min(self._solver.work + _WORK_FOR_A_PAIR, _WORK_FOR_A_KERNEL)
        if self._solver.work >= self._limit:
            return False
        constraints = Constraints(self._solver, size)
        try:
            for first, second in axes:
                constraints.require(equal(constraints.value(first, 0), constraints.value(second, 1)))
            for side, access in enumerate((a, b)):
                for guard, outcome in sorted(access.reach.guards, key=lambda guard: (guard[0].serial, guard[1])):
                    constraints.assume(guard, outcome, side)
        except RecursionError:  # a loop that was followed trip by trip made a long chain of definitions
            return False
        return self._refutes(constraints.system, as_pairs(candidates), constraints.splits())

    def _refutes(self, system: System, pairs: Pairs, splits: list[Split]) -> bool:
        """Take each split that has only one possible case, and then try every case of the first that is left."""
        while True:
            kept = {key for split in splits for case in split for each in itertools.chain(*case) for key in each}
            system, pairs = self._solver.project(system, pairs, kept)
            if not self._solver.solvable(system, pairs):
                return True
            undecided = []
            for split in splits:
                if self._solver.work > self._limit:
                    return False
                possible = list(itertools.islice(self._possible(system, pairs, split), 2))
                if not possible:
                    return True
                if len(possible) == 1:
                    system, pairs = possible[0]
                else:
                    undecided.append(split)
            if not splits:
                return False
            if len(undecided) == len(splits):
                return all(self._refutes(*case, splits[1:]) for case in self._possible(system, pairs, splits[0]))
            splits = undecided

    def _possible(self, system: System, pairs: Pairs, split: Split) -> Iterator[tuple[System, Pairs]]:
        for case in split:
            if left := self._solver.solvable(system.also(case), pairs):
                yield system.also(case), left
