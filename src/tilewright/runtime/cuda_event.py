"""CUDA events, which are pooled because creating one is slow."""

from __future__ import annotations

from typing import Any

from tilewright.runtime.device import Device, Marker, Queue
from tilewright.runtime.driver import check, is_done


class CudaEvent(Marker):
    """An event that is recorded on `queue` at once. `pools` holds the device's unused events, by their flags."""

    def __init__(self, device: Device, queue: Queue, pools: dict[int, list[Any]], *, sleepy: bool, timed: bool) -> None:
        self._device = device
        with device as api:
            flags = 0
            if sleepy:
                flags |= api.CUevent_flags.CU_EVENT_BLOCKING_SYNC
            if not timed:
                flags |= api.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self._pool = pools.setdefault(flags, [])
            try:
                self.handle = self._pool.pop()
            except IndexError:
                self.handle = check(api.cuEventCreate(flags))
            check(api.cuEventRecord(self.handle, queue.handle))

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._pool.append(self.handle)

    def wait(self) -> None:
        with self._device.despite_capture() as api:
            check(api.cuEventSynchronize(self.handle))

    def is_reached(self) -> bool:
        with self._device.despite_capture() as api:
            return is_done(api.cuEventQuery(self.handle))

    def milliseconds_until(self, later: Any) -> float:
        if later._device is not self._device:
            raise ValueError("these events are on different devices")
        with self._device as api:
            return float(check(api.cuEventElapsedTime(self.handle, later.handle)))
