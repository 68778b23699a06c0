"""What the proofs about threads know of a value: a number for each thread, plus multiples of unknowns.

A *level* is the size of the groups within which something is the same: 1, 2, 4, 8, 16, 32 or BLOCK.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import Location
from tilewright.ir.threads import BLOCK, WARP
from tilewright.lazy import cached_property
from tilewright.safety.bounds.intervals import Interval

LARGE = 2**40  # no number or multiple is larger, so NumPy's int64 never overflows on them
_MAX_SCALE = 2**22  # times LARGE, this still fits in an int64
_ZERO = np.zeros(1, np.int64)
_serials = itertools.count()


@dataclass(eq=False)
class Unknown:
    """A run-time value that the proof cannot compute, which is uniform in groups of `level` threads."""

    level: int
    bounds: Interval | None = None
    location: Location | None = None
    may_be_false: Any = np.True_  # for a condition, in each thread
    may_be_true: Any = np.True_
    equation: Equation | None = None  # for a condition that tests integers for equality
    definition: Definition | None = None
    implies: Sequence[Order] = ()  # for a condition with no definition, what holds where it is true
    serial: int = field(default_factory=_serials.__next__)  # orders unknowns alike in every process

    def as_affine(self) -> Affine:
        return Affine(_ZERO, {self: 1})


class Equation(NamedTuple):
    """Where a condition has this `outcome`, `difference` is 0."""

    outcome: bool
    difference: Affine


class Definition(NamedTuple):
    """The operation `kind` of the `operands`, with no wrapping, gives an unknown, or a `result` that it is part of."""

    kind: str
    operands: Sequence[Affine]
    result: Affine | None = None


class Order(NamedTuple):
    """`high - low >= least`."""

    low: Affine
    high: Affine
    least: int


class Gap(NamedTuple):
    """How two values may differ: by a multiple of `stride` that is uniform at `level`, and by wrapping at `modulus`."""

    stride: int
    level: int
    modulus: int = 0

    def covering(self, other: Gap) -> Gap:
        stride = math.gcd(self.stride, other.stride)
        return Gap(stride, min(self.level, other.level), math.gcd(self.modulus, other.modulus))


NO_GAP = Gap(0, BLOCK)


@dataclass(eq=False)
class Affine:
    """`numbers[thread] + sum(multiple * unknown)`, or with a `modulus` that sum wrapped round to fit its type.

    One number stands for all threads. With no `terms`, the numbers have the value's own type.
    """

    numbers: Any
    terms: Mapping[Unknown, int] = field(default_factory=dict)
    modulus: int = 0

    @cached_property
    def level(self) -> int:
        return min([level_of(self.numbers), *(unknown.level for unknown in self.terms)])

    @cached_property
    def is_small(self) -> bool:
        extremes = int(self.numbers.min()), int(self.numbers.max()), *self.terms.values()
        return max(map(abs, extremes)) <= LARGE

    @property
    def constant(self) -> int | None:
        return None if self.terms or self.level < BLOCK else int(self.numbers[0])

    def may_be(self, outcome: bool) -> Any:
        """For a condition, return the threads in which it may have this outcome."""
        if not self.terms:
            return self.numbers == outcome
        condition = next(iter(self.terms))
        return condition.may_be_true if outcome else condition.may_be_false

    @property
    def stride(self) -> int:
        """The greatest common divisor of the unknowns' multiples."""
        return math.gcd(*self.terms.values())

    @property
    def divisor(self) -> int:
        """The greatest number that surely divides the value in every thread."""
        return math.gcd(self.stride, int(np.gcd.reduce(self.numbers.astype(np.int64))))


def level_of(numbers: Any) -> int:
    """Return the size of the largest aligned groups in which the threads' numbers are equal."""
    boundaries = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
    if not len(boundaries):
        return BLOCK
    return math.gcd(int(np.bitwise_or.reduce(boundaries)), WARP)  # the power of two that divides every boundary


def least_level(values: Iterable[Affine]) -> int:
    return min((value.level for value in values), default=BLOCK)


def unknown(level: int, bounds: Interval | None = None, location: Location | None = None) -> Affine:
    return Unknown(level, bounds, location).as_affine()


