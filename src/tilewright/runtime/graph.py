"""Graphs: work that is recorded once and replayed as one operation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from tilewright import abi
from tilewright.errors import OwnershipError
from tilewright.runtime.dependencies import Range, dependencies, without_implied
from tilewright.runtime.device import Device, Queue, Step
from tilewright.runtime.devices import locked
from tilewright.runtime.faults import Entry
from tilewright.runtime.intervals import IntervalMap
from tilewright.runtime.recording import CAPTURES, RECORDING, CaptureError, current_recording, refuse_while_recording
from tilewright.runtime.storage import Storage, allocate_storage
from tilewright.runtime.work import Work, fill, fill_together
from tilewright.runtime.zeroing import MAX_SPANS, can_zero_together

_SMALL_FILL_BYTES = 1 << 20


class _Node(NamedTuple):
    work: Work
    storages: Sequence[Storage]
    sent: Sequence[Any]
    first_user: _Node | None = None  # if this node zeroes a new tensor

    @property
    def ranges(self) -> Iterator[tuple[Storage, Range]]:
        arguments = zip(self.storages, self.sent, self.work.bounds, self.work.accesses, strict=False)
        for storage, pointer, (low, high), access in arguments:
            yield storage, Range(pointer + low, pointer + high, access.writes)


class _Span(NamedTuple):
    """The addresses of one storage that a graph reads, or that it writes."""

    storage: Storage
    writes: bool
    low: int
    high: int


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
        self._nodes = _with_fills_gathered(recording.nodes)
        self._moves = recording.moves
        if not self._nodes:
            self._issue = lambda stream: None
            return
        self._device = device = self._nodes[0].work.device
        self._devices: set[Device] = {device, *(storage.device for storage in self._moves)}
        self._spans = _spans(self._nodes)
        self._lenders = [storage.lender for storage in self._moves if storage.lender]
        declared = (node.storages[i] for node in self._nodes if node.work.declares_writes for i in node.work.written)
        self._written_lenders = [storage.lender for storage in dict.fromkeys(declared) if storage.lender]
        self._tickets = sum(node.work.needs_ticket for node in self._nodes)
        self._base: Storage | None = None  # each replay writes there the number that its tickets count from
        if self._tickets:
            self._base = allocate_storage(device, 8)
            self._spans.append(_Span(self._base, True, self._base.address, self._base.address + 4))
        self._entries: list[Entry] = []
        workspace = self._add_workspace()
        steps = []
        last_ticket = 0
        edges = without_implied(_in_turns(self._nodes, _dependencies(self._nodes)))
        for node, after, reads_early in zip(self._nodes, edges, _may_read_early(self._nodes), strict=True):
            ticket = tagged_ticket = 0
            if self._base and node.work.needs_ticket:
                last_ticket += 1
                ticket = last_ticket
                tagged_ticket = ticket | (self._base.address << abi.TICKET_BITS)
            self._entries.append(node.work.entry(ticket, node.storages, node.sent))
            sent = (tagged_ticket, *node.sent)
            issue = functools.partial(_fire, node.work, sent)
            extra = {"workspace": workspace} if node.work.workspace_bytes else {}
            if reads_early:
                extra["reads_early"] = True
            steps.append(Step(issue, after, functools.partial(node.work.node, *sent, **extra)))
        with device.lock:
            self._issue = device.build_graph(steps)

    def _add_workspace(self) -> int:
        """Allocate the one that all the nodes share, and return its address."""
        nbytes = max(node.work.workspace_bytes for node in self._nodes)
        if not nbytes:
            return 0
        storage = allocate_storage(self._device, nbytes)
        self._spans.append(_Span(storage, True, storage.address, storage.address + nbytes))
        return storage.address

    def replay(self) -> None:
        """Queue all the recorded work on the current stream. Ownership is checked again each time."""
        if self._issue is None:
            raise CaptureError("this graph's capture has not ended, or ended in an error")
        if not self._nodes:
            return
        device = self._device
        queue = device.queue.get()
        with device.lock if len(self._devices) == 1 else locked(self._devices):
            if any(storage.moves != moves for storage, moves in self._moves.items()):
                raise OwnershipError("a tensor of this graph has been moved since it was recorded")
            pending = [
                span
                for span in self._spans
                if (span.storage.writable_on if span.writes else span.storage.readable_on) is not queue
            ]
            for span in pending:
                if span.writes:
                    span.storage.refuse_if_shared()
            for lender in self._lenders:
                lender.check()
            if (CAPTURES and current_recording() is not None) or device.foreign_capture(queue):
                for node in self._nodes:
                    node.work.run(queue, node.storages, node.sent)
                return
            device.raise_known_fault(self._tickets)
            # Node by node, each launch finds out what damage it heals, and on the CPU whether to raise at once.
            if device.is_synchronous or (device.watch.damaged and any(span.storage.damage for span in pending)):
                for node in self._nodes:
                    node.work.issue(queue, node.storages, node.sent)
            else:
                self._launch(queue, pending)

    def _launch(self, queue: Queue, pending: Sequence[_Span]) -> None:
        assert self._issue is not None
        watch = self._device.watch
        base = 0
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
    """The context manager behind `capture`. An interrupt at any moment leaves no capture open."""

    _recording: _Recording | None = None

    def __enter__(self) -> Graph:
        refuse_while_recording("start another capture")
        self._graph = Graph()
        self._recording = _Recording()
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
        # Storages that were made inside and never used still point at the recording.
        self._recording.nodes = []
        self._recording.moves = {}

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


def _with_fills_gathered(nodes: Sequence[_Node]) -> list[_Node]:
    """Have the first of the small fills do the later ones too. No node touches a fresh storage before its fill."""
    fills = [i for i, node in enumerate(nodes) if node.first_user and node.storages[0].nbytes <= _SMALL_FILL_BYTES]
    if not fills or not can_zero_together(nodes[0].work.device):
        return list(nodes)
    kept = dict(enumerate(nodes))
    for start in range(0, len(fills), MAX_SPANS):
        first, *others = fills[start : start + MAX_SPANS]
        storages = [*nodes[first].storages, *(kept.pop(i).storages[0] for i in others)]
        addresses = [storage.address for storage in storages]
        kept[first] = _Node(fill_together(storages), storages, addresses, nodes[first].first_user)
    return list(kept.values())


def _spans(nodes: Sequence[_Node]) -> list[_Span]:
    """Bound all the reads of each storage, and all the writes."""
    bounds: dict[tuple[Storage, bool], tuple[int, int]] = {}
    for node in nodes:
        for storage, (low, high, writes) in node.ranges:
            old_low, old_high = bounds.get((storage, writes), (low, high))
            bounds[storage, writes] = min(low, old_low), max(high, old_high)
    return [_Span(*key, *span) for key, span in bounds.items()]


def _may_read_early(nodes: Sequence[_Node]) -> Iterator[bool]:
    """Whether no earlier node writes a line of each node's early inputs. Any of them may be in flight as it starts."""
    written: IntervalMap[bool] = IntervalMap()
    for node in nodes:
        ranges = [each for _, each in node.ranges]
        inputs = [ranges[i] for i in node.work.early_inputs]
        yield bool(inputs) and not any(written.overlapping(low, high) for low, high, _ in inputs)
        for low, high, writes in ranges:
            if writes:
                written.assign(low - low % abi.LINE_BYTES, high + -high % abi.LINE_BYTES, True)


def _in_turns(nodes: Sequence[_Node], edges: Iterable[list[int]]) -> Iterator[list[int]]:
    """Order the users of the workspace, which each fill the GPU anyway. A needless edge would cost an early start."""
    latest: int | None = None
    followers: set[int] = set()  # the latest user, and the nodes that follow it
    for number, (node, after) in enumerate(zip(nodes, edges, strict=True)):
        follows = not followers.isdisjoint(after)
        if node.work.workspace_bytes:
            yield after if follows or latest is None else sorted([*after, latest])
            latest, followers = number, {number}
            continue
        if follows:
            followers.add(number)
        yield after


def _dependencies(nodes: Sequence[_Node]) -> Iterator[list[int]]:
    def ordering_ranges(node: _Node) -> Iterator[Range]:
        yield from (each for _, each in node.ranges)
        # Zeroing waits for all that its user does, so that a chain stays one: a join costs more than the zeroing.
        if node.first_user:
            yield from (each for _, each in node.first_user.ranges)

    return dependencies(map(ordering_ranges, nodes))
