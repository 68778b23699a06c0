"""What a kernel read from the Python around it. When any of that changes, the kernel is compiled again."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import CompileError

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "<missing>"})()


class _Identity:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target


def fingerprint(value: Any, depth: int = 0) -> Any:
    """A hashable key, equal for two constants only if they compile alike: 1, 1.0 and True all differ."""
    kind = type(value)
    if kind in (int, str, DType) or value is None:
        return value
    if isinstance(value, bool | float | complex | np.generic | np.dtype | range):
        return kind, (value.dtype, value.tobytes()) if isinstance(value, np.generic) else repr(value)
    if depth > 16:
        return _Identity(value)
    if isinstance(value, tuple | list):
        return kind, *[fingerprint(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return kind, fingerprint(tuple(value.items()), depth + 1)
    if isinstance(value, set | frozenset):
        return kind, frozenset(fingerprint(item, depth + 1) for item in value)
    if kind is MethodType:
        return kind, value.__func__, _Identity(value.__self__)
    return _Identity(value)


def constant_key(value: Any, depth: int = 0) -> Any:
    """Like `fingerprint`, but a lambda that is made anew for every launch is still the same constant."""
    kind = type(value)
    if kind is FunctionType and depth < 4:
        cells = [getattr_or_missing(cell, "cell_contents") for cell in value.__closure__ or ()]
        state = [constant_key(item, depth + 1) for item in (*cells, *(value.__defaults__ or ()))]
        return _Identity(value.__code__), id(value.__globals__), fingerprint(value.__kwdefaults__), *state
    if kind is functools.partial:
        return kind, constant_key((value.func, value.args, *value.keywords.items()), depth)
    if kind is tuple:
        return kind, *[constant_key(item, depth) for item in value]
    return fingerprint(value)


def is_constant(value: Any) -> bool:
    """Whether `value` may be passed as a `tw.Const`."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    simple = int | float | complex | str | np.generic | np.dtype | enum.Enum | None
    return isinstance(value, simple) or callable(value) or type(value).__name__ == "dtype"


def getattr_or_missing(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):  # an empty cell raises ValueError
        return MISSING


@dataclass(frozen=True, eq=False)
class Guard:
    """`holder[name]`, or `holder.name`, had the value `seen`."""

    holder: Any
    name: str
    is_item: bool
    seen: Any
    key: Any

    def holds(self) -> bool:
        now = self.holder.get(self.name, MISSING) if self.is_item else getattr_or_missing(self.holder, self.name)
        return bool(fingerprint(now) == self.key)

    @property
    def by_identity(self) -> bool:
        """Whether finding the very same object is enough."""
        return not _is_mutable(self.seen)


def _is_mutable(value: Any) -> bool:
    return isinstance(value, list | dict | set) or (isinstance(value, tuple) and any(map(_is_mutable, value)))


class Surroundings:
    """Reads globals, closures and attributes for a kernel, and keeps a guard on each."""

    def __init__(self) -> None:
        self._guards: dict[tuple[int, str, bool], Guard] = {}

    @property
    def guards(self) -> list[Guard]:
        return list(self._guards.values())

    def item(self, namespace: dict[str, Any], name: str) -> Any:
        return self._watch(namespace, name, True, namespace.get(name, MISSING))

    def attribute(self, holder: Any, name: str) -> Any:
        return self._watch(holder, name, False, getattr_or_missing(holder, name))

    def _watch(self, holder: Any, name: str, is_item: bool, value: Any) -> Any:
        self._guards[id(holder), name, is_item] = Guard(holder, name, is_item, value, fingerprint(value))
        return value


def admit(value: Any, name: str) -> Any:
    """A value from outside as a kernel sees it: lists become tuples, and tensors are refused."""
    if hasattr(type(value), "__dlpack__"):
        advice = "Pass it as a tw.In parameter."
        raise CompileError(f"`{name}` is a tensor, and a tensor reaches a kernel only as an argument", advice)
    if type(value) in (list, tuple):
        return tuple(admit(item, name) for item in value)
    return value
