"""Graphs: work that is recorded once and replayed as one operation."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from tilewright import abi
from tilewright.errors import OwnershipError
from tilewright.runtime.device import Device, Queue, Step
from tilewright.runtime.devices import locked
from tilewright.runtime.faults import Entry
from tilewright.runtime.intervals import IntervalMap
from tilewright.runtime.recording import CAPTURES, RECORDING, CaptureError, current_recording, refuse_while_recording
from tilewright.runtime.storage import Storage, allocate_storage
from tilewright.runtime.work import Work, fill

_MAX_DEPENDENCIES = 32  # of a node, before it stands in for them


class _Node(NamedTuple):
    work: Work
    storages: Sequence[Storage]
    sent: Sequence[Any]
    prepares: _Node | None = None  # for the zeroing of a new tensor, its first user

    @property
    def ranges(self) -> Iterator[tuple[Storage, int, int, bool]]:
        work = self.work
        for storage, pointer, (low, high), access in zip(
            self.storages, self.sent, work.bounds, work.accesses, strict=False
        ):
            yield storage, pointer + low, pointer + high, access.writes


class _Recording:
    def __init__(self) -> None:
        self.nodes: list[_Node] = []
        self.moves: dict[Storage, int] = {}

    def add(self, work: Work, storages: Sequence[Storage], sent: Sequence[Any]) -> None:
        if self.nodes and work.device is not self.nodes[0].work.device:
            raise CaptureError(f"a graph runs on one device, not on {self.nodes[0].work.device} and {work.device}")
        node = _Node(work, storages, sent)
        for i, storage in enumerate(storages):
            self.moves[storage] = storage.moves
            if storage.born_in is self:  # then making it is part of the graph, and each replay starts from zeros
                storage.born_in = None
                if storage.nbytes and storage.device is work.device and not work.replaces_all(i, storage):
                    self.nodes.append(_Node(fill(storage), [storage], [storage.address], node))
        self.nodes.append(node)


class Graph:
    """What `tw.capture()` recorded. It keeps its tensors' memory alive."""

    def __init__(self) -> None:
        self._nodes: list[_Node] = []
        self._issue: Callable[[int], Any] | None = None

    def _build(self, recording: _Recording) -> None:
        self._nodes, self._moves = recording.nodes, recording.moves
        if not self._nodes:
            self._issue = lambda stream: None
            return
        self._device = device = self._nodes[0].work.device
        self._devices: set[Device] = {device, *(storage.device for storage in self._moves)}
        spans: dict[tuple[Storage, bool], tuple[int, int]] = {}
        for storage, low, high, writes in (each for node in self._nodes for each in node.ranges):
            old = spans.get((storage, writes), (low, high))
            spans[storage, writes] = min(low, old[0]), max(high, old[1])
        self._lenders = [storage.lender for storage in self._moves if storage.lender]
        declared = (node.storages[i] for node in self._nodes if node.work.declares_writes for i in node.work.written)
        self._written_lenders = [storage.lender for storage in dict.fromkeys(declared) if storage.lender]
        counts = list(itertools.accumulate(node.work.needs_ticket for node in self._nodes))
        tickets = [count * node.work.needs_ticket for node, count in zip(self._nodes, counts, strict=True)]
        self._tickets, self._base = counts[-1], allocate_storage(device, 8) if counts[-1] else None
        if self._base:  # each replay writes there the number that its tickets count from
            spans[self._base, True] = self._base.address, self._base.address + 4
        self._spans = [(*key, *span) for key, span in spans.items()]
        self._entries: list[Entry] = []
        steps = []
        for node, ticket, after in zip(self._nodes, tickets, _dependencies(self._nodes), strict=True):
            self._entries.append(node.work.entry(ticket, node.storages, node.sent))
            sent = (ticket | self._base.address << abi.TICKET_BITS if self._base and ticket else 0, *node.sent)
            steps.append(
                Step(functools.partial(_fire, node.work, sent), after, functools.partial(node.work.node, *sent))
            )
        with device.lock:
            self._issue = device.build_graph(steps)

    def replay(self) -> None:
        """Queue all the recorded work on the current stream. Ownership is checked again each time."""
        if self._issue is None:
            raise CaptureError("this graph's capture has not ended, or ended in an error")
        if not self._nodes:
            return
        device, watch = self._device, self._device.watch
        queue = device.queue.get()
        with device.lock if len(self._devices) == 1 else locked(self._devices):
            if any(storage.moves != moves for storage, moves in self._moves.items()):
                raise OwnershipError("a tensor of this graph has been moved since it was recorded")
            pending = [s for s in self._spans if (s[0].writable_on if s[1] else s[0].readable_on) is not queue]
            for storage, writes, _, _ in pending:
                if writes:
                    storage.refuse_if_shared()
            for lender in self._lenders:
                lender.check()
            if (CAPTURES and current_recording() is not None) or device.foreign_capture(queue):
                for node in self._nodes:
                    node.work.run(queue, node.storages, node.sent)
                return
            device.raise_known_fault(self._tickets)
            # A launch finds out what it heals, and on the CPU whether to raise at once.
            if device.is_synchronous or (watch.damaged and any(span[0].damage for span in pending)):
                for node in self._nodes:
                    node.work.issue(queue, node.storages, node.sent)
            else:
                self._launch(queue, pending)

    def _launch(self, queue: Queue, pending: Sequence[tuple[Storage, bool, int, int]]) -> None:
        assert self._issue is not None
        watch, base = self._device.watch, 0
        for storage, writes, low, high in pending:
            storage.prepare(queue, low, high, write=writes)
        for lender in self._written_lenders:
            lender.note_write()
        if self._base:
            base = watch.tickets(self._tickets) - 1
            self._device.set_word(queue.handle, self._base.address, base)
        self._issue(queue.handle)
        queue.issued += 1
        if self._base or watch.log:
            watch.record(self._entries, queue, base)


