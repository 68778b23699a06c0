"""The operations that a group's threads perform together."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple, cast

from tilewright import dtypes
from tilewright.dtypes import bool_, float32, float64, int32, uint32
from tilewright.ir.ops.groups import Agree, Match, Shuffle, Sync, ThreadRank, Vote
from tilewright.ir.threads import BLOCK, WARP
from tilewright.language import composite, conversions, operands, trace
from tilewright.language.tile import Tile
from tilewright.language.trace import Function


class Team(NamedTuple):
    """A group as the compiler sees it. `span` is BLOCK for a block, and `name` is the call that errors mention."""

    span: int
    name: str
    ragged: bool = False  # the warps of a block, the last of which may lack threads

    @property
    def size(self) -> int:
        return trace.current().program.block_size if self.span == BLOCK else self.span

    @property
    def groups(self) -> int:
        """How many such groups a block has."""
        return -(-trace.current().program.block_size // self.size)

    @property
    def rank(self) -> Tile:
        return thread_rank() if self.span == BLOCK else thread_rank() & (self.span - 1)

    @property
    def index(self) -> Any:
        return 0 if self.span == BLOCK else thread_rank() // self.span

    @property
    def warps(self) -> Team:
        """The warps of this block."""
        return Team(WARP, self.name, ragged=True)

    # Until the proof of uniformity finds more, each operation knows only its own group to be `present`.

    def sync(self) -> None:
        if self.span > 1:
            trace.current().builder.insert(Sync(self.span, self.span, self.ragged, self.name))

    def agree(self, value: Any, what: str) -> None:
        """Require that all members get here, with the same `value`."""
        name = f"{what} of {self.name}" if what else self.name
        for leaf in composite.values_of(conversions.to_tile(value)):
            trace.current().builder.insert(Agree(leaf, self.span, self.span, self.ragged, name))

    def vote(self, flag: Any) -> Tile:
        """Give a bit for each member's flag. For a block, only whether the result is zero has a meaning."""
        op = Vote(conversions.to_tile(flag).astype(bool_)._value, self.span, self.span, self.ragged, self.name)
        return Tile(trace.current().builder.result(op, uint32))

    def match(self, word: Tile) -> Tile:
        """Give a bit for each member that has the same word."""
        op = Match(word._value, self.span, self.span, self.ragged, self.name)
        return Tile(trace.current().builder.result(op, uint32))

    def shuffle(self, value: Tile, mode: str, source: Any) -> Tile:
        """`mode` is "index", "xor", "up" or "down", and `source` is below the group's size."""
        builder = trace.current().builder
        lane = operands.to_value(source, int32)
        moved = (
            builder.result(Shuffle(leaf, lane, self.span, self.span, self.ragged, self.name, mode), leaf.dtype)
            for leaf in composite.values_of(value)
        )
        return composite.from_values(value.dtype, (), moved)


def thread_rank() -> Tile:
    return Tile(trace.current().builder.shared(ThreadRank(), int32))


def keeps_untyped(function: Function) -> Function:
    """Let untyped floats stay untyped through a group operation, whose second parameter is a value or a tuple.

    The value travels as bits, so its width must be known beforehand. A first compilation finds it out.
    """
    signature = inspect.signature(function)
    name = list(signature.parameters)[1]

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        given = signature.bind(*args, **options).arguments
        tracing = trace.current()
        builder = tracing.builder
        is_tuple = isinstance(given[name], tuple)
        parts = list(given[name]) if is_tuple else [given[name]]
        floats = [i for i, x in enumerate(parts) if operands.is_number(x) and operands.common_type(x) is float32]
        if not floats:
            return function(**given)
        numbers = {i: next(tracing.collective_floats) for i in floats}
        for i in floats:
            is_wide = numbers[i] in tracing.wide_collectives
            parts[i] = conversions.promoted(parts[i], float64) if is_wide else conversions.to_tile(parts[i])
        result = function(**given | {name: tuple(parts) if is_tuple else parts[0]})
        results = list(composite.parts_of(result).values()) if is_tuple else [result]
        # A function that combines tuples may carry any part into one that is float64.
        meets_float64 = "op" in given and any(x.dtype is float64 for x in composite.values_of(result))
        for i in floats:
            moved = results[i]._value
            if moved.dtype is float64:
                results[i] = Tile(builder.untyped_cast(moved))
            else:
                results[i] = Tile(builder.collective_result(moved, parts[i]._value, numbers[i], meets_float64))
        if not is_tuple:
            return results[0]
        leaves = (value for part in results for value in composite.values_of(part))
        return composite.from_values(dtypes.composites.tuple(*(part.dtype for part in results)), (), leaves)

    return cast(Function, call)


def as_element(x: Any) -> Tile:
    """Make one value of a number, or of a tuple of them."""
    if not isinstance(x, tuple):
        return conversions.to_tile(x)
    parts = [as_element(part) for part in x]
    return conversions.construct(dtypes.composites.tuple(*(part.dtype for part in parts)), *parts)
