"""Tracks which memory holds the results of a kernel that failed.

A fault is found long after its launch, and later launches may have read what it wrote. So from the first launch that
can fail until its end is known, launches are logged, and the log is then replayed with the outcomes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright import abi
from tilewright.runtime.damage import Damage, Fault

# The tickets below this are for launches that we issue, and are used again.
_FIRST_STANDING = 1 << (abi.TICKET_BITS - 1)


class Access(NamedTuple):
    """How some work uses one argument. `replaces` says that it writes every element."""

    reads: bool
    writes: bool
    replaces: bool


class Coverage(NamedTuple):
    """What one launch does to an argument: the elements that it writes, and whether it reads any before that."""

    written: Any
    reads_first: bool


class Entry(NamedTuple):
    """A logged launch. For each argument, `touched` has a weak reference to its storage, its damage and its pointer."""

    work: Any
    ticket: int  # or 0, if it cannot fail or has run already
    touched: list[tuple[Any, Damage, int]]
    coverage: Mapping[int, Coverage] = {}  # by argument, where it was worked out


class Watch:
    """One device's log of launches, and the faults that have come of them."""

    def __init__(self) -> None:
        self.log: list[tuple[Sequence[Entry], int]] = []  # each with the number that its tickets count from
        self.queues: set[Any] = set()  # that the log's work went to
        self.prints = False  # whether any of it may print
        self.unseen: list[Fault] = []
        self.damaged = False  # whether any storage ever was
        self.standing: dict[int, Any] = {}  # by ticket, the work in other libraries' graphs that can fail or print
        self.standing_prints = False
        self.standing_memory: set[Any] = set()  # what those graphs use
        self._last_ticket = self._last_resolved = 0

    def has_room(self, tickets: int) -> bool:
        """Whether `tickets` more launches can be logged, each with a slot of its own."""
        return max(len(self.log), self._last_ticket - self._last_resolved) + tickets <= abi.SLOTS or not self.log

    def tickets(self, count: int = 1) -> int:
        """Take `count` consecutive tickets, and return the first."""
        self._last_ticket += count
        return self._last_ticket - count + 1

    def standing_ticket(self, work: Any) -> int:
        """Take a permanent ticket for a launch in another library's graph, which runs without our knowing when."""
        ticket = _FIRST_STANDING + len(self.standing)
        self.standing[ticket] = work
        self.standing_prints |= work.prints
        return ticket

    def record(self, entries: Sequence[Entry], queue: Any, base: int = 0, failure: Any = None) -> None:
        """Log some launches, or settle them now if their outcome, `failure`, is known and nothing is pending."""
        if self.log or any(entry.ticket for entry in entries):
            self.log.append((entries, base))
            self.queues.add(queue)
            self.prints = self.prints or any(entry.work.prints for entry in entries)
            return
        for entry in entries:
            self._spread(entry, entry.work.fault(failure) if failure else None)

    def resolve(self, failures: dict[int, Any], records: dict[int, Any]) -> None:
        """Replay the log with the failures and printed records that the device reported, and empty it.

        Both are by ticket. Above a standing ticket's own bits lies a number that grows with each replay.
        """
        entries = list(self._entries({*failures, *records})) if failures or records or self.damaged else []
        # Two tickets may share a slot, which holds one report. It then counts against both.
        faults = {
            ticket % abi.SLOTS: each.work.fault(failures[ticket]) for each, ticket in entries if ticket in failures
        }
        for entry, ticket in entries:
            if ticket in records:
                entry.work.show(records[ticket])
            self._spread(entry, faults.get(ticket % abi.SLOTS) if ticket else None)
        self.log.clear()
        self.queues.clear()
        self.prints = False
        self._last_ticket = self._last_resolved = self._last_ticket % (_FIRST_STANDING // 2)

    def _entries(self, reported: set[int]) -> Iterator[tuple[Entry, int]]:
        for entries, base in self.log:
            for entry in entries:
                yield entry, base + entry.ticket if entry.ticket else 0
        for ticket in sorted(reported):
            if work := self.standing.get(ticket % (1 << abi.TICKET_BITS)):
                yield Entry(work, ticket, []), ticket

    def _spread(self, entry: Entry, own: Fault | None) -> None:
        """Work damages its outputs if it failed or read damage, and otherwise heals what it overwrote."""
        if own and not self.unseen:
            self.unseen.append(own)
        if not own and not any(damage for _, damage, _ in entry.touched):
            return
        rows = []
        for i, (reference, damage, pointer) in enumerate(entry.touched):
            access = entry.work.accesses[i]
            coverage = entry.coverage.get(i)
            if coverage is None:
                coverage = Coverage(written=True if access.replaces else None, reads_first=access.reads)
            rows.append((access.writes, coverage, reference(), damage, entry.work.region(i, pointer)))
        met = (damage.fault_in(region) for _, coverage, _, damage, region in rows if coverage.reads_first)
        fault = next(filter(None, met), own)
        for writes, coverage, storage, damage, region in rows:
            if writes and fault:
                damage.add(region, fault)
                self.damaged = True
                if storage is not None:
                    storage.readable_on = storage.writable_on = None
                    storage.device.watch.damaged = True
            elif writes and coverage.written is not None:
                damage.heal(region, coverage.written)

    def raise_unseen(self) -> None:
        if self.unseen:
            raise self.unseen.pop()()
