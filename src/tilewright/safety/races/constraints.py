"""States what must hold if two threads meet: linear constraints, and splits into cases for what is not linear.

A definition holds for any operands, even in a thread that never computed it. An unknown's bounds hold only where it is
computed, so they are used only if no definition ties it to other values.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Iterator

import numpy as np

from tilewright.safety.races.affine import LARGE, Affine, Definition, Unknown, level_of
from tilewright.safety.races.elimination import ONE, Frozen, Linear, Solver, System, combine, frozen

Split = list[System]  # at least one of these cases holds
_MAX_CASES = 8  # of one condition
_LEAST_PITCH = 16


def equal(a: Linear, b: Linear) -> System:
    return System(zero=(combine((1, a), (-1, b)),))


def ordered(low: Linear, high: Linear, least: int = 0) -> System:
    """`high - low >= least`."""
    return System(nonnegative=(combine((1, high), (-1, low), plus=-least),))


class Constraints:
    """For two threads, sides 0 and 1, of one group of `size`. They share the unknowns that are uniform in it."""

    def __init__(self, solver: Solver, size: int) -> None:
        self.system = System()
        self._solver, self._size = solver, size
        self._divisions: list[Split] = []  # by the divisor's sign
        self._splits: list[Split] = []
        self._variables: dict[Hashable, int] = {}
        self._unknowns: dict[tuple[Unknown, int], Linear] = {}
        self._conditions: dict[tuple[Unknown, bool, int], Split] = {}
        self._products: dict[int, tuple[Frozen, Frozen]] = {}  # the factors of each variable that is a product
        self._multiples: set[tuple[int, int]] = set()  # of those variables, as the kernel computes them

    def require(self, system: System) -> None:
        self.system = self.system.also(system)

    def assume(self, condition: Unknown, outcome: bool, side: int) -> None:
        cases = self._cases(condition, outcome, side)
        if len(cases) == 1:
            self.require(cases[0])
        else:
            self._splits.append(cases)

    def splits(self) -> list[Split]:
        """List the splits, those that are likeliest to help first."""
        sums = [found for equation in reversed(self.system.zero) for found in self._sums_of_products(equation)]
        for (a, scale_a), (b, scale_b) in itertools.combinations(sorted(self._multiples), 2):
            sums += [found for found in self._sums_of_products({a: scale_a, b: -scale_b}) if len(found[0]) == 2]
        sums += [found for product in self._products for found in self._sums_of_products({product: 1})]
        distinct = {(frozen(total), frozen(factor)): (total, factor, rest) for total, factor, rest in sums}
        by_products = [_by_signs(*each) for each in distinct.values()]
        by_pitches = [split for equation in self.system.zero for split in _by_pitches(equation)]
        return [*self._divisions, *by_pitches, *by_products, *self._splits]

    def value(self, value: Affine, side: int) -> Linear:
        if not value.is_small:
            return self._variable(value, value.level, side)
        parts = [(multiple, self._unknown(each, side)) for each, multiple in value.terms.items()]
        if value.modulus:
            parts.append((value.modulus, self._variable(value, value.level, side)))
        return combine((1, self._numbers(value.numbers, side)), *parts)

    def _numbers(self, numbers: np.ndarray, side: int) -> Linear:
        """`t`, `t + 1` and `2 * t` all use one table."""
        first = int(numbers[0])
        steps = numbers.astype(np.int64) - first
        if not steps.any():
            return {ONE: first}
        scale = int(np.gcd.reduce(steps)) * (1 if steps[steps != 0][0] > 0 else -1)
        return {ONE: first, self._solver.table(steps // scale, 0 if level_of(steps) >= self._size else side): scale}

    def _variable(self, name: Hashable, level: int, side: int) -> Linear:
        return self._named((name, None if level >= self._size else side))

    def _named(self, name: Hashable) -> Linear:
        return {self._variables.setdefault(name, len(self._variables) + 1): 1}

    def _unknown(self, unknown: Unknown, side: int) -> Linear:
        if (unknown, side) in self._unknowns:
            return self._unknowns[unknown, side]
        own = self._unknowns[unknown, side] = self._variable(unknown, unknown.level, side)
        definition = unknown.definition
        if definition is None:
            low, high = unknown.bounds or (-LARGE, LARGE)
            if abs(low) < LARGE:
                self.require(ordered({ONE: low}, own))
            if abs(high) < LARGE:
                self.require(ordered(own, {ONE: high}))
        elif definition.result is None:
            self._unknowns[unknown, side] = self._computed(definition, side)
        else:
            self._tie(unknown, definition.result, self._computed(definition, side), side)
        return self._unknowns[unknown, side]

    def _tie(self, unknown: Unknown, result: Affine, computed: Linear, side: int) -> None:
        """Make `result`, of which the unknown is a part, equal what was computed."""
        scale = result.terms[unknown]
        if len(result.terms) == 1 and not result.numbers.any() and math.gcd(*computed.values()) % scale == 0:
            self._unknowns[unknown, side] = {key: multiple // scale for key, multiple in computed.items()}
        else:
            self.require(equal(self.value(result, side), computed))

    def _computed(self, definition: Definition, side: int) -> Linear:
        a, b = (self.value(operand, side) for operand in definition.operands[-2:])
        if definition.kind == "where":
            return self._choice(definition.operands[0], a, b, side)
        if definition.kind == "mul":
            return self._product(a, b)
        if definition.kind in ("minimum", "maximum"):
            return self._extreme(definition.kind, a, b)
        quotient, remainder = self._division(a, b)
        return quotient if definition.kind == "floordiv" else remainder

    def _choice(self, condition: Affine, a: Linear, b: Linear, side: int) -> Linear:
        result = self._named(object())
        sides = ((self._cases_of(condition, True, side), a), (self._cases_of(condition, False, side), b))
        self._splits.append([case.also(equal(result, value)) for cases, value in sides for case in cases])
        return result

    def _product(self, a: Linear, b: Linear) -> Linear:
        if a.keys() <= {ONE} or b.keys() <= {ONE}:
            constant, other = (a, b) if a.keys() <= {ONE} else (b, a)
            return combine((constant.get(ONE, 0), other))
        scales = [math.gcd(*factor.values()) for factor in (a, b)]
        first, second = sorted(
            frozen({key: multiple // scale for key, multiple in factor.items()})
            for factor, scale in zip((a, b), scales, strict=True)
        )
        (product,) = self._named(("mul", first, second))
        self._products[product] = first, second
        self._multiples.add((product, math.prod(scales)))
        return {product: math.prod(scales)}

    def _extreme(self, kind: str, a: Linear, b: Linear) -> Linear:
        name = kind, frozen(a), frozen(b)
        is_new, result = name not in self._variables, self._named(name)
        if is_new:
            for operand in (a, b):
                self.require(ordered(result, operand) if kind == "minimum" else ordered(operand, result))
            self._splits.append([equal(result, a), equal(result, b)])
        return result

    def _division(self, a: Linear, b: Linear) -> tuple[Linear, Linear]:
        """The quotient rounds down, so the remainder has the divisor's sign. Both are 0 if the divisor is."""
        name = frozen(a), frozen(b)
        is_new = ("floordiv", name) not in self._variables
        quotient, remainder = self._named(("floordiv", name)), self._named(("mod", name))
        if is_new:
            whole = equal(a, combine((1, self._product(quotient, b)), (1, remainder)))
            positive = whole.also(ordered({}, remainder)).also(ordered(remainder, b, 1))
            negative = whole.also(ordered(remainder, {})).also(ordered(b, remainder, 1))
            if b.keys() == {ONE}:
                self.require(positive if b[ONE] > 0 else negative)
            else:
                self._divisions.append([positive, negative, System(zero=(b, quotient, remainder))])
        return quotient, remainder

    def _cases(self, condition: Unknown, outcome: bool, side: int) -> Split:
        """List the ways in which a condition can have this outcome."""
        key = condition, outcome, side
        if key not in self._conditions:
            cases = self._all_cases(*key)
            self._conditions[key] = cases if len(cases) <= _MAX_CASES else [System()]
        return self._conditions[key]

    def _all_cases(self, condition: Unknown, outcome: bool, side: int) -> Split:
        definition = condition.definition
        if definition is None:
            orders = condition.implies if outcome else ()
            gaps = (ordered(self.value(low, side), self.value(high, side), least) for low, high, least in orders)
            return [System(nonnegative=tuple(gap.nonnegative[0] for gap in gaps))]
        kind = definition.kind
        if kind == "where":
            chooser, *values = definition.operands
            return [
                case
                for chosen, value in zip((True, False), values, strict=True)
                if value is not chooser or chosen == outcome  # as in an `and` or an `or` that stops early
                for case in _both(self._cases_of(chooser, chosen, side), self._cases_of(value, outcome, side))
            ]
        if kind in ("not", "and", "or"):
            parts = [self._cases_of(operand, outcome != (kind == "not"), side) for operand in definition.operands]
            return _both(*parts) if kind == ("and" if outcome else "or") else [*itertools.chain(*parts)]
        a, b = (self.value(operand, side) for operand in definition.operands)
        if kind in ("eq", "ne"):
            return [equal(a, b)] if outcome == (kind == "eq") else [ordered(a, b, 1), ordered(b, a, 1)]
        least = int(kind == "lt")
        return [ordered(a, b, least) if outcome else ordered(b, a, 1 - least)]

    def _cases_of(self, condition: Affine, outcome: bool, side: int) -> Split:
        if condition.terms:
            return self._cases(next(iter(condition.terms)), outcome, side)
        return [equal(self._numbers(condition.numbers, side), {ONE: int(outcome)})]

    def _sums_of_products(self, expression: Linear) -> Iterator[tuple[Linear, Linear, Linear]]:
        """Yield each part of an expression that has a common factor, with that factor and the rest."""
        groups: dict[Frozen, dict[int, Frozen]] = collections.defaultdict(dict)
        for key in expression.keys() & self._products.keys():
            first, second = self._products[key]
            groups[first][key], groups[second][key] = second, first
        largest = max(map(len, groups.values()), default=0)
        for factor, others in groups.items():
            if len(others) > 1 or largest == 1:
                rest = combine(*((expression[key], dict(other)) for key, other in others.items()))
                yield {key: expression[key] for key in others}, dict(factor), rest
                if len(others) > 1:
                    yield from self._sums_of_products(rest)


