"""Sorts tiles with a bitonic network, on unsigned keys that have the elements' order."""

from __future__ import annotations

from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType, int32, int64, uint32, uint64
from tilewright.errors import CompileError
from tilewright.language import conversions, functions, operands, shapes
from tilewright.language.arithmetic import where
from tilewright.language.dispatch import only_on_tiles
from tilewright.language.tile import Tile


@only_on_tiles
def sort(x: Any, axis: int | None = -1, *, descending: bool = False) -> Tile:
    """A tile's elements in order along `axis`. Equal ones keep their order, and NaN is last in either direction."""
    tile, axis = _operands(x, axis, descending)
    keys = _keys(tile, descending)
    if tile.dtype.is_float:  # a key has lost the sign of a zero and the bits of a NaN
        return shapes.taken(tile, _order(keys, axis), axis)
    wide = _padded(keys, axis).astype(uint64 if keys.dtype is uint64 else uint32)
    (ordered,) = _network([wide], axis)
    bits = _first(ordered, tile.shape[axis], axis) ^ _flipped_bits(tile.dtype, descending)
    return bits.astype(tile.dtype)


@only_on_tiles
def argsort(x: Any, axis: int | None = -1, *, descending: bool = False) -> Tile:
    """The int64 positions along `axis` from which `tw.sort` takes a tile's elements."""
    tile, axis = _operands(x, axis, descending)
    return _order(_keys(tile, descending), axis).astype(int64)


def _operands(x: Any, axis: int | None, descending: Any) -> tuple[Tile, int]:
    dtype = operands.common_type(x)
    if not dtype.is_real:
        raise TypeError(f"elements of {dtype} have no order; argsort a real key, and use tw.take_along_axis")
    if isinstance(operands.known(descending), Tile):
        raise CompileError("`descending` must be a compile-time constant", "Make it a tw.Const parameter.")
    tile = conversions.astype(x, dtype)  # an untyped float must not grow more exact than its key
    return (tile.reshape(-1), 0) if axis is None else (tile, operands.axis_number(axis, tile.ndim))


def _keys(tile: Tile, descending: bool) -> Tile:
    """Give unsigned integers of the elements' size, which ascend in the wanted order."""
    dtype, word = tile.dtype, dtypes.unsigned(tile.dtype.size)
    if not dtype.is_float:
        return tile.astype(word) ^ _flipped_bits(dtype, descending)
    sign, ones = 1 << word.bits - 1, word.limits[1]
    bits = where(tile == 0, 0, tile.reinterpret(word))
    keys = where(bits >= sign, ~bits, bits | sign)
    return where(tile != tile, ones, ~keys if descending else keys)


def _flipped_bits(dtype: DType, descending: bool) -> int:
    """Give the bits in which an integer or a bool differs from its key."""
    count = 1 if dtype.kind == "bool" else dtype.bits
    sign = 1 << count - 1 if dtype.kind == "int" else 0
    return sign ^ ((1 << count) - 1) if descending else sign


def _order(keys: Tile, axis: int) -> Tile:
    """Give the int32 positions that sort `keys`. Positions break ties, which makes the network stable."""
    length = keys.shape[axis]
    keys = _padded(keys, axis)
    places = shapes.positions(keys.shape, axis).broadcast_to(keys.shape)
    place_bits = (length - 1).bit_length()
    if keys.dtype is uint64:
        _, order = _network([keys, places.astype(int32)], axis)
    else:
        word = uint32 if keys.dtype.bits + place_bits <= 32 else uint64
        (packed,) = _network([keys.astype(word) << place_bits | places.astype(word)], axis)
        order = (packed & (1 << place_bits) - 1).astype(int32)
    # The minimum changes nothing, and tells the proofs that no position is the padding's.
    return functions.minimum(_first(order, length, axis), length - 1)


def _padded(keys: Tile, axis: int) -> Tile:
    """Extend `axis` to a power of two, with keys that sort last."""
    length = keys.shape[axis]
    missing = (1 << (length - 1).bit_length()) - length
    if not missing:
        return keys
    padding = shapes.full(shapes.with_size(keys.shape, axis, missing), keys.dtype.limits[1], keys.dtype)
    return shapes.concatenate((keys, padding), axis)


def _first(tile: Tile, length: int, axis: int) -> Tile:
    return tile[*[slice(None)] * axis, :length]


def _network(words: list[Tile], axis: int) -> list[Tile]:
    """Sort along an axis whose length is a power of two, by the first of `words`, then by the second."""
    shape = words[0].shape
    place = shapes.positions(shape, axis).astype(int32)
    for stage in range(1, shape[axis].bit_length()):
        ascends = place & (1 << stage) == 0  # runs alternate, so that each two make a bitonic one
        for bit in reversed(range(stage)):
            theirs = [_partners(word, axis, 1 << bit) for word in words]
            wants_less = (place & (1 << bit) == 0) == ascends
            swaps = _precedes(theirs, words) == wants_less
            words = [where(swaps, other, own) for other, own in zip(theirs, words, strict=True)]
    return words


def _partners(tile: Tile, axis: int, distance: int) -> Tile:
    """Give each element the one whose position differs from its own in the bit `distance`."""
    pairs = tile.reshape(*tile.shape[:axis], -1, 2, distance, *tile.shape[axis + 1 :])
    return pairs[*[slice(None)] * (axis + 1), ::-1].reshape(tile.shape)


def _precedes(a: list[Tile], b: list[Tile]) -> Tile:
    is_less = a[0] < b[0]
    return is_less | ((a[0] == b[0]) & _precedes(a[1:], b[1:])) if len(a) > 1 else is_less
