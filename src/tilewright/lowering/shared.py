"""Tiles in shared memory: where their elements lie, and the widest instructions that move them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.dtypes import DType
from tilewright.ir.core import Shape, Value
from tilewright.lowering.emitter import Emitter, Held, vector
from tilewright.lowering.layouts import BitMap, Layout, axis_bits, log2, span, without

BANK_ROW_BYTES = 128


class SharedTile(NamedTuple):
    """`places` is a linear map from index bits to byte offsets from `base`. Bits that it lacks do not matter."""

    base: Value
    dtype: DType
    places: dict[int, int]

    def through(self, bits: BitMap) -> SharedTile:
        """The same memory, for a tile whose index bits are `bits` of this one's."""
        return self._replace(places={own: self.places[bit] for own, bit in bits.items()})

    @property
    def contiguous_bits(self) -> list[int]:
        """The index bits that walk through 16 aligned bytes."""
        bits: list[int] = []
        for i in range(log2(VECTOR_BYTES // self.dtype.size)):
            touching = [bit for bit, place in self.places.items() if place & self.dtype.size << i]
            if len(touching) != 1 or self.places[touching[0]] != self.dtype.size << i:
                break
            bits += touching
        return bits


def swizzle_bytes(shape: Shape, inner: int, dtype: DType) -> int:
    return min(shape[inner] * dtype.size, BANK_ROW_BYTES)


def swizzled(shape: Shape, inner: int, dtype: DType) -> dict[int, int]:
    """The arrangement that TMA writes and `wgmma` reads, which also spares every other access bank conflicts.

    The matrix is cut into boxes whose rows are at most 128 bytes along `inner`. Within each 1024 bytes, the number of
    the 128-byte line is XORed into that of the 16-byte unit.
    """
    axes, width = axis_bits(shape), swizzle_bytes(shape, inner, dtype)
    row = axes[inner][: log2(width // dtype.size)]
    others = [bit for axis in reversed(axes) for bit in axis if bit not in axes[inner]]
    offsets = {bit: dtype.size << i for i, bit in enumerate([*row, *others, *without(axes[inner], row)])}
    return {bit: offset ^ (offset >> 3 & max(width - 16, 0)) for bit, offset in offsets.items()}


def addresses(
    emit: Emitter, tile: SharedTile, threads: Sequence[int], registers: Sequence[int], moved: tuple[Value, int] | None
) -> Value:
    """One address for each combination of the `registers` bits. `moved` is one more offset, and a mask of it."""
    images = [tile.places.get(bit, 0) for bit in threads]
    own, varying = emit.linear(emit.thread, images), functools.reduce(operator.or_, images, 0)
    if moved is not None:
        own, varying = emit.xor(own, moved[0]), varying | moved[1]
    offsets = span(tile.places.get(bit, 0) for bit in registers)
    # What cannot collide with the thread's bits is added instead, and becomes the instruction's own offset.
    start = emit.add(tile.base, emit.xor(own, emit.table([offset & varying for offset in offsets])))
    return emit.broadcast(emit.add(start, emit.table([offset & ~varying for offset in offsets])), vector(len(offsets)))


def write_shared(
    emit: Emitter, tile: SharedTile, held: Held, copies: int | None = None, *, by_matrices: bool = False
) -> None:
    """`by_matrices` allows `stmatrix`, which needs sm_90 and every lane to write."""
    if by_matrices and (found := _as_matrices(emit, tile, held.layout, None)):
        ordered, places, attrs = found
        emit.emit("store_matrices", [places, emit.renamed(held, ordered.registers)], **attrs)
        return
    bits = held.layout.run(tile.contiguous_bits)
    layout = held.layout.leading(bits)
    places = addresses(emit, tile, layout.threads, layout.registers[len(bits) :], None)
    owner = emit.is_owner(layout.copies if copies is None else copies)
    emit.emit("store_shared", [places, owner, emit.renamed(held, layout.registers)], width=1 << len(bits))


def read_shared(emit: Emitter, tile: SharedTile, layout: Layout, moved: tuple[Value, int] | None = None) -> Value:
    if found := _as_matrices(emit, tile, layout, moved):
        ordered, places, attrs = found
        held = Held(emit.value("load_matrices", [places], tile.dtype, vector(layout.count), **attrs), ordered)
    else:
        bits = layout.run(tile.contiguous_bits)
        ordered = layout.leading(bits)
        places = addresses(emit, tile, layout.threads, ordered.registers[len(bits) :], moved)
        held = Held(
            emit.value("load_shared", [places, emit.true()], tile.dtype, vector(layout.count), width=1 << len(bits)),
            ordered,
        )
    return emit.renamed(held, layout.registers)


def _as_matrices(
    emit: Emitter, tile: SharedTile, layout: Layout, moved: tuple[Value, int] | None
) -> tuple[Layout, Value, dict[str, Any]] | None:
    """The registers' order, the addresses and the attributes of `ldmatrix` or `stmatrix`, if the layout suits them.

    Each lane names one 16-byte row of an 8-row matrix.
    """
    row, size, lanes = tile.contiguous_bits, tile.dtype.size, list(layout.lanes)
    if size > 4 or size << len(row) != VECTOR_BYTES:
        return None
    if lanes[:2] == row[-2:] and layout.run(row[:-2]) == row[:-2]:
        word, rows, transposed = row[:-2], lanes[2:], False
    elif size == 2 and lanes[2:] == row and layout.registers:
        word, rows, transposed = [layout.registers[0]], [layout.registers[0], *lanes[:2]], True
    else:
        return None
    ordered = layout.leading(word)
    matrices, rest = ordered.registers[len(word) :][:2], ordered.registers[len(word) + 2 :]
    places = addresses(emit, tile, [*[*rows, *matrices, 0, 0][:5], *layout.warps], rest, moved)
    return ordered, places, {"count": 1 << len(matrices), "transposed": transposed}