def _both(first: Split, second: Split) -> Split:
    return [a.also(b) for a in first for b in second]


def _by_signs(product: Linear, factor: Linear, rest: Linear) -> Split:
    """`product` is `factor * rest`. Unless the rest is 0, it is at least as far from 0 as the factor."""
    cases = [System(zero=(rest, product))]
    for sign in (1, -1):
        away, scaled = ordered({}, combine((sign, rest)), 1), combine((sign, product))
        cases.append(away.also(ordered({}, factor)).also(ordered(factor, scaled)))
        cases.append(away.also(ordered(factor, {}, 1)).also(ordered(scaled, factor)))
    return cases


def _by_pitches(equation: Linear) -> Iterator[Split]:
    """In `515 * rows + columns`, the rows are 0, at least 1 or at most -1. Elimination alone would allow a fraction."""
    multiples = {key: multiple for key, multiple in equation.items() if key != ONE}
    for pitch in sorted({abs(multiple) for multiple in multiples.values()}, reverse=True):
        whole = {key: multiple // pitch for key, multiple in multiples.items() if multiple % pitch == 0}
        if pitch >= _LEAST_PITCH and 1 < len(whole) < len(multiples):
            rows = combine((1, whole), plus=(equation.get(ONE, 0) + pitch // 2) // pitch)
            yield [equal(rows, {}), ordered({}, rows, 1), ordered(rows, {}, 1)]
