"""The counters from which the blocks of an ordered kernel take their numbers, in the order that they start.

A launch leaves its counter at zero again, so all the launches on a stream use one. A launch in a graph may run beside
any other, and so has its own, whose four bytes are never given back.
"""

from __future__ import annotations

from tilewright.runtime.device import Device
from tilewright.runtime.driver import check

_BATCH_BYTES = 4096
_DEFAULT_STREAM = -1  # in place of a stream's id


class Turns:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._unused: list[int] = []
        self._of_stream: dict[int, int] = {}

    def counter(self, stream: int) -> int:
        """Return the counter's address for a launch on `stream`. The caller holds the device's lock."""
        identity = _DEFAULT_STREAM  # which is never captured
        if stream:
            with self._device as api:
                if check(api.cuStreamIsCapturing(stream)):
                    return self.fresh()
                identity = int(check(api.cuStreamGetId(stream)))  # the driver reuses handles, but never ids
        if identity not in self._of_stream:
            self._of_stream[identity] = self.fresh()
        return self._of_stream[identity]

    def fresh(self) -> int:
        if not self._unused:
            queue = self._device.service_queue
            with self._device.despite_capture() as api:
                start = int(check(api.cuMemAlloc(_BATCH_BYTES)))
                self._device.zero(queue.handle, start, _BATCH_BYTES)
                queue.position().wait()
            self._unused += range(start, start + _BATCH_BYTES, 4)
        return self._unused.pop()
