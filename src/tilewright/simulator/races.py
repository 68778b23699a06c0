"""Finds unordered accesses in a running thread program, with a vector clock for each warp."""

from __future__ import annotations

from typing import Any

import numpy as np

WHOLE_WARP = -1  # in place of a lane, for an access that a warp makes as one
_SEVERAL = -2


class MachineError(Exception):
    """Lowered code did what hardware would not forgive: a race, a deadlock, or a stray or misaligned access."""


class Shadow:
    """For each unit of one memory, its last write, and each warp's last read since."""

    def __init__(self, name: str, size: int, warps: int) -> None:
        self.name = name
        self.writer, self.writer_lane, self.written = (np.zeros(size, np.int32) for _ in range(3))
        self.read, self.reader_lane = (np.zeros((warps, size), np.int32) for _ in range(2))

    def access(self, warp: int, clock: Any, places: Any, lanes: Any, *, write: bool) -> None:
        places, lanes = (array.reshape(-1) for array in np.broadcast_arrays(places, lanes))
        now, writer, written = clock[warp], self.writer[places], self.written[places]
        other_lane = (writer == warp) & (written == now) & (self.writer_lane[places] != lanes)
        self._refuse((written > clock[writer]) | other_lane, places, warp, "after a write")
        read_now = self.read[warp, places] == now
        other_reader = read_now & (self.reader_lane[warp, places] != lanes)
        if write:
            self._refuse(
                (self.read[:, places] > clock[:, None]).any(axis=0) | other_reader, places, warp, "after a read"
            )
            self.writer[places], self.written[places], self.writer_lane[places] = warp, now, lanes
            self._refuse(self.writer_lane[places] != lanes, places, warp, "in two lanes at once")
        else:
            self.read[warp, places], self.reader_lane[warp, places] = now, lanes
            self.reader_lane[warp, places[other_reader | (self.reader_lane[warp, places] != lanes)]] = _SEVERAL

    def _refuse(self, unordered: Any, places: Any, warp: int, when: str) -> None:
        if unordered.any():
            raise MachineError(f"race: warp {warp} touches {self.name}[{places[unordered][0]}] {when}, with no barrier")
