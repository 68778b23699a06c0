"""The host's end of the buffers in `tilewright.abi`, through which kernels report faults and print."""

from __future__ import annotations

import ctypes
import warnings
from collections import defaultdict
from typing import Any

import numpy as np

from tilewright import abi
from tilewright.runtime.device import Device
from tilewright.runtime.driver import check

_ROWS = {
    "claims": (abi.SLOTS, 1),
    "reports": (1 + abi.SLOTS, abi.REPORT_ROW),
    "records": (1 + abi.MAX_RECORDS, abi.RECORD_ROW),
}


class Reports:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._addresses: dict[str, int] = {}
        self._rows: Any = None
        self.alarm: Any = [0]

    def address(self, name: str) -> int:
        """Return the device's address of a buffer, which is allocated on first use."""
        device = self._device
        count, width = _ROWS[name]
        with device.lock, device.despite_capture() as api:
            if name == "reports" and name not in self._addresses:
                host = int(check(api.cuMemHostAlloc(8 * count * width, api.CU_MEMHOSTALLOC_DEVICEMAP)))
                self._rows = np.ctypeslib.as_array((ctypes.c_int64 * width * count).from_address(host))
                self._rows[...] = 0
                self.alarm = (ctypes.c_int64 * 1).from_address(host)
                self._addresses[name] = int(check(api.cuMemHostGetDevicePointer(host, 0)))
            elif name not in self._addresses:
                self._addresses[name] = int(check(api.cuMemAlloc(8 * count * width)))
                self._clear(name, 8 * count * width)
            return self._addresses[name]

    def failures(self) -> dict[int, abi.Failure]:
        if not self.alarm[0]:
            return {}
        rows = self._rows[1:][self._rows[1:, 0] != 0].tolist()
        self._rows[...] = 0
        self._clear("claims", 8 * abi.SLOTS)  # tickets are used again
        return {ticket: abi.Failure(site, block, tuple(numbers)) for ticket, site, block, *numbers in rows}

    def records(self) -> dict[int, Any]:
        count = int(self._fetch(0, 1)[0, 0]) if "records" in self._addresses else 0
        found = defaultdict(list)
        if count:
            for ticket, *record in self._fetch(1, min(count, abi.MAX_RECORDS)).tolist():
                found[ticket].append(tuple(record))
            self._clear("records", 8)
        if count > abi.MAX_RECORDS:
            warnings.warn(
                f"kernels printed {count} numbers; only {abi.MAX_RECORDS} fit between two waits", stacklevel=2
            )
        return found

    def _fetch(self, start: int, count: int) -> Any:
        rows = np.zeros((count, abi.RECORD_ROW), np.uint64)
        queue = self._device.service_queue
        with self._device.despite_capture():
            source = self._addresses["records"] + start * rows[0].nbytes
            self._device.copy(queue.handle, rows.ctypes.data, source, rows.nbytes)
        queue.position().wait()
        return rows

    def _clear(self, name: str, nbytes: int) -> None:
        queue = self._device.service_queue
        self._device.zero(queue.handle, self._addresses[name], nbytes)
        queue.position().wait()
