"""What Python's own functions mean in a kernel."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import CompileError
from tilewright.frontend import constants, structs
from tilewright.frontend.frames import MAX_UNROLLED_TRIPS
from tilewright.language import complex_math, conversions, functions, operands, printing, trace
from tilewright.language.tile import Tile
from tilewright.language.vectors import componentwise


@dataclass(frozen=True, repr=False, eq=False)
class Span:
    """A `range` with a run-time bound."""

    start: Any
    stop: Any
    step: Any

    def __repr__(self) -> str:
        return "a range with run-time bounds"


class Partial(functools.partial[Any]):
    """A `functools.partial` that the kernel made itself, so that it needs no guard."""


def in_python(function: Callable[..., Any], *args: Any, inspected: Iterable[Any] | None = None) -> Any:
    """Call `function(*args)` in Python, under a guard if it may run the user's methods on the `inspected`."""
    read = functools.partial(function, *args)
    return trace.current().surroundings.result_of(read, args, args if inspected is None else inspected)


def compared(function: Callable[..., Any], *args: Any) -> Any:
    """Like `in_python`, for a function that may compare or hash all that its operands hold."""
    constants.note_comparison(*args)
    return in_python(function, *args, inspected=constants.contents(args))


def is_symbolic(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(is_symbolic, value))
    return isinstance(value, Tile)


def items_of(iterable: Any) -> tuple[Any, ...]:
    """List the items of something that can be unrolled."""
    if isinstance(iterable, Span):
        raise CompileError("only a `for` statement can walk over a range with run-time bounds")
    return constants.admit(in_python(listed, iterable), "this item")


def listed(iterable: Any) -> tuple[Any, ...]:
    items = tuple(itertools.islice(iterable, MAX_UNROLLED_TRIPS + 1))
    if len(items) > MAX_UNROLLED_TRIPS:
        raise CompileError(f"cannot unroll more than {MAX_UNROLLED_TRIPS} items", "Loop over a range instead.")
    return items


def truth(value: Any) -> bool | Tile:
    """Convert a value to a condition: a constant, or a run-time bool scalar."""
    if method := structs.method(value, "__bool__"):
        value = trace.current().call(method, value)
    if not isinstance(value, Tile):
        return in_python(bool, value)
    if operands.is_vector(value):
        advice = "Combine its components with any(...) or all(...), or choose among them with tw.where."
        raise CompileError(f"{value!r} is neither true nor false", advice)
    if value.size > 1:
        advice = "Use tw.where, `&`, `|` and `~` on its elements, or reduce it with .any() or .all()."
        raise CompileError(f"{value!r} is neither true nor false", advice)
    scalar = (value.reshape(()) if value.shape else value).astype(dtypes.bool_)
    return operands.known(scalar)


def negate(value: Any) -> Any:
    condition = truth(value)
    return ~condition if isinstance(condition, Tile) else not condition


