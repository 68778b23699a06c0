"""What a kernel read from the Python around it, and the cheapest way to notice that it has changed.

A name or an attribute is looked up again. An operation on an object of the user's is repeated. Where that is not
possible, the guard never holds, so that each launch runs the frontend again and compares the programs.
"""

from __future__ import annotations

import enum
import functools
import keyword
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import Location
from tilewright.frontend import constants
from tilewright.frontend.constants import CONTAINERS, MISSING, attribute_or_missing, fingerprint
from tilewright.ir.tables import Table
from tilewright.language import trace

_PLAIN = (bool, int, float, complex, str, bytes, range, slice, type(None), type(...), DType, Table, *CONTAINERS)
_NOT_THE_USERS = ("enum", "collections", "tilewright")
_PROTOCOLS = (
    "__bool__", "__len__", "__iter__", "__getitem__", "__contains__", "__eq__", "__lt__", "__hash__", "__index__",
    "__float__",
)  # fmt: skip
_TEXT_PROTOCOLS = ("__format__", "__str__", "__repr__")


@dataclass(frozen=True, eq=False)
class Guard:
    """`read()` gave a value whose fingerprint was `key`. `lookup` is the same reading as Python code on `holder`."""

    read: Callable[[], Any]
    key: Any
    location: Location | None
    lookup: str = ""
    holder: Any = None
    seen: Any = None  # if `lookup` finds this very object, nothing has changed

    def holds(self) -> bool:
        try:
            return bool(fingerprint(self.read()) == self.key)
        except Exception:  # compiling again will report it
            return False


class Surroundings:
    """Reads Python objects for a kernel, and keeps a guard on each reading."""

    def __init__(self) -> None:
        self._guards: dict[Any, Guard] = {}

    @property
    def guards(self) -> list[Guard]:
        return list(self._guards.values())

    def item(self, namespace: Mapping[str, Any], name: str) -> Any:
        return self._look_up(namespace, f".get({name!r}, MISSING)", functools.partial(namespace.get, name, MISSING))

    def attribute(self, holder: Any, name: str) -> Any:
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        lookup = f".{name}" if is_plain else f".__getattribute__({name!r})"
        return self._look_up(holder, lookup, functools.partial(attribute_or_missing, holder, name))

    def _look_up(self, holder: Any, lookup: str, read: Callable[[], Any]) -> Any:
        value = read()
        if constants.changes_in_place(value):  # finding the same object again would prove nothing
            guard = Guard(read, fingerprint(value), _here())
        else:
            guard = Guard(read, fingerprint(value), _here(), lookup, holder, seen=value)
        self._guards[id(holder), lookup] = guard
        return value

    def result_of(self, read: Callable[[], Any], operands: Any, inspected: Iterable[Any]) -> Any:
        """Run `read`, a Python operation on `operands`, and guard it if it may call methods of the `inspected`."""
        result = read()
        if any(map(is_opaque, inspected)):
            self.repeat(read, result, operands)
        return result

    def repeat(self, read: Callable[[], Any], result: Any, operands: Any) -> None:
        """Add a guard that runs `read` again and expects `result`."""
        if _holds_kernel_values((operands, result)):
            self.distrust()
        else:
            guard = Guard(lambda: constants.by_value(read()), fingerprint(constants.by_value(result)), _here())
            self._guards[guard] = guard

    def distrust(self) -> None:
        """Add a guard that never holds."""
        guard = Guard(object, None, _here())
        self._guards[guard] = guard


def _holds_kernel_values(value: Any) -> bool:
    return any(map(is_kernel_value, constants.contents(value)))


def _here() -> Location | None:
    return trace.current().builder.location


def is_kernel_value(value: Any) -> bool:
    """Whether this is something that exists only while a kernel is compiled, such as a tile."""
    return type(value).__module__.startswith(("tilewright.language", "tilewright.frontend"))


def is_opaque(value: Any) -> bool:
    """Whether an operation on this may read something that its fingerprint does not show."""
    kind = type(value)
    if kind in _PLAIN or kind in (FunctionType, BuiltinFunctionType, ModuleType, type, np.ufunc):
        return False
    if is_kernel_value(value) or isinstance(value, np.generic | np.dtype) or kind.__module__ == "torch":
        return False
    if isinstance(value, Iterator):  # reading it again would find it used up
        return False
    if not isinstance(value, int | float | complex | str | tuple | enum.Enum):
        return True
    protocols = _PROTOCOLS if _holds_kernel_values(value) else _PROTOCOLS + _TEXT_PROTOCOLS
    return any(users_method(kind, name) for name in protocols)


def users_method(kind: type, name: str) -> bool:
    """Whether the user wrote this special method of the class."""
    base = next((base for base in kind.__mro__ if name in vars(base)), object)
    method = vars(base).get(name)
    return isinstance(method, FunctionType) and method.__module__.partition(".")[0] not in _NOT_THE_USERS
