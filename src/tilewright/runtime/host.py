"""The "cpu" device, whose work is done by the time that it has been issued."""

from __future__ import annotations

import ctypes
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.errors import OutOfMemoryError
from tilewright.runtime.device import BLOCK_ALIGNMENT, Block, Device, Marker, Queue, Step


def physical_bytes() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else float("inf")


class _Moment(Marker):
    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def wait(self) -> None:
        pass

    def is_reached(self) -> bool:
        return True

    def milliseconds_until(self, later: Any) -> float:
        return float(later.seconds - self.seconds) * 1e3


class HostDevice(Device):
    dlpack_id = (1, 0)
    is_synchronous = True

    def __init__(self, emulates: str | None = None, name: str = "cpu") -> None:
        """With a target in `emulates`, kernels are lowered for it, and their threads are simulated."""
        super().__init__(name)
        self.emulates = emulates
        self._live: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def submit(self, stream: int, work: Callable[[], Any]) -> Any:
        """Run `work` now. The tests' late device overrides this to queue it."""
        return work()

    def report(self, ticket: int, failure: Any) -> Any:
        """Return a launch's failure at once. The late device overrides this to keep it for `read_reports`."""
        return failure

    def allocate(self, nbytes: int) -> Block:
        try:
            # The system promises more than it has, and would end the process only when the pages are touched.
            if nbytes > physical_bytes():
                raise MemoryError
            memory = np.zeros(nbytes + BLOCK_ALIGNMENT, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"cpu has no room for {nbytes} bytes") from None
        address = memory.ctypes.data + -memory.ctypes.data % BLOCK_ALIGNMENT
        self._live[address] = memory
        return Block(address, nbytes, None, zeroed=True, keep=memory)

    def memory_stats(self) -> dict[str, int]:
        held = sum(memory.nbytes for memory in list(self._live.values()))
        return {"allocated": held, "cached": 0, "reserved": held}

    def empty_cache(self) -> None:
        pass

    def new_queue(self) -> Queue:
        return self.default_queue

    def zero(self, stream: int, address: int, nbytes: int) -> None:
        self.submit(stream, lambda: ctypes.memset(address, 0, nbytes))

    def set_word(self, stream: int, address: int, value: int) -> None:
        self.submit(stream, lambda: setattr(ctypes.c_uint32.from_address(address), "value", value))

    def copy(self, stream: int, target: int, source: int, nbytes: int) -> None:
        self.submit(stream, lambda: ctypes.memmove(target, source, nbytes))

    def upload(self, stream: int, target: int, source: int, nbytes: int) -> None:
        self.copy(stream, target, source, nbytes)

    def record(self, queue: Queue, *, sleepy: bool = False, timed: bool = False) -> Marker:
        with self.lock:  # another thread's launch holds it until it is done
            return _Moment()

    def order(self, queue: Queue, marker: Marker) -> None:
        marker.wait()

    def drain(self) -> None:
        self.default_queue.position().wait()

    def build_graph(self, steps: Sequence[Step]) -> Callable[[int], Any]:
        return lambda stream: [step.issue(stream) for step in steps]
