"""Notes what this thread allocates and launches, while `launch.tapes` records a function."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

TAPING: dict[int, Notes] = {}  # by thread; nearly always empty, which is all that a launch asks
_MAX_ALLOCATIONS = 8  # since a tape keeps them all until it ends


class Launch(NamedTuple):
    plan: Any
    pointers: tuple[int, ...]
    scalars: tuple[Any, ...]
    allocations: int  # so far. A later one may reuse the address of a tensor that nobody noted.


class Notes:
    def __init__(self) -> None:
        self.allocations: list[tuple[Any, bool]] = []  # each with whether it is zeroed
        self.launches: list[Launch] = []
        self.is_spoilt = False

    def __enter__(self) -> Notes:
        spoil()  # any recording around this one
        TAPING[threading.get_ident()] = self
        return self

    def __exit__(self, *exception: object) -> None:
        TAPING.pop(threading.get_ident(), None)


def noted(tensor: Any, *, is_zeroed: bool = False) -> Any:
    """Pass on a tensor that PyTorch has just allocated."""
    if TAPING and (notes := TAPING.get(threading.get_ident())):
        notes.allocations.append((tensor, is_zeroed))
        if len(notes.allocations) > _MAX_ALLOCATIONS:
            spoil()
    return tensor


def note_launch(plan: Any, pointers: tuple[int, ...], scalars: tuple[Any, ...]) -> None:
    if notes := TAPING.get(threading.get_ident()):
        notes.launches.append(Launch(plan, pointers, scalars, len(notes.allocations)))


def spoil() -> None:
    """Give up this thread's recording, if it has one, for something that a tape cannot repeat."""
    if notes := TAPING.pop(threading.get_ident(), None):
        notes.is_spoilt = True
        notes.allocations.clear()
