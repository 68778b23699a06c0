"""Interval arithmetic on unbounded integers. The caller deals with results that would wrap."""

import operator
from collections.abc import Callable

Interval = tuple[int, int]
TRUE, FALSE, EITHER = (1, 1), (0, 0), (0, 1)


def hull(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), max(a[1], b[1])


def within(a: Interval, limits: Interval) -> bool:
    return limits[0] <= a[0] and a[1] <= limits[1]


def are_disjoint(a: Interval, b: Interval) -> bool:
    return a[1] < b[0] or b[1] < a[0]


def _corners(function: Callable[[int, int], int], a: Interval, b: Interval) -> Interval:
    results = [function(x, y) for x in a for y in b]
    return min(results), max(results)


def _quotient(divide: Callable[[int, int], int]) -> Callable[[Interval, Interval], Interval]:
    def rule(a: Interval, b: Interval) -> Interval:
        if b[0] > 0 or b[1] < 0:
            return _corners(divide, a, b)
        size = max(-a[0], a[1])  # the divisor may be 0, which gives 0
        return (0, size) if a[0] >= 0 and b[0] >= 0 else (-size, size)

    return rule


def _modulo(a: Interval, b: Interval) -> Interval:
    if b[0] == b[1] > 0 and a[0] // b[0] == a[1] // b[0]:
        return a[0] % b[0], a[1] % b[0]
    low, high = min(b[0] + 1, 0), max(b[1] - 1, 0)
    if a[0] >= 0:
        high = min(high, a[1])
    return low, high


def _shift(function: Callable[[int, int], int]) -> Callable[[Interval, Interval], Interval | None]:
    return lambda a, b: _corners(function, a, b) if within(b, (0, 63)) else None


def _and(a: Interval, b: Interval) -> Interval | None:
    if a[0] == a[1] and b[0] == b[1]:
        return a[0] & b[0], a[0] & b[0]
    tops = [x[1] for x in (a, b) if x[0] >= 0]
    return (0, min(tops)) if tops else None


def _or(a: Interval, b: Interval) -> Interval | None:
    if a[0] < 0 or b[0] < 0:
        return None
    bits = max(a[1], b[1]).bit_length()
    return max(a[0], b[0]), 2**bits - 1


def _xor(a: Interval, b: Interval) -> Interval | None:
    either = _or(a, b)
    return None if either is None else (0, either[1])


def _equal(a: Interval, b: Interval) -> Interval:
    if are_disjoint(a, b):
        return FALSE
    return TRUE if a[0] == a[1] == b[0] == b[1] else EITHER


def opposite(a: Interval) -> Interval:
    """Negate a condition."""
    return 1 - a[1], 1 - a[0]


# A rule gives None where it knows nothing.
RULES: dict[str, Callable[..., Interval | None]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": lambda a, b: _corners(operator.mul, a, b),
    "neg": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (max(a[0], -a[1], 0), max(-a[0], a[1])),
    "floordiv": _quotient(operator.floordiv),
    "cdiv": _quotient(lambda x, y: -(-x // y)),
    "mod": _modulo,
    "shl": _shift(operator.lshift),
    "shr": _shift(operator.rshift),
    "and": _and,
    "or": _or,
    "xor": _xor,
    "minimum": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "maximum": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "popcount": lambda a: (0, 64),
    "clz": lambda a: (0, 64),
    "lt": lambda a, b: (int(a[1] < b[0]), int(a[0] < b[1])),
    "le": lambda a, b: (int(a[1] <= b[0]), int(a[0] <= b[1])),
    "eq": _equal,
    "ne": lambda a, b: opposite(_equal(a, b)),
    **dict.fromkeys(("cast", "broadcast", "reshape", "permute", "slice"), lambda a: a),
    "take": lambda source, *indices: source,
}
