"""Attributes that are computed on first use."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class cached_property(functools.cached_property[Result]):
    """Python 3.11's holds one lock for all instances, and a fork could leave that held for ever."""

    def __init__(self, function: Callable[[Any], Result]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()
