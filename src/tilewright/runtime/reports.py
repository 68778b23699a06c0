"""The host's end of the buffers in `cuda.abi`, through which kernels report faults and print."""

from __future__ import annotations

import ctypes
import warnings
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.cuda import abi
from tilewright.cuda.abi import Failure
from tilewright.runtime.driver import check

if TYPE_CHECKING:
    from tilewright.runtime.gpu import CudaDevice

_RECORD_BYTES = 8 * abi.RECORD_ROW
_BYTES = {
    "claims": 8 * abi.SLOTS,
    "reports": 8 * abi.REPORT_ROW * (1 + abi.SLOTS),
    "records": _RECORD_BYTES * (1 + abi.MAX_RECORDS),
}


class Reports:
    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._addresses: dict[str, int] = {}
        self._rows: Any = None
        self.alarm: Any = [0]

    def address(self, name: str) -> int:
        device = self._device
        with device.lock, device.despite_capture() as api:
            if name not in self._addresses:
                nbytes = _BYTES[name]
                if name == "reports":
                    host = int(check(api.cuMemHostAlloc(nbytes, api.CU_MEMHOSTALLOC_DEVICEMAP)))
                    self._rows = np.ctypeslib.as_array(
                        (ctypes.c_int64 * abi.REPORT_ROW * (1 + abi.SLOTS)).from_address(host)
                    )
                    self._rows[...] = 0
                    self.alarm = (ctypes.c_int64 * 1).from_address(host)
                    self._addresses[name] = int(check(api.cuMemHostGetDevicePointer(host, 0)))
                else:
                    self._addresses[name] = int(check(api.cuMemAlloc(nbytes)))
                    self._clear(name, nbytes)
            return self._addresses[name]

    def failures(self) -> dict[int, Any]:
        if not self.alarm[0]:
            return {}
        rows = self._rows[1:]
        found = {
            ticket: Failure(site, block, tuple(rest)) for ticket, site, block, *rest in rows[rows[:, 0] != 0].tolist()
        }
        self._rows[...] = 0
        self._clear("claims", _BYTES["claims"])  # a graph will use its tickets again
        return found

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
        rows, queue = np.zeros((count, abi.RECORD_ROW), np.uint64), self._device.service_queue
        self._device.copy(
            queue.handle, rows.ctypes.data, self._addresses["records"] + start * _RECORD_BYTES, rows.nbytes
        )
        queue.position().wait()
        return rows

    def _clear(self, name: str, nbytes: int) -> None:
        queue = self._device.service_queue
        self._device.zero(queue.handle, self._addresses[name], nbytes)
        queue.position().wait()
