"""Anything that a stream runs: a launch, a copy or a fill, with the bookkeeping that they share."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.cuda.abi import Failure
from tilewright.runtime.device import Device, Queue
from tilewright.runtime.faults import Access, Entry, Fault
from tilewright.runtime.overlap import Strided
from tilewright.runtime.recording import CAPTURES, current_recording
from tilewright.runtime.storage import Storage


class Work:
    """`fire(stream, ticket, *pointers, *scalars)` issues it. `regions` are its arguments' memory, from address 0."""

    needs_ticket = False  # it can fail or print on a device that runs it later
    can_fail = False
    prints = False

    def __init__(
        self, device: Device, regions: Sequence[Strided], accesses: Sequence[Access], fire: Callable[..., Any]
    ) -> None:
        self.device, self.regions, self.accesses, self.fire = device, regions, accesses, fire
        self.bounds = [region.bounds for region in regions]
        self.written = [i for i, access in enumerate(accesses) if access.writes]

    def region(self, argument: int, pointer: int) -> Strided:
        return self.regions[argument]._replace(pointer=pointer)

    def replaces_all(self, argument: int, storage: Storage) -> bool:
        """Whether a fresh storage need not be zeroed first: every byte is surely written, and none is read."""
        access, region = self.accesses[argument], self.regions[argument]
        return access.replaces and not access.reads and not self.can_fail and region.nbytes == storage.nbytes

    def fault(self, failure: Failure) -> Fault:
        raise NotImplementedError

    def show(self, records: list[tuple[int, ...]]) -> None:
        raise NotImplementedError

    def entry(self, ticket: int, storages: Sequence[Storage], sent: Sequence[Any]) -> Entry:
        touched = [(weakref.ref(s), s.known_damage(), pointer) for s, pointer in zip(storages, sent, strict=False)]
        return Entry(self, ticket, touched)

    def run(self, queue: Queue, storages: Sequence[Storage], sent: Sequence[Any]) -> None:
        """Issue or record this work, with all its checks. The caller holds the lock of each storage's device.

        There are no storages if all the memory is PyTorch's, which orders its own.
        """
        device, watch = self.device, self.device.watch
        for i in self.written if storages else ():
            if storages[i].share is not None:
                storages[i].refuse_if_shared()
        if CAPTURES and (recording := current_recording()) is not None:
            return recording.add(self, storages, sent)
        if queue.is_foreign and device.is_capturing(queue):
            return self._run_in_foreign_capture(queue, storages, sent)
        device.raise_known_fault()
        spared = [s for i, s in enumerate(storages) if s.unfilled and self.replaces_all(i, s)]
        ticket = watch.ticket() if self.needs_ticket else 0
        try:
            for storage, access, (low, high), pointer in zip(storages, self.accesses, self.bounds, sent, strict=False):
                if (storage.writable_on if access.writes else storage.readable_on) is not queue:
                    storage.prepare(
                        queue, pointer + low, pointer + high, write=access.writes, replaces_all=storage in spared
                    )
            failure = self.fire(queue.handle, ticket, *sent)
        except BaseException:
            for storage in spared:
                storage.unfilled, storage.readable_on, storage.writable_on = True, None, None
            raise
        queue.issued += 1
        if queue.is_foreign and (ticket or watch.log or any(s.block or s.owner or s.twins for s in storages)):
            queue.last_marker = device.record(queue, sleepy=True)
        if ticket or watch.log or failure or any(storage.damage for storage in storages):
            watch.record([self.entry(ticket, storages, sent)], queue, [failure])
        # Nobody waits on another library's CPU array before reading it, so its fault cannot wait either.
        if failure and any(storages[i].is_foreign for i in self.written):
            watch.raise_unseen()
        return None

    def _run_in_foreign_capture(self, queue: Queue, storages: Sequence[Storage], sent: Sequence[Any]) -> None:
        """Another library records this, and may replay it whenever it likes, so our own memory is its for good."""
        device = self.device
        for storage in storages:
            if storage.block is not None or storage.owner is not None:
                with device.despite_capture():
                    storage.prepare(device.service_queue, storage.address, storage.address + storage.nbytes, write=True)
                    device.service_queue.position().wait()
                    storage.prepare(device.default_queue, storage.address, storage.address + storage.nbytes, write=True)
                storage.export = lambda storage=storage: storage
                device.watch.standing_memory.add(storage)
        ticket = device.watch.standing_ticket(self) if self.needs_ticket else 0
        self.fire(queue.handle, ticket, *sent)


def fill(storage: Storage) -> Work:
    device, region = storage.device, Strided(0, (storage.nbytes,), (1,), 1)
    return Work(
        device, [region], [Access(False, True, True)], lambda stream, _, at: device.zero(stream, at, region.nbytes)
    )


def copy(device: Device, nbytes: int, issue: Callable[[int, int, int, int], None]) -> Work:
    """A copy to the first argument from the second."""
    region, accesses = Strided(0, (nbytes,), (1,), 1), [Access(False, True, True), Access(True, False, False)]
    return Work(
        device, [region, region], accesses, lambda stream, _, target, source: issue(stream, target, source, nbytes)
    )