class _Capture:
    """An interrupt at any moment leaves no capture open."""

    _recording: _Recording | None = None

    def __enter__(self) -> Graph:
        refuse_while_recording("start another capture")
        self._graph, self._recording = Graph(), _Recording()
        try:
            RECORDING.set(self._recording)
            CAPTURES.append(self._recording)
            return self._graph
        except BaseException:
            self._close()
            raise

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            self._close()
        except BaseException:
            self._close()
            raise
        assert self._recording is not None
        if kind is None:
            self._graph._build(self._recording)
        self._recording.nodes, self._recording.moves = [], {}  # storages that it never used still point at it

    def _close(self) -> None:
        if self._recording in CAPTURES:
            CAPTURES.remove(self._recording)

    __del__ = _close  # for an interrupt that comes before `__exit__` has run a line


def capture() -> AbstractContextManager[Graph]:
    """Record this thread's launches and copies into a graph, and run nothing.

    A tensor that is made inside is made afresh by each replay. Waiting or reading inside is an error.
    """
    return _Capture()


def _fire(work: Work, sent: Sequence[Any], stream: int) -> Any:
    return work.fire(stream, *sent)


class _Users(NamedTuple):
    """Of some addresses: the last node that wrote them, and as a linked list those that have read them since."""

    writer: int | None
    readers: tuple[int, Any] | None = None

    def conflicting(self, *, writes: bool) -> Iterator[int]:
        link = self.readers if writes else None
        yield from [] if self.writer is None or link else [self.writer]  # the readers follow it themselves
        while link:
            reader, link = link
            yield reader


def _dependencies(nodes: Sequence[_Node]) -> Iterator[list[int]]:
    """For each node, the earlier ones whose addresses conflict with its own.

    Zeroing waits for all that its user does, so that a chain stays one: a join costs more than the zeroing itself.
    """
    users: IntervalMap[_Users] = IntervalMap()
    for number, node in enumerate(nodes):
        ranges = [each[1:] for each in (*node.ranges, *(node.prepares.ranges if node.prepares else ()))]
        for i, (low, high, writes) in enumerate(ranges):
            met = users.overlapping(low, high)
            if len(met) + sum(1 for old in met for _ in old.value.conflicting(writes=writes)) > _MAX_DEPENDENCIES:
                # It counts as writing all that it met, so that later nodes wait for it alone, and not for them all.
                ranges[i] = min(low, met[0].low), max(high, met[-1].high), True
        met_ranges = ((old, writes) for low, high, writes in ranges for old in users.overlapping(low, high))
        yield sorted({before for old, writes in met_ranges for before in old.value.conflicting(writes=writes)})
        for low, high, writes in sorted(ranges, key=lambda each: each[2]):
            for start, end, old in [(low, high, None)] if writes else users.pieces(low, high):
                writer, readers = old or (None, None)
                users.assign(start, end, _Users(number) if writes else _Users(writer, (number, readers)))
