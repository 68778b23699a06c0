"""Moves items between the threads of a group, through scratch memory, one 32-bit word of each at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.dtypes import bool_, int32, uint32
from tilewright.errors import CompileError
from tilewright.ir.threads import WARP
from tilewright.language import arithmetic, checks, operands, packing, trace
from tilewright.language.collective import Team
from tilewright.language.coop.items import Items, branch, choice, team_of
from tilewright.language.scratch import Scratch
from tilewright.language.tile import Tile

Words = list[Tile]


def exchange(group: Any, items: Any, *, to: str | None = None, ranks: Any = None, storage: Any = None) -> Any:
    """New items: blocked ones `to="striped"`, the default, or striped ones `to="blocked"`.

    With `ranks`, item i goes to position `ranks[i]`, and the result is blocked unless `to` says otherwise. The group's
    ranks must be a permutation.
    """
    team = team_of(group, "exchange")
    given = Items.of(items, "items")
    default = "striped" if ranks is None else "blocked"
    striped = choice(default if to is None else to, ("striped", "blocked"), "an arrangement") == "striped"
    if ranks is None:
        return transposed(team, given, storage, to_striped=striped).as_array()
    count = len(given.values)
    places = _permutation(team, Items.of(ranks, "ranks").require_valid(), count, storage)

    def move(words: Words) -> Words:
        scratch = _scattered(team, places, words, storage)
        return _read(scratch, team, count, striped=striped)

    return by_words(given, move).as_array()


def by_words(items: Items, move: Callable[[Words], Words]) -> Items:
    """Rearrange the values one word at a time, and then the flags. `move` takes that word of every item."""
    planes = [move(list(plane)) for plane in zip(*map(packing.to_words, items.values), strict=True)]
    values = items.values  # elements of no bytes have no words to move
    if planes:
        values = [packing.from_words(items.values[0].dtype, words) for words in zip(*planes, strict=True)]
    if items.flags is None:
        return Items(values)
    flags = move([flag.astype(uint32) for flag in items.flags])
    return Items(values, [flag.astype(bool_) for flag in flags])


def transposed(team: Team, items: Items, storage: Any, *, to_striped: bool, waits: Team | None = None) -> Items:
    count = len(items.values)
    if count == 1 or team.size == 1:
        return items

    def move(words: Words) -> Words:
        return _transpose(Scratch(team, _padded(team.size * count, count), storage, waits), team, words, to_striped)

    return by_words(items, move)


def transposed_in_turns(block: Team, items: Items, storage: Any, *, to_striped: bool) -> Items:
    """Each warp transposes its own items, and they all use one warp's worth of memory."""
    builder = trace.current().builder
    count = len(items.values)
    warp = block.warps

    def move(words: Words) -> Words:
        scratch = Scratch(block, _padded(WARP * count, count), storage)

        def turn(number: Any, *carried: Any) -> Any:
            held = [Tile(value) for value in carried]
            mine = warp.index == Tile(number)
            held = branch(mine, lambda: _transpose(scratch, warp, held, to_striped), lambda: held)
            block.sync()
            return [word._value for word in held]

        results = builder.count(builder.const(0), builder.const(warp.groups), [word._value for word in words], turn)
        return [Tile(value) for value in results]

    return items if count == 1 else by_words(items, move)


def _padded(position: Any, count: int) -> Any:
    """Where runs of `count` words would start in the same banks, every 32 words are followed by 4 unused ones."""
    if count % 8 != 0:
        return position
    rows = position >> 5  # of 32 words
    return position + (rows << 2)


def _striped_places(team: Team, count: int) -> list[Any]:
    rank = team.rank
    if team.size % WARP == 0:
        return [_padded(rank, count) + _padded(i * team.size, count) for i in range(count)]
    return [_padded(rank + i * team.size, count) for i in range(count)]


def _blocked_runs(team: Team, count: int) -> list[tuple[Any, int]]:
    """Split a thread's items into runs that no padding cuts, each with its start and its length."""
    length = math.gcd(count, WARP) if count % 8 == 0 else count
    return [(_padded(team.rank * count + first, count), length) for first in range(0, count, length)]


def _read(scratch: Scratch, team: Team, count: int, *, striped: bool) -> Words:
    runs = [(place, 1) for place in _striped_places(team, count)] if striped else _blocked_runs(team, count)
    return [word for start, length in runs for word in scratch.read(start, length)]


def _transpose(scratch: Scratch, team: Team, words: Words, to_striped: bool) -> Words:
    count = len(words)
    runs = _blocked_runs(team, count) if to_striped else [(place, 1) for place in _striped_places(team, count)]
    for i, (start, length) in enumerate(runs):
        scratch.write(start, words[i * length : (i + 1) * length])
    team.sync()
    return _read(scratch, team, count, striped=to_striped)


def _scattered(team: Team, places: Sequence[Tile], words: Words, storage: Any) -> Scratch:
    scratch = Scratch(team, _padded(team.size * len(words), len(words)), storage)
    for place, word in zip(places, words, strict=True):
        scratch.scatter(place, word)
    team.sync()
    return scratch


def _permutation(team: Team, ranks: list[Tile], count: int, storage: Any) -> list[Tile]:
    """Check the ranks, and return their places in scratch memory.

    Each item writes its own number at its place. If it then reads back another, two items have that rank.
    """
    if len(ranks) != count:
        raise CompileError(f"there are {count} items, but {len(ranks)} ranks")
    total = team.size * count
    places = []
    for rank in ranks:
        index = operands.to_index(rank, "a rank")
        exists = checks.in_range(index, total, "rank {0} is out of range for a group with {1} items")
        places.append(_padded(arithmetic.where(exists, index, 0).astype(int32), count))
    numbers = [(team.rank * count + i).astype(uint32) for i in range(count)]
    scratch = _scattered(team, places, numbers, storage)
    for rank, place, number in zip(ranks, places, numbers, strict=True):
        message = "`ranks` is not a permutation: two items have rank {0}"
        checks.require(scratch.read(place)[0] == number, "bounds", message, rank)
    return places
