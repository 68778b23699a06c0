"""What the runtime needs from a device."""

from __future__ import annotations

import abc
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

from tilewright.runtime.faults import Watch
from tilewright.runtime.imports import Imports
from tilewright.runtime.locks import new_lock

BLOCK_ALIGNMENT = 256
EVERYWHERE = 1 << 64
_KEPT_MARKERS = 32


class Step(NamedTuple):
    """One step of a graph. `issue` puts it on a stream, and `node` describes it for a GPU's graph instead."""

    issue: Callable[[int], Any]
    after: Sequence[int]  # the earlier steps that it must follow
    node: Callable[[], Any]


class ForeignCapture(NamedTuple):
    """Another library's recording of one of its streams."""

    queue: Queue
    identity: int


class Marker(abc.ABC):
    """A point in a stream's work."""

    @abc.abstractmethod
    def wait(self) -> None: ...

    @abc.abstractmethod
    def is_reached(self) -> bool: ...

    @abc.abstractmethod
    def milliseconds_until(self, later: Any) -> float: ...


class Queue:
    """A stream. Another library's may be destroyed at any time, so it keeps a marker from its last use instead."""

    __slots__ = ("__weakref__", "device", "handle", "is_foreign", "issued", "last_marker", "markers")

    def __init__(self, device: Device, handle: int, *, is_foreign: bool = False) -> None:
        self.device, self.handle, self.is_foreign = device, handle, is_foreign
        self.last_marker: Marker | None = None
        self.issued = 0  # operations, apart from launches on the fast path
        self.markers: deque[tuple[int, Marker]] = deque(maxlen=_KEPT_MARKERS)

    def position(self, *, sleepy: bool = False) -> Marker:
        """Return a marker after all the work so far. A wait for a sleepy one wakes later, but leaves the core free."""
        if self.last_marker is not None:
            return self.last_marker
        return self.device.record(self, sleepy=sleepy)

    def wait_for(self, other: Queue, count: float = math.inf) -> None:
        """Make later work wait for `other`'s first `count` operations, or else for all that it has been given so far.

        Markers are recorded only when somebody has to wait. They are kept, because an old one that is late enough
        spares the waiter whatever `other` has been given since.
        """
        if other.device is self.device:
            marker = next((marker for issued, marker in other.markers if issued >= count), None)
            if marker is None:
                marker = other.position()
                other.markers.append((other.issued, marker))
            self.device.order(self, marker)
        elif not other.device.is_synchronous:
            self.device.order(self, other.position())
        if other.device is not self.device and other.device.watch.log:
            other.device.collect()  # only that device's log knows whether the data that crosses is sound


class Use(NamedTuple):
    """A read or write of some addresses by a stream. `ordered` has the streams that have waited for it.

    `until` is the stream's count of operations that includes it. A use of everything has none, because it also
    stands for the launches that follow on the fast path.
    """

    low: int
    high: int
    queue: Queue
    writes: bool
    until: float = math.inf
    ordered: frozenset[Queue] = frozenset()


class Block:
    """An allocation. `uses` may still be in flight, `zeroed` says that it needs no filling, and `home` is its cache."""

    __slots__ = ("address", "home", "keep", "nbytes", "uses", "zeroed")

    def __init__(self, address: int, nbytes: int, home: Any, *, zeroed: bool = False, keep: Any = None) -> None:
        self.address = address
        self.nbytes = nbytes
        self.home = home
        self.zeroed = zeroed
        self.keep = keep  # whatever keeps the memory alive
        self.uses: tuple[Use, ...] = ()


