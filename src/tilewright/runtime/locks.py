"""Locks that a fork cannot leave held."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

_LOCKS: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> threading.RLock:
    """Make a re-entrant lock, which in a forked child is free unless the forking thread itself holds it."""
    lock = threading.RLock()
    _LOCKS.add(lock)
    return lock


def _after_fork() -> None:
    for lock in _LOCKS:
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
