"""Moves elements between threads. Each way has a function that says how much shared memory it will take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.backends.cuda.memory.shared import BANK_ROW_BYTES, Offset, SharedTile, read_shared, shared_store
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.backends.cuda.thread_builder import Held, ThreadBuilder, vector
from tilewright.dtypes import DType, uint32
from tilewright.ir.core import Shape, Value
from tilewright.ir.layout import LANE_BITS, Layout, axis_bits, log2, span, without
from tilewright.ir.ops.engines import ClusterBarrier, MbarrierExpect, MbarrierWait
from tilewright.ir.ops.groups import Shuffle
from tilewright.ir.ops.threads import LoadShared, ShuffleXor, StoreCluster, StoreShared
from tilewright.ir.ops.tiles import Slice
from tilewright.ir.resources import Buffer
from tilewright.ir.threads import WARP

# A larger exchange goes in rounds, where its layouts allow.
_WARP_BYTES, _BLOCK_BYTES = 2 * 1024, 16 * 1024


class Scratch:
    """One operation's buffer. The schedule has the barrier before its first use; those between rounds are here.

    If it has an `mbarrier`, that counts the bytes that a cluster's blocks first write, which spares them a fence.
    """

    def __init__(self, emit: ThreadBuilder, buffer: Buffer, address: Value, mbarrier: Value | None = None) -> None:
        self.emit, self._buffer, self._address, self._used = emit, buffer, address, False
        self._mbarrier, self._expected = mbarrier, 0
        self.in_cluster, self.within_block = buffer.in_cluster, self
        if buffer.local_bytes:
            start = emit.add(address, buffer.nbytes - buffer.local_bytes)
            self.within_block = Scratch(emit, Buffer(buffer.local_bytes), start)

    def claim(self, nbytes: int) -> Value:
        """The address, safe to write."""
        assert nbytes <= self._buffer.nbytes - self._buffer.local_bytes
        if self._used:
            self.barrier()
        self._used = True
        return self._address

    def write(self, tile: SharedTile, held: Held, copies: int | None = None) -> None:
        store = shared_store(self.emit, tile, held, copies)
        self._expected += bytes_of(held.layout, tile.dtype.size)
        self.store(store)

    def store(self, store: StoreShared) -> None:
        if not self.in_cluster:
            self.emit.insert(store)
        else:
            counted_by = [self._mbarrier] if self._mbarrier else []
            self.emit.insert(StoreCluster(store.addresses, store.mask, store.values, counted_by, store.width))

    def barrier(self) -> None:
        emit = self.emit
        if mbarrier := self._mbarrier:

            def expect() -> None:
                emit.insert(MbarrierExpect(mbarrier, self._expected))

            emit.branch(emit.eq(emit.hardware_thread, 0), expect)
            emit.insert(MbarrierWait(mbarrier, emit.const(0)))
            self._mbarrier = None
        elif self.in_cluster:
            emit.insert(ClusterBarrier())
        else:
            emit.barrier(WARP if self._buffer.per_warp else None)


class Exchange(NamedTuple):
    """A change of layout through shared memory. `bits` are the index bits in a round, and `rounds` choose one."""

    bits: list[int]
    rounds: list[int]
    within_warp: bool
    within_block: bool
    nbytes: int

    @property
    def stride(self) -> int:
        return max(self.nbytes, VECTOR_BYTES)

    def bytes_for(self, tiles: int) -> int:
        return (tiles - 1) * self.stride + self.nbytes

    @staticmethod
    def between(source: Layout, target: Layout, itemsize: int, block_bits: int) -> Exchange | None:
        """None if each thread already has its elements, and only renames its registers."""
        if source.threads == target.threads:
            return None
        common = [bit for bit in target.registers if bit in source.registers]
        bits = without((*target.registers, *target.threads))
        fits_warp = itemsize << len(without(bits, target.warps, common)) <= _WARP_BYTES
        within_warp = source.warps == target.warps and fits_warp
        within_block = source.threads[block_bits:] == target.threads[block_bits:]
        if within_block:
            bits = without(bits, target.warps if within_warp else target.threads[block_bits:])
        excess = log2(itemsize) + len(bits) - log2(_WARP_BYTES if within_warp else _BLOCK_BYTES)
        rounds = common[-excess:] if excess > 0 else []
        bits = without(bits, rounds)
        return Exchange(bits, rounds, within_warp, within_block, itemsize << len(bits))


def traded_bits(source: Layout, target: Layout, dtype: DType) -> tuple[int, int] | None:
    """The bit that leaves the lanes and the one that enters them, if shuffles can so convert a tile of float8.

    That turns a product's result into a left operand, whose lanes hold four columns and not two.
    """
    leaving, entering = without(source.lanes, target.lanes), without(target.lanes, source.lanes)
    is_float8 = dtype.is_float and dtype.size == 1
    if not is_float8 or source.warps != target.warps or source.count < 8 or 0 in (*source.lanes, *target.lanes):
        return None
    return (leaving[0], entering[0]) if len(leaving) == len(entering) == 1 else None


def convert_by_shuffles(emit: ThreadBuilder, held: Held, layout: Layout) -> Value:
    """In each of two rounds, a lane sends one half of its words, and gets one half of those that it wants."""
    dtype, source = held.registers.dtype, held.layout
    leaving, entering = traded_bits(source, layout, dtype) or (0, 0)
    kept = without(source.registers, [entering])
    low, high = (emit.repack(half, uint32) for half in emit.split(emit.renamed(held, [*kept, entering]), 2))
    lane_of = {bit: 1 << i for i, bit in enumerate(source.lanes)}
    first = emit.linear(emit.thread, [lane_of[leaving if bit == entering else bit] for bit in layout.lanes])
    had_high = emit.ne(emit.and_(emit.thread, lane_of[leaving]), 0)
    wants_high = emit.ne(emit.and_(emit.thread, 1 << layout.lanes.index(entering)), 0)

    def shuffled(words: Value, lane: Value) -> Value:
        shuffles = (
            Shuffle(word, lane, WARP, WARP, False, "a conversion", "index") for word in emit.split(words, words.size)
        )
        return emit.join([emit.result(shuffle, uint32) for shuffle in shuffles])

    a = shuffled(emit.where(had_high, high, low), first)
    b = shuffled(emit.where(had_high, low, high), emit.xor(first, lane_of[leaving]))
    words = emit.join([emit.where(wants_high, b, a), emit.where(wants_high, a, b)])
    return emit.renamed(Held(emit.repack(words, dtype), Layout.of([*kept, leaving], layout.threads)), layout.registers)


def convert(
    emit: ThreadBuilder, tiles: Sequence[Value], source: Layout, layout: Layout, scratch: Scratch | None
) -> list[Value]:
    """The registers of some tiles, in another layout. They share their barriers."""
    widest = max(tile.dtype.size for tile in tiles)
    exchange = Exchange.between(source, layout, widest, log2(emit.threads))
    if exchange is None:
        return [emit.renamed(Held(tile, source), layout.registers) for tile in tiles]
    assert scratch is not None
    rounds, copies = exchange.rounds, source.copies
    source_part, part = source.lacking(rounds), layout.lacking(rounds)
    if exchange.within_block:
        scratch, copies = scratch.within_block, copies % (WARP if exchange.within_warp else emit.threads)
    shares = [
        emit.split(emit.renamed(Held(tile, source), [*source_part.registers, *rounds]), 1 << len(rounds))
        for tile in tiles
    ]
    results = []
    for values in zip(*shares, strict=True):
        base = scratch.claim(exchange.bytes_for(len(tiles)))
        places = (_places(exchange.bits, source_part, part, value.dtype.size) for value in values)
        shared = [
            SharedTile(emit.add(base, i * exchange.stride), value.dtype, own)
            for i, (value, own) in enumerate(zip(values, places, strict=True))
        ]
        for tile, value in zip(shared, values, strict=True):
            scratch.write(tile, Held(value, source_part), copies)
        scratch.barrier()
        results.append([read_shared(emit, tile, part) for tile in shared])
    joined = Layout.of([*part.registers, *rounds], layout.threads)
    return [emit.renamed(Held(emit.join(parts), joined), layout.registers) for parts in zip(*results, strict=True)]


def _places(bits: list[int], source: Layout, target: Layout, size: int) -> dict[int, int]:
    """Byte offsets that let both sides use wide accesses, and spread each side's lanes over the banks."""
    packed = [bit for bit in target.registers if bit in source.registers]
    if target.count >= 4 * source.count:  # few writes serve many reads, so only the reads' width matters
        packed += without(target.registers, packed)
    packed = packed[: log2(VECTOR_BYTES // size)]
    order = [*packed, *without(target.lanes), *without(bits, packed, target.lanes)]
    places = {bit: size << i for i, bit in enumerate(order)}
    bank_bits = order[len(packed) : log2(BANK_ROW_BYTES // size)]
    writing = without(source.lanes[: len(bank_bits)], packed)
    for bit, idle in zip(without(writing, bank_bits), without(bank_bits, writing), strict=False):
        places[bit] |= places[idle]
    return places


def bytes_of(layout: Layout, itemsize: int) -> int:
    """The size of a tile in this layout, with no copies."""
    return itemsize << len(without((*layout.registers, *layout.threads)))


def partner_bytes(layout: Layout, itemsize: int, bit: int) -> int:
    return bytes_of(_one_round(layout, itemsize), itemsize) if bit in layout.warps else 0


def _one_round(layout: Layout, itemsize: int) -> Layout:
    register_bits = max(log2(_BLOCK_BYTES // itemsize) - len(without(layout.threads)), 0)
    return Layout(layout.registers[:register_bits], layout.threads)


def partner(emit: ThreadBuilder, held: Held, bit: int, scratch: Scratch | None) -> Value:
    """For each element, the one whose index differs in `bit`."""
    registers, layout = held
    if bit in layout.registers:
        flip = 1 << layout.registers.index(bit)
        return emit.pick(registers, [i ^ flip for i in range(layout.count)])
    position = layout.threads.index(bit)
    if position < LANE_BITS:
        return emit.result(ShuffleXor(registers, mask=1 << position), *registers.type)
    assert scratch is not None
    size = registers.dtype.size
    part = _one_round(layout, size)
    places = _places(without((*part.registers, *part.threads)), part, part, size)
    results = []
    for share in emit.split(registers, layout.count // part.count):
        tile = SharedTile(scratch.claim(bytes_of(part, size)), registers.dtype, places)
        scratch.write(tile, Held(share, part))
        scratch.barrier()
        results.append(read_shared(emit, tile, part, Offset(emit.const(places[bit]), places[bit])))
    return emit.join(results)


def from_lanes(emit: ThreadBuilder, held: Held, layout: Layout) -> Value:
    """A tile's registers in a layout whose lanes hold copies, from one in which they share those elements out."""
    source = held.layout
    lane_of = {bit: 1 << i for i, bit in enumerate(source.lanes) if bit in layout.registers}
    if not lane_of:
        return emit.renamed(held, layout.registers)
    first = emit.and_(emit.thread, WARP - 1 - sum(lane_of.values()))
    parts = [
        emit.result(Shuffle(register, emit.or_(first, lane), WARP, WARP, False, "a reduction", "index"), register.dtype)
        for lane in span(lane_of.values())
        for register in emit.split(held.registers, source.count)
    ]
    joined = Held(emit.join(parts), Layout.of([*source.registers, *lane_of], layout.threads))
    return emit.renamed(joined, layout.registers)


def from_owners(emit: ThreadBuilder, held: Held, scratch: Scratch) -> Value:
    """Give the threads that hold copies of an element the value that its owner has."""
    dtype, layout = held.registers.dtype, held.layout
    places = {bit: dtype.size << i for i, bit in enumerate(without((*layout.registers, *layout.threads)))}
    tile = SharedTile(scratch.claim(bytes_of(layout, dtype.size)), dtype, places)
    scratch.write(tile, held)
    scratch.barrier()
    return read_shared(emit, tile, layout)


def flipped_bit(op: Slice) -> int | None:
    """The index bit that a slice flips, if all that it does is reverse an axis of length 2."""
    axes = [bits for bits, step in zip(axis_bits(op.source.shape), op.steps, strict=True) if step != 1]
    return axes[0][0] if op.source.shape == op.result.shape and list(map(len, axes)) == [1] else None


def slice_picks(op: Slice, source: Layout, target: Layout) -> list[int] | None:
    """If every thread already has its part of a slice, the source's register for each of the result's."""
    axes = list(zip(op.starts, op.steps, axis_bits(op.source.shape), axis_bits(op.result.shape), strict=True))

    def source_index(index: int) -> int:
        total = 0
        for start, step, source_bits, own_bits in axes:
            coordinate = sum(1 << i for i, bit in enumerate(own_bits) if index & bit)
            total += (start + step * coordinate) * source_bits[0] if source_bits else 0
        return total

    register_at = {index: register for register, index in enumerate(span(source.registers))}
    origins = {index: source_index(index) for index in span(target.registers)}
    if not register_at.keys() >= set(origins.values()):
        return None
    for ours, theirs in zip(span(target.threads), span(source.threads), strict=True):
        if any(source_index(index ^ ours) != origin ^ theirs for index, origin in origins.items()):
            return None
    return [register_at[origin] for origin in origins.values()]


def take_slice(emit: ThreadBuilder, op: Slice, held: Held, layout: Layout, scratch: Scratch | None) -> Value:
    """A renaming, or else each thread writes the elements that belong to the slice, and reads its own."""
    if bit := flipped_bit(op):
        return partner(emit, held, bit, scratch)
    if scratch is None:
        picks = slice_picks(op, held.layout, layout)
        assert picks is not None
        return emit.pick(held.registers, picks)
    dtype, axes = op.result.dtype, axis_bits(op.result.shape)
    base = scratch.claim(op.result.nbytes)
    place, chosen = base, emit.is_owner(held.layout.copies)
    for start, step, bits, own in zip(op.starts, op.steps, axis_bits(op.source.shape), axes, strict=True):
        distance = emit.mul(emit.sub(emit.coordinates(held.layout, bits), start), 1 if step > 0 else -1)
        coordinate = emit.floordiv(distance, abs(step))
        on_step = emit.eq(emit.mod(distance, abs(step)), 0)
        inside = emit.and_(emit.le(0, coordinate), emit.lt(coordinate, 1 << len(own)))
        chosen = emit.and_(chosen, emit.and_(on_step, inside))
        if own:
            place = emit.add(place, emit.mul(coordinate, own[0] * dtype.size))
    scratch.store(StoreShared(emit.broadcast(place, vector(held.layout.count)), chosen, held.registers, width=1))
    scratch.barrier()
    return read_shared(emit, SharedTile(base, dtype, {bit: bit * dtype.size for axis in axes for bit in axis}), layout)


def take(
    emit: ThreadBuilder, held: Held, shape: Shape, indices: Sequence[Value], count: int, scratch: Scratch
) -> Value:
    """Registers cannot be indexed, so the tile is written out whole, and each thread reads `count` elements of it."""
    dtype, axes = held.registers.dtype, axis_bits(shape)
    place = base = scratch.claim(math.prod(shape) * dtype.size)
    scratch.write(SharedTile(base, dtype, {bit: bit * dtype.size for axis in axes for bit in axis}), held)
    scratch.barrier()
    for index, size, bits in zip(indices, shape, axes, strict=True):
        if bits:
            place = emit.add(place, emit.mul(emit.and_(index, size - 1), bits[0] * dtype.size))
    return emit.result(LoadShared(emit.broadcast(place, vector(count)), emit.true(), width=1), dtype, vector(count))
