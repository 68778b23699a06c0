"""Finds the pairs of threads for which linear constraints may have a solution in integers.

Fourier-Motzkin elimination removes the variables. What is left constrains only *tables*, which hold a known number for
each thread, and is evaluated for all pairs at once. Each step may admit too many pairs, but never too few.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

Linear = dict[int, int]  # the multiples of variables (positive keys), of tables (negative keys) and of ONE
Frozen = tuple[tuple[int, int], ...]
Strongest = dict[Frozen, int]  # for each sum of multiples, the least constant that is known to make it nonnegative
Pairs = int  # a bit for each ordered pair of threads
ONE = 0
_MAX_INEQUALITIES = 200
_MAX_REMEMBERED = 256


class System(NamedTuple):
    """Expressions that are all `zero`, and all `nonnegative`."""

    zero: tuple[Linear, ...] = ()
    nonnegative: tuple[Linear, ...] = ()

    def also(self, other: System) -> System:
        return System(self.zero + other.zero, self.nonnegative + other.nonnegative)


def combine(*parts: tuple[int, Linear], plus: int = 0) -> Linear:
    total = {ONE: plus}
    for scale, part in parts:
        for key, multiple in part.items():
            total[key] = total.get(key, 0) + scale * multiple
    return {key: multiple for key, multiple in total.items() if multiple}


def frozen(linear: Linear) -> Frozen:
    return tuple(sorted(linear.items()))


def as_pairs(matrix: Any) -> Pairs:
    return int.from_bytes(np.packbits(matrix).tobytes())


class Solver:
    """For one block's threads. `work` counts the constraints that it has handled."""

    def __init__(self, threads: int) -> None:
        self.work = 0
        self._threads = threads
        self._tables: dict[int, tuple[Any, int]] = {}  # each with its greatest magnitude
        self._keys: dict[tuple[bytes, int], int] = {}
        self._where = functools.lru_cache(_MAX_REMEMBERED)(self._evaluate)

    def table(self, numbers: Any, side: int) -> int:
        """Return the key for these int64 numbers, in a pair's first thread (side 0) or its second."""
        key = self._keys.setdefault((numbers.tobytes(), side), -1 - len(self._keys))
        if key not in self._tables:
            self._tables[key] = np.expand_dims(numbers, 1 - side), int(np.abs(numbers).max())
        return key

    def solvable(self, system: System, pairs: Pairs) -> Pairs:
        return self.project(system, pairs, ())[1]

    def project(self, system: System, pairs: Pairs, kept: Collection[int]) -> tuple[System, Pairs]:
        """Eliminate all variables but the `kept` ones, and narrow the pairs by the constraints that have none left."""
        pending, inequalities = list(system.zero), list(system.nonnegative)
        equations: list[Linear] = []
        while pending and pairs:
            equation = pending.pop()
            pairs &= self._where_divisible(equation)
            choices = [(abs(multiple), key) for key, multiple in equation.items() if key > 0 and key not in kept]
            if kept and choices and min(choices)[0] > 1:  # without them, we would forget what divides the kept ones
                kept = {*kept, *(key for _, key in choices)}
                equations.append(equation)
            elif choices:
                _, variable = min(choices)
                pending = [_substituted(each, variable, equation) for each in pending]
                inequalities = [_substituted(each, variable, equation) for each in inequalities]
            else:
                equations.append(equation)
            self.work += len(pending) + len(inequalities)
        strongest: Strongest = {}
        while pairs:
            self.work += len(strongest) + len(inequalities)
            for direction, constant in map(_tightened, inequalities):
                if not direction or direction[-1][0] < 0:
                    pairs &= self._where(((ONE, constant), *direction), None)
                elif direction in strongest or len(strongest) < _MAX_INEQUALITIES:
                    strongest[direction] = min(constant, strongest.get(direction, constant))
            combined = _eliminate_cheapest(strongest, kept)
            if combined is None:
                break
            inequalities = combined
        left = tuple(_linear(*each) for each in strongest.items())
        return System(tuple(equations), left), pairs

    def _where_divisible(self, equation: Linear) -> Pairs:
        """Integers solve an equation only if what divides their multiples divides the rest too."""
        divisor = math.gcd(*(multiple for key, multiple in equation.items() if key > 0))
        return self._where(frozen({key: multiple for key, multiple in equation.items() if key <= 0}), divisor)

    def _evaluate(self, expression: Frozen, divisor: int | None) -> Pairs:
        """Find where an expression of tables is a multiple of `divisor`, or with None where it is not negative."""
        everywhere = (1 << self._threads**2 + 7) - 1
        terms = [(multiple, *self._tables[key]) for key, multiple in expression if key != ONE]
        constant, reach = dict(expression).get(ONE, 0), sum(abs(multiple) * most for multiple, _, most in terms)
        if divisor is None and abs(constant) > reach:
            return everywhere if constant > 0 else 0
        if divisor == 1 or max(reach + abs(constant), divisor or 0) >= 2**63:
            return everywhere
        self.work += self._threads**2 // 512
        total = sum((multiple * table for multiple, table, _ in terms), np.int64(constant))
        holds = total >= 0 if divisor is None else (total % divisor if divisor else total) == 0
        return as_pairs(np.broadcast_to(holds, (self._threads, self._threads)))


def _substituted(expression: Linear, variable: int, equation: Linear) -> Linear:
    """Cancel a variable with an equation. The expression is scaled by a positive number, so it keeps its sign."""
    if variable not in expression:
        return expression
    own, pivot = expression[variable], equation[variable]
    common = math.gcd(own, pivot)
    return combine((abs(pivot) // common, expression), ((-own if pivot > 0 else own) // common, equation))


def _tightened(inequality: Linear) -> tuple[Frozen, int]:
    """Divide an inequality by its multiples' common factor, rounding its constant down."""
    multiples = inequality.copy()
    constant = multiples.pop(ONE, 0)
    factor = math.gcd(*multiples.values())
    if factor > 1:
        return frozen({key: multiple // factor for key, multiple in multiples.items()}), constant // factor
    return frozen(multiples), constant


def _linear(direction: Frozen, constant: int) -> Linear:
    return dict((*direction, (ONE, constant)))


def _eliminate_cheapest(inequalities: Strongest, kept: Collection[int]) -> list[Linear] | None:
    """Remove the variables that are bounded on one side only, or else the one that makes the fewest inequalities.

    Return those: each of its lower bounds is at most each of its upper bounds. Give None if no variable is left.
    """
    lower: dict[int, list[Frozen]] = collections.defaultdict(list)
    upper: dict[int, list[Frozen]] = collections.defaultdict(list)
    for direction in inequalities:
        for key, multiple in direction:
            if key > 0 and key not in kept:
                (lower if multiple > 0 else upper)[key].append(direction)
    if one_sided := lower.keys() ^ upper.keys():
        for key in one_sided:
            for direction in lower[key] or upper[key]:
                inequalities.pop(direction, None)
        return []
    if not lower:
        return None
    variable = min(lower, key=lambda key: (len(lower[key]) - 1) * (len(upper[key]) - 1))
    lows, highs = ([_linear(each, inequalities.pop(each)) for each in side[variable]] for side in (lower, upper))
    return [combine((-high[variable], low), (low[variable], high)) for low in lows for high in highs]
