"""The counters from which the blocks of an ordered kernel take their numbers, in the order that they start.

A launch leaves its counter at zero again, so all the launches on a stream use one. A launch in a graph may run beside
any other, and so has its own, whose four bytes are never given back.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilewright.runtime.driver import check

if TYPE_CHECKING:
    from tilewright.runtime.gpu import CudaDevice

_BATCH_BYTES = 4096


class Turns:
    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._unused: list[int] = []
        self._of_stream: dict[int, int] = {}

    def counter(self, stream: int) -> int:
        """The address for a launch on `stream`. The caller holds the device's lock."""
        if not stream:  # the default stream is never captured
            return self._of_stream.get(-1) or self._of_stream.setdefault(-1, self.fresh())
        with self._device as api:
            if check(api.cuStreamIsCapturing(stream)):
                return self.fresh()
            identity = int(check(api.cuStreamGetId(stream)))  # handles are used again, and these never are
        return self._of_stream.get(identity) or self._of_stream.setdefault(identity, self.fresh())

    def fresh(self) -> int:
        if not self._unused:
            queue = self._device.service_queue
            with self._device.despite_capture() as api:
                start = int(check(api.cuMemAlloc(_BATCH_BYTES)))
                self._device.zero(queue.handle, start, _BATCH_BYTES)
                queue.position().wait()
            self._unused += range(start, start + _BATCH_BYTES, 4)
        return self._unused.pop()
