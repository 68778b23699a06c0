"""What a pickle of a kernel holds: its name in its module, or else the public calls that make it from what has one.

Pickles are a stored format, so they name nothing internal.
"""

from __future__ import annotations

import functools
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
    """A call of the function `tw.name`."""
    return _call(Recipe(pkgutil.resolve_name, f"tilewright:{name}"), *args, **options)


def _call(function: Any, /, *args: Any, **options: Any) -> Recipe:
    return Recipe(operator.methodcaller("__call__", *args, **options), function)


def decorated(decorator: Recipe, kernel: Any) -> Recipe:
    return _call(decorator, kernel)


def using(kernel: Any, options: dict[str, Any]) -> Recipe:
    return Recipe(operator.methodcaller("using", **options), kernel)


def named(function: Any) -> Any:
    """What the function's own name stands for in its module, which after a decorator is the kernel."""
    holder = sys.modules.get(function.__module__)
    return functools.reduce(lambda found, name: getattr(found, name, None), function.__qualname__.split("."), holder)


def unwrapped(function: Any) -> Any:
    """The function, in a form that pickles although a kernel has taken its name."""
    found = named(function)
    return Recipe(getattr, found, "__wrapped__") if getattr(found, "__wrapped__", None) is function else function
