"""Finds unordered accesses in a running thread program, with a vector clock for each warp.

Threads reach memory through the generic proxy, and TMA and `wgmma` through the asynchronous one. A barrier does not
order a thread's access before an asynchronous one: the thread must first pass a proxy fence of that memory. In the
other direction, waiting for the asynchronous operation is enough. A thread does not wait for its own `cp.async` if an
mbarrier counts it, so for those the fence may be that of any thread that has seen the copy land.
"""

from __future__ import annotations

import numpy as np

from tilewright.ir.threads import WARP
from tilewright.simulator.errors import MachineError

WHOLE_WARP = WARP  # in place of a lane, for an access that a warp makes as one
Lanes = np.ndarray | int  # the lane that makes each access
_LANE_BITS = np.uint64(1) << np.arange(WARP + 1, dtype=np.uint64)


class Clock:
    """One warp's vector clock.

    `seen` travels through barriers. Its rows are each warp's time, the times of each warp's last proxy fences of
    shared and of global memory, and the latest time of each warp that any fence of shared memory has followed.
    `met[a, b]` is the time at which this warp's own lanes `a` and `b` last passed a barrier together.
    """

    def __init__(self, warp: int, warps: int) -> None:
        self.warp = warp
        self.seen = np.zeros((4, warps), np.int32)
        self.times, self.shared_fences, self.global_fences, self.fenced = self.seen
        self.met = np.zeros((WARP + 1, WARP + 1), np.int32)
        self.has_groups = False  # whether some of its lanes have met without the others
        self.tick()

    @property
    def now(self) -> int:
        return int(self.times[self.warp])

    def tick(self, together: np.ndarray | bool = True) -> None:
        """Advance the time. The pairs of lanes that are `together` have then seen all that each other did."""
        self.times[self.warp] += 1
        self.has_groups |= isinstance(together, np.ndarray)
        self.met[together] = self.now
        np.fill_diagonal(self.met, self.now + 1)  # a lane's own accesses are always in order
        self.last_met = self.met.min()  # of the whole warp

    def fence(self, *, of_global: bool) -> None:
        fences = self.global_fences if of_global else self.shared_fences
        fences[self.warp] = self.now
        if not of_global:
            self.fenced[:] = self.times
        self.tick(together=False)

    def acquire(self, seen: np.ndarray | int) -> None:
        np.maximum(self.seen, seen, out=self.seen)


class Shadow:
    """Remembers, for each unit of one memory, its last write and each warp's last reads."""

    def __init__(self, name: str, size: int, warps: int) -> None:
        self.name = name
        self.writer = np.zeros(size, np.int32)
        self.writer_lane = np.zeros(size, np.int32)
        self.write_time = np.zeros(size, np.int32)
        self.read_time = np.zeros((warps, size), np.int32)
        self.reader_lanes = np.zeros((warps, size), np.uint64)  # a bit for each

    def access(self, clock: Clock, places: np.ndarray, lanes: Lanes, *, write: bool) -> None:
        """Record accesses, and raise if one is not ordered after an earlier one that it conflicts with."""
        lanes = np.asarray(lanes)
        lanes = lanes.reshape(1) if lanes.size == 1 else np.broadcast_to(lanes, places.shape).reshape(-1)
        places, warp = places.reshape(-1), clock.warp
        writer, write_time = self.writer[places], self.write_time[places]
        unordered = write_time > clock.times.take(writer)
        if (is_own := writer == warp).any():
            unordered |= is_own & (write_time >= clock.met[self.writer_lane[places], lanes])
        self._refuse(unordered, places, warp, "after a write")

        # Reads from before the whole warp last met can conflict with none of its lanes.
        read_time, reader_lanes = self.read_time[warp], self.reader_lanes[warp]
        readers = reader_lanes[places] * (read_time[places] >= clock.last_met)
        if write:
            self._write(clock, places, lanes, readers)
            return
        if clock.has_groups:  # this read stands for those that are ordered before it, which its time would renew
            readers &= ~((clock.met[lanes] > read_time[places][:, None]) @ _LANE_BITS)
        read_time[places] = clock.now
        reader_lanes[places] = readers | _LANE_BITS[lanes]
        if len(lanes) > 1:  # several lanes may read one place
            np.bitwise_or.at(reader_lanes, places, _LANE_BITS[lanes])

    def _write(self, clock: Clock, places: np.ndarray, lanes: np.ndarray, readers: np.ndarray) -> None:
        warp = clock.warp
        unordered = _any_after(self.read_time, places, clock.times)
        if (readers & ~_LANE_BITS[lanes]).any():
            has_read = (readers[:, None] & _LANE_BITS) != 0
            has_not_met_since = self.read_time[warp][places][:, None] >= clock.met[lanes]
            unordered |= (has_read & has_not_met_since).any(axis=1)
        self._refuse(unordered, places, warp, "after a read")
        self.writer[places] = warp
        self.writer_lane[places] = lanes
        self.write_time[places] = clock.now
        self.reader_lanes[warp][places] = 0
        self._refuse(self.writer_lane[places] != lanes, places, warp, "in two lanes at once")

    def _refuse(self, unordered: np.ndarray, places: np.ndarray, warp: int, when: str) -> None:
        if unordered.any():
            raise MachineError(f"race: warp {warp} touches {self.name}[{places[unordered][0]}] {when}, with no barrier")

    def _refuse_unfenced(self, unfenced: np.ndarray, places: np.ndarray, warp: int, verb: str) -> None:
        if unfenced.any():
            access = f"warp {warp} has an engine {verb} {self.name}[{places[unfenced][0]}]"
            raise MachineError(f"race: {access} after a thread's access, with no proxy fence")


