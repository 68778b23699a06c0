"""Finds the few least of a tile's unsigned keys without sorting it: a loop whose every trip reduces to the next one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.dtypes import DType, int32, uint32, uint64
from tilewright.ir.core import Value
from tilewright.language import functions, operands, reductions, shapes, trace
from tilewright.language.arithmetic import where
from tilewright.language.tile import Tile

_LEAST_RATIO = 8  # of the length to the count; in a short row, a reduction's shuffles outweigh its comparisons
_MOST_PAIRS = 32768  # of 64 bits, that the registers of any GPU's block can hold


def is_cheaper(count: int, length: int) -> bool:
    """Than a sorting network, each of whose steps costs about as much as a trip."""
    bits = (length - 1).bit_length()
    return count <= min((1 << bits) // _LEAST_RATIO, bits * (bits + 1) // 2)


def least(keys: Tile, axis: int, count: int) -> tuple[Tile, Tile]:
    """The `count` least keys along `axis` in order, and their int32 positions, which break ties."""
    places = shapes.positions(keys.shape, axis).astype(uint32)
    place_bits = (keys.shape[axis] - 1).bit_length()
    fits_word = keys.dtype.bits + place_bits <= 32
    if keys.dtype is uint64 or (keys.size > _MOST_PAIRS and not fits_word):
        return _least_in_two_steps(keys, places, axis, count)
    word, shift = (uint32, 32 - keys.dtype.bits) if fits_word else (uint64, 32)
    packed = keys.astype(word) << shift | places.astype(word)

    def following(last: Tile) -> list[Tile]:
        floor = last + 1  # those below it wrap round, and become the greatest
        return [reductions.min(packed - floor, axis, keepdims=True) + floor]

    (found,) = _collected(following, [word], keys, axis, count)
    return found >> shift, (found & (1 << place_bits) - 1).astype(int32)


def _least_in_two_steps(keys: Tile, places: Tile, axis: int, count: int) -> tuple[Tile, Tile]:
    """With no room for a position beside its key, a trip finds first the one and then the other."""

    def following(last_key: Tile, last_place: Tile) -> list[Tile]:
        floor = last_place + 1
        last_key = where(floor == 0, 0, last_key)
        remains = (keys > last_key) | ((keys == last_key) & (places >= floor))
        key = reductions.min(where(remains, keys, keys.dtype.limits[1]), axis, keepdims=True)
        return [key, reductions.min(where(remains & (keys == key), places, uint32.limits[1]), axis, keepdims=True)]

    found, at = _collected(following, [keys.dtype, uint32], keys, axis, count)
    return found, functions.minimum(at, keys.shape[axis] - 1).astype(int32)  # so the proofs see that it is not negative


def _collected(
    following: Callable[..., list[Tile]], words: Sequence[DType], keys: Tile, axis: int, count: int
) -> list[Tile]:
    """Join the results of `count` calls along `axis`. Each takes those of the call before, and the first all ones."""
    builder = trace.current().builder
    one, many = (shapes.with_size(keys.shape, axis, size) for size in (1, count))

    def trip(number: Value, *carried: Value) -> list[Value]:
        tiles = list(map(Tile, carried))
        latest = following(*tiles[: len(words)])
        is_due = shapes.positions(many, axis).astype(int32) == Tile(number)
        found = [where(is_due, new, old) for new, old in zip(latest, tiles[len(words) :], strict=True)]
        return [operands.to_value(tile) for tile in (*latest, *found)]

    initial = [operands.to_value(shapes.full(shape, word.limits[1], word)) for shape in (one, many) for word in words]
    return list(map(Tile, builder.count(builder.const(0), builder.const(count), initial, trip)[len(words) :]))
