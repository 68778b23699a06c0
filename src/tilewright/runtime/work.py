"""Anything that a stream runs: a launch, a copy or a fill, with the bookkeeping that they share."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.abi import Failure
from tilewright.lazy import cached_property
from tilewright.runtime import foreign_capture
from tilewright.runtime.cuda_graph import CopyNode, FillNode
from tilewright.runtime.damage import Fault
from tilewright.runtime.device import Device, Queue
from tilewright.runtime.faults import Access, Coverage, Entry
from tilewright.runtime.overlap import Strided
from tilewright.runtime.recording import CAPTURES, current_recording
from tilewright.runtime.storage import Storage
from tilewright.runtime.zeroing import zeroing_node

_UNKNOWN: Mapping[int, Coverage] = {}
_OVERWRITES = Access(reads=False, writes=True, replaces=True)
_READS = Access(reads=True, writes=False, replaces=False)


class Work:
    """`fire(stream, ticket, *pointers, *scalars)` issues it. `regions` are its arguments' memory, from address 0.

    `node` takes the same but for the stream, and describes it as a node of a GPU's graph.
    """

    needs_ticket = False  # it can fail or print on a device that runs it later
    stops_at_fault = False  # it can fail, and would then leave its outputs unwritten
    prints = False
    declares_writes = True  # or else `accesses` only says what it might write
    workspace_bytes = 0  # if it needs any, `node` also takes the address of a `workspace`
    early_inputs: Sequence[int] = ()  # if it has any, `node` also takes whether it `reads_early`, before its wait

    def __init__(
        self,
        device: Device,
        regions: Sequence[Strided],
        accesses: Sequence[Access],
        fire: Callable[..., Any],
        node: Callable[..., Any],
    ) -> None:
        self.device = device
        self.regions = regions
        self.accesses = accesses
        self.fire = fire
        self.node = node

    @cached_property
    def bounds(self) -> list[tuple[int, int]]:
        return [region.bounds for region in self.regions]

    @cached_property
    def written(self) -> list[int]:
        return [i for i, access in enumerate(self.accesses) if access.writes]

    def region(self, argument: int, pointer: int) -> Strided:
        return self.regions[argument]._replace(pointer=pointer)

    def replaces_all(self, argument: int, storage: Storage) -> bool:
        """Whether a fresh storage need not be zeroed first: every byte is surely written, and none is read."""
        access, region = self.accesses[argument], self.regions[argument]
        return access.replaces and not access.reads and not self.stops_at_fault and region.nbytes == storage.nbytes

    def fault(self, failure: Failure) -> Fault:
        raise NotImplementedError

    def show(self, records: list[tuple[int, ...]]) -> None:
        raise NotImplementedError

    def coverage(self, queue: Queue, arguments: Sequence[int], sent: Sequence[Any]) -> Mapping[int, Coverage]:
        """Find which elements of some outputs this is about to write, if that is possible. It may be slow."""
        return _UNKNOWN

    def entry(
        self, ticket: int, storages: Sequence[Storage], sent: Sequence[Any], coverage: Mapping[int, Coverage] = _UNKNOWN
    ) -> Entry:
        touched = [(weakref.ref(s), s.known_damage(), pointer) for s, pointer in zip(storages, sent, strict=False)]
        return Entry(self, ticket, touched, coverage)

    def admit(self, storages: Sequence[Storage]) -> None:
        """Check that other libraries' memory is still there, and tell them what is about to be written."""
        for storage in storages:
            if storage.lender:
                storage.lender.check()
        if storages and self.declares_writes:
            for i in self.written:
                if lender := storages[i].lender:
                    lender.note_write()

    def run(self, queue: Queue, storages: Sequence[Storage], sent: Sequence[Any]) -> None:
        """Issue or record this work, with all its checks. The caller holds the lock of each storage's device.

        There are no storages if all the memory is PyTorch's, which orders its own.
        """
        if storages:
            for i in self.written:
                if storages[i].share is not None:
                    storages[i].refuse_if_shared()
        if CAPTURES and (recording := current_recording()) is not None:
            return recording.add(self, storages, sent)
        if capture := self.device.foreign_capture(queue):
            self.admit(storages)
            return foreign_capture.record(capture, self, storages, sent)
        self.device.raise_known_fault()
        return self.issue(queue, storages, sent) if storages else self._issue_unordered(queue, sent)

    def _issue_unordered(self, queue: Queue, sent: Sequence[Any]) -> None:
        """`issue` with no storages, which leaves nothing to order or to damage."""
        device = self.device
        ticket = device.watch.tickets() if self.needs_ticket else 0
        failure = self.fire(queue.handle, ticket, *sent)
        queue.issued += 1
        if ticket and queue.is_foreign:
            queue.last_marker = device.record(queue, sleepy=True)
        if ticket or failure:
            device.watch.record([Entry(self, ticket, [])], queue, failure=failure)
        if failure:
            device.watch.raise_unseen()

    def issue(self, queue: Queue, storages: Sequence[Storage], sent: Sequence[Any]) -> None:
        """Order `queue` after conflicting work, fire, and log the launch if its outcome matters."""
        device = self.device
        watch = device.watch
        # Nobody waits on another library's CPU array before reading it, so a fault cannot wait either.
        is_urgent = device.is_synchronous and any(storages[i].is_foreign for i in self.written)
        if is_urgent:
            watch.raise_unseen()
        self.admit(storages)
        spared = [s for i, s in enumerate(storages) if s.unfilled and self.replaces_all(i, s)]  # from being zeroed
        ticket = watch.tickets() if self.needs_ticket else 0
        try:
            for storage, access, (low, high), pointer in zip(storages, self.accesses, self.bounds, sent, strict=False):
                if (storage.writable_on if access.writes else storage.readable_on) is not queue:
                    storage.prepare(
                        queue, pointer + low, pointer + high, write=access.writes, replaces_all=storage in spared
                    )
            has_damage = any(storage.damage for storage in storages)  # a wait for another device may have found some
            if has_damage and any(storages[i].is_foreign for i in self.written):
                self._refuse_damaged_inputs(storages, sent)
            coverage = self._healing(queue, storages, sent) if has_damage else _UNKNOWN
            failure = self.fire(queue.handle, ticket, *sent)
        except BaseException:
            for storage in spared:
                storage.unfilled = True
                storage.readable_on = storage.writable_on = None
            raise
        queue.issued += 1
        if queue.is_foreign and (ticket or watch.log or any(s.block or s.owner or s.twins for s in storages)):
            queue.last_marker = device.record(queue, sleepy=True)
        if ticket or watch.log or failure or has_damage:
            watch.record([self.entry(ticket, storages, sent, coverage)], queue, failure=failure)
        if is_urgent:
            watch.raise_unseen()

    def _refuse_damaged_inputs(self, storages: Sequence[Storage], sent: Sequence[Any]) -> None:
        """Raise now, because another library would read the results without asking whether they are sound."""
        for i, storage in enumerate(storages):
            if i not in self.written and self.accesses[i].reads:
                storage.raise_if_damaged(self.region(i, sent[i]))

    def _healing(self, queue: Queue, storages: Sequence[Storage], sent: Sequence[Any]) -> Mapping[int, Coverage]:
        """Find which elements of its damaged outputs this launch overwrites, and so makes valid again.

        That is slow, so it is skipped for an output that is wholly replaced, and when an input is damaged too.
        """
        damaged = [i for i, s in enumerate(storages) if s.damage and s.damage.fault_in(self.region(i, sent[i]))]
        if any(self.accesses[i].reads and not self.accesses[i].writes for i in damaged):
            return _UNKNOWN
        unclear = [
            i for i in damaged if i in self.written and (self.accesses[i].reads or not self.accesses[i].replaces)
        ]
        return self.coverage(queue, unclear, sent) if unclear else _UNKNOWN