class GlobalShadow(Shadow):
    """Remembers the threads' own accesses to one output. TMA stores are checked against them, and not recorded."""

    def check_tma_store(self, clock: Clock, places: np.ndarray) -> None:
        unfenced = self.write_time[places] > clock.global_fences[self.writer[places]]
        unfenced |= _any_after(self.read_time, places, clock.global_fences)
        self._refuse_unfenced(unfenced, places, clock.warp, "write")


class SharedShadow(Shadow):
    """Also remembers the accesses through the generic proxy, and which bytes a copy is still on its way to."""

    def __init__(self, size: int, warps: int) -> None:
        super().__init__("shared memory", size, warps)
        self.is_generic_write = np.zeros(size, bool)
        self.is_thread_copy = np.zeros(size, bool)
        self.generic_read_time = np.zeros((warps, size), np.int32)
        self.in_flight = np.zeros(size, bool)

    def access(
        self, clock: Clock, places: np.ndarray, lanes: Lanes, *, write: bool, asynchronous: bool = False
    ) -> None:
        self._refuse(self.in_flight[places], places, clock.warp, "before a copy to it has landed")
        if asynchronous:
            self._require_fences(clock, places.reshape(-1), write=write)
        super().access(clock, places, lanes, write=write)
        if write:
            self.is_generic_write[places] = not asynchronous
            self.is_thread_copy[places] = False
        elif not asynchronous:
            self.generic_read_time[clock.warp][places] = clock.now

    def start_thread_copy(self, places: np.ndarray) -> None:
        """Mark bytes that were just recorded as written."""
        self.in_flight[places] = self.is_thread_copy[places] = True

    def _require_fences(self, clock: Clock, places: np.ndarray, *, write: bool) -> None:
        fences, unfenced = clock.shared_fences, self.is_generic_write[places]
        if unfenced.any():
            writers = self.writer[places]
            fenced = np.where(self.is_thread_copy[places], clock.fenced.take(writers), fences.take(writers))
            unfenced &= self.write_time[places] > fenced
        if write:
            unfenced |= _any_after(self.generic_read_time, places, fences)
        self._refuse_unfenced(unfenced, places, clock.warp, "write" if write else "read")


def _any_after(access_times: np.ndarray, places: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Mark those of the `places` (columns) that some warp (row) accessed after its time in `known`."""
    return np.logical_or.reduce(access_times.take(places, axis=1) > known[:, None], axis=0)
