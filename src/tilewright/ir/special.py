"""The meaning of the element-wise operations that NumPy lacks, on Python numbers. Where `math` raises, they do as C."""

from __future__ import annotations

import math

_WRAPS_TO_ZERO = 66  # so many consecutive integers have 2**64 among their factors


def gamma(x: float) -> float:
    if x < 0 and (math.isinf(x) or x.is_integer()):
        return math.nan
    try:
        return math.gamma(x)
    except (ValueError, OverflowError):  # at or beside zero, or for a large x
        return math.copysign(math.inf, x)


def lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def remainder(x: float, y: float) -> float:
    try:
        return math.remainder(x, y)
    except ValueError:
        return math.nan


def isqrt(n: int) -> int:
    return math.isqrt(max(n, 0))


def perm(n: int, k: int) -> int:
    """Right in its low 64 bits."""
    return math.perm(n, k) if 0 <= k <= n and k < _WRAPS_TO_ZERO else 0


def comb(n: int, k: int, greatest: int) -> int:
    if not 0 <= k <= n:
        return 0
    return greatest if min(k, n - k) > 64 else min(math.comb(n, k), greatest)