def binary(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if operands.is_number(a) and operands.is_number(b):
        a, b = (conversions.to_tile(x) if isinstance(x, np.generic) else x for x in (a, b))
    elif isinstance(a, tuple) and isinstance(b, tuple) and function in (operator.eq, operator.ne):
        equal = len(a) == len(b) and _all([binary(operator.eq, x, y) for x, y in zip(a, b, strict=True)])
        return equal if function is operator.eq else negate(equal)
    elif hasattr(a, "tiles") or hasattr(b, "tiles"):
        operands.require_numbers(a, b)
    elif (isinstance(a, Tile) or isinstance(b, Tile)) and function in (operator.eq, operator.ne):
        return function is operator.ne
    try:
        return in_python(function, a, b) if function is operator.add else compared(function, a, b)
    except ZeroDivisionError:  # constants divide by zero as the device does
        rows: dict[Any, str] = {operator.truediv: "div", operator.floordiv: "floordiv", operator.mod: "mod"}
        return functions.elementwise(rows.get(function, "pow"), a, b)


def contains(item: Any, container: Any) -> Any:
    if method := structs.method(container, "__contains__"):
        return truth(trace.current().call(method, container, item))
    if not is_symbolic((item, container)):
        return compared(operator.contains, container, item)
    return _any([binary(operator.eq, item, other) for other in items_of(container)])


def _range(*bounds: Any) -> range | Span:
    numbers = [operands.known(bound) for bound in bounds]
    if not is_symbolic(tuple(numbers)) or len(numbers) > 3:
        return in_python(range, *numbers)
    if len(numbers) == 1:
        numbers.insert(0, 0)
    if len(numbers) == 2:
        numbers.append(1)
    return Span(*(operands.known(operands.to_scalar_index(x, "a bound of range")) for x in numbers))


def _reversed(iterable: Any) -> Any:
    if isinstance(iterable, Span):
        start, stop, step = iterable.start, iterable.stop, iterable.step
        last = start + (functions.cdiv(stop - start, step) - 1) * step
        return Span(last, start - step, -step)
    return iterable[::-1] if isinstance(iterable, range) else items_of(iterable)[::-1]


def _extreme(builtin: Any, pairwise: Callable[[Any, Any], Any], method: str) -> Callable[..., Any]:
    def extreme(*args: Any, **options: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Tile) and not operands.is_vector(args[0]):
            return getattr(args[0], method)(0)
        items = items_of(args[0]) if len(args) == 1 else args
        if options or not items or not all(map(operands.is_number, items)):
            return _by_key(builtin, items, options)
        return functools.reduce(pairwise, items)

    return extreme


def _by_key(builtin: Any, items: tuple[Any, ...], options: dict[str, Any]) -> Any:
    read = functools.partial(builtin, items, **options)
    surroundings = trace.current().surroundings
    if options.get("key") is None:
        return surroundings.result_of(read, items, constants.contents(items))
    result = read()
    surroundings.repeat(read, result, items)
    return result


def _print(*items: Any, **options: Any) -> None:
    printing.print_(*map(as_text, items), **{name: in_python(str, x) for name, x in options.items()})


def as_text(value: Any, spec: str = "", quoted: bool = False) -> printing.Text:
    if type(value) is tuple and not spec:
        value = tuple(as_text(item, quoted=True) for item in value)
    if is_symbolic(value) or isinstance(value, printing.Text) or type(value) is tuple:
        return printing.Text(tuple(printing.text_of(value, spec, quoted=quoted)))
    constants.key_by_identity(value)
    return printing.Text((compared(repr, value) if quoted else compared(format, value, spec),))


def _any(items: Any) -> Any:
    return functools.reduce(operator.or_, _truths(items), False)


def _all(items: Any) -> Any:
    return functools.reduce(operator.and_, _truths(items), True)


def _truths(items: Any) -> Iterable[Any]:
    """A tile of vectors gives a tile for each component."""
    return items != 0 if operands.is_vector(items) else map(truth, items_of(items))


def fold(function: Callable[[Any, Any], Any], items: Any, *initial: Any) -> Any:
    return functools.reduce(lambda a, b: trace.current().call(function, a, b), items_of(items), *initial)


def _map(function: Any, *iterables: Any) -> tuple[Any, ...]:
    return tuple(trace.current().call(function, *row) for row in zip(*map(items_of, iterables), strict=False))


def _isinstance(x: Any, kinds: Any) -> bool:
    """A value, or a tile, is an instance of its element type."""
    if isinstance(kinds, dtypes.DType):
        return isinstance(x, Tile | np.generic) and operands.common_type(x) is kinds
    if isinstance(kinds, tuple):
        return any(_isinstance(x, kind) for kind in kinds)
    return in_python(isinstance, x, kinds, inspected=[x])


def _to_float(x: Any) -> Tile:
    if x.shape:
        return conversions.promoted(x, trace.floats())
    return operands.weak_scalar(operands.to_value(x, dtypes.float64))


def to_int_by(rounding: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return componentwise(lambda x: rounding(x).astype(dtypes.int64))


def _round(x: Any, ndigits: Any = None) -> Any:
    if ndigits is not None:
        raise CompileError("`round` takes no digits at run time", "Write tw.rint(x * 10**digits) / 10**digits.")
    return to_int_by(functions.rint)(x)


# These serve every call.
ALWAYS: dict[Any, Callable[..., Any]] = {
    range: _range,
    reversed: _reversed,
    min: _extreme(min, functions.minimum, "min"),
    max: _extreme(max, functions.maximum, "max"),
    any: _any,
    all: _all,
    sum: lambda items, start=0: fold(operator.add, items, start),
    functools.reduce: fold,
    map: _map,
    print: _print,
    tuple: lambda items=(): items_of(items),
    list: lambda items=(): items_of(items),
    zip: lambda *iterables, strict=False: tuple(zip(*map(items_of, iterables), strict=strict)),
    enumerate: lambda items, start=0: tuple(enumerate(items_of(items), start)),
    len: lambda x: x.shape[0] if hasattr(x, "tiles") else in_python(len, x),
    isinstance: _isinstance,
    dict: lambda items=(), /, **named: in_python(dict, items) | named,
    functools.partial: Partial,
    slice: slice,
    callable: callable,
}
# These serve calls with a run-time argument. On constants, Python's own function runs.
ON_TILES: dict[Any, Callable[..., Any]] = {
    abs: functions.abs,
    pow: operator.pow,
    divmod: lambda a, b: (a // b, a % b),
    bool: truth,
    int: lambda x: x.astype(dtypes.int64),
    float: _to_float,
    complex: lambda real, imag=0: complex_math.make(real, imag),
    round: _round,
}

_PURE_BUILTINS = (
    abs, bin, bool, chr, complex, divmod, float, format, frozenset, hex, int, ord, pow, repr, round, sorted, str, type,
)  # fmt: skip
_PURE_MODULES = ("math", "cmath", "numpy", "itertools", "ml_dtypes", "ml_dtypes._finfo", "ml_dtypes._iinfo")
_DICT_READERS = ("get", "items", "keys", "values")


def is_pure(function: Any) -> bool:
    """Whether calling `function` on constants, while compiling, is the same as calling it in every block."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, dict):
        return function.__name__ in _DICT_READERS
    if isinstance(owner, int | float | complex | str | tuple | range | np.generic) or isinstance(function, np.ufunc):
        return True
    return getattr(function, "__module__", None) in _PURE_MODULES or any(function is f for f in _PURE_BUILTINS)
