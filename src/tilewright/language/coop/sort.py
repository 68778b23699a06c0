"""A stable merge sort over a group's blocked items."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.dtypes import int32, uint32
from tilewright.errors import CompileError
from tilewright.language import collective, functions, packing
from tilewright.language.arithmetic import where
from tilewright.language.collective import Team
from tilewright.language.coop.exchange import by_words
from tilewright.language.coop.items import Items, team_of
from tilewright.language.scratch import Scratch
from tilewright.language.tile import Tile
from tilewright.language.windows import View

Precedes = Callable[[Tile, Tile], Tile]


def sort(group: Any, keys: Any, values: Any = None, descending: bool = False, *, storage: Any = None) -> Any:
    """The group's keys in order, as blocked items or one to a thread, and with `values` a tuple of both.

    Equal keys keep their order, and NaN is the greatest.
    """
    team = team_of(group, "sort")
    precedes = _greater if descending else _less
    ordered = Items.of(keys if isinstance(keys, View) else (keys,), "keys").require_valid()
    if not ordered[0].dtype.is_real:
        raise TypeError(f"{ordered[0].dtype} has no order, so it cannot be a key")
    count = len(ordered)
    origins = [] if values is None else [team.rank * count + i for i in range(count)]
    _sort_own(ordered, origins, precedes)
    for level in range((team.size - 1).bit_length()):
        ordered, origins = _merge(team, ordered, origins, 2**level, precedes, storage)
    result = Items(ordered).as_array() if isinstance(keys, View) else ordered[0]
    if values is None:
        return result
    carried = Items.of(values if isinstance(values, View) else (collective.as_element(values),), "values")
    if len(carried.values) != count:
        raise CompileError(f"there are {count} keys, but {len(carried.values)} values")

    def follow(words: list[Tile]) -> list[Tile]:
        scratch = Scratch(team, team.size * count, storage)
        scratch.write(team.rank * count, words)
        team.sync()
        return [scratch.read(origin)[0] for origin in origins]

    moved = by_words(carried, follow)
    return result, moved.as_array() if isinstance(values, View) else moved.values[0]


def _less(a: Tile, b: Tile) -> Tile:
    return (a < b) | ((a == a) & (b != b)) if a.dtype.is_float else a < b


def _greater(a: Tile, b: Tile) -> Tile:
    return _less(b, a)


def _sort_own(keys: list[Tile], origins: list[Tile], precedes: Precedes) -> None:
    """Odd-even transposition, which swaps only neighbours and so is stable."""
    rows = [keys, origins] if origins else [keys]
    for round_ in range(len(keys)):
        for i in range(round_ % 2, len(keys) - 1, 2):
            swap = precedes(keys[i + 1], keys[i])
            for row in rows:
                row[i], row[i + 1] = where(swap, row[i + 1], row[i]), where(swap, row[i], row[i + 1])


def _merge(
    team: Team, keys: list[Tile], origins: list[Tile], width: int, precedes: Precedes, storage: Any
) -> tuple[list[Tile], list[Tile]]:
    """Merge the sorted runs of `width` threads in pairs. Each thread finds its share by a merge-path search."""
    count = len(keys)
    dtype = keys[0].dtype
    total = team.size * count
    planes = list(zip(*map(packing.to_words, keys), strict=True))  # each holds one word of every key
    scratch = Scratch(team, total * (len(planes) + 1 if origins else len(planes)), storage)
    own = team.rank * count
    origin_words = [origin.astype(uint32) for origin in origins]
    for number, plane in enumerate(planes):
        scratch.write(number * total + own, plane)
    if origins:
        scratch.write(len(planes) * total + own, origin_words)
    team.sync()

    def key_at(place: Tile, mask: Tile) -> Tile:
        return packing.from_words(dtype, [scratch.read(n * total + place, 1, mask)[0] for n in range(len(planes))])

    start = (team.rank & ~(2 * width - 1)) * count  # of the pair of runs
    middle, end = (functions.minimum(start + runs * width * count, total) for runs in (1, 2))
    # The share starts at `low` in the left run, and so at `across - low` in the right one.
    across = own + middle
    low, high = functions.maximum(start, across - end), functions.minimum(own, middle)
    for _ in range((width * count).bit_length()):
        searching = low < high
        probe = (low + high) >> 1
        beyond = precedes(key_at(across - probe - 1, searching), key_at(probe, searching))
        low, high = where(searching & ~beyond, probe + 1, low), where(searching & beyond, probe, high)

    i, j = low, across - low
    merged = []
    sources = []
    left, right = key_at(i, i < middle), key_at(j, j < end)
    for _ in range(count):
        take_right = (j < end) & ((i >= middle) | precedes(right, left))
        merged.append(where(take_right, right, left))
        sources.append(where(take_right, j, i))
        i, j = where(take_right, i, i + 1), where(take_right, j + 1, j)
        following = key_at(sources[-1] + 1, sources[-1] + 1 < end)
        left, right = where(take_right, left, following), where(take_right, following, right)
    if not origins:
        return merged, []
    return merged, [scratch.read(len(planes) * total + source)[0].astype(int32) for source in sources]
