"""Tracks which memory holds the results of a kernel that failed.

A fault is found long after its launch, and later launches may have read what it wrote. So from the first launch that
can fail until the next wait, launches are logged, and the log is replayed once the outcomes are known.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from tilewright.cuda import abi
from tilewright.runtime.overlap import Strided

Fault = Callable[[], Exception]  # makes the exception afresh for each time that it is raised


class Damage(list[tuple[Strided, Fault]]):
    """The regions of one storage that hold garbage."""

    __slots__ = ()

    def fault_in(self, region: Strided) -> Fault | None:
        return next((fault for damaged, fault in self if damaged.overlaps(region)), None)


class Use(NamedTuple):
    """How a launch uses one argument. `replaces` says that it writes every element."""

    reads: bool
    writes: bool
    replaces: bool


class Launched(Protocol):
    uses: Sequence[Use]

    def region(self, argument: int, pointer: int) -> Strided: ...

    def fault(self, site: int, block: int, first: int, second: int) -> Fault: ...

    def show(self, records: list[tuple[int, ...]]) -> None: ...


class Watch:
    def __init__(self) -> None:
        self.log: list[Any] = []
        self.unseen: list[Fault] = []
        self.damaged = False  # whether any storage ever was; until then no launch needs to look
        self._tickets = itertools.count(1)

    @property
    def is_full(self) -> bool:
        return len(self.log) >= abi.SLOTS

    def ticket(self) -> int:
        return next(self._tickets)

    def distrust(self) -> None:
        self.log.append(None)

    def record(
        self, launch: Launched, ticket: int, touched: list[tuple[Any, Damage, int]], fault: Fault | None
    ) -> None:
        """`touched` has a weak reference to each argument's storage, its damage, and the argument's pointer.

        A launch with no ticket cannot fail, or has run already and met `fault`.
        """
        if ticket or self.log:
            self.log.append((launch, ticket, touched))
        elif fault or any(damage for _, damage, _ in touched):
            self.spread(launch, fault, touched)

    def resolve(self, failures: dict[int, Any], records: dict[int, Any]) -> None:
        for launch, ticket, touched in self.log:
            if ticket in records:
                launch.show(records[ticket])
            fault = launch.fault(*failures[ticket]) if ticket in failures else None
            if fault or any(damage for _, damage, _ in touched):
                self.spread(launch, fault, touched)
        self.log.clear()

    def spread(self, launch: Launched, own: Fault | None, touched: list[tuple[Any, Damage, int]]) -> None:
        """A launch's outputs are damaged if it failed or read damage, and healed if it replaced them."""
        regions = [launch.region(i, pointer) for i, (_, _, pointer) in enumerate(touched)]
        rows = list(zip(launch.uses, touched, regions, strict=True))
        inherited = next(
            filter(None, (damage.fault_in(region) for use, (_, damage, _), region in rows if use.reads)), None
        )
        if own and not self.unseen:
            self.unseen.append(own)
        fault = inherited or own
        for use, (reference, damage, _), region in rows:
            if use.writes and (fault or use.replaces):
                damage[:] = [entry for entry in damage if not region.covers(entry[0])]
            if use.writes and fault:
                damage.append((region, fault))
                self.damaged = True
                if (storage := reference()) is not None:
                    storage.readable_on = storage.writable_on = None

    def raise_unseen(self) -> None:
        if self.unseen:
            raise self.unseen.pop()()
