"""Sorts tiles with a bitonic network, on unsigned keys that have the elements' order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType, bfloat16, float16, float32, float64, int32, int64, uint32, uint64
from tilewright.errors import CompileError
from tilewright.hints import TileOrTensor
from tilewright.ir.ops.values import Cast
from tilewright.language import conversions, functions, operands, selection, shapes, trace
from tilewright.language.arithmetic import where
from tilewright.language.dispatch import also_on_tensors
from tilewright.language.tile import Tile


@also_on_tensors
def sort(x: Any, axis: int | None = -1, *, descending: bool = False) -> TileOrTensor:
    """A tile or a tensor, sorted along `axis`. Equal elements keep their order, and NaN is last in either direction.

    In a kernel, a short slice of the start, as in `tw.sort(x)[..., :k]`, finds just those elements.
    """
    tile, along = _operands(x, axis, descending)
    narrow = _unwidened(tile)
    keys = sort_keys(narrow, descending)

    def first(count: int) -> Tile:
        if tile.dtype.is_float:  # a key has lost the sign of a zero and the bits of a NaN
            return shapes.taken(narrow, _order(keys, along, count), along).astype(tile.dtype)
        return (_least_keys(keys, along, count) ^ _flipped_bits(tile.dtype, descending)).astype(tile.dtype)

    return _with_prefixes(first, along, tile.shape[along])


@also_on_tensors
def argsort(x: Any, axis: int | None = -1, *, descending: bool = False) -> TileOrTensor:
    """The int64 positions along `axis` from which `tw.sort` takes the elements. A short slice is as cheap."""
    tile, along = _operands(x, axis, descending)
    keys = sort_keys(_unwidened(tile), descending)
    return _with_prefixes(lambda count: _order(keys, along, count), along, tile.shape[along]).astype(int64)


def _with_prefixes(first: Callable[[int], Tile], axis: int, length: int) -> Tile:
    """Give the whole, which is dead code if only short slices of it are used."""

    def prefix(count: int) -> Tile | None:
        return first(count) if selection.is_cheaper(count, length) else None

    whole = first(length)
    trace.current().prefixes[operands.to_value(whole)] = axis, prefix
    return whole


def _operands(x: Any, axis: int | None, descending: Any) -> tuple[Tile, int]:
    dtype = operands.common_type(x)
    if not dtype.is_real:
        raise TypeError(f"elements of {dtype} have no order; argsort a real key, and use tw.take_along_axis")
    if isinstance(operands.known(descending), Tile):
        raise CompileError("`descending` must be a compile-time constant", "Make it a tw.Const parameter.")
    tile = conversions.astype(x, dtype)  # an untyped float must not grow more exact than its key
    return (tile.reshape(-1), 0) if axis is None else (tile, operands.axis_number(axis, tile.ndim))


def _unwidened(tile: Tile) -> Tile:
    """Give the narrow floats that these were converted from. They have the same order, and shorter keys."""
    op = operands.to_value(tile).op
    is_exact = isinstance(op, Cast) and op.source.dtype in (float16, bfloat16) and tile.dtype in (float32, float64)
    return Tile(op.operands[0]) if is_exact else tile


def sort_keys(tile: Tile, descending: bool) -> Tile:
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


def _least_keys(keys: Tile, axis: int, count: int) -> Tile:
    """Give the first `count` of the sorted keys."""
    if count < keys.shape[axis]:
        return selection.least(keys, axis, count)[0]
    (ordered,) = _network([_padded(keys, axis).astype(uint64 if keys.dtype is uint64 else uint32)], axis)
    return _first(ordered, count, axis)


def _order(keys: Tile, axis: int, count: int) -> Tile:
    """Give the first `count` of the int32 positions that sort `keys`."""
    length = keys.shape[axis]
    order = selection.least(keys, axis, count)[1] if count < length else _first(_sorted_places(keys, axis), count, axis)
    # The minimum changes nothing, and tells the proofs that no position is the padding's.
    return functions.minimum(order, length - 1)


def _sorted_places(keys: Tile, axis: int) -> Tile:
    """Positions break ties, which makes the network stable. Those of the padding come last."""
    keys = _padded(keys, axis)
    places = shapes.positions(keys.shape, axis).broadcast_to(keys.shape)
    if keys.dtype is uint64:
        return _network([keys, places.astype(int32)], axis)[1]
    place_bits = (keys.shape[axis] - 1).bit_length()
    word = uint32 if keys.dtype.bits + place_bits <= 32 else uint64
    (packed,) = _network([keys.astype(word) << place_bits | places.astype(word)], axis)
    return (packed & (1 << place_bits) - 1).astype(int32)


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
