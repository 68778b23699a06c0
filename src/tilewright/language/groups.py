"""A thread's place in its block, and the groups that it belongs to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tilewright.dtypes import int32, int64, uint32
from tilewright.errors import CompileError
from tilewright.ir.threads import BLOCK, WARP
from tilewright.language import arithmetic, checks, collective, conversions, operands, packing, trace
from tilewright.language.collective import Team, as_element, keeps_untyped
from tilewright.language.scratch import Scratch
from tilewright.language.tile import Tile

_WIDTHS = (1, 2, 4, 8, 16, 32)


class Group(trace.KernelObject):
    """Threads that work together. Every member must reach each of its operations."""

    __slots__ = ("_span",)

    def __init__(self, span: int) -> None:
        self._span = span

    @property
    def size(self) -> int:
        """The number of threads, a constant."""
        return self._team("").size

    @property
    def rank(self) -> Tile:
        """This thread's number within the group."""
        return self._team("").rank.astype(int64)

    @property
    def index(self) -> Any:
        """The group's number within the block."""
        return 0 if self._span == BLOCK else self._team("").index.astype(int64)

    def group_by(self, width: int) -> WarpGroup:
        """The group of `width` neighbours that this thread is in."""
        choices = [each for each in _WIDTHS if each <= self._span]
        if operands.constant_int(width, "a group's width") not in choices:
            raise CompileError(
                f"a group here cannot have {width} threads", f"Choose from {', '.join(map(str, choices))}."
            )
        return _group(int(width))

    def sync(self) -> None:
        """Wait for the other members. What they wrote before is then visible."""
        self._team("sync").sync()

    def any(self, flag: Any) -> Tile:
        """Whether `flag` holds in any member."""
        return self._team("any").vote(flag) != 0

    def all(self, flag: Any) -> Tile:
        """Whether `flag` holds in every member."""
        return self._team("all").vote(conversions.to_tile(flag) == 0) == 0

    @keeps_untyped
    def broadcast(self, value: Any, rank: Any = 0) -> Tile:
        """The value of the member at `rank`, which all must agree on."""
        team = self._team("broadcast")
        source = operands.to_scalar_index(rank, "a rank")
        element = as_element(value)
        team.agree(source, "`rank`")
        exists = checks.in_range(source, team.size, "rank {0} is out of range for a group of {1} threads")
        source = arithmetic.where(exists, source, 0).astype(int32)
        if team.span != BLOCK:
            return team.shuffle(element, "index", source)
        words = packing.to_words(element)
        scratch = Scratch(team, len(words))
        scratch.write(0, words, team.rank == source)
        team.sync()
        return packing.from_words(element.dtype, scratch.read(0, len(words)))

    def _team(self, method: str) -> Team:
        owner = {BLOCK: "block", WARP: "warp"}.get(self._span, "group")
        return Team(self._span, f"`{method}`" if "." in method else f"`{owner}.{method}`")

    def __repr__(self) -> str:
        return {BLOCK: "the block", WARP: "the warp"}.get(self._span, f"a group of {self._span} threads")


class WarpGroup(Group):
    """A warp, or an equal part of one. In a shuffle, a thread whose source is not in the group keeps its value."""

    __slots__ = ()

    @keeps_untyped
    def shuffle(self, value: Any, rank: Any) -> Tile:
        """The value of the member at `rank`."""
        return self._shuffle("shuffle", "index", value, rank, lambda own, given: given)

    @keeps_untyped
    def shuffle_xor(self, value: Any, mask: Any) -> Tile:
        """The value of the member at this thread's rank ^ `mask`."""
        return self._shuffle("shuffle_xor", "xor", value, mask, lambda own, given: own ^ given)

    @keeps_untyped
    def shuffle_up(self, value: Any, delta: Any) -> Tile:
        """The value of the member `delta` ranks below."""
        return self._shuffle("shuffle_up", "up", value, delta, lambda own, given: own - given)

    @keeps_untyped
    def shuffle_down(self, value: Any, delta: Any) -> Tile:
        """The value of the member `delta` ranks above."""
        return self._shuffle("shuffle_down", "down", value, delta, lambda own, given: own + given)

    def ballot(self, flag: Any) -> Tile:
        """A uint32 whose bit r is the flag of rank r."""
        return self._team("ballot").vote(flag)

    def match(self, value: Any) -> Tile:
        """A uint32 whose bit r says whether rank r has a value with the same bits as this thread's."""
        team = self._team("match")
        same = conversions.astype(2**self._span - 1, uint32)
        for word in packing.to_words(as_element(value)):
            same &= team.match(word)
        return same

    def _shuffle(self, method: str, mode: str, value: Any, given: Any, find: Callable[[Tile, Tile], Tile]) -> Tile:
        """`find` computes the source's rank, for an operand that the instruction cannot take as it is."""
        team = self._team(method)
        number = operands.to_scalar_index(given, f"the second argument of {method}")
        known = operands.known(number)
        if isinstance(known, int) and 0 <= known < team.size:
            return team.shuffle(as_element(value), mode, known)
        source = find(self.rank, number)
        element = as_element(value)
        exists = (source >= 0) & (source < team.size)
        return team.shuffle(element, "index", arithmetic.where(exists, source, self.rank))


@functools.cache
def _group(span: int) -> Any:
    """One object for each size, so that a group is the same constant on every path."""
    return Group(span) if span == BLOCK else WarpGroup(span)


def this_block() -> Group:
    """All the threads of this block."""
    trace.of_threads("tw.this_block")
    return _group(BLOCK)


def this_warp() -> WarpGroup:
    """This thread's warp: 32 threads with consecutive ranks."""
    trace.of_threads("tw.this_warp")
    return _group(WARP)


def thread_index() -> tuple[Tile, ...]:
    """This thread's position along each axis of the block. The first axis runs fastest."""
    *inner, _ = trace.of_threads("tw.thread_index").program.threads
    rest = collective.thread_rank().astype(uint32)
    index = []
    for size in inner:
        index.append(rest % size)
        rest //= size
    return tuple(place.astype(int64) for place in (*index, rest))
