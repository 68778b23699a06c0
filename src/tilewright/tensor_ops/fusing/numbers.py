"""Lets the Python numbers that a fused function takes at run time act as they do beside a tensor on the host.

A `float` parameter does so by itself. An int takes the other operand's type too, and so does what Python's operators
make of ints. Each has a *formula*, from which the host checks that it fits: a number, or a tuple of an operation's name
and its operands' formulas.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType, float64, int64
from tilewright.language import arithmetic, complex_math, functions, operands
from tilewright.language.tile import PythonInt, Tile

_OPERAND = "operand"  # the operation that gives an operand, by its number


def python_int(scalar: Tile, term: int) -> PythonInt:
    return PythonInt(scalar._value, (_OPERAND, term))


def python_complex(scalar: Tile) -> Tile:
    """Make a complex128 untyped."""
    return complex_math.make(*(operands.weak_scalar(part._value) for part in scalar._leaves))


def are_python_numbers(xs: Sequence[Any]) -> bool:
    """Whether they all are, and one is an int that is known only at run time."""
    others = [x for x in xs if not isinstance(x, PythonInt)]
    return len(others) < len(xs) and all(operands.is_number(x) and operands.is_weak(x) for x in others)


def as_floats(xs: Sequence[Any]) -> list[Any]:
    return [operands.weak_scalar(operands.to_value(x, float64)) if isinstance(x, PythonInt) else x for x in xs]


def operate(name: str, /, *xs: Any) -> Any:
    """What a tile's operators do in a fused function."""
    if not are_python_numbers(xs):
        return functions.elementwise(name, *xs)
    if name == "div" or operands.common_type(*xs) is not int64:
        return functions.elementwise(name, *as_floats(xs))
    result = functions.elementwise(name, *xs)
    formula = (name, *(x.formula if isinstance(x, PythonInt) else x for x in xs))
    return PythonInt(result._value, formula) if result.dtype is int64 else result


def range_check(formula: Any, dtype: DType, terms: Sequence[int]) -> Callable[..., None]:
    """Make a function of the operands numbered `terms`, which raises unless `dtype` holds the formula's value."""
    least, greatest = dtype.limits

    def check(*values: int) -> None:
        if not least <= (value := _value_of(formula, dict(zip(terms, values, strict=True)))) <= greatest:
            dtypes.literal(value, dtype)

    return check


def _value_of(formula: Any, given: Mapping[int, int]) -> int:
    if not isinstance(formula, tuple):
        return formula
    name, *parts = formula
    return (
        given[parts[0]] if name == _OPERAND else arithmetic.on_literals(name, tuple(_value_of(x, given) for x in parts))
    )