def fill(storage: Storage) -> Work:
    """Describe the zeroing of a whole storage."""
    device, nbytes = storage.device, storage.nbytes
    return Work(
        device,
        [Strided(0, (nbytes,), (1,), 1)],
        [_OVERWRITES],
        lambda stream, _, address: device.zero(stream, address, nbytes),
        lambda _, address: FillNode(address, nbytes),
    )


def fill_together(storages: Sequence[Storage]) -> Work:
    """Describe the zeroing of several small storages, which in a graph is one kernel."""
    device, sizes = storages[0].device, [storage.nbytes for storage in storages]

    def fire(stream: int, _: int, *addresses: int) -> None:
        for address, nbytes in zip(addresses, sizes, strict=True):
            device.zero(stream, address, nbytes)

    regions = [Strided(0, (nbytes,), (1,), 1) for nbytes in sizes]
    return Work(device, regions, [_OVERWRITES] * len(sizes), fire, lambda _, *at: zeroing_node(device, at, sizes))


def copy(device: Device, nbytes: int, issue: Callable[[int, int, int, int], None]) -> Work:
    """Describe a copy to the first argument from the second."""
    return Work(
        device,
        [Strided(0, (nbytes,), (1,), 1)] * 2,
        [_OVERWRITES, _READS],
        lambda stream, _, target, source: issue(stream, target, source, nbytes),
        lambda _, target, source: CopyNode(target, source, nbytes),
    )
