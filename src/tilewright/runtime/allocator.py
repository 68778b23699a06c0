"""Keeps freed memory for reuse, because the driver's own allocation and freeing are slow and synchronise."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable

from tilewright.runtime.device import Block, Queue

_SMALLEST = 512
_MAX_BUSY = 8  # freed blocks of one size that other streams still use, before one of them is reused all the same


@functools.lru_cache(maxsize=1024)
def size_class(nbytes: int) -> int:
    """One of eight sizes between each two powers of two, so that at most an eighth is wasted."""
    step = max(1 << max(nbytes.bit_length() - 4, 0), _SMALLEST)
    return max(-(-nbytes // step), 1) * step


class Allocator:
    """`obtain` gives an address, or None if there is no room.

    A finaliser just appends a block to its home list. The block remembers its last uses, and its next user waits for
    those, so reuse is always safe; preferring blocks that need no wait only keeps streams independent.
    """

    def __init__(self, obtain: Callable[[int], int | None], give_back: Callable[[int], None]) -> None:
        self._obtain, self._give_back = obtain, give_back
        self._cached: dict[int, list[Block]] = {}
        self._reserved = 0
        self._lock = threading.RLock()

    def allocate(self, nbytes: int, queue: Queue) -> Block | None:
        size = size_class(nbytes)
        with self._lock:
            cached = self._cached.get(size)
            if cached:
                last = len(cached) - 1  # a finaliser may append at any moment
                if cached[last].uses is queue.device.written_by_default and not queue.handle:
                    return cached.pop(last)
                for i in range(last, max(last - _MAX_BUSY, -1), -1):
                    if all(use.queue is queue or use.queue.device.is_idle(use.queue) for use in cached[i].uses):
                        return cached.pop(i)
                if last >= _MAX_BUSY:
                    return cached.pop(0)
            block = self._fresh(size)
        if block is None:
            gc.collect()
            self.empty()
            block = self._fresh(size) or self._fresh(max(nbytes, 1))
        return block

    def empty(self) -> None:
        """Give every cached block back, once its last use has ended."""
        for cached in list(self._cached.values()):
            with contextlib.suppress(IndexError):
                while True:
                    with self._lock:
                        block = cached.pop()
                        self._reserved -= block.nbytes
                    for use in block.uses:
                        use.queue.position().wait()
                    self._give_back(block.address)

    def stats(self) -> dict[str, int]:
        with self._lock:
            cached = sum(size * len(blocks) for size, blocks in self._cached.items())
            return {"allocated": self._reserved - cached, "cached": cached, "reserved": self._reserved}

    def _fresh(self, size: int) -> Block | None:
        with self._lock:
            address = self._obtain(size)
            if address is None:
                return None
            self._reserved += size
            return Block(address, size, self._cached.setdefault(size, []))
