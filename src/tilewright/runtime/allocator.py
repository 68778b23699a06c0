"""Keeps freed device memory for reuse, because the driver's own allocation and freeing are slow and synchronise."""

from __future__ import annotations

import gc
from collections import defaultdict, deque
from collections.abc import Callable

from tilewright.runtime.device import Block

_SMALLEST = 512


def size_class(nbytes: int) -> int:
    """One of eight sizes between each two powers of two, so that at most an eighth is wasted."""
    step = max(1 << max(nbytes.bit_length() - 4, 0), _SMALLEST)
    return max(-(-nbytes // step), 1) * step


class Allocator:
    """`obtain` gives an address, or None if there is no room. `give_back` must wait for the memory's last use.

    A block is reused at once: it names the streams that last used it, and its next user waits for those.
    """

    def __init__(self, obtain: Callable[[int], int | None], give_back: Callable[[list[int]], None]) -> None:
        self._obtain, self._give_back = obtain, give_back
        self._cached: dict[int, list[Block]] = defaultdict(list)
        self.freed: deque[Block] = deque()  # finalisers append here, without a lock

    def allocate(self, nbytes: int) -> Block | None:
        self._sort_freed()
        size = size_class(nbytes)
        if self._cached.get(size):
            return self._cached[size].pop()
        for exact in (size, max(nbytes, 1)):
            address = self._obtain(exact)
            if address is not None:
                return Block(address, exact)
            if exact == size:
                gc.collect()
                self.empty()
        return None

    def empty(self) -> None:
        self._sort_freed()
        blocks = [block for cached in self._cached.values() for block in cached]
        self._cached.clear()
        self._give_back([block.address for block in blocks])

    def _sort_freed(self) -> None:
        while self.freed:
            block = self.freed.popleft()
            self._cached[block.nbytes].append(block)