class Device(abc.ABC):
    """One lock covers each launch's checks, the launch itself and its bookkeeping. Streams are given by handle."""

    dlpack_id: tuple[int, int]
    has_streams = False  # whether we have made any, where that matters
    is_synchronous = False  # whether work is done by the time that it has been issued

    def __init__(self, name: str) -> None:
        self.name = name
        self.lock = new_lock()
        self.default_queue = Queue(self, 0)
        self.queue: ContextVar[Queue] = ContextVar("queue", default=self.default_queue)
        self.written_by_default = (Use(0, EVERYWHERE, self.default_queue, True),)  # the usual state of a storage
        self.watch = Watch()
        self.imports = Imports()
        self._service: Queue | None = None

    @property
    def service_queue(self) -> Queue:
        """A stream for the runtime's own fills, which no user's work holds up."""
        if self._service is None:
            self._service = self.new_queue()
        return self._service

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Block: ...

    @abc.abstractmethod
    def memory_stats(self) -> dict[str, int]: ...

    @abc.abstractmethod
    def empty_cache(self) -> None: ...

    @abc.abstractmethod
    def new_queue(self) -> Queue: ...

    @abc.abstractmethod
    def zero(self, stream: int, address: int, nbytes: int) -> None: ...

    @abc.abstractmethod
    def set_word(self, stream: int, address: int, value: int) -> None:
        """Queue the writing of one uint32."""

    @abc.abstractmethod
    def copy(self, stream: int, target: int, source: int, nbytes: int) -> None:
        """Queue a copy between any two memories that this device can reach."""

    @abc.abstractmethod
    def upload(self, stream: int, target: int, source: int, nbytes: int) -> None:
        """Copy from host memory that may change as soon as this returns."""

    @abc.abstractmethod
    def record(self, queue: Queue, *, sleepy: bool = False, timed: bool = False) -> Marker: ...

    @abc.abstractmethod
    def order(self, queue: Queue, marker: Marker) -> None:
        """Make later work on `queue` wait for a marker, which may be another device's."""

    @abc.abstractmethod
    def drain(self) -> None:
        """Wait for every stream."""

    @abc.abstractmethod
    def build_graph(self, steps: Sequence[Step]) -> Callable[[int], Any]:
        """Return a function that issues all the steps to a stream, as one operation."""

    def foreign_capture(self, queue: Queue) -> ForeignCapture | None:
        """Return another library's open capture, if this thread's work for `queue` must go into one."""
        return None

    def __enter__(self) -> Any:
        """Make this device's context current, and return the driver's API. The host has neither."""
        return None

    def __exit__(self, *exception: object) -> None:
        return None

    def despite_capture(self) -> AbstractContextManager[Any]:
        """Like `with device`, but also allow the calls that a stream capture forbids."""
        return nullcontext()

    def alarmed(self) -> bool:
        """Whether a kernel has reported a fault that has not been collected yet."""
        return False

    def read_reports(self) -> tuple[dict[int, Any], dict[int, Any]]:
        """Return the failures and the printed records, by ticket, of work that has ended."""
        return {}, {}

    def collect(self) -> None:
        """Wait for the logged launches, and learn how they ended."""
        watch = self.watch
        if watch.standing_prints:  # their replays may be on any stream
            self.drain()
        for queue in list(watch.queues):  # first without the lock, so that other threads can go on launching
            queue.position().wait()
        with self.lock:
            for queue in watch.queues:
                queue.position().wait()
            watch.resolve(*self.read_reports())

    def raise_known_fault(self, tickets: int = 1) -> None:
        """Raise a fault that has been reported, and make room in the log for new work that needs `tickets`."""
        if self.alarmed() or not self.watch.has_room(tickets):
            self.collect()
        self.watch.raise_unseen()

    def settle(self, *, waited: bool = True) -> None:
        """Raise a fault that nobody has seen yet. It waits for the logged launches only if `_has_news`."""
        if self._has_news(waited) and not self._is_captured():
            self.collect()
        self.watch.raise_unseen()

    def _has_news(self, waited: bool) -> bool:
        """Whether `collect` could find a fault, spread damage, show prints, or empty the log without waiting."""
        watch = self.watch
        if self.alarmed() or (watch.log and watch.damaged):
            return True
        if not waited:
            return False
        if watch.standing_prints:
            return True
        return bool(watch.log) and (watch.prints or self._log_has_ended())

    def _is_captured(self) -> bool:
        return self.foreign_capture(self.queue.get()) is not None

    def _log_has_ended(self) -> bool:
        return all(self.is_idle(queue) for queue in list(self.watch.queues))

    def is_idle(self, queue: Queue) -> bool:
        return queue.position().is_reached()

    def __repr__(self) -> str:
        return self.name
