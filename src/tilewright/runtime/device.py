"""What the runtime needs from a device."""

from __future__ import annotations

import abc
import threading
from contextvars import ContextVar
from typing import Any

from tilewright.runtime.faults import Watch

BLOCK_ALIGNMENT = 256


class Stream:
    """An ordered queue of work. A foreign stream may be destroyed at any time, so it keeps its last event instead."""

    __slots__ = ("handle", "last_event")

    def __init__(self, handle: int) -> None:
        self.handle = handle
        self.last_event: Any = None


class Device(abc.ABC):
    """One lock covers each launch's checks, the launch itself and its bookkeeping."""

    dlpack_id: tuple[int, int]

    def __init__(self, name: str) -> None:
        self.name = name
        self.lock = threading.RLock()
        self.default_stream = Stream(0)
        self.stream: ContextVar[Stream] = ContextVar("stream", default=self.default_stream)  # noqa: B039
        self.watch = Watch()

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Block: ...

    @abc.abstractmethod
    def release(self, owner: Any, streams: set[Stream]) -> None:
        """Let go of a block, or of foreign memory's owner, once `streams` are done with it. Safe in a finaliser."""

    @abc.abstractmethod
    def zero(self, address: int, nbytes: int, stream: Stream) -> None: ...

    @abc.abstractmethod
    def upload(self, address: int, source: int, nbytes: int, stream: Stream) -> None:
        """Copy from pageable host memory, which may change as soon as this returns."""

    @abc.abstractmethod
    def download(self, destination: int, address: int, nbytes: int, stream: Stream) -> None:
        """Copy to host memory, and wait."""

    @abc.abstractmethod
    def order(self, stream: Stream, after: Stream) -> None:
        """Make later work on `stream` wait for what `after` has been given so far."""

    @abc.abstractmethod
    def drain(self, stream: Stream | None = None) -> None:
        """Wait for one stream, or for all."""

    @abc.abstractmethod
    def is_idle(self, stream: Stream) -> bool: ...

    def alarmed(self) -> bool:
        """Whether a kernel has reported a fault that has not been collected yet."""
        return False

    def collect_reports(self) -> tuple[dict[int, Any], dict[int, Any]]:
        """Wait for all work, then give the failures and the printed records, by ticket."""
        return {}, {}

    def settle(self) -> None:
        """Learn how the launches that could fail have ended, and raise a fault that nobody has seen yet."""
        if self.watch.log:
            with self.lock:
                self.watch.resolve(*self.collect_reports())
        self.watch.raise_unseen()

    def __repr__(self) -> str:
        return self.name


class Block:
    """Device memory. `streams` may still be using it, and `zeroed` says that it needs no filling."""

    __slots__ = ("address", "keep", "nbytes", "streams", "zeroed")

    def __init__(self, address: int, nbytes: int, *, zeroed: bool = False, keep: Any = None) -> None:
        self.address, self.nbytes, self.zeroed, self.keep = address, nbytes, zeroed, keep
        self.streams: set[Stream] = set()
