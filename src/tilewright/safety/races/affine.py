"""What the proofs about threads know of a value: a number for each thread, plus multiples of unknowns.

A *level* is the size of the groups within which something is the same: 1, 2, 4, 8, 16, 32 or BLOCK.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.dtypes import DType, bool_
from tilewright.errors import Location
from tilewright.ir.core import Op
from tilewright.ir.evaluate import EVALUATORS
from tilewright.ir.threads import BLOCK
from tilewright.lazy import cached_property
from tilewright.safety.bounds.intervals import Interval

_LARGE = 1 << 40  # no number or multiple is larger, so NumPy's int64 never overflows on them
_ZERO = np.zeros(1, np.int64)


@dataclass(eq=False)
class Unknown:
    """One run-time value.

    A condition has the threads in which it may be false, and those in which it may be true. If it is an `equation`, it
    has the outcome which means that some value is 0, and that value.
    """

    level: int
    bounds: Interval | None = None
    location: Location | None = None
    outcomes: tuple[Any, Any] = (np.True_, np.True_)
    equation: tuple[bool, Affine] | None = None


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
        return max(map(abs, extremes)) <= _LARGE

    @property
    def constant(self) -> int | None:
        return None if self.terms or self.level < BLOCK else int(self.numbers[0])

    def may_be(self, outcome: bool) -> Any:
        """For a condition, the threads in which it may have this outcome."""
        return next(iter(self.terms)).outcomes[outcome] if self.terms else self.numbers == outcome

    @property
    def stride(self) -> int:
        """What divides every term."""
        return math.gcd(*self.terms.values())

    @property
    def divisor(self) -> int:
        """What divides the whole sum."""
        return math.gcd(self.stride, int(np.gcd.reduce(self.numbers.astype(np.int64))))


def level_of(numbers: Any) -> int:
    changes = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
    common = int(np.bitwise_or.reduce(changes))
    return BLOCK if not common else min(common & -common, 32)


def least_level(values: Iterable[Affine]) -> int:
    return min((value.level for value in values), default=BLOCK)


def unknown(level: int, bounds: Interval | None = None, location: Location | None = None) -> Affine:
    return Affine(_ZERO, {Unknown(level, bounds, location): 1})


def number(value: int) -> Affine:
    return Affine(np.array([value], np.int64))


def weighted(*parts: tuple[int, Affine], modulus: int = 0) -> Affine | None:
    """A sum of multiples, or None if it grows too large to follow."""
    if not all(part.is_small and abs(scale) <= 1 << 22 or _is_single(part, scale) for scale, part in parts):
        return None
    terms: dict[Unknown, int] = {}
    for scale, part in parts:
        for each, multiple in part.terms.items():
            terms[each] = terms.get(each, 0) + scale * multiple
    numbers = sum(scale * part.numbers.astype(np.int64) for scale, part in parts)
    modulus = math.gcd(modulus, *(part.modulus for _, part in parts))
    total = Affine(numbers, {each: multiple for each, multiple in terms.items() if multiple}, modulus)
    return total if total.is_small else None


def _is_single(part: Affine, scale: int) -> bool:
    return part.is_small and abs(scale) <= _LARGE and not part.numbers.any()


def settled(value: Affine | None, dtype: DType, level: int) -> Affine:
    """A result of `weighted` as a value of `dtype`. If there is none, an unknown of this level stands in."""
    if value is None:
        return unknown(level)
    return value if value.terms else Affine(value.numbers.astype(dtype.numpy))


def shifted(base: Affine, stride: int, level: int, dtype: DType, modulus: int = 0) -> Affine:
    """`base` plus an unknown multiple of `stride`."""
    if not stride:
        return base
    total = weighted((1, base), (stride, unknown(level)), modulus=modulus) if dtype.is_integer else None
    return total or unknown(min(level, base.level))


def gap(base: Affine, other: Affine, dtype: DType) -> tuple[int, int, int]:
    """The stride, level and modulus with which `shifted` makes a value that covers both."""
    if other is base:
        return 0, BLOCK, 0
    difference = weighted((1, other), (-1, base)) if dtype.is_integer or not (base.terms or other.terms) else None
    if difference is None:
        return 1, least_level([base, other]), 0
    return difference.divisor, difference.level, difference.modulus


def either(a: Affine, b: Affine, level: int, dtype: DType) -> Affine:
    """One of two values, by a choice of this level."""
    stride, own_level, modulus = gap(a, b, dtype)
    return shifted(a, stride, min(level, own_level), dtype, modulus)


def by_thread(chosen: Any, a: Affine, b: Affine, dtype: DType) -> Affine:
    """`a` in the chosen threads, and `b` in the others."""
    if a is b or chosen.all() or not chosen.any():
        return a if chosen.all() else b
    if a.terms == b.terms and a.modulus == b.modulus:
        return Affine(np.where(chosen, a.numbers, b.numbers), a.terms, a.modulus)
    return either(a, b, level_of(chosen), dtype)


def one_of(merged: Affine, cases: Sequence[tuple[Any, Affine]]) -> Affine:
    """A condition that is, in each thread, one of the cases whose mask holds that thread."""
    if any(merged is case for _, case in cases) or not merged.terms:
        return merged
    false, true = (
        functools.reduce(np.logical_or, (mask & case.may_be(x) for mask, case in cases)) for x in (False, True)
    )
    return Affine(_ZERO, {Unknown(merged.level, outcomes=(false, true)): 1})


def evaluate(op: Op, args: Sequence[Affine], bounds: Interval | None, *, exact: bool) -> Affine:
    """A pure operation. `exact` says that it cannot wrap. Floats stay unknown, since the GPU may round otherwise."""
    dtype = op.result.dtype
    if not dtype.is_float and not any(arg.terms for arg in args):
        return Affine(np.asarray(EVALUATORS[op.kind](op, *(arg.numbers for arg in args))))
    if op.kind == "where":
        chooser, a, b = args
        merged = either(a, b, chooser.level, dtype) if chooser.terms else by_thread(chooser.numbers, a, b, dtype)
        return one_of(merged, [(chooser.may_be(True), a), (chooser.may_be(False), b)]) if dtype is bool_ else merged
    level, found = least_level(args), None
    if dtype.is_integer and all(arg.dtype.is_integer for arg in op.args) and all(arg.is_small for arg in args):
        found = _integer_rule(op.kind, args, 0 if exact else min(1 << dtype.bits, _LARGE), dtype)
    if found is not None:
        return settled(found, dtype, level)
    result = Unknown(level, bounds, op.location)
    if dtype is bool_ and op.kind in ("not", "and", "or"):
        false, true = ([arg.may_be(outcome) for arg in args] for outcome in (False, True))
        if op.kind == "not":
            result.outcomes = true[0], false[0]
        else:
            result.outcomes = (
                (false[0] | false[1], true[0] & true[1])
                if op.kind == "and"
                else (false[0] & false[1], true[0] | true[1])
            )
    if op.kind in ("eq", "ne") and op.args[0].dtype.is_integer and (zero := weighted((1, args[0]), (-1, args[1]))):
        result.equation = op.kind == "eq", zero
    return Affine(_ZERO, {result: 1})


def _integer_rule(kind: str, args: Sequence[Affine], modulus: int, dtype: DType) -> Affine | None:
    if kind in ("add", "sub", "neg"):
        return weighted(*zip({"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[kind], args, strict=True), modulus=modulus)
    if kind == "stepped":
        return args[0]
    if kind == "cast":
        return _converted(args[0], modulus, min(1 << dtype.bits, _LARGE))
    if len(args) != 2:
        return None
    a, b = args[::-1] if kind in ("mul", "and", "or", "xor") and not args[0].terms else args
    amount = b.constant
    if kind == "mul" and amount is None:
        wraps = math.gcd(modulus, a.modulus, b.modulus)
        return weighted((a.divisor * b.divisor, unknown(least_level(args))), modulus=wraps)
    if kind in ("shl", "shr") and amount is not None and 0 <= amount < min(dtype.bits, 40):
        kind, amount = "mul" if kind == "shl" else "floordiv", 1 << amount
    elif kind == "and" and amount is not None and amount >= 0 and not amount & amount + 1:
        kind, amount = "mod", amount + 1
    if kind == "mul" and amount is not None:
        return weighted((amount, a), modulus=modulus)
    if kind in ("floordiv", "mod") and amount is not None and amount > 0:
        return (_quotient if kind == "floordiv" else _remainder)(a, amount)
    return _on_low_bits(kind, a, b) if kind in ("and", "or", "xor") and not b.terms else None


def _converted(value: Affine, modulus: int, capacity: int) -> Affine | None:
    if not value.modulus or value.modulus >= capacity:
        return Affine(value.numbers, value.terms, capacity if value.modulus else modulus)
    return weighted((1, Affine(value.numbers, value.terms)), (value.modulus, unknown(value.level)), modulus=modulus)


def _quotient(value: Affine, divisor: int) -> Affine | None:
    if math.gcd(value.stride, value.modulus) % divisor:
        return None
    whole = Affine(value.numbers // divisor, {each: multiple // divisor for each, multiple in value.terms.items()})
    # Threads with one quotient lie in one aligned run, so they wrap alike.
    return weighted((1, whole), (value.modulus // divisor, unknown(whole.level)))


def _remainder(value: Affine, divisor: int) -> Affine | None:
    kept = {each: multiple for each, multiple in value.terms.items() if multiple % divisor}
    if not kept and value.modulus % divisor == 0:
        return Affine(value.numbers % divisor)
    if level_of(value.numbers) == BLOCK or any(each.level == 1 for each in kept):
        return None  # nothing here tells threads apart, so the remainder's bounds are worth more
    return weighted((1, Affine(value.numbers, kept)), (math.gcd(divisor, value.modulus), unknown(value.level)))


def _on_low_bits(kind: str, value: Affine, mask: Affine) -> Affine | None:
    """A bitwise operation that leaves alone all the bits which the unknowns can change."""
    bits, stride = mask.numbers.astype(np.int64), math.gcd(value.stride, _LARGE)
    changed = ~bits if kind == "and" else bits
    if changed.min() < 0 or changed.max() >= stride:
        return None
    function = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}[kind]
    return Affine(function(value.numbers, bits), value.terms, value.modulus)
