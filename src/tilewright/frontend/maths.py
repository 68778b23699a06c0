"""What the functions of `math` mean on run-time values. On constants, Python's own run."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

from tilewright import dtypes
from tilewright.frontend import library
from tilewright.language import conversions, float_parts, functions, operands, sums, trace
from tilewright.language.float_parts import float_type, in_wide, rounded
from tilewright.language.functions import elementwise
from tilewright.language.vectors import componentwise
from tilewright.language.windows import View


def _times(factor: float) -> Callable[[Any], Any]:
    return componentwise(lambda x: rounded(in_wide(x) * factor, float_type(x)))


@componentwise
def _hypot(*xs: Any) -> Any:
    first, *others = map(in_wide, xs)
    return rounded(functools.reduce(functions.hypot, others, first) if others else abs(first), float_type(*xs))


def _nextafter(x: Any, y: Any, /, *, steps: Any = None) -> Any:
    if steps is None or (type(steps) is int and steps == 1):
        return float_parts.nextafter(x, y)
    _integers("steps", steps)
    if isinstance(steps, int) and steps < 0:
        raise ValueError("steps must be a non-negative integer")
    return float_parts.stepped(x, y, steps)


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    if any(isinstance(tolerance, int | float) and tolerance < 0 for tolerance in (rel_tol, abs_tol)):
        raise ValueError("tolerances must be non-negative")
    return _within(a, b, rel_tol, abs_tol)


@componentwise
def _within(a: Any, b: Any, relative: Any, absolute: Any) -> Any:
    a, b = (_beside(x, a, b) for x in (a, b))
    gap = abs(a - b)
    is_near = (gap <= relative * functions.maximum(abs(a), abs(b))) | (gap <= absolute)
    return (a == b) | (is_near & functions.isfinite(a) & functions.isfinite(b))


def _beside(x: Any, *others: Any) -> Any:
    """Convert to the float, of at least 32 bits, in which `x` meets the others."""
    return x * 1.0 if operands.is_weak(x) else conversions.promoted(x, dtypes.widened(float_type(*others)))


def _integers(name: str, *xs: Any) -> dtypes.DType:
    dtype = operands.common_type(*xs)
    if not dtype.is_integer and dtype is not dtypes.bool_:
        raise TypeError(f"`{name}` applies to integers, not to {dtype}")
    return dtype


def _in_64_bits(name: str, *xs: Any) -> list[Any]:
    """Python's integers do not wrap, so those that grow fast get all the room that there is."""
    dtype = dtypes.uint64 if _integers(name, *xs) is dtypes.uint64 else dtypes.int64
    return [conversions.promoted(x, dtype) for x in xs]


def _gcd(first: Any, *others: Any) -> Any:
    return functools.reduce(functools.partial(elementwise, "gcd"), others or (0,), first)


@componentwise
def _lcm(*xs: Any) -> Any:
    first, *others = map(abs, _in_64_bits("lcm", *xs))
    return functools.reduce(lambda a, b: a // _gcd(a, b) * b, others, first)


@componentwise
def _perm(n: Any, k: Any = None, name: str = "perm") -> Any:
    return elementwise("perm", *_in_64_bits(name, n, n if k is None else k))


def _numbers(iterable: Any) -> tuple[Any, ...]:
    """List what a function of a sequence is given. A row of a tensor is one too, if its length is a constant."""
    if not isinstance(iterable, View) or iterable.ndim != 1:
        return library.items_of(iterable)
    length = operands.known(iterable.shape[0])
    if not isinstance(length, int):
        raise TypeError(f"the length of this view of {iterable._name} must be a constant; slice it, as in x[i, :3]")
    return tuple(iterable[i] for i in library.listed(range(length)))  # type: ignore[index]


def _on_sequences(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Only a sequence's items tell whether it is a constant."""

    def call(*iterables: Any) -> Any:
        sequences = tuple(map(_numbers, iterables))
        if len({len(sequence) for sequence in sequences}) > 1:
            lengths = " and ".join(str(len(sequence)) for sequence in sequences)
            raise ValueError(f"`{name}` needs sequences of one length, not {lengths}")
        if library.is_symbolic(sequences):
            return function(*sequences)
        return library.compared(getattr(math, name), *sequences)

    return call


def _dist(p: tuple[Any, ...], q: tuple[Any, ...]) -> Any:
    differences = (_beside(a, *p, *q) - _beside(b, *p, *q) for a, b in zip(p, q, strict=True))
    return rounded(_hypot(*differences), float_type(*p, *q))


def _sumprod(p: tuple[Any, ...], q: tuple[Any, ...]) -> Any:
    numbers = (*p, *q)
    are_real = all(operands.is_number(x) and operands.common_type(x).is_real for x in numbers)
    if are_real and operands.common_type(*numbers).is_float:
        return sums.dot(*numbers)
    call = trace.current().call
    return library.fold(operator.add, tuple(call(operator.mul, a, b) for a, b in zip(p, q, strict=True)), 0)


def _with_signature(builtin: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Have a call with the wrong arguments refused under the name that the user wrote."""
    if not builtin.__text_signature__:
        return function

    def call(*args: Any, **options: Any) -> Any:
        try:
            inspect.signature(builtin).bind(*args, **options)
        except TypeError as error:
            raise TypeError(f"cannot call math.{builtin.__name__}{inspect.signature(builtin)}: {error}") from None
        return function(*args, **options)

    return call


def _table(meanings: dict[str, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Key these by the functions of `math`, of which some need a later Python."""
    builtins = {getattr(math, name): function for name, function in meanings.items() if hasattr(math, name)}
    return {builtin: _with_signature(builtin, function) for builtin, function in builtins.items()}


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(functions, name) for name in dir(math) if name[0] != "_" and hasattr(functions, name)},
    **{name: getattr(float_parts, name) for name in ("ldexp", "frexp", "modf", "ulp")},
    **{name: library.to_int_by(getattr(functions, name)) for name in ("floor", "ceil", "trunc")},
    "fabs": lambda x: functions.abs(x * 1.0),
    "pow": lambda a, b: (a * 1.0) ** b,
    "log": functions.log_to_base,
    "degrees": _times(180 / math.pi),
    "radians": _times(math.pi / 180),
    "hypot": _hypot,
    "remainder": functools.partial(elementwise, "remainder"),
    "nextafter": _nextafter,
    "isclose": _isclose,
    "gcd": _gcd,
    "lcm": _lcm,
    "isqrt": functools.partial(elementwise, "isqrt"),
    "comb": componentwise(lambda n, k: elementwise("comb", *_in_64_bits("comb", n, k))),
    "perm": _perm,
    "factorial": functools.partial(_perm, name="factorial"),
}
_OF_SEQUENCES: dict[str, Callable[..., Any]] = {
    "dist": _on_sequences("dist", _dist),
    "fsum": _on_sequences("fsum", lambda items: sums.fsum(*items)),
    "sumprod": _on_sequences("sumprod", _sumprod),
    "prod": lambda items, start=1: library.fold(operator.mul, _numbers(items), start),
}

# As in `library`, the first serves calls with a run-time argument, and the second every call.
ON_TILES, ALWAYS = _table(_ELEMENTWISE), _table(_OF_SEQUENCES)