def number(value: int) -> Affine:
    return Affine(np.array([value], np.int64))


def weighted(*parts: tuple[int, Affine], modulus: int = 0) -> Affine | None:
    """Add up `scale * part` for each pair, or return None if the sum grows too large to follow."""
    if not all(_can_scale(part, scale) for scale, part in parts):
        return None
    terms: dict[Unknown, int] = {}
    for scale, part in parts:
        for each, multiple in part.terms.items():
            terms[each] = terms.get(each, 0) + scale * multiple
    numbers = sum(scale * part.numbers.astype(np.int64) for scale, part in parts)
    modulus = math.gcd(modulus, *(part.modulus for _, part in parts))
    total = Affine(numbers, {each: multiple for each, multiple in terms.items() if multiple}, modulus)
    return total if total.is_small else None


def _can_scale(part: Affine, scale: int) -> bool:
    """Whether the numbers stay within int64. The unknowns' multiples are Python integers, which cannot overflow."""
    if not part.is_small:
        return False
    return abs(scale) <= _MAX_SCALE or (abs(scale) <= LARGE and not part.numbers.any())


def as_value(total: Affine | None, dtype: DType, level: int) -> Affine:
    """Make a result of `weighted` a value of `dtype`. If there is none, an unknown of this level stands in."""
    if total is None:
        return unknown(level)
    return total if total.terms else Affine(total.numbers.astype(dtype.numpy))


def shifted(base: Affine, by: Gap, dtype: DType) -> Affine:
    """Return a value that covers all those within this gap of `base`."""
    if not by.stride:  # the forms are the same, but the other may wrap where `base` cannot
        modulus = math.gcd(base.modulus, by.modulus)
        return Affine(base.numbers, base.terms, modulus) if base.terms and modulus != base.modulus else base
    total = weighted((1, base), (by.stride, unknown(by.level)), modulus=by.modulus) if dtype.is_integer else None
    return unknown(min(by.level, base.level)) if total is None else total


def gap(base: Affine, other: Affine, dtype: DType) -> Gap:
    """Find the gap with which `shifted` makes a value that covers both."""
    if other is base:
        return NO_GAP
    can_subtract = dtype.is_integer or not (base.terms or other.terms)
    difference = weighted((1, other), (-1, base)) if can_subtract else None
    if difference is None:
        return Gap(1, least_level([base, other]))
    return Gap(difference.divisor, difference.level, difference.modulus)


def distance(a: Affine, b: Affine) -> int | None:
    """Return `b - a`, up to wrapping, if it is one number."""
    difference = weighted((1, b), (-1, a))
    return None if difference is None else difference.constant


def either(a: Affine, b: Affine, level: int, dtype: DType) -> Affine:
    """Merge two values, between which threads choose uniformly at `level`."""
    return shifted(a, gap(a, b, dtype).covering(Gap(0, level)), dtype)


def by_thread(chosen: Any, a: Affine, b: Affine, dtype: DType) -> Affine:
    """Take `a` in the chosen threads, and `b` in the others."""
    if a is b or chosen.all():
        return a
    if not chosen.any():
        return b
    if a.terms == b.terms and a.modulus == b.modulus:
        return Affine(np.where(chosen, a.numbers, b.numbers), a.terms, a.modulus)
    return either(a, b, level_of(chosen), dtype)


def define_choice(merged: Affine, condition: Affine, a: Affine, b: Affine) -> None:
    """Record that `merged`, which was made to cover both values, is `a` where the condition holds and else `b`."""
    for made in merged.terms.keys() - a.terms.keys() - b.terms.keys():
        if not merged.modulus and made.level <= condition.level:
            made.definition = Definition("where", (condition, a, b), merged)


def one_of(merged: Affine, cases: Sequence[tuple[Any, Affine]]) -> Affine:
    """Refine a `merged` condition: in each thread it is one of the cases whose mask holds that thread."""
    if any(merged is case for _, case in cases) or not merged.terms:
        return merged
    false, true = (
        functools.reduce(np.logical_or, (mask & case.may_be(x) for mask, case in cases)) for x in (False, True)
    )
    return Unknown(merged.level, may_be_false=false, may_be_true=true).as_affine()
