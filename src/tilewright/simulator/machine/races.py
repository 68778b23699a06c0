"""Finds unordered accesses in a running thread program, with a vector clock for each warp.

Threads reach shared memory through the generic proxy, and TMA and `wgmma` through the asynchronous one. A barrier does
not order a thread's access before an asynchronous one: the thread must pass a proxy fence first. In the other
direction, waiting for the asynchronous operation is enough.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.ir.threads import WARP

WHOLE_WARP = WARP  # in place of a lane, for an access that a warp makes as one
_BITS = np.uint64(1) << np.arange(WARP + 1, dtype=np.uint64)


class MachineError(Exception):
    """Lowered code did what hardware would not forgive: a race, a deadlock, or a stray or misaligned access."""


class Clock:
    """What one warp has seen of all warps, and when each two of its own lanes last `met` at a barrier.

    `seen` travels through barriers. Its rows are each warp's time, and the time of each warp's last proxy fence.
    """

    def __init__(self, warp: int, warps: int) -> None:
        self.warp, self.seen = warp, np.zeros((2, warps), np.int32)
        self.times, self.fences = self.seen
        self.met = np.zeros((WARP + 1, WARP + 1), np.int32)
        self.tick()

    @property
    def now(self) -> int:
        return int(self.times[self.warp])

    def tick(self, together: Any = True) -> None:
        """Start a new time, which the pairs of lanes in `together` enter with all that the other did."""
        self.times[self.warp] += 1
        self.met[np.broadcast_to(together, self.met.shape)] = self.now
        np.fill_diagonal(self.met, self.now + 1)

    def fence(self) -> None:
        self.fences[self.warp] = self.now
        self.tick(together=False)

    def learn(self, seen: Any) -> None:
        np.maximum(self.seen, seen, out=self.seen)


class Shadow:
    """For each unit of one memory, its last write, and each warp's last reads since."""

    def __init__(self, name: str, size: int, warps: int) -> None:
        self.name = name
        self.writer, self.writer_lane, self.written = (np.zeros(size, np.int32) for _ in range(3))
        self.read, self.readers = np.zeros((warps, size), np.int32), np.zeros((warps, size), np.uint64)

    def access(self, clock: Clock, places: Any, lanes: Any, *, write: bool) -> None:
        places, lanes = (array.reshape(-1) for array in np.broadcast_arrays(places, lanes))
        warp, writer, written = clock.warp, self.writer[places], self.written[places]
        other_lane = (writer == warp) & (written >= clock.met[self.writer_lane[places], lanes])
        self._refuse((written > clock.times[writer]) | other_lane, places, warp, "after a write")
        read = self.read[warp, places]
        readers = np.where(read >= clock.met.min(), self.readers[warp, places], 0)
        if not write:
            self.read[warp, places], self.readers[warp, places] = clock.now, readers
            np.bitwise_or.at(self.readers[warp], places, _BITS[lanes])
            return
        unordered = (self.read[:, places] > clock.times[:, None]).any(axis=0)
        if (readers & ~_BITS[lanes]).any():
            unordered |= ((readers[:, None] & _BITS != 0) & (read[:, None] >= clock.met[lanes])).any(axis=1)
        self._refuse(unordered, places, warp, "after a read")
        self.writer[places], self.written[places], self.writer_lane[places] = warp, clock.now, lanes
        self.readers[warp, places] = 0
        self._refuse(self.writer_lane[places] != lanes, places, warp, "in two lanes at once")

    def _refuse(self, unordered: Any, places: Any, warp: int, when: str) -> None:
        if unordered.any():
            raise MachineError(f"race: warp {warp} touches {self.name}[{places[unordered][0]}] {when}, with no barrier")


class SharedShadow(Shadow):
    """Shared memory also remembers the threads' own accesses, and which bytes a copy is still on its way to."""

    def __init__(self, size: int, warps: int) -> None:
        super().__init__("shared memory", size, warps)
        self.generic_write = np.zeros(size, bool)
        self.generic_read = np.zeros((warps, size), np.int32)
        self.in_flight = np.zeros(size, bool)

    def access(self, clock: Clock, places: Any, lanes: Any, *, write: bool, asynchronous: bool = False) -> None:
        self._refuse(self.in_flight[places], places, clock.warp, "before a copy to it has landed")
        if asynchronous:
            self._require_fences(clock, places.reshape(-1), write=write)
        super().access(clock, places, lanes, write=write)
        if write:
            self.generic_write[places] = not asynchronous
        elif not asynchronous:
            self.generic_read[clock.warp, places] = clock.now

    def _require_fences(self, clock: Clock, places: Any, *, write: bool) -> None:
        unfenced = self.generic_write[places] & (self.written[places] > clock.fences[self.writer[places]])
        if write:
            unfenced |= (self.generic_read[:, places] > clock.fences[:, None]).any(axis=0)
        if unfenced.any():
            engine = (
                f"warp {clock.warp} has an engine {'write' if write else 'read'} {self.name}[{places[unfenced][0]}]"
            )
            raise MachineError(f"race: {engine} after a thread's access, with no proxy fence")
