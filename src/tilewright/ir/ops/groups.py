"""What the threads of a thread kernel do together."""

from __future__ import annotations

from tilewright.dtypes import int32, uint32
from tilewright.ir.core import Effect, Level, Op, Value, operation
from tilewright.ir.ops.rules import are_flags, are_integers, are_scalars

_UNSCHEDULED = Level.TILE | Level.THREAD  # a thread kernel goes straight from the one to the other


@operation("thread_rank", Level.TILE)
class ThreadRank(Op):
    """The thread's number in its block, with the block's first axis running fastest."""

    def is_well_typed(self) -> bool:
        return are_scalars(int32, self.result)


class Collective(Op):
    """An operation of each aligned group of `size` threads. The size `ir.threads.BLOCK` means the whole block."""

    size: int
    present: int  # the widest group that arrives together, which the proof of uniformity raises
    ragged: bool  # whether the last group may lack members
    name: str  # for messages

    def _is_of_a_group(self) -> bool:
        return self.size.bit_count() == 1


@operation("sync", _UNSCHEDULED, Effect.SYNCHRONIZES)
class Sync(Collective):
    """A barrier, which also orders the members' accesses to memory."""

    size: int
    present: int
    ragged: bool
    name: str

    def is_well_typed(self) -> bool:
        return self._is_of_a_group() and not self.results


@operation("vote", _UNSCHEDULED, Effect.SYNCHRONIZES)
class Vote(Collective):
    """A bit for each member that has the flag. For a whole block, whether any has it."""

    flag: Value
    size: int
    present: int
    ragged: bool
    name: str

    def is_well_typed(self) -> bool:
        return self._is_of_a_group() and are_flags(self.flag) and are_scalars(uint32, self.result)


@operation("match", _UNSCHEDULED, Effect.SYNCHRONIZES)
class Match(Collective):
    """A bit for each member that has the same value."""

    value: Value
    size: int
    present: int
    ragged: bool
    name: str

    def is_well_typed(self) -> bool:
        return self._is_of_a_group() and are_integers(self.value) and are_scalars(uint32, self.result)


@operation("shuffle", _UNSCHEDULED, Effect.SYNCHRONIZES)
class Shuffle(Collective):
    """Another member's value. `mode` says how `source` names that member: "index", "up", "down" or "xor"."""

    value: Value
    source: Value
    size: int
    present: int
    ragged: bool
    name: str
    mode: str

    def is_well_typed(self) -> bool:
        names_a_member = self.mode in ("index", "up", "down", "xor") and are_integers(self.source)
        return self._is_of_a_group() and names_a_member and self.result.type == self.value.type


@operation("agree", Level.TILE, Effect.SYNCHRONIZES)
class Agree(Collective):
    """Asks the proof of uniformity to show that the members have one value."""

    value: Value
    size: int
    present: int
    ragged: bool
    name: str

    def is_well_typed(self) -> bool:
        return self._is_of_a_group() and not self.value.shape and not self.results
