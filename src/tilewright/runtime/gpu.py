"""A CUDA device. It works in the primary context, as PyTorch does, and leaves the caller's context current."""

from __future__ import annotations

import ctypes
import os
import warnings
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.cuda import abi
from tilewright.errors import DeviceError, OutOfMemoryError
from tilewright.runtime import driver
from tilewright.runtime.allocator import Allocator
from tilewright.runtime.device import Block, Device, Stream
from tilewright.runtime.driver import check

_ROW_BYTES = 8 * abi.ROW


class CudaDevice(Device):
    def __init__(self, ordinal: int) -> None:
        super().__init__(f"cuda:{ordinal}")
        self.dlpack_id = (2, ordinal)
        self.api = api = driver.api()
        handle = check(api.cuDeviceGet(ordinal))
        names = ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        kinds = (getattr(api.CUdevice_attribute, "CU_DEVICE_ATTRIBUTE_" + name) for name in names)
        major, minor, self.multiprocessors = (check(api.cuDeviceGetAttribute(kind, handle)) for kind in kinds)
        if major < 8:
            raise DeviceError(f"{self.name} is sm_{major}{minor}, and tilewright needs sm_80 or later")
        self.target = f"sm_{major}{minor}{'a' * (major == 9)}"
        self.total_bytes = check(api.cuDeviceTotalMem(handle))
        self.allocator = Allocator(self._obtain, self._give_back)
        self._context = check(api.cuDevicePrimaryCtxRetain(handle))
        self._process = os.getpid()
        self._foreign_streams: dict[int, Stream] = {}
        self._dropped: deque[tuple[Any, set[Stream]]] = deque()
        self._leases: deque[tuple[Any, list[Any]]] = deque()  # foreign owners, and the events that they outlive
        self._reporting: dict[str, int] = {}
        self._reports: Any = None

    def __enter__(self) -> Any:
        self.refuse_if_forked()
        if int(check(self.api.cuCtxGetCurrent())) == 0:
            check(self.api.cuCtxSetCurrent(self._context))  # a thread with no context keeps ours, for quick launches
        check(self.api.cuCtxPushCurrent(self._context))
        return self.api

    def __exit__(self, *exception: object) -> None:
        self.api.cuCtxPopCurrent()

    def refuse_if_forked(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError("a GPU that was in use before a fork cannot be used in the child; start it with spawn")

    def allocate(self, nbytes: int) -> Block:
        with self.lock:
            if self._dropped or self._leases:
                self.end_leases()
            block = self.allocator.allocate(nbytes) if nbytes <= self.total_bytes else None
        if block is None:
            raise OutOfMemoryError(f"{self.name} has no room for {nbytes} bytes; it has {self.total_bytes} in all")
        return block

    def _obtain(self, nbytes: int) -> int | None:
        with self as api:
            result = api.cuMemAlloc(nbytes)
        return None if result[0] == driver.OUT_OF_MEMORY else int(check(result))

    def _give_back(self, addresses: list[int]) -> None:
        self.drain()
        with self as api:
            for address in addresses:
                check(api.cuMemFree(address))

    def release(self, owner: Any, streams: set[Stream]) -> None:
        if owner.__class__ is Block:
            owner.streams = streams
            self.allocator.freed.append(owner)
        elif streams:
            self._dropped.append((owner, streams))

    def end_leases(self) -> None:
        """Let go of the foreign memory that no queued work can still touch."""
        with self.lock, self as api:
            while self._dropped:
                owner, streams = self._dropped.popleft()
                self._leases.append((owner, [stream.last_event or _Event(api, stream) for stream in streams]))
            while self._leases and not any(api.cuEventQuery(event.handle)[0] for event in self._leases[0][1]):
                self._leases.popleft()

    def foreign_stream(self, handle: int) -> Stream:
        if handle in (0, 1):  # 1 is CU_STREAM_LEGACY
            return self.default_stream
        return self._foreign_streams.setdefault(handle, Stream(handle))

    def mark(self, stream: Stream) -> None:
        """Note how far a foreign stream has got, while it surely exists."""
        if stream is not self.default_stream:
            with self as api:
                stream.last_event = _Event(api, stream)

    def zero(self, address: int, nbytes: int, stream: Stream) -> None:
        with self as api:
            check(api.cuMemsetD8Async(address, 0, nbytes, stream.handle))

    def upload(self, address: int, source: int, nbytes: int, stream: Stream) -> None:
        with self as api:
            check(api.cuMemcpyHtoDAsync(address, source, nbytes, stream.handle))
            # The driver stages pageable memory before it returns, but reads another library's pinned memory later.
            kind = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
            if not api.cuPointerGetAttribute(kind, source)[0]:
                check(api.cuStreamSynchronize(stream.handle))

    def download(self, destination: int, address: int, nbytes: int, stream: Stream) -> None:
        with self as api:
            check(api.cuMemcpyDtoHAsync(destination, address, nbytes, stream.handle))
            check(api.cuStreamSynchronize(stream.handle))

    def order(self, stream: Stream, after: Stream) -> None:
        with self as api:
            event = after.last_event or _Event(api, after)
            check(api.cuStreamWaitEvent(stream.handle, event.handle, 0))

    def drain(self, stream: Stream | None = None) -> None:
        with self as api:
            if stream is not None and stream.last_event:
                check(api.cuEventSynchronize(stream.last_event.handle))
            else:
                check(api.cuCtxSynchronize() if stream is None else api.cuStreamSynchronize(stream.handle))
        if self._dropped or self._leases:
            self.end_leases()

    def is_idle(self, stream: Stream) -> bool:
        with self as api:
            result = (
                api.cuEventQuery(stream.last_event.handle) if stream.last_event else api.cuStreamQuery(stream.handle)
            )
        return result[0] != driver.NOT_READY and check(result) is None

    def load(self, cubin: bytes, entry: str, threads: int, shared_bytes: int) -> tuple[int, int]:
        """A kernel's function, and how many of its blocks the GPU holds at once."""
        with self as api:
            function = check(api.cuModuleGetFunction(check(api.cuModuleLoadData(cubin)), entry.encode()))
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(api.cuFuncSetAttribute(function, limit, shared_bytes))
            each = check(api.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes))
        return int(function), max(each, 1) * self.multiprocessors

    def tensor_map(
        self,
        pointer: int,
        itemsize: int,
        shape: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
        swizzle: int,
    ) -> bytes:
        """A TMA descriptor. The axes run from the contiguous one outward, and `strides` are in elements."""
        with self as api:
            u32, u64 = api.cuuint32_t, api.cuuint64_t
            kind = getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}")
            # The stride of an axis of length 1 is never used, but must still be a multiple of 16 bytes.
            pitches = [u64(stride * itemsize if size > 1 else 16) for size, stride in zip(shape, strides, strict=True)]
            result = api.cuTensorMapEncodeTiled(
                kind, len(shape), pointer, [*map(u64, shape)], pitches[1:], [*map(u32, box)], [u32(1)] * len(shape),
                api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}B"),
                api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )  # fmt: skip
        return ctypes.string_at(check(result).getPtr(), 128)

    def reporting_address(self, name: str) -> int:
        """The address of one of the buffers in `cuda.abi`."""
        with self.lock, self as api:
            if name not in self._reporting:
                nbytes = _ROW_BYTES * (1 + (abi.MAX_RECORDS if name == "records" else abi.SLOTS))
                if name == "reports":
                    host = int(check(api.cuMemHostAlloc(nbytes, api.CU_MEMHOSTALLOC_DEVICEMAP)))
                    self._reports = np.ctypeslib.as_array(
                        (ctypes.c_int64 * abi.ROW * (1 + abi.SLOTS)).from_address(host)
                    )
                    self._reports[...] = 0
                    self._reporting[name] = int(check(api.cuMemHostGetDevicePointer(host, 0)))
                else:
                    self._reporting[name] = self.allocate(nbytes).address
                    self.zero(self._reporting[name], nbytes, self.default_stream)
                    self.drain(self.default_stream)
            return self._reporting[name]

    def alarmed(self) -> bool:
        self.refuse_if_forked()
        return self._reports is not None and bool(self._reports[0, 0])

    def collect_reports(self) -> tuple[dict[int, Any], dict[int, Any]]:
        self.drain()
        failures = {}
        if self.alarmed():
            failures = {row[0]: tuple(row[1:5]) for row in self._reports[1:].tolist() if row[0]}
            self._reports[...] = 0
        return failures, self._collect_records() if "records" in self._reporting else {}

    def _collect_records(self) -> dict[int, Any]:
        address, stream, head = self._reporting["records"], self.default_stream, np.zeros(1, np.int64)
        self.download(head.ctypes.data, address, 8, stream)
        count, records = int(head[0]), defaultdict(list)
        if count:
            rows = np.zeros((min(count, abi.MAX_RECORDS), abi.ROW), np.uint64)
            self.download(rows.ctypes.data, address + _ROW_BYTES, rows.nbytes, stream)
            self.zero(address, 8, stream)
            self.drain(stream)
            for ticket, *record in rows.tolist():
                records[ticket].append(tuple(record))
        if count > abi.MAX_RECORDS:
            warnings.warn(
                f"kernels printed {count} numbers, and only {abi.MAX_RECORDS} fit between two waits", stacklevel=2
            )
        return records


class _Event:
    """A point in a stream's work."""

    def __init__(self, api: Any, stream: Stream) -> None:
        self._destroy, self._process = api.cuEventDestroy, os.getpid()
        self.handle = check(api.cuEventCreate(api.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        check(api.cuEventRecord(self.handle, stream.handle))

    def __del__(self, current_process: Any = os.getpid) -> None:
        if hasattr(self, "handle") and current_process() == self._process:
            self._destroy(self.handle)
