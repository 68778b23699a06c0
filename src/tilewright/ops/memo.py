"""Remembers an operation's checks and choices, which on small inputs take longer than its kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from tilewright.launch.memo import remember

Result = TypeVar("Result")
MEMOS: list[dict[Any, Any]] = []
_MAX_ENTRIES = 1024


def new_memo() -> dict[Any, Any]:
    MEMOS.append(memo := dict[Any, Any]())
    return memo


def remembered(key_of: Callable[..., Any]) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """`key_of` takes the function's arguments, and gives all that its result, and whether it raises, depend on."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        known = new_memo()

        @functools.wraps(function)
        def look_up(*args: Any) -> Result:
            try:
                result = known.get(key := key_of(*args))
            except (AttributeError, IndexError, TypeError):
                return function(*args)  # which says what is wrong, if anything is
            if result is None:
                result = remember(known, key, function(*args), _MAX_ENTRIES)
            return result

        return look_up

    return decorate
