"""What `wgmma` and TMA stores have in flight: their reads of shared memory, and their results.

A read holds its memory from the moment that it is issued, and ends only when the warp waits for it.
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


class ResultsInFlight:
    """Until a warp waits for a product, its registers hold tokens, so any use but a further product goes wrong.

    A token is a NaN, or a far integer, whose low bits number the product.
    """

    _TOKEN, _NUMBERS = 0xFFE50000, 1 << 16

    def __init__(self) -> None:
        self._results: dict[int, np.ndarray] = {}
        self._finished: set[int] = set()
        self._count = 0

    def hide(self, result: np.ndarray) -> tuple[np.ndarray, Callable[[], None]]:
        """Give the tokens that stand for a result, and the function that marks it finished."""
        token = self._TOKEN + self._count % self._NUMBERS
        self._count += 1
        self._results[token] = result
        self._finished.discard(token)
        return np.full(result.shape, token, np.uint32).view(result.dtype), lambda: self._finished.add(token)

    def reveal(self, registers: np.ndarray, *, if_finished: bool) -> np.ndarray:
        token = int(registers.reshape(-1)[:1].view(np.uint32)[0])
        if token not in self._results or (if_finished and token not in self._finished):
            return registers
        return self._results.pop(token)
