"""Streams, events and waiting, as users see them."""

from __future__ import annotations

import asyncio
from collections.abc import Generator, Iterable
from contextvars import ContextVar, Token
from typing import Any

from tilewright.runtime.device import Marker, Queue
from tilewright.runtime.devices import get_device, settle_all
from tilewright.runtime.recording import refuse_while_recording

_ENTERED: ContextVar[tuple[Token[Queue], ...]] = ContextVar("entered", default=())


def positions(queues: Iterable[Queue], *, sleepy: bool = False) -> list[Marker]:
    refuse_while_recording("wait")
    return [queue.position(sleepy=sleepy) for queue in queues]


def wait(markers: Iterable[Marker]) -> None:
    """Block until these are reached, and raise a kernel's fault if one has come to light."""
    refuse_while_recording("wait")
    for marker in markers:
        marker.wait()
    settle_all()


async def wait_asynchronously(markers: list[Marker]) -> None:
    """Like `wait`, on a thread that sleeps. If this is cancelled, the fault stays for the next wait."""
    for marker in markers:
        if not marker.is_reached():
            await asyncio.to_thread(marker.wait)
    settle_all()


class Stream:
    """A queue of work. Inside `with stream:` it is the current one for its device, in this thread or asyncio task.

    Streams only let independent work overlap: results are as if each operation had run when it was issued.
    """

    def __init__(self, device: Any = None) -> None:
        self._queue = get_device(device).new_queue()

    @property
    def device(self) -> str:
        return self._queue.device.name

    @property
    def handle(self) -> int:
        """The `CUstream`, for other libraries."""
        return self._queue.handle

    def __enter__(self) -> Stream:
        _ENTERED.set((*_ENTERED.get(), self._queue.device.queue.set(self._queue)))
        return self

    def __exit__(self, *exception: object) -> None:
        *outer, token = _ENTERED.get()
        _ENTERED.set(tuple(outer))
        token.var.reset(token)

    def wait(self, other: Event | Stream) -> None:
        """Make later work on this stream wait for an event, or for another stream's work so far."""
        refuse_while_recording("order streams")
        if isinstance(other, Stream):
            self._queue.wait_for(other._queue)
        else:
            self._queue.device.order(self._queue, other._recorded())

    def sync(self) -> None:
        """Wait for this stream's work."""
        wait(positions([self._queue]))

    def ready(self) -> bool:
        """Whether this stream's work has ended."""
        return self._queue.device.is_idle(self._queue)

    def __await__(self) -> Generator[Any, None, None]:
        return wait_asynchronously(positions([self._queue], sleepy=True)).__await__()


class Event:
    """A point in a stream's work, with the device's time at it."""

    def __init__(self, device: Any = None) -> None:
        self._device = device
        self._marker: Marker | None = None

    def record(self, stream: Stream | None = None) -> Event:
        """Put this event after the work so far of `stream`, or of the current stream."""
        refuse_while_recording("record an event")
        queue = get_device(self._device).queue.get() if stream is None else stream._queue
        self._marker = queue.device.record(queue, sleepy=True, timed=True)
        return self

    def sync(self) -> None:
        """Wait for the work before this event."""
        wait([self._recorded()])

    def ready(self) -> bool:
        """Whether the work before this event has ended."""
        return self._recorded().is_reached()

    def elapsed_time(self, end: Event) -> float:
        """Wait for both events, and give the milliseconds from this one to `end`."""
        wait([self._recorded(), end._recorded()])
        if type(self._recorded()) is not type(end._recorded()):
            raise ValueError("these events are on different devices")
        return self._recorded().milliseconds_until(end._recorded())

    def __await__(self) -> Generator[Any, None, None]:
        refuse_while_recording("wait")
        return wait_asynchronously([self._recorded()]).__await__()

    def _recorded(self) -> Marker:
        if self._marker is None:
            raise ValueError("this event has not been recorded; call its record() first")
        return self._marker
