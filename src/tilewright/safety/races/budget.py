"""Limits the work that the race proof may spend on one kernel."""

from tilewright.errors import CompileError, Location

WORK_LIMIT = 500_000


class WorkLimitError(CompileError):
    """The proof gave up."""


class Budget:
    """A step is one operation followed for all threads, or about as much work in comparing accesses."""

    def __init__(self, location: Location | None) -> None:
        self._location = location
        self._left = WORK_LIMIT

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            message = f"proving this kernel free of races takes more than the work limit of {WORK_LIMIT:,} steps"
            advice = "Shorten its constant loops, or index by range(rank, n, size), which needs no unrolling."
            raise WorkLimitError(message, advice, self._location)
