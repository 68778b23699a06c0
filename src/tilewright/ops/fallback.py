"""Falls back to smaller tiles where a GPU has too little shared memory, since an operation's caller cannot choose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import tilewright as tw
from tilewright.ops.memo import remembered

Choice = TypeVar("Choice")


class Choices(Generic[Choice]):
    """Choices from the best to the smallest. One that does not fit in shared memory is not tried again."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self._left = tuple(choices)

    def launch(self, launch: Callable[[Choice], None]) -> None:
        while len(left := self._left) > 1:
            try:
                return launch(left[0])
            except tw.CompileError as error:
                if "shared memory" not in error.message:
                    raise
                self._left = left[1:]
        return launch(left[0])


@remembered(lambda choices, circumstances: (*choices, *circumstances))
def _choices(choices: Sequence[Choice], circumstances: tuple[Any, ...]) -> Choices[Choice]:
    return Choices(choices)


def launch_first_that_fits(launch: Callable[[Choice], None], choices: Sequence[Choice], *circumstances: Any) -> None:
    """Call `launch` with the first choice that fits, which is remembered for `circumstances` such as the dtype."""
    _choices(choices, circumstances).launch(launch)


def halvings(size: int, least: int) -> list[int]:
    """List `size`, half of it, and so on down to `least`."""
    sizes = [size]
    while sizes[-1] // 2 >= least:
        sizes.append(sizes[-1] // 2)
    return sizes


def depths_from(depth: int) -> list[int]:
    """List the depths of a product's step, down to the least that tensor cores take."""
    return halvings(depth, 16)
