"""Sums of a few floats that lose nothing to cancellation. They keep the error of each rounding as another float."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import dtypes
from tilewright.errors import CompileError
from tilewright.language import conversions, functions
from tilewright.language.arithmetic import where
from tilewright.language.float_parts import float_type, rounded
from tilewright.language.tile import Tile
from tilewright.language.vectors import componentwise

MAX_EXACT_TERMS = 64  # the code grows with the square


def _two_sum(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    """Knuth's: the rounded sum, and what it misses."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _wide(xs: Sequence[Any]) -> list[Tile]:
    dtype = dtypes.widened(float_type(*xs))
    return [conversions.promoted(x, dtype) for x in xs]


@componentwise
def fsum(*xs: Any) -> Any:
    """The exact sum, rounded once, by Shewchuk's expansions."""
    if len(xs) > MAX_EXACT_TERMS:
        advice = "Add more than that in float64: in a loop, or as tile.astype(tw.float64).sum()."
        raise CompileError(f"`fsum` takes up to {MAX_EXACT_TERMS} run-time terms, not {len(xs)}", advice)
    terms = _wide(xs)
    partials: list[Tile] = []  # their bits do not overlap, and but for zeros they grow
    for term in terms:
        for i, partial in enumerate(partials):
            term, partials[i] = _two_sum(term, partial)
        partials.append(term)
    exact = _rounded_once(partials)
    return rounded(where(functions.isfinite(exact), exact, sum(terms)), float_type(*xs))


def _rounded_once(partials: Sequence[Tile]) -> Tile:
    """Add from the top until a sum is inexact. If that was a tie, the next partial that is not zero breaks it."""
    high = partials[-1] + 0.0
    low: Any = 0.0
    rest: Any = 0.0
    for partial in reversed(partials[:-1]):
        total, error = _two_sum(high, partial)
        is_exact = low == 0
        rest = where((low != 0) & (rest == 0), partial, rest)
        high, low = where(is_exact, total, high), where(is_exact, error, low)
    twice = low + low
    other = high + twice
    is_past_tie = (other - high == twice) & (((low > 0) & (rest > 0)) | ((low < 0) & (rest < 0)))
    return where(is_past_tie, other, high)


@componentwise
def dot(*xs: Any) -> Any:
    """The sum of the first half's products with the second's, as if in twice the precision (Ogita, Rump and Oishi)."""
    wide, count = _wide(xs), len(xs) // 2
    total = errors = conversions.promoted(0.0, wide[0].dtype)
    for a, b in zip(wide[:count], wide[count:], strict=True):
        product = a * b
        total, error = _two_sum(total, product)
        errors += error + functions.fma(a, b, -product)
    return rounded(where(functions.isfinite(errors), total + errors, total), float_type(*xs))
