"""A split launch's workspace, which finds a block that reads a slot before a counter has handed it over."""

from __future__ import annotations

import numpy as np

from tilewright.abi import COUNTERS
from tilewright.simulator.errors import MachineError
from tilewright.simulator.machine.races import Clock

_NOBODY = -1


class Workspace:
    """A release publishes the writes that its warp has seen. A warp may read them once it has seen an acquire."""

    def __init__(self, nbytes: int) -> None:
        self.words = np.full(nbytes // 4, 0xFFFFFFFF, np.uint32)
        self.words[:COUNTERS] = 0
        self._warp, self._time, self._counter = np.full((3, len(self.words)), _NOBODY, np.int32)
        self._unpublished: dict[int, list[np.ndarray]] = {}  # the places that each block has written
        self._acquired: dict[tuple[int, int], dict[int, int]] = {}  # by block and counter, each warp's time

    def access(self, block: int, clock: Clock, places: np.ndarray, *, write: bool) -> None:
        if write:
            self._require_handed_over(block, clock, places[self._warp[places] != _NOBODY])
            self._warp[places], self._time[places], self._counter[places] = clock.warp, clock.now, _NOBODY
            self._unpublished.setdefault(block, []).append(places)
        else:
            self._require_handed_over(block, clock, places)

    def _require_handed_over(self, block: int, clock: Clock, places: np.ndarray) -> None:
        for counter in np.unique(self._counter[places]).tolist():
            if not any(time <= clock.times[warp] for warp, time in self._acquired.get((block, counter), {}).items()):
                raise MachineError("race: a slot of the workspace is touched before it has been handed over")

    def synchronise(self, block: int, clock: Clock, counter: int, order: str) -> None:
        if order in ("release", "acq_rel"):
            for places in self._unpublished.pop(block, []):
                are_seen = self._time[places] <= clock.times[self._warp[places]]
                self._counter[places[are_seen]] = counter
                if not are_seen.all():  # they may be another piece's
                    self._unpublished.setdefault(block, []).append(places[~are_seen])
        if order in ("acquire", "acq_rel"):
            # Blocks run one after another, so a warp's first acquire finds all that the others will release.
            self._acquired.setdefault((block, counter), {}).setdefault(clock.warp, clock.now)

    def require_reset(self) -> None:
        if self.words[:COUNTERS].any():
            raise MachineError("the launch did not leave its workspace's counters at zero")
