"""Runs a kernel of `guarded` as plain Python on NumPy's integers, one thread after another, and lists its collisions.

It shares nothing with the compiler. Those kernels are never steered by what they write, so the order does not matter.
As on a GPU, a thread skips an access that is out of range, and goes on.
"""

import collections
import itertools
from types import SimpleNamespace

import numpy as np

ZERO = np.int64(0)


class Memory:
    def __init__(self, thread, name, shape, start=0):
        self.thread, self.name, self.shape, self.start = thread, name, shape, start
        self.extent = tuple(map(np.int64, shape))

    def __getitem__(self, index):
        if isinstance(index, slice):
            start, stop = index.start or 0, self.shape[0] if index.stop is None else index.stop
            length = stop - start if 0 <= start <= stop <= self.shape[0] else 0
            return Memory(self.thread, self.name, (length,), self.start + start)
        self._touch(index, writes=False)
        return ZERO

    def __setitem__(self, index, value):
        self._touch(index, writes=True)

    def _touch(self, index, *, writes):
        first, *others = index = index if isinstance(index, tuple) else (index,)
        if all(0 <= i < length for i, length in zip(index, self.shape, strict=True)):
            self.thread.touch((self.name, int(self.start + first), *map(int, others)), writes)


class Thread:
    def __init__(self, rank, touches):
        self.rank, self.touches, self.blocks, self.groups = rank, touches, 0, 0

    def touch(self, element, writes):
        self.touches[element, self.blocks].add((self.rank, self.groups, writes))

    def sync_block(self):
        self.blocks, self.groups = self.blocks + 1, 0

    def sync_group(self):
        self.groups += 1

    def language(self):
        rank = np.int64(self.rank)
        group = SimpleNamespace(rank=rank % 4, index=rank // 4, sync=self.sync_group)
        return SimpleNamespace(
            this_block=lambda: SimpleNamespace(rank=rank, sync=self.sync_block),
            this_warp=lambda: SimpleNamespace(group_by=lambda size: group),
            shared=lambda shape, _: Memory(self, *(("m", shape) if isinstance(shape, tuple) else ("s", (shape,)))),
            int64=np.int64,
            int8=lambda number: np.int64(number).astype(np.int8),
        )


class Input:
    def __init__(self, values):
        self.values, self.shape = values, (np.int64(len(values)),)

    def __getitem__(self, index):
        return self.values[index] if index < len(self.values) else 0


def stepping(*bounds):
    """A step of 0 is a fault, after which the loop has no trips."""
    return [] if bounds[2:] == (0,) else map(np.int64, range(*bounds))


def collisions(source, threads, start, extent, x, n, k):
    """Return each element with two threads that collide at it, in the block whose piece of `y` is as given."""
    names = {"range": stepping}
    exec("from __future__ import annotations\n" + source[source.index("def kernel") :], names)
    touches = collections.defaultdict(set)
    with np.errstate(all="ignore"):
        for rank in range(threads):
            thread = Thread(rank, touches)
            names["tw"] = thread.language()
            names["kernel"](Memory(thread, "y", (extent,), start), Input(x), np.int64(n), np.int64(k))
    return {
        (element, frozenset((t, u)))
        for (element, _), found in touches.items()
        if any(writes for *_, writes in found)
        for (t, time_t, writes_t), (u, time_u, writes_u) in itertools.combinations(found, 2)
        if t != u and (writes_t or writes_u) and (t // 4 != u // 4 or time_t == time_u)
    }
