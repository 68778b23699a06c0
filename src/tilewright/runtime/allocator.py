"""A caching allocator. The driver's own allocation and freeing are slow, and synchronise the device."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections import Counter
from collections.abc import Callable

from tilewright.runtime.device import Block, Queue
from tilewright.runtime.locks import new_lock

_SMALLEST = 512
_MAX_BUSY = 8  # freed blocks of one size that other streams still use, before one of them is reused all the same
_ALWAYS_KEPT = 64 << 20


@functools.lru_cache(maxsize=1024)
def size_class(nbytes: int) -> int:
    """Round up to one of eight sizes between consecutive powers of two, so that at most an eighth is wasted."""
    step = max(1 << max(nbytes.bit_length() - 4, 0), _SMALLEST)
    return max(-(-nbytes // step), 1) * step


def _is_idle(block: Block) -> bool:
    return all(use.queue.device.is_idle(use.queue) for use in block.uses)


class Allocator:
    """Caches freed blocks by size class. `obtain` returns a new address, or None if the device is full.

    A finaliser just appends a block to its home list. The block remembers its last uses, and its next user waits for
    those, so reuse is always safe; preferring blocks that need no wait only keeps streams independent.

    Before it takes more memory, it trims the cache to half the peak use. An evicted block that is then wanted again
    raises that limit, up to twice the peak, so that a steady program soon frees nothing.
    """

    def __init__(self, obtain: Callable[[int], int | None], give_back: Callable[[int], None]) -> None:
        self._obtain = obtain
        self._give_back = give_back
        self._cached: dict[int, list[Block]] = {}
        self._reserved = 0
        self._lock = new_lock()
        self._forget_history()

    def _forget_history(self) -> None:
        self._peak = 0
        self._refetched = 0  # bytes that were evicted, and then needed again
        # For each size that was ever evicted, how many of those blocks have not been replaced yet.
        self._evicted: Counter[int] = Counter()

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
            block = self._reuse_larger(size) if size in self._evicted else None
            if block is None:
                block = self._grow(size, queue)
        if block is None:
            gc.collect()
            self.empty()
            block = self._fresh(size)
        if block is None:
            block = self._fresh(max(nbytes, 1))
        return block

    def _reuse_larger(self, size: int) -> Block | None:
        """Take the smallest cached block of up to twice `size`."""
        sizes = [each for each, blocks in self._cached.items() if blocks and size < each <= 2 * size]
        return self._cached[min(sizes)].pop() if sizes else None

    def _grow(self, size: int, queue: Queue) -> Block | None:
        """Trim the cache, and take a new block from the driver.

        Where sizes come and go, a few powers of two serve them all, so the replacement of an evicted block is rounded
        up. Further blocks of that size are not: they may be a model's weights, which would waste the excess for good.
        """
        is_replacement = self._evicted[size] > 0
        if is_replacement:
            self._evicted[size] -= 1
            self._refetched += size
        self._trim(size, queue)
        return self._fresh(1 << (size - 1).bit_length() if is_replacement else size)

    def _trim(self, incoming: int, queue: Queue) -> None:
        """Evict idle blocks until the cache is within its limit: the oldest size classes first, powers of two last."""
        stats = self.stats()
        self._peak = max(self._peak, stats["allocated"] + incoming)
        limit = min(self._peak // 2 + self._refetched, 2 * self._peak)
        surplus = stats["cached"] - max(limit, _ALWAYS_KEPT)
        if surplus <= 0 or queue.device.foreign_capture(queue):
            return
        for size, cached in sorted(self._cached.items(), key=lambda pair: pair[0].bit_count() == 1):
            while surplus > 0 and cached and _is_idle(cached[0]):
                self._give_back(cached.pop(0).address)
                self._evicted[size] += 1
                self._reserved -= size
                surplus -= size

    def empty(self) -> None:
        """Give every cached block back, once its last use has ended, and start afresh."""
        with self._lock:
            self._forget_history()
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
