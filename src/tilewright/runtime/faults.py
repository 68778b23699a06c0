"""Tracks which memory holds the results of a kernel that failed.

A fault is found long after its launch, and later launches may have read what it wrote. So from the first launch that
can fail until its end is known, launches are logged, and the log is then replayed with the outcomes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.cuda import abi
from tilewright.runtime.overlap import Strided

Fault = Callable[[], Exception]  # makes the exception afresh for each time that it is raised


class Damage(list[tuple[Strided, Fault]]):
    """The regions of one storage that hold garbage."""

    __slots__ = ()

    def fault_in(self, region: Strided) -> Fault | None:
        return next((fault for damaged, fault in self if damaged.overlaps(region)), None)


class Access(NamedTuple):
    """How some work uses one argument. `replaces` says that it writes every element."""

    reads: bool
    writes: bool
    replaces: bool


class Entry(NamedTuple):
    """`touched` has a weak reference to each argument's storage, its damage, and the argument's pointer."""

    work: Any
    ticket: int  # or 0, if it cannot fail or has run already
    touched: list[tuple[Any, Damage, int]]


class Watch:
    def __init__(self) -> None:
        self.log: list[Sequence[Entry]] = []
        self.queues: set[Any] = set()  # that the log's work went to
        self.prints = False  # whether any of it may print
        self.unseen: list[Fault] = []
        self.damaged = False  # whether any storage ever was
        self.standing_memory: set[Any] = set()  # what other libraries' graphs use
        self._standing: dict[int, Any] = {}
        self._tickets = itertools.count(1)

    @property
    def is_full(self) -> bool:
        return len(self.log) >= abi.SLOTS

    @property
    def has_standing(self) -> bool:
        return bool(self._standing)

    def ticket(self) -> int:
        return next(self._tickets)

    def standing_ticket(self, work: Any) -> int:
        """A ticket for a launch in another library's graph, which runs without our knowing when."""
        self._standing[ticket := self.ticket()] = work
        return ticket

    def record(self, entries: Sequence[Entry], queue: Any, failures: Sequence[Any] = ()) -> None:
        """`failures` has the outcomes of work that has run already."""
        if self.log or any(entry.ticket for entry in entries):
            self.log.append(entries)
            self.queues.add(queue)
            self.prints = self.prints or any(entry.work.prints for entry in entries)
            return
        for entry, failure in zip(entries, itertools.chain(failures, itertools.repeat(None)), strict=False):
            self._spread(entry, failure and entry.work.fault(failure))

    def resolve(self, failures: dict[int, Any], records: dict[int, Any]) -> None:
        standing = [Entry(work, ticket, []) for ticket, work in self._standing.items()]
        entries = [*itertools.chain(*self.log), *standing] if failures or records or self.damaged else []
        # A graph's tickets are old, so one may share its slot with a new one. Then a report counts against both.
        faults = {e.ticket % abi.SLOTS: e.work.fault(failures[e.ticket]) for e in entries if e.ticket in failures}
        for entry in entries:
            if entry.ticket in records:
                entry.work.show(records.pop(entry.ticket))
            self._spread(entry, faults.get(entry.ticket % abi.SLOTS) if entry.ticket else None)
        self.log.clear()
        self.queues.clear()
        self.prints = False

    def _spread(self, entry: Entry, own: Fault | None) -> None:
        """Work damages its outputs if it failed or read damage, and heals them if it replaced them."""
        if own and not self.unseen:
            self.unseen.append(own)
        if not own and not any(damage for _, damage, _ in entry.touched):
            return
        rows = [
            (entry.work.accesses[i], reference, damage, entry.work.region(i, pointer))
            for i, (reference, damage, pointer) in enumerate(entry.touched)
        ]
        fault = next(filter(None, (damage.fault_in(region) for access, _, damage, region in rows if access.reads)), own)
        for access, reference, damage, region in rows:
            if access.writes and (fault or access.replaces):
                damage[:] = [old for old in damage if not region.covers(old[0])]
            if access.writes and fault:
                damage.append((region, fault))
                self.damaged = True
                if (storage := reference()) is not None:
                    storage.readable_on = storage.writable_on = None
                    storage.device.watch.damaged = True

    def raise_unseen(self) -> None:
        if self.unseen:
            raise self.unseen.pop()()
