"""Turns values into unsigned words and back, for memory, for shuffles and for `reinterpret`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType, bool_, uint32, uint64
from tilewright.hints import TileOrTensor
from tilewright.ir.core import Shape, Value
from tilewright.language import composite, conversions, shapes, trace
from tilewright.language.dispatch import on_tensors
from tilewright.language.tile import Tile


@on_tensors
def reinterpret(x: Any, dtype: Any) -> TileOrTensor:
    """The bits of `x`, as another type of the same size."""
    tile = conversions.to_tile(x)
    target = dtypes.as_dtype(dtype)
    if tile.dtype is target:
        return tile
    problem = f"cannot reinterpret {tile.dtype} as {target}"
    if tile.dtype.size != target.size:
        raise TypeError(f"{problem}: their sizes differ; astype converts")
    if not target.any_bits or target is dtypes.tfloat32:
        raise TypeError(f"{problem}: not every bit pattern is one; astype converts")
    if not tile.dtype.no_padding:
        raise TypeError(f"{problem}: that could expose padding")
    word = dtypes.unsigned(math.gcd(target.size, 8))
    return decode(target, tile.shape, encode(tile, word).__getitem__, word)


def encode(tile: Tile, word: DType) -> list[Tile]:
    """Lay an element out as memory holds it, with zeros for padding. No leaf may be wider than a word."""
    words = [shapes.zeros(tile.shape, word) for _ in range(tile.dtype.size // word.size)]
    for leaf, (_, offset) in zip(composite.values_of(tile), composite.leaf_layout(tile.dtype), strict=True):
        position, byte = divmod(offset, word.size)
        words[position] |= _bits_of(leaf).astype(word) << (8 * byte)
    return words


def decode(dtype: DType, shape: Shape, word_at: Callable[[int], Tile], word: DType) -> Tile:
    """Undo `encode`. Each word that holds a leaf is fetched once."""
    fetch = functools.cache(word_at)
    leaves = []
    for leaf, offset in composite.leaf_layout(dtype):
        position, byte = divmod(offset, word.size)
        bits = (fetch(position) >> (8 * byte)).astype(dtypes.unsigned(leaf.size))
        leaves.append(bits != 0 if leaf is bool_ else Tile(trace.current().builder.bitcast(bits._value, leaf)))
    return composite.assemble(dtype, shape, leaves)


def to_words(value: Tile) -> list[Tile]:
    """Split a scalar into the 32-bit words that move between threads: one for each leaf, or two for a wide one."""
    words = []
    for leaf in composite.values_of(value):
        bits = _bits_of(leaf)
        words.append(bits.astype(uint32))
        if leaf.dtype.size == 8:
            words.append((bits >> 32).astype(uint32))
    return words


def from_words(dtype: DType, words: Sequence[Tile]) -> Tile:
    """Undo `to_words`, from the first few of `words`."""
    remaining = iter(words)
    leaves = []
    for leaf, _ in composite.leaf_layout(dtype):
        bits = next(remaining)
        if leaf.size == 8:
            bits = bits.astype(uint64) | (next(remaining).astype(uint64) << 32)
        narrowed = bits.astype(bool_ if leaf is bool_ else dtypes.unsigned(leaf.size))
        leaves.append(trace.current().builder.bitcast(narrowed._value, leaf))
    return composite.from_values(dtype, (), iter(leaves))


def _bits_of(leaf: Value) -> Tile:
    if leaf.dtype is bool_:
        return Tile(leaf)
    return Tile(trace.current().builder.bitcast(leaf, dtypes.unsigned(leaf.dtype.size)))
