"""Integers that note every question asked of them, for concolic execution.

Code that runs on `Symbol`s takes the path that their values choose, and leaves that path's conditions in their `Trace`.
It takes the same path for any other values that meet those. A symbol is no `int`, so no answer escapes unnoted.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

Interval = tuple[int, int]
Monomial = tuple[str, ...]  # a product of variables
Terms = tuple[tuple[Monomial, int], ...]  # a polynomial without its constant, sorted

# A variable is taken to stay within the first of these that holds it, which settles most questions about overflow.
_MAGNITUDES = (2**24, 2**31, 2**65)


class TooSpecificError(Exception):
    """The traced code needs a number's very value."""


@dataclass
class Within:
    """A condition on a polynomial. None is no bound."""

    terms: Terms
    low: int | None = None
    high: int | None = None


@dataclass
class Comparison:
    left: Symbol | Opaque
    operator: str
    right: Any


class Trace:
    def __init__(self) -> None:
        self.conditions: list[Within | Comparison] = []  # in an order that guards each division and call
        self.definitions: dict[str, tuple[str, tuple[Any, ...]]] = {}  # of derived variables: a template, and operands
        self._derived: dict[Any, Symbol] = {}
        self._ranges: dict[Terms, Interval] = {}
        self._assumed: dict[Terms, Within] = {}
        self._unequal: set[Any] = set()

    def variable(self, name: str, value: int, *, is_size: bool) -> Any:
        """An input. A size of 0 or 1 is special to nearly all code, so it stays a plain number."""
        most = next(magnitude for magnitude in _MAGNITUDES if abs(value) < magnitude) - 1
        low, high = -most, most
        if is_size:
            low, high = (value, value) if value in (0, 1) else (2, most) if value > 0 else (-most, -1)
        symbol = self._atom(name, value, (low, high))
        self._assumed[symbol.terms] = condition = Within(symbol.terms, low, high)
        self.conditions.append(condition)
        return value if low == high else symbol

    def derived(self, template: str, operands: tuple[Any, ...], value: int, interval: Interval) -> Any:
        """A variable for a result that is no polynomial."""
        if interval[0] == interval[1]:
            return value
        key = template, *((x.terms, x.constant) if isinstance(x, Symbol) else x for x in operands)
        if key not in self._derived:
            name = f"d{len(self.definitions)}"
            self.definitions[name] = template, operands
            self._derived[key] = self._atom(name, value, interval)
        return self._derived[key]

    def _atom(self, name: str, value: int, interval: Interval) -> Symbol:
        terms = (((name,), 1),)
        self._ranges[terms] = interval
        return Symbol(self, terms, 0, value, interval)

    def range_of(self, x: Symbol) -> Interval:
        low = high = x.constant
        for monomial, coefficient in x.terms:
            least, most = _product(self._range_of_monomial(monomial), (coefficient, coefficient))
            low, high = low + least, high + most
        terms, scale = _primitive(x.terms)
        if terms in self._ranges:
            least, most = _product(self._ranges[terms], (scale, scale))
            low, high = max(low, least + x.constant), min(high, most + x.constant)
        return max(low, x.interval[0]), min(high, x.interval[1])

    def _range_of_monomial(self, monomial: Monomial) -> Interval:
        found = 1, 1
        for name in monomial:
            found = _product(found, self._ranges[(((name,), 1),)])
        low, high = self._ranges.get(((monomial, 1),), found)
        return max(low, found[0]), min(high, found[1])

    def is_nonnegative(self, x: Symbol) -> bool:
        low, high = self.range_of(x)
        if low < 0 <= high:
            self._assume_nonnegative(x if x.value >= 0 else -x - 1)
        return x.value >= 0

    def is_zero(self, x: Symbol) -> bool:
        low, high = self.range_of(x)
        if x.value == 0 or 0 in (low, high):
            return x >= 0 and x <= 0
        if low < 0 < high and (x.terms, x.constant) not in self._unequal:
            self._unequal.add((x.terms, x.constant))
            self.conditions.append(Comparison(x, "!=", 0))
        return False

    def _assume_nonnegative(self, x: Symbol) -> None:
        """A tighter bound on a polynomial replaces the earlier one."""
        terms, scale = _primitive(x.terms)
        if terms not in self._assumed:
            self._assumed[terms] = Within(terms)
            self.conditions.append(self._assumed[terms])
        condition = self._assumed[terms]
        low, high = self.range_of(Symbol(self, terms, 0, 0, _ANY))
        if scale > 0:
            low = condition.low = max(low, -(x.constant // scale))
        else:
            high = condition.high = min(high, x.constant // -scale)
        self._ranges[terms] = low, high


_ANY = -(2**4096), 2**4096


def _primitive(terms: Terms) -> tuple[Terms, int]:
    """Split off the common factor, so that all multiples of a polynomial share what is known of it."""
    scale = math.gcd(*(coefficient for _, coefficient in terms)) * (1 if terms[0][1] > 0 else -1)
    return tuple((monomial, coefficient // scale) for monomial, coefficient in terms), scale


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def _too_specific(self: Any, *operands: Any) -> NoReturn:
    raise TooSpecificError


class Symbol:
    """A polynomial in a trace's variables, with the value that it has in this run and bounds for any other."""

    __slots__ = ("constant", "interval", "terms", "trace", "value")

    def __init__(self, trace: Trace, terms: Terms, constant: int, value: int, interval: Interval) -> None:
        self.trace, self.terms, self.constant, self.value, self.interval = trace, terms, constant, value, interval

    def _with(self, polynomial: dict[Monomial, int], value: int, interval: Interval) -> Any:
        constant = polynomial.pop((), 0)
        terms = tuple(sorted(term for term in polynomial.items() if term[1]))
        return Symbol(self.trace, terms, constant, value, interval) if terms else value

    def __add__(self, other: Any) -> Any:
        total = _polynomial(self)
        for monomial, coefficient in _polynomial(other).items():
            total[monomial] = total.get(monomial, 0) + coefficient
        (a, b), (c, d) = _range(self), _range(other)
        return self._with(total, self.value + value_of(other), (a + c, b + d))

    def __mul__(self, other: Any) -> Any:
        total: dict[Monomial, int] = {}
        for left, a in _polynomial(self).items():
            for right, b in _polynomial(other).items():
                monomial = tuple(sorted(left + right))
                total[monomial] = total.get(monomial, 0) + a * b
        return self._with(total, self.value * value_of(other), _product(_range(self), _range(other)))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __floordiv__(self, other: Any) -> Any:
        if isinstance(other, int) and all(coefficient % other == 0 for _, coefficient in self.terms):
            quotients = {monomial: coefficient // other for monomial, coefficient in _polynomial(self).items()}
            return self._with(quotients, self.value // other, _ANY)
        return _quotient(self.trace, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(self.trace, other, self)

    def __mod__(self, other: Any) -> Any:
        if isinstance(other, int) and all(coefficient % other == 0 for _, coefficient in self.terms):
            return self.value % other
        return _remainder(self.trace, self, other)

    def __rmod__(self, other: Any) -> Any:
        return _remainder(self.trace, other, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __and__(self, other: Any) -> Any:
        size = 1 << max(abs(end) for x in (self, other) for end in _range(x)).bit_length()
        tops = [high for low, high in map(_range, (self, other)) if low >= 0]
        interval = (0, min(tops)) if tops else (-size, size)
        return self.trace.derived("{} & {}", (self, other), self.value & value_of(other), interval)

    __rand__ = __and__

    def __lshift__(self, other: Any) -> Any:
        return self * 2**other

    def __rlshift__(self, other: Any) -> Any:
        return other * 2**self

    def __rshift__(self, other: Any) -> Any:
        return self // 2**other

    def __rrshift__(self, other: Any) -> Any:
        return other // 2**self

    def __rpow__(self, base: int) -> int:
        return base ** pinned(self)

    def bit_length(self) -> int:
        size, bits = abs(self), self.value.bit_length()
        is_in_octave = (1 << bits) // 2 <= size < 1 << bits  # asking makes it a condition
        assert is_in_octave
        return bits

    def __ge__(self, other: Any) -> bool:
        gap = self - other
        return self.trace.is_nonnegative(gap) if isinstance(gap, Symbol) else gap >= 0

    def __gt__(self, other: Any) -> bool:
        return self >= other + 1

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __eq__(self, other: Any) -> bool:
        if other is None:
            return False
        gap = self - other
        return self.trace.is_zero(gap) if isinstance(gap, Symbol) else gap == 0

    def __bool__(self) -> bool:
        return self != 0

    __hash__ = __index__ = __float__ = __truediv__ = __rtruediv__ = _too_specific
    __or__ = __ror__ = __xor__ = __rxor__ = __pow__ = __invert__ = __pos__ = _too_specific


def value_of(x: Any) -> Any:
    """What a symbol or an opaque result is in this run. Asking leaves no condition."""
    return x.value if isinstance(x, Symbol | Opaque) else x


def _polynomial(x: Any) -> dict[Monomial, int]:
    if isinstance(x, Symbol):
        return {(): x.constant, **dict(x.terms)}
    if not isinstance(x, int):
        raise TooSpecificError
    return {(): x}


def _range(x: Any) -> Interval:
    return x.trace.range_of(x) if isinstance(x, Symbol) else (x, x)


def _quotient(trace: Trace, a: Any, b: Any) -> Any:
    if b < 0:
        a, b = -a, -b
    value = value_of(a) // value_of(b)
    corners = [x // y for x in _range(a) for y in _positive_range(b)]
    return trace.derived("{} // {}", (a, b), value, (min(corners), max(corners)))


def _remainder(trace: Trace, a: Any, b: Any) -> Any:
    if b < 0:
        return -(-a % -b)
    value = value_of(a) % value_of(b)
    return trace.derived("{} % {}", (a, b), value, (0, _positive_range(b)[1] - 1))


def _positive_range(divisor: Any) -> Interval:
    if divisor < 1:
        raise ZeroDivisionError
    low, high = _range(divisor)
    return max(low, 1), high


class Opaque:
    """The result of a call that is not traced. The generated code makes the call itself."""

    __slots__ = ("arguments", "function", "trace", "value")

    def __init__(self, trace: Trace, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.trace, self.function, self.arguments = trace, function, arguments
        self.value = function(*map(value_of, arguments))

    __hash__ = __eq__ = __bool__ = _too_specific


def opaque(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a pure function without tracing it. On plain arguments this is just the call."""
    trace = next((x.trace for x in arguments if isinstance(x, Symbol | Opaque)), None)
    return function(*arguments) if trace is None else Opaque(trace, function, arguments)


def field(record: Any, name: str) -> Any:
    return opaque(operator.attrgetter(name), record)


def pinned(x: Any) -> Any:
    """Return the plain value, on the condition that it stays the same."""
    if isinstance(x, Symbol | Opaque):
        x.trace.conditions.append(Comparison(x, "==", x.value))
    return value_of(x)
