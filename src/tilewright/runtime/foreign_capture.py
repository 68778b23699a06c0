"""Records our work into another library's graph, which that library replays at any time without telling us."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import abi
from tilewright.runtime.device import ForeignCapture
from tilewright.runtime.storage import Storage, allocate_storage


def record(capture: ForeignCapture, work: Any, storages: Sequence[Storage], sent: Sequence[Any]) -> None:
    for i, storage in enumerate(storages):
        adopt(capture, storage, overwritten=work.replaces_all(i, storage))
        if work.accesses[i].writes:
            storage.written_in = capture.identity
    ticket = work.device.watch.standing_ticket(work) if work.needs_ticket else 0
    if work.prints and ticket:
        ticket |= _replay_marker(capture) << abi.TICKET_BITS
    work.fire(capture.queue.handle, ticket, *sent)


def adopt(capture: ForeignCapture, storage: Storage, *, overwritten: bool = False) -> None:
    """Finish the work on a storage now, and keep it alive for the graph for good.

    A storage that was allocated during the capture starts each replay as zeros.
    """
    if storage.block is None and storage.owner is None:
        return  # it is that library's own
    device = capture.queue.device
    span = storage.address, storage.address + storage.nbytes
    if storage.born_in == capture and storage.unfilled and not overwritten:
        device.zero(capture.queue.handle, storage.address, storage.nbytes)
    storage.born_in = None
    for each in (storage, *storage.twins):
        # Waiting for the captured stream itself would become part of the graph. Its earlier work precedes any replay.
        each.uses = tuple(use for use in each.uses if use.queue.handle != capture.queue.handle)
    storage.prepare(device.service_queue, *span, write=True)
    device.service_queue.position().wait()
    storage.prepare(device.default_queue, *span, write=True)
    storage.export = lambda: storage
    device.watch.standing_memory.add(storage)


def _replay_marker(capture: ForeignCapture) -> int:
    """Return the address of an int64 whose upper half each replay sets to the count of numbers printed so far."""
    device: Any = capture.queue.device
    cell = allocate_storage(device, 8)
    adopt(capture, cell, overwritten=True)
    device.copy(capture.queue.handle, cell.address + 4, device.reports.address("records"), 4)
    return cell.address
