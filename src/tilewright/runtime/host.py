"""The "cpu" device, whose work is done by the time that it has been issued."""

import ctypes
import os
from typing import Any

import numpy as np

from tilewright.errors import OutOfMemoryError
from tilewright.runtime.device import BLOCK_ALIGNMENT, Block, Device, Stream


class HostDevice(Device):
    dlpack_id = (1, 0)

    def __init__(self, emulates: str | None = None) -> None:
        """With a target in `emulates`, kernels are lowered for it, and their threads are simulated."""
        super().__init__("cpu")
        self.emulates = emulates

    def allocate(self, nbytes: int) -> Block:
        try:
            # The system promises more than it has, and would end the process only when the pages are touched.
            if hasattr(os, "sysconf") and nbytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
                raise MemoryError
            memory = np.zeros(nbytes + BLOCK_ALIGNMENT, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"cpu has no room for {nbytes} bytes") from None
        return Block(-(-memory.ctypes.data // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT, nbytes, zeroed=True, keep=memory)

    def release(self, owner: Any, streams: set[Stream]) -> None:
        pass

    def zero(self, address: int, nbytes: int, stream: Stream) -> None:
        ctypes.memset(address, 0, nbytes)

    def upload(self, address: int, source: int, nbytes: int, stream: Stream) -> None:
        ctypes.memmove(address, source, nbytes)

    download = upload  # type: ignore[assignment]

    def order(self, stream: Stream, after: Stream) -> None:
        pass

    def drain(self, stream: Stream | None = None) -> None:
        with self.lock:  # another thread's launch holds it until it is done
            pass

    def is_idle(self, stream: Stream) -> bool:
        return True
