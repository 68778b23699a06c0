"""Graphs: work that is recorded once and replayed as one operation."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.errors import OwnershipError
from tilewright.runtime.device import Device, Step
from tilewright.runtime.devices import locked
from tilewright.runtime.faults import Entry
from tilewright.runtime.recording import CAPTURES, RECORDING, CaptureError, current_recording, refuse_while_recording
from tilewright.runtime.storage import Storage
from tilewright.runtime.work import Work, fill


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
        self._spans = [(*key, *span) for key, span in spans.items()]
        with device.lock:
            tickets = [device.watch.ticket() if node.work.needs_ticket else 0 for node in self._nodes]
            pairs = list(zip(self._nodes, tickets, strict=True))
            self._entries: list[Entry] = [node.work.entry(ticket, node.storages, node.sent) for node, ticket in pairs]
            self._watched = any(node.work.can_fail or node.work.needs_ticket for node in self._nodes)
            issues = [functools.partial(_issue_node, node, ticket) for node, ticket in pairs]
            steps: list[Step] = list(zip(issues, _dependencies(self._nodes), strict=True))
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
            if CAPTURES and (recording := current_recording()) is not None:
                for node in self._nodes:
                    recording.add(node.work, node.storages, node.sent)
                return
            device.raise_known_fault()
            for storage, writes, low, high in pending:
                storage.prepare(queue, low, high, write=writes)
            failures = self._issue(queue.handle)
            queue.issued += 1
            if self._watched or watch.log or watch.damaged:
                watch.record(self._entries, queue, failures or ())


@contextlib.contextmanager
def capture() -> Iterator[Graph]:
    """Record this thread's launches and copies into a graph, and run nothing.

    A tensor that is made inside is made afresh by each replay. Waiting or reading inside is an error.
    """
    refuse_while_recording("start another capture")
    graph, recording = Graph(), _Recording()
    token = RECORDING.set(recording)
    CAPTURES.append(recording)
    try:
        yield graph
    finally:
        CAPTURES.remove(recording)
        RECORDING.reset(token)
    graph._build(recording)
    recording.nodes, recording.moves = [], {}  # storages that it never used still point at it


def _issue_node(node: _Node, ticket: int, stream: int) -> Any:
    return node.work.fire(stream, ticket, *node.sent)


def _dependencies(nodes: Sequence[_Node]) -> Iterator[list[int]]:
    """For each node, the earlier ones whose addresses conflict with its own.

    Zeroing waits for all that its user does, so that a chain stays one: a join costs more than the zeroing itself.
    """
    live: list[tuple[int, int, bool, int]] = []
    for number, node in enumerate(nodes):
        ranges = [*node.ranges, *(node.prepares.ranges if node.prepares else ())]
        own = [(low, high, writes, number) for _, low, high, writes in ranges]
        yield sorted(
            {old[3] for old in live for new in own if (old[2] or new[2]) and max(old[0], new[0]) < min(old[1], new[1])}
        )
        live = [old for old in live if not any(new[2] and new[0] <= old[0] and old[1] <= new[1] for new in own)] + own
