"""Python values as a kernel's constants: which are allowed, and when two of them compile alike."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
import functools
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from tilewright.dtypes import DType, host_data
from tilewright.errors import CompileError
from tilewright.ir.tables import Table
from tilewright.language import conversions, tables


class _Missing:
    def __repr__(self) -> str:
        return "<missing>"


MISSING: Any = _Missing()
MAX_DEPTH = 16  # of containers, beyond which a fingerprint does not look
CONTAINERS = (tuple, list, dict, set, frozenset)

# The families of callables whose members some kernel has told apart by more than their contents. See `_family`.
_BY_IDENTITY: set[Any] = set()


class _Identity:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target


def fingerprint(value: Any, depth: int = 0) -> Any:
    """Make a hashable key, equal for two constants only if they compile alike: 1, 1.0 and True all differ."""
    kind = type(value)
    if kind in (int, str, DType, Table) or value is None:
        return value
    if kind in (bool, float, complex, range, bytes) or isinstance(value, np.dtype):
        return kind, repr(value)
    if isinstance(value, np.generic) or host_data.type_of_value(value):
        return kind, host_data.type_of_value(value) or value.dtype, value.tobytes()
    if depth > MAX_DEPTH:
        return _Identity(value)
    if isinstance(value, tuple | list):
        return kind, *[fingerprint(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return kind, *[fingerprint(item, depth + 1) for pair in value.items() for item in pair]
    if isinstance(value, set | frozenset):
        return kind, frozenset(fingerprint(item, depth + 1) for item in value)
    if kind is MethodType:
        return kind, value.__func__, _Identity(value.__self__)
    if kind is BuiltinMethodType:
        return kind, value.__name__, fingerprint(value.__self__, depth + 1)
    return _Identity(value)


def changes_in_place(value: Any) -> bool:
    """Whether the fingerprint of this very object may be another one later."""
    if isinstance(value, tuple | frozenset):
        return any(map(changes_in_place, value))
    if type(value) is BuiltinMethodType:
        return changes_in_place(value.__self__)
    return isinstance(value, list | dict | set | np.void | np.ndarray)


def constant_key(value: Any, depth: int = 0) -> Any:
    """Like `fingerprint`, but a lambda that is made anew for every launch is still the same constant."""
    kind = type(value)
    if kind is tuple:
        return kind, *[constant_key(item, depth) for item in value]
    if kind is FunctionType and depth < 4 and not (_BY_IDENTITY and _family(value) in _BY_IDENTITY):
        cells = [attribute_or_missing(cell, "cell_contents") for cell in value.__closure__ or ()]
        state = [constant_key(item, depth + 1) for item in (*cells, *(value.__defaults__ or ()), *vars(value).items())]
        return _Identity(value.__code__), id(value.__globals__), fingerprint(value.__kwdefaults__), *state
    if kind is functools.partial and kind not in _BY_IDENTITY:
        return kind, constant_key((value.func, value.args, (*value.keywords.items(),), *vars(value).items()), depth)
    return fingerprint(value)


def _family(value: Any) -> Any:
    """Name the callables that `constant_key` may take for this one: closures of the same code, or all partials."""
    return _Identity(value.__code__) if type(value) is FunctionType else functools.partial


def key_by_identity(value: Any) -> None:
    """From now on, key this callable's family by identity: a kernel has read more than `constant_key` holds."""
    if type(value) in (FunctionType, functools.partial):
        _BY_IDENTITY.add(_family(value))


def note_comparison(*values: Any) -> None:
    """Note that these are compared or hashed, which tells apart any two callables of one family among them."""
    counts = collections.Counter(_family(x) for x in contents(values) if type(x) in (FunctionType, functools.partial))
    _BY_IDENTITY.update(key for key, count in counts.items() if count > 1)


def contents(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield a value, and all that it holds in containers, as far down as a fingerprint looks."""
    yield value
    if isinstance(value, CONTAINERS) and depth < MAX_DEPTH:
        for item in (*dict.keys(value), *dict.values(value)) if isinstance(value, dict) else value:
            yield from contents(item, depth + 1)


def is_constant(value: Any) -> bool:
    """Whether `value` may be passed as a `tw.Const`."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    simple = int | float | complex | str | np.generic | np.dtype | enum.Enum | Table | None
    is_dtype = type(value).__name__ == "dtype"
    return isinstance(value, simple) or callable(value) or is_dtype or host_data.type_of_value(value) is not None


def attribute_or_missing(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):  # an empty cell raises ValueError
        return MISSING


def by_value(result: Any) -> Any:
    """Replace an immutable object that an operation makes anew each time with its contents, for `fingerprint`."""
    if isinstance(result, Fraction | Decimal):
        return repr(result)
    if dataclasses.is_dataclass(result) and not isinstance(result, type) and result.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return type(result), *(by_value(getattr(result, field.name)) for field in dataclasses.fields(result))
    return result


def admit_keywords(values: dict[Any, Any]) -> dict[Any, Any]:
    """Admit keyword arguments. The callee may never use them, so a tensor among them is no error yet."""
    admitted = dict(values)
    for name, value in values.items():
        with contextlib.suppress(CompileError):
            admitted[name] = admit(value, str(name))
    return admitted


def admit(value: Any, name: str) -> Any:
    """Bring a Python value into a kernel: a list as a tuple, a vector as a tile, a table as a view, and no tensor."""
    if type(value) is Table:
        return tables.view_of(value, name)
    if dtype := host_data.type_of_value(value):
        return conversions.constant(value, dtype)
    if hasattr(type(value), "__dlpack__") and not isinstance(value, np.generic):
        advice = "Pass it as a tw.In parameter."
        raise CompileError(f"`{name}` is a tensor, and a tensor reaches a kernel only as an argument", advice)
    if type(value) in (list, tuple):
        return tuple(admit(item, name) for item in value)
    return value
