"""The operations that a group's threads perform together, and values as the 32-bit words that move between them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from tilewright import dtypes
from tilewright.dtypes import DType, bool_, float32, float64, int32, uint32, uint64
from tilewright.ir.builder import Type
from tilewright.ir.core import Op, Value
from tilewright.ir.threads import BLOCK, WARP
from tilewright.language import arithmetic, composite, operands, trace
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
        return thread_rank() if self.span == BLOCK else thread_rank() & self.span - 1

    @property
    def index(self) -> Any:
        return 0 if self.span == BLOCK else thread_rank() // self.span

    @property
    def warps(self) -> Team:
        return Team(WARP, self.name, ragged=True)

    def emit(self, kind: str, args: Sequence[Value] = (), types: Sequence[Type] = (), **attrs: Any) -> Op:
        group: dict[str, Any] = {"size": self.span, "present": self.span, "ragged": self.ragged, "name": self.name}
        return trace.current().builder.emit(kind, args, types, **group | attrs)

    def sync(self) -> None:
        if self.span > 1:
            self.emit("sync")

    def agree(self, value: Any, what: str) -> None:
        """Require that all members get here, with the same `value`."""
        for leaf in composite.values_of(operands.to_tile(value)):
            self.emit("agree", [leaf], name=f"{what} of {self.name}" if what else self.name)

    def vote(self, flag: Any) -> Tile:
        """A bit for each member's flag. For a block, only whether it is zero has a meaning."""
        return Tile(self.emit("vote", [operands.to_tile(flag).astype(bool_)._value], [(uint32, ())]).result)

    def shuffle(self, value: Tile, mode: str, source: Any) -> Tile:
        """`mode` is "index", "xor", "up" or "down", and `source` is below the group's size."""
        lane = operands.to_value(source, int32)
        moved = (self.emit("shuffle", [x, lane], [(x.dtype, ())], mode=mode).result for x in composite.values_of(value))
        return composite.from_values(value.dtype, (), moved)


def thread_rank() -> Tile:
    return Tile(trace.current().builder.pure("thread_rank", (), int32))


def keeps_untyped(function: Function) -> Function:
    """Let untyped floats stay untyped through a group operation, whose second parameter is a value or a tuple.

    The value travels as bits, so its width must be known beforehand. A first compilation finds it out.
    """
    signature = inspect.signature(function)
    name = list(signature.parameters)[1]

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        given, tracing = signature.bind(*args, **options).arguments, trace.current()
        is_tuple = isinstance(given[name], tuple)
        parts = list(given[name]) if is_tuple else [given[name]]
        floats = [i for i, x in enumerate(parts) if operands.is_number(x) and operands.common_type(x) is float32]
        if not floats:
            return function(**given)
        numbers = {i: next(tracing.collective_floats) for i in floats}
        for i in floats:
            is_wide = numbers[i] in tracing.wide_collectives
            parts[i] = arithmetic.promoted(parts[i], float64) if is_wide else operands.to_tile(parts[i])
        result = function(**given | {name: tuple(parts) if is_tuple else parts[0]})
        results = list(composite.parts_of(result).values()) if is_tuple else [result]
        # A function that combines tuples may carry any part into one that is float64.
        meets_float64 = "op" in given and any(x.dtype is float64 for x in composite.values_of(result))
        for i in floats:
            moved, builder = results[i]._value, tracing.builder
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
    """A number, or a tuple of them, as one value."""
    if not isinstance(x, tuple):
        return operands.to_tile(x)
    parts = [as_element(part) for part in x]
    return composite.construct(dtypes.composites.tuple(*(part.dtype for part in parts)), *parts)


def to_words(value: Tile) -> list[Tile]:
    builder, words = trace.current().builder, []
    for leaf in composite.values_of(value):
        bits = Tile(leaf if leaf.dtype is bool_ else builder.bitcast(leaf, dtypes.unsigned(leaf.dtype.size)))
        words += [(bits >> shift if shift else bits).astype(uint32) for shift in range(0, leaf.dtype.bits, 32)]
    return words


def from_words(dtype: DType, words: Sequence[Tile]) -> Tile:
    def leaves(remaining: Iterator[Tile]) -> Iterator[Value]:
        for leaf, _ in composite.leaf_layout(dtype):
            bits = next(remaining)
            bits = bits.astype(uint64) | next(remaining).astype(uint64) << 32 if leaf.size == 8 else bits
            narrowed = bits.astype(bool_ if leaf is bool_ else dtypes.unsigned(leaf.size))
            yield trace.current().builder.bitcast(narrowed._value, leaf)

    return composite.from_values(dtype, (), leaves(iter(words)))
