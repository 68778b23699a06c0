"""Tiles whose elements have parts: complex numbers, structs and the rest. Each real part is a tile of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType, host_data
from tilewright.ir.core import Shape, Value
from tilewright.language import arithmetic, checks, operands, shapes, trace
from tilewright.language.tile import Composite, Tile

_MAX_LEAVES = 256


@functools.cache
def leaf_layout(dtype: DType) -> tuple[tuple[DType, int], ...]:
    """The real numbers in an element, each with its byte offset."""
    if dtype.is_real:
        return ((dtype, 0),)
    if dtype.has_atomic:
        raise TypeError(f"a kernel cannot hold a value of {dtype}")
    leaves: list[tuple[DType, int]] = []
    for part in dtype.parts if dtype.size else ():
        leaves += [(leaf, part.offset + offset) for leaf, offset in leaf_layout(part.dtype)]
        if len(leaves) > _MAX_LEAVES:
            raise TypeError(
                f"a {dtype} has more than {_MAX_LEAVES} numbers, which is too many for a kernel's registers"
            )
    return tuple(leaves)


def assemble(dtype: DType, shape: Shape, leaves: Sequence[Tile]) -> Tile:
    spread = tuple(leaf.broadcast_to(shape) for leaf in leaves)
    return spread[0] if dtype.is_real else Composite(dtype, shape, spread)


def from_values(dtype: DType, shape: Shape, values: Iterator[Value]) -> Tile:
    """A tile made of the next few IR values."""
    return assemble(dtype, shape, [Tile(next(values)) for _ in leaf_layout(dtype)])


def values_of(tile: Tile) -> list[Value]:
    return [leaf._value for leaf in tile._leaves]


def parts_of(tile: Tile) -> dict[str, Tile]:
    leaves = iter(values_of(tile))
    return {part.name: from_values(part.dtype, tile.shape, leaves) for part in tile.dtype.parts}


def member(tile: Composite, name: str) -> Tile | None:
    """A struct's field, or a vector's `x`, `y`, `z` or `w`."""
    if tile.dtype.kind == "vector" and name in ("x", "y", "z", "w"):
        name = str("xyzw".index(name))
    return parts_of(tile).get(name) if tile.dtype.kind in ("struct", "vector") else None


def component(tile: Composite, index: Any) -> Tile:
    """One element of a vector, an array or a tuple. Only a tuple's index must be a constant."""
    parts, number = list(parts_of(tile).values()), operands.known(index)
    if tile.dtype.kind == "tuple" or isinstance(number, int) and 0 <= number < len(parts):
        return parts[operands.constant_int(index, "a tuple's index")]
    at = operands.to_index(index)
    checks.in_range(at, len(parts), f"index {{0}} is out of range for a {tile.dtype}")
    result = shapes.zeros(tile.shape, tile.dtype.fields[0].dtype)
    for i, part in enumerate(parts):
        result = arithmetic.where(at == i, part, result)
    return result


def with_part(tile: Composite, key: Any, value: Any) -> Tile:
    """`tile` with another value for the member that `key` names, or for the element that it numbers."""
    parts, number = parts_of(tile), operands.known(key)
    if isinstance(key, str):
        if member(tile, key) is None:
            raise AttributeError(f"{tile!r} has no field `{key}`")
        parts[str("xyzw".index(key)) if tile.dtype.kind == "vector" else key] = value
    elif not tile._is_sequence:
        raise TypeError(f"{tile!r} has no numbered elements")
    elif tile.dtype.kind == "tuple" or isinstance(number, int) and 0 <= number < len(parts):
        parts[list(parts)[operands.constant_int(key, "a tuple's index")]] = value
    else:
        at, new = operands.to_index(key), operands.to_stored(value, tile.dtype.fields[0].dtype, "the stored value")
        checks.in_range(at, len(parts), f"index {{0}} is out of range for a {tile.dtype}")
        parts = {name: arithmetic.where(at == i, new, old) for i, (name, old) in enumerate(parts.items())}
    return construct(tile.dtype, *parts.values())


def construct(dtype: DType, *values: Any, **named: Any) -> Tile:
    """What calling a type gives in a kernel."""
    whole = dtypes.is_numeric(dtype) or dtype.kind in ("char", "int128")
    if not named and (not values or (whole and len(values) == 1)):
        if values and dtype.kind in ("char", "int128") and not isinstance(values[0], Tile):
            return constant(dtype(values[0]), dtype)
        return arithmetic.astype(values[0] if values else 0, dtype)
    if whole and dtype.kind != "complex":
        raise TypeError(f"a {dtype} is made from one value")
    return arithmetic.typed(from_parts(dtype, host_data.bind(dtype, values, named)))


def from_parts(dtype: DType, values: Sequence[Any]) -> Tile:
    parts = [
        construct(part.dtype, *value)
        if isinstance(value, tuple)
        else operands.to_stored(value, part.dtype, f"`{part.name}`")
        for part, value in zip(dtype.parts, values, strict=True)
    ]
    shape = operands.common_shape(*(part.shape for part in parts))
    return assemble(dtype, shape, [leaf for part in parts for leaf in part._leaves])


def convert(x: Any, dtype: DType) -> Tile:
    """`astype`, where either type has parts. The number 0 stands for any type's zeros."""
    if not isinstance(x, Tile):
        if type(x) is int and x == 0:
            return assemble(dtype, (), [arithmetic.promoted(0, leaf) for leaf, _ in leaf_layout(dtype)])
        if dtype.kind == "complex" and operands.is_weak(x):
            return from_parts(dtype, (x.real, x.imag))
        own = dtype if dtype.kind == "complex" else operands.common_type(x)
        return convert(constant(x, own), dtype)
    dtypes.require_convertible(x.dtype, dtype)
    if x.dtype is dtype:
        return x
    if dtype is dtypes.bool_:
        return x != 0
    leaves = [*x._leaves, 0][:2]
    return assemble(dtype, x.shape, [arithmetic.promoted(leaf, dtype.fields[0].dtype) for leaf in leaves])


def constant(value: Any, dtype: DType) -> Tile:
    raw = host_data.to_array(value, dtype)[0].tobytes()
    numbers = [np.frombuffer(raw, leaf.numpy, 1, offset)[0] for leaf, offset in leaf_layout(dtype)]
    return assemble(dtype, (), [operands.to_tile(number) for number in numbers])


def encode(tile: Tile, word: DType) -> list[Tile]:
    """An element's bytes as words, with zeros for padding. No leaf may be wider than a word."""
    words = [shapes.zeros(tile.shape, word) for _ in range(tile.dtype.size // word.size)]
    for leaf, (dtype, offset) in zip(tile._leaves, leaf_layout(tile.dtype), strict=True):
        value = (
            leaf._value
            if dtype is dtypes.bool_
            else trace.current().builder.bitcast(leaf._value, dtypes.unsigned(dtype.size))
        )
        words[offset // word.size] |= Tile(value).astype(word) << 8 * (offset % word.size)
    return words


def decode(dtype: DType, shape: Shape, word_at: Callable[[int], Tile], word: DType) -> Tile:
    fetch, leaves = functools.cache(word_at), []
    for leaf, offset in leaf_layout(dtype):
        bits = (fetch(offset // word.size) >> 8 * (offset % word.size)).astype(dtypes.unsigned(leaf.size))
        leaves.append(bits != 0 if leaf is dtypes.bool_ else Tile(trace.current().builder.bitcast(bits._value, leaf)))
    return assemble(dtype, shape, leaves)
