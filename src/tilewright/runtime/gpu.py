"""A CUDA device. It works in the primary context, as PyTorch does, and leaves the caller's context current."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.abi import MAP_BYTES, TensorMap
from tilewright.errors import DeviceError, OutOfMemoryError
from tilewright.runtime import cuda_graph, driver
from tilewright.runtime.allocator import Allocator
from tilewright.runtime.cuda_event import CudaEvent
from tilewright.runtime.device import Block, Device, ForeignCapture, Marker, Queue, Step
from tilewright.runtime.driver import check
from tilewright.runtime.recording import PyTorch
from tilewright.runtime.reports import Reports
from tilewright.runtime.turns import Turns
from tilewright.runtime.workspaces import Workspaces

_PORTABLE_CLUSTER = 8


class CudaDevice(Device):
    def __init__(self, ordinal: int) -> None:
        super().__init__(f"cuda:{ordinal}")
        self.dlpack_id = (2, ordinal)
        self.api = api = driver.api()
        handle = check(api.cuDeviceGet(ordinal))
        attribute = functools.partial(_attribute, ordinal)
        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        if major < 8:
            others = (n for n in range(driver.device_count()) if _attribute(n, "COMPUTE_CAPABILITY_MAJOR") >= 8)
            advice = next((f"set TILEWRIGHT_DEVICE=cuda:{n} to use that GPU" for n in others), driver.ADVICE)
            raise DeviceError(f"{self.name} is sm_{major}{minor}, and tilewright needs sm_80 or later, so {advice}")
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self._reads_host_pages = attribute("PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES")
        self.overlaps_launches = major >= 9
        self.target = f"sm_{major}{minor}a" if major == 9 else f"sm_{major}{minor}"
        self.model = check(api.cuDeviceGetName(256, handle)).split(b"\0")[0].decode() + f", {self.multiprocessors} SMs"
        self.total_bytes = check(api.cuDeviceTotalMem(handle))
        self.allocator = Allocator(self._obtain, self._give_back)
        self.pinned = Allocator(self._obtain_pinned, self._give_back_pinned)
        self.reports = Reports(self)
        self.turns = Turns(self)
        self.workspaces = Workspaces(self)
        self.is_forked = False
        self._context = check(api.cuDevicePrimaryCtxRetain(handle))
        self._foreign_queues: dict[int, Queue] = {}
        self._of_thread = threading.local()
        self._loaded: dict[tuple[Any, ...], tuple[int, int]] = {}
        # Finalisers only append to these. Streams and events are used again, and graphs destroyed later.
        self._spare_streams: list[int] = []
        self._spare_events: dict[int, list[Any]] = {}
        self._dead_graphs: list[Any] = []

    def __enter__(self) -> Any:
        self._refuse_if_forked()
        # The fast path needs a current context. To CUDA's runtime, none means device 0, so that one may be left set.
        if self.dlpack_id[1] == 0 and int(check(self.api.cuCtxGetCurrent())) == 0:
            check(self.api.cuCtxSetCurrent(self._context))
        check(self.api.cuCtxPushCurrent(self._context))
        return self.api

    def __exit__(self, *exception: object) -> None:
        self.api.cuCtxPopCurrent()

    def _refuse_if_forked(self) -> None:
        if self.is_forked:
            raise DeviceError("a GPU that was in use before a fork cannot be used in the child; start it with spawn")

    @contextlib.contextmanager
    def despite_capture(self) -> Iterator[Any]:
        """Allow the calls, such as allocations and waits, that CUDA forbids while any thread records a graph."""
        with self as api:
            mode = check(api.cuThreadExchangeStreamCaptureMode(api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                yield api
            finally:
                api.cuThreadExchangeStreamCaptureMode(mode)

    def foreign_capture(self, queue: Queue) -> ForeignCapture | None:
        if (handle := PyTorch.current_stream(self.dlpack_id[1])) and PyTorch.is_capturing():
            queue = self.foreign_queue(handle)
        if not queue.is_foreign:
            return None
        with self as api:
            info = api.cuStreamGetCaptureInfo(queue.handle)
        is_capturing = check(info)
        return ForeignCapture(queue, identity=int(info[2])) if is_capturing else None

    def is_mapped(self, address: int) -> bool:
        """Whether the driver knows memory at this address."""
        with self as api:
            kinds = [api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE]
            return bool(check(api.cuPointerGetAttributes(1, kinds, address))[0])

    def allocate(self, nbytes: int) -> Block:
        block = self.allocator.allocate(nbytes, self.queue.get()) if nbytes <= self.total_bytes else None
        if block is None and nbytes <= self.total_bytes:
            with self.lock:
                self.workspaces.release()
            block = self.allocator.allocate(nbytes, self.queue.get())
        if block is None:
            raise OutOfMemoryError(f"{self.name} has no room for {nbytes} bytes; it has {self.total_bytes} in all")
        return block

    def _obtain(self, nbytes: int) -> int | None:
        with self.despite_capture() as api:
            return _address(api.cuMemAlloc(nbytes))

    def _give_back(self, address: int) -> None:
        with self.despite_capture() as api:
            check(api.cuMemFree(address))

    def _obtain_pinned(self, nbytes: int) -> int | None:
        with self.despite_capture() as api:
            return _address(api.cuMemHostAlloc(nbytes, api.CU_MEMHOSTALLOC_PORTABLE))

    def _give_back_pinned(self, address: int) -> None:
        with self.despite_capture() as api:
            check(api.cuMemFreeHost(address))

    def memory_stats(self) -> dict[str, int]:
        with self.lock:
            workspaces = self.workspaces.stats()
        return {kind: nbytes + workspaces[kind] for kind, nbytes in self.allocator.stats().items()}

    def empty_cache(self) -> None:
        self.allocator.empty()
        self.pinned.empty()
        with self.lock:
            self.workspaces.release()
        self._destroy_dead_graphs()

    def new_queue(self) -> Queue:
        self.has_streams = True
        try:
            handle = self._spare_streams.pop()
        except IndexError:
            with self.despite_capture() as api:
                handle = int(check(api.cuStreamCreate(api.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        queue = Queue(self, handle)
        weakref.finalize(queue, self._spare_streams.insert, 0, handle)
        return queue

    def foreign_queue(self, handle: int) -> Queue:
        if handle in (0, driver.LEGACY_STREAM):
            return self.default_queue
        queues: dict[Any, Queue] = vars(self._of_thread) if handle == driver.PER_THREAD_STREAM else self._foreign_queues
        return queues.get(handle) or queues.setdefault(handle, Queue(self, handle, is_foreign=True))

    def zero(self, stream: int, address: int, nbytes: int) -> None:
        with self as api:
            check(api.cuMemsetD8Async(address, 0, nbytes, stream))

    def set_word(self, stream: int, address: int, value: int) -> None:
        with self as api:
            check(api.cuMemsetD32Async(address, value, 1, stream))

    def copy(self, stream: int, target: int, source: int, nbytes: int) -> None:
        with self as api:
            check(api.cuMemcpyAsync(target, source, nbytes, stream))

    def upload(self, stream: int, target: int, source: int, nbytes: int) -> None:
        with self.despite_capture() as api:
            check(api.cuMemcpyHtoDAsync(target, source, nbytes, stream))
            # The driver stages pageable memory before it returns, unless the GPU can read it where it lies.
            if self._reads_host_pages or self.is_mapped(source):
                check(api.cuStreamSynchronize(stream))

    def record(self, queue: Queue, *, sleepy: bool = False, timed: bool = False) -> Marker:
        return CudaEvent(self, queue, self._spare_events, sleepy=sleepy, timed=timed)

    def order(self, queue: Queue, marker: Marker) -> None:
        if not isinstance(marker, CudaEvent):
            return marker.wait()
        with self as api:
            return check(api.cuStreamWaitEvent(queue.handle, marker.handle, 0))

    def drain(self) -> None:
        with self as api:
            check(api.cuCtxSynchronize())

    def is_idle(self, queue: Queue) -> bool:
        if queue.last_marker:
            return queue.last_marker.is_reached()
        with self.despite_capture() as api:
            return driver.is_done(api.cuStreamQuery(queue.handle))

    def build_graph(self, steps: Sequence[Step]) -> Callable[[int], Any]:
        self._destroy_dead_graphs()
        with self.despite_capture() as api:
            executable = cuda_graph.instantiate(api, self._context, steps)

        def launch(stream: int) -> None:
            with self:
                check(api.cuGraphLaunch(executable, stream))

        weakref.finalize(launch, self._dead_graphs.append, executable)
        return launch

    def _destroy_dead_graphs(self) -> None:
        with self.lock, self.despite_capture() as api:
            while self._dead_graphs:
                check(api.cuGraphExecDestroy(self._dead_graphs.pop()))

    def load(self, cubin: bytes, entry: str, threads: int, shared_bytes: int, cluster: int = 1) -> tuple[int, int]:
        """Load a kernel. Return its `CUfunction`, and how many of its blocks the GPU holds at once.

        Code is never unloaded, since another library's graph may launch it at any time. So it is loaded only once.
        """
        key = cubin, entry, threads, shared_bytes, cluster
        if key not in self._loaded:
            with self.despite_capture() as api:
                function = check(api.cuModuleGetFunction(check(api.cuModuleLoadData(cubin)), entry.encode()))
                limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(api.cuFuncSetAttribute(function, limit, shared_bytes))
                if cluster > _PORTABLE_CLUSTER:
                    allowed = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                    check(api.cuFuncSetAttribute(function, allowed, 1))
                self._loaded[key] = int(function), self._capacity(function, threads, shared_bytes, cluster)
        return self._loaded[key]

    def _capacity(self, function: Any, threads: int, shared_bytes: int, cluster: int) -> int:
        if cluster == 1:
            each = check(self.api.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes))
            return max(each, 1) * self.multiprocessors
        config = self.api.CUlaunchConfig()
        config.gridDimX = cluster
        config.blockDimX = threads
        config.sharedMemBytes = shared_bytes
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        return max(check(self.api.cuOccupancyMaxActiveClusters(function, config)), 1) * cluster

    def call_in_context(self, function: Callable[..., int], *arguments: Any) -> None:
        """Retry a bare call of the driver's. It usually failed because this thread has another context, or none."""
        with self:
            status = function(*arguments)
        if status:
            raise driver.error_for(status)

    def map_encoder(self, itemsize: int, recipe: TensorMap) -> Callable[[int, bytes, bytes], bytes]:
        """Return a function that encodes TMA descriptors, for a caller that holds the lock.

        It takes a pointer, and as packed uint64s the lengths and the pitches in bytes, contiguous axis first.
        """
        api, function, rank = self.api, driver.encode_function(), len(recipe.box)
        element = recipe.added_as or f"UINT{8 * itemsize}"
        kind = int(getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"))
        swizzle = f"{recipe.swizzle}B" if recipe.swizzle > 16 else "NONE"
        options = (
            struct.pack(f"<{rank}I", *recipe.box),
            struct.pack(f"<{rank}I", *[1] * rank),
            int(api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
            int(api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        room = ctypes.create_string_buffer(2 * MAP_BYTES)
        descriptor = (ctypes.c_char * MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % MAP_BYTES)

        def encode(pointer: int, lengths: bytes, pitches: bytes) -> bytes:
            arguments = (descriptor, kind, rank, ctypes.c_void_p(pointer), lengths, pitches, *options)
            if function(*arguments):
                self.call_in_context(function, *arguments)
            return descriptor.raw

        return encode

    def alarmed(self) -> bool:
        self._refuse_if_forked()
        return bool(self.reports.alarm[0])

    def read_reports(self) -> tuple[dict[int, Any], dict[int, Any]]:
        return self.reports.failures(), self.reports.records()


def _attribute(ordinal: int, name: str) -> Any:
    api = driver.api()
    kind = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return check(api.cuDeviceGetAttribute(kind, check(api.cuDeviceGet(ordinal))))


def _address(result: tuple[Any, ...]) -> int | None:
    return None if result[0] == driver.OUT_OF_MEMORY else int(check(result))
