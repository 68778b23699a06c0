"""Pickles an object by its name in its module, or else as the public calls that make it from things with names.

Pickles are a stored format, so they name nothing internal.
"""

from __future__ import annotations

import operator
import pkgutil
import sys
from collections.abc import Callable
from typing import Any


class Recipe:
    """Unpickles as `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> Any:
        return self._reduced


def public(name: str, /, *args: Any, **options: Any) -> Recipe:
    """Return a recipe that calls the public function `tw.<name>`."""
    return _call(imported(f"tilewright:{name}"), *args, **options)


def imported(path: str) -> Recipe:
    """Return a recipe that finds "module:name"."""
    return Recipe(pkgutil.resolve_name, path)


def _call(function: Any, /, *args: Any, **options: Any) -> Recipe:
    return Recipe(operator.methodcaller("__call__", *args, **options), function)


def decorated(decorator: Recipe, kernel: Any) -> Recipe:
    return _call(decorator, kernel)


def using(kernel: Any, options: dict[str, Any]) -> Recipe:
    return Recipe(operator.methodcaller("using", **options), kernel)


def named(function: Any) -> Any:
    """Look the function's qualified name up in its module. After a decorator, that finds the kernel."""
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found


def unwrapped(function: Any) -> Any:
    """Return the function in a form that pickles although a kernel has taken its name."""
    found = named(function)
    return Recipe(getattr, found, "__wrapped__") if getattr(found, "__wrapped__", None) is function else function
