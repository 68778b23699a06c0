"""Keeps freed memory for reuse, because the driver's own allocation and freeing are slow and synchronise."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable

from tilewright.runtime.device import Block, Queue
from tilewright.runtime.locks import new_lock

_SMALLEST = 512
_MAX_BUSY = 8  # freed blocks of one size that other streams still use, before one of them is reused all the same
_ALWAYS_KEPT = 64 << 20


@functools.lru_cache(maxsize=1024)
def size_class(nbytes: int) -> int:
    """One of eight sizes between each two powers of two, so that at most an eighth is wasted."""
    step = max(1 << max(nbytes.bit_length() - 4, 0), _SMALLEST)
    return max(-(-nbytes // step), 1) * step


class Allocator:
    """`obtain` gives an address, or None if there is no room.

    A finaliser just appends a block to its home list. The block remembers its last uses, and its next user waits for
    those, so reuse is always safe; preferring blocks that need no wait only keeps streams independent.

    Before it takes more memory, it cuts the cache down to half the most that was ever in use. Each size that is wanted
    again after such a cut raises that limit, up to twice the most, so that a steady program soon frees nothing.
    """

    def __init__(self, obtain: Callable[[int], int | None], give_back: Callable[[int], None]) -> None:
        self._obtain, self._give_back = obtain, give_back
        self._cached: dict[int, list[Block]] = {}
        self._reserved = self._peak = self._regretted = 0
        self._evicted: set[int] = set()
        self._lock = new_lock()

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
            if block := self._larger(size):
                return block
            self._trim(size, queue)
            # Where sizes come and go, a few round ones serve them all.
            block = self._fresh(1 << (size - 1).bit_length() if size in self._evicted else size)
        if block is None:
            gc.collect()
            self.empty()
            block = self._fresh(size) or self._fresh(max(nbytes, 1))
        return block

    def _larger(self, size: int) -> Block | None:
        """For a size that has been evicted before, a block of up to twice that."""
        sizes = (each for each, blocks in self._cached.items() if blocks and size < each <= 2 * size)
        return self._cached[best].pop() if size in self._evicted and (best := min(sizes, default=0)) else None

    def _trim(self, size: int, queue: Queue) -> None:
        """Give back the idle blocks of the sizes that were first used longest ago, and the round sizes last."""
        stats = self.stats()
        self._peak = max(self._peak, stats["allocated"] + size)
        self._regretted += size if size in self._evicted else 0
        surplus = stats["cached"] - max(min(self._peak // 2 + self._regretted, 2 * self._peak), _ALWAYS_KEPT)
        if surplus <= 0 or queue.device.foreign_capture(queue):
            return
        for each, cached in sorted(self._cached.items(), key=lambda pair: pair[0].bit_count() == 1):
            while surplus > 0 and cached and all(use.queue.device.is_idle(use.queue) for use in cached[0].uses):
                self._give_back(cached.pop(0).address)
                self._evicted.add(each)
                self._reserved, surplus = self._reserved - each, surplus - each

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
