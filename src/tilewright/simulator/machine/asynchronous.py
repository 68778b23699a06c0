"""Reads of shared memory through the asynchronous proxy, by `wgmma` and by TMA stores.

Such a read holds its memory from the moment that it is issued, and ends only when the warp waits for it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np

from tilewright.dtypes import DType
from tilewright.simulator.errors import MachineError
from tilewright.simulator.machine.memory import Memory


class AsyncRead:
    def __init__(self, warp: Memory, addresses: np.ndarray, dtype: DType) -> None:
        self._warp = warp
        self._addresses = addresses
        self._dtype = dtype
        self.bits = self._read()
        self._write_times = warp.block.shared_shadow.write_time[addresses]

    def finish(self) -> None:
        if (self._warp.block.shared_shadow.write_time[self._addresses] != self._write_times).any():
            raise MachineError("race: shared memory was overwritten while an engine was reading it")
        self._read()  # so that a later write must be ordered after this moment

    def _read(self) -> np.ndarray:
        memory, index = self._warp.locate_shared(self._addresses, self._dtype, asynchronous=True)
        return memory[index]


class CommitGroups:
    """The groups of asynchronous operations that a warp has committed and not yet waited for, oldest first."""

    def __init__(self) -> None:
        self._groups: deque[list[Callable[[], None]]] = deque()

    def __len__(self) -> int:
        return len(self._groups)

    def commit(self, finishers: list[Callable[[], None]]) -> None:
        self._groups.append(finishers)

    def wait(self, pending: int) -> None:
        """Finish the oldest groups, until only `pending` are left."""
        while len(self._groups) > pending:
            for finish in self._groups.popleft():
                finish()
