"""Tiles in shared memory: where their elements lie, and the widest instructions that move them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.backends.cuda.thread_builder import Held, ThreadBuilder, vector
from tilewright.dtypes import DType
from tilewright.ir.core import Shape, Value
from tilewright.ir.layout import LANE_BITS, Layout, axis_bits, log2, span, without
from tilewright.ir.ops.threads import LoadMatrices, LoadShared, StoreMatrices, StoreShared

BANK_ROW_BYTES = 128


class SharedTile(NamedTuple):
    """`places` is a linear map from index bits to byte offsets from `base`. Bits that it lacks do not matter."""

    base: Value
    dtype: DType
    places: dict[int, int]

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


class Offset(NamedTuple):
    """A run-time offset that is XORed into every place, and a mask of the bits that it may have."""

    value: Value
    mask: int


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
    units = max(width // VECTOR_BYTES, 1)
    return {bit: offset ^ (offset // BANK_ROW_BYTES % units * VECTOR_BYTES) for bit, offset in offsets.items()}


def compacted(offset: int, shape: Shape, inner: int, dtype: DType, box_rows: int | None) -> int:
    """An offset in a swizzled tile, once its boxes have only so many rows."""
    width, rows = swizzle_bytes(shape, inner, dtype), math.prod(shape) // shape[inner]
    box, within = divmod(offset, width * rows)
    return box * width * (box_rows or rows) + within


def addresses(
    emit: ThreadBuilder, tile: SharedTile, threads: Sequence[int], registers: Sequence[int], moved: Offset | None
) -> Value:
    """One address for each combination of the `registers` bits."""
    images = [tile.places.get(bit, 0) for bit in threads]
    own, varying = emit.linear(emit.thread, images), _union(images)
    offsets, base = span(tile.places.get(bit, 0) for bit in registers), tile.base
    if moved is not None and moved.value.constant is not None:
        offsets = [offset ^ moved.value.constant for offset in offsets]
    elif moved is not None:  # its bits that collide with no others move the base, which keeps them out of every XOR
        colliding = moved.mask & (varying | _union(offsets))
        base = emit.add(base, emit.and_(moved.value, moved.mask & ~colliding))
        own, varying = emit.xor(own, emit.and_(moved.value, colliding)), varying | colliding
    # What cannot collide with the thread's bits is added instead, and becomes the instruction's own offset.
    start = emit.add(base, emit.xor(own, emit.table([offset & varying for offset in offsets])))
    return emit.broadcast(emit.add(start, emit.table([offset & ~varying for offset in offsets])), vector(len(offsets)))


def shared_store(emit: ThreadBuilder, tile: SharedTile, held: Held, copies: int | None = None) -> StoreShared:
    """Of the threads whose numbers differ only in `copies`, one writes. By default those are the layout's copies."""
    bits = held.layout.run(tile.contiguous_bits)
    layout = held.layout.leading(bits)
    places = addresses(emit, tile, layout.threads, layout.registers[len(bits) :], None)
    owner = emit.is_owner(layout.copies if copies is None else copies)
    return StoreShared(places, owner, emit.renamed(held, layout.registers), width=1 << len(bits))


def write_matrices(emit: ThreadBuilder, tile: SharedTile, held: Held) -> None:
    """Every lane writes, through `stmatrix` if the layout suits it."""
    if found := _as_matrices(emit, tile, held.layout, None):
        values = emit.renamed(held, found.layout.registers)
        emit.insert(StoreMatrices(found.addresses, values, found.matrices, found.transposed))
    else:
        emit.insert(shared_store(emit, tile, held, copies=0))


def read_shared(emit: ThreadBuilder, tile: SharedTile, layout: Layout, moved: Offset | None = None) -> Value:
    load: LoadMatrices | LoadShared
    if found := _as_matrices(emit, tile, layout, moved):
        ordered = found.layout
        load = LoadMatrices(found.addresses, found.matrices, found.transposed)
    else:
        bits = layout.run(tile.contiguous_bits)
        ordered = layout.leading(bits)
        places = addresses(emit, tile, layout.threads, ordered.registers[len(bits) :], moved)
        load = LoadShared(places, emit.true(), width=1 << len(bits))
    return emit.renamed(Held(emit.result(load, tile.dtype, vector(layout.count)), ordered), layout.registers)


def read_part(emit: ThreadBuilder, tile: SharedTile, layout: Layout, bits: Sequence[int], number: Value) -> Value:
    """Read the part of a tile in which these index bits, which `layout` lacks, spell `number`."""
    images = [tile.places[bit] for bit in bits]
    return read_shared(emit, tile, layout, Offset(emit.linear(number, images), _union(images)))


class _Matrices(NamedTuple):
    """The operands of an `ldmatrix` or an `stmatrix`. `layout` has the registers in the instruction's order."""

    layout: Layout
    addresses: Value
    matrices: int
    transposed: bool


def _as_matrices(emit: ThreadBuilder, tile: SharedTile, layout: Layout, moved: Offset | None) -> _Matrices | None:
    """Each lane names one 16-byte row of an 8-row matrix, which not every layout suits."""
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
    naming_lanes = [*rows, *matrices, 0, 0][:LANE_BITS]
    places = addresses(emit, tile, [*naming_lanes, *layout.warps], rest, moved)
    return _Matrices(ordered, places, 1 << len(matrices), transposed)


def _union(masks: Sequence[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)
