"""Falls back to smaller tiles where a GPU has too little shared memory, since an operation's caller cannot choose."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tilewright as tw

Choice = TypeVar("Choice")
_TOO_LARGE: set[Any] = set()


def launch_first_that_fits(launch: Callable[[Choice], None], choices: Sequence[Choice], *circumstances: Any) -> None:
    """Call `launch` with the first choice that fits in shared memory.

    A choice that did not fit is skipped in later calls with the same `circumstances`, such as the device and the dtype.
    """
    circumstances += (os.environ.get("TILEWRIGHT_TARGET"),)  # which changes how much there is
    for choice in choices[:-1]:
        if (choice, *circumstances) not in _TOO_LARGE:
            try:
                return launch(choice)
            except tw.CompileError as error:
                if "shared memory" not in error.message:
                    raise
                _TOO_LARGE.add((choice, *circumstances))
    return launch(choices[-1])


def halvings(size: int, least: int) -> list[int]:
    """List `size`, half of it, and so on down to `least`."""
    sizes = [size]
    while sizes[-1] // 2 >= least:
        sizes.append(sizes[-1] // 2)
    return sizes
