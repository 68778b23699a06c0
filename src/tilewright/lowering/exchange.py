"""Moves elements between threads."""

from __future__ import annotations

from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.core import Op, Value
from tilewright.ir.threads import WARP
from tilewright.lowering.emitter import WARP_SCRATCH_BYTES, Emitter, Held, vector
from tilewright.lowering.layouts import LANE_BITS, Layout, axis_bits, log2, span, without
from tilewright.lowering.shared import BANK_ROW_BYTES, SharedTile, read_shared, write_shared

_BLOCK_SCRATCH_BYTES = 16 * 1024  # a larger exchange goes in rounds, where its layouts allow


def convert(emit: Emitter, held: Held, layout: Layout) -> Value:
    """A tile's registers in another layout: a renaming, or a trip through shared memory for a warp or for the block."""
    source, size = held.layout, held.registers.dtype.size
    if source.threads == layout.threads:
        return emit.renamed(held, layout.registers)
    common = [bit for bit in layout.registers if bit in source.registers]
    bits = without((*layout.registers, *layout.threads))
    within_warp = (
        source.warps == layout.warps and size << len(without(bits, layout.warps, common)) <= WARP_SCRATCH_BYTES
    )
    bits = without(bits, layout.warps) if within_warp else bits
    excess = log2(size) + len(bits) - log2(WARP_SCRATCH_BYTES if within_warp else _BLOCK_SCRATCH_BYTES)
    rounds = common[max(len(common) - excess, 0) :] if excess > 0 else []
    bits, source_part, part = without(bits, rounds), source.lacking(rounds), layout.lacking(rounds)
    places = _places(bits, source_part, part, size)

    results = []
    for registers in emit.split(emit.renamed(held, [*source_part.registers, *rounds]), 1 << len(rounds)):
        base = (emit.warp_scratch if within_warp else emit.scratch)(size << len(bits))
        tile = SharedTile(base, registers.dtype, places)
        write_shared(emit, tile, Held(registers, source_part), source.copies % WARP if within_warp else None)
        emit.barrier(WARP if within_warp else None)
        results.append(read_shared(emit, tile, part))
    return emit.renamed(
        Held(emit.join(results), Layout.of([*part.registers, *rounds], layout.threads)), layout.registers
    )


def _places(bits: list[int], source: Layout, target: Layout, size: int) -> dict[int, int]:
    """Byte offsets that let both sides use wide accesses, and spread each side's lanes over the banks."""
    packed = [bit for bit in target.registers if bit in source.registers][: log2(VECTOR_BYTES // size)]
    order = [*packed, *without(target.lanes), *without(bits, packed, target.lanes)]
    places = {bit: size << i for i, bit in enumerate(order)}
    bank_bits = order[len(packed) : log2(BANK_ROW_BYTES // size)]
    writing = without(source.lanes[: len(bank_bits)])
    for bit, idle in zip(without(writing, bank_bits), without(bank_bits, writing), strict=False):
        places[bit] |= places[idle]
    return places


def partner(emit: Emitter, held: Held, bit: int) -> Value:
    """For each element, the one whose index differs in `bit`."""
    registers, layout = held
    if bit in layout.registers:
        flip = 1 << layout.registers.index(bit)
        return emit.pick(registers, [i ^ flip for i in range(layout.count)])
    position = layout.threads.index(bit)
    if position < LANE_BITS:
        return emit.value("shuffle_xor", [registers], registers.dtype, registers.shape, mask=1 << position)
    size, threads = registers.dtype.size, without(layout.threads)
    part = Layout(layout.registers[: max(log2(_BLOCK_SCRATCH_BYTES // size) - len(threads), 0)], layout.threads)
    places = _places([*part.registers, *threads], part, part, size)
    results = []
    for share in emit.split(registers, layout.count // part.count):
        tile = SharedTile(emit.scratch(size << len(places)), registers.dtype, places)
        write_shared(emit, tile, Held(share, part))
        emit.barrier()
        results.append(read_shared(emit, tile, part, (emit.const(places[bit]), places[bit])))
    return emit.join(results)


def from_owners(emit: Emitter, held: Held) -> Value:
    """Give the threads that hold copies of an element the value that its owner has."""
    size, bits = held.registers.dtype.size, without((*held.layout.registers, *held.layout.threads))
    tile = SharedTile(
        emit.scratch(size << len(bits)), held.registers.dtype, {bit: size << i for i, bit in enumerate(bits)}
    )
    write_shared(emit, tile, held)
    emit.barrier()
    return read_shared(emit, tile, held.layout)


def take_slice(emit: Emitter, op: Op, held: Held, layout: Layout) -> Value:
    """A constant slice: a renaming if every thread already has what it needs, or else through shared memory."""
    source_axes, axes = axis_bits(op.args[0].shape), axis_bits(op.result.shape)
    spans = list(zip(op.attrs["starts"], op.attrs["steps"], op.result.shape, source_axes, axes, strict=True))

    def origin(index: int) -> int:
        coordinates = (
            (start + step * (index // (own or [1])[0] % size), bits) for start, step, size, bits, own in spans
        )
        return sum(coordinate * bits[0] for coordinate, bits in coordinates if bits)

    register_at = {index: register for register, index in enumerate(span(held.layout.registers))}
    threads = list(zip(span(layout.threads), span(held.layout.threads), strict=True))
    picks = [register_at.get(origin(index), -1) for index in span(layout.registers)]
    if -1 not in picks and all(
        origin(index ^ ours) == origin(index) ^ theirs for index in span(layout.registers) for ours, theirs in threads
    ):
        return emit.pick(held.registers, picks)

    dtype = op.result.dtype
    base = emit.scratch(op.result.size * dtype.size)
    place, chosen = base, emit.is_owner(held.layout.copies)
    for start, step, size, bits, own in spans:
        distance = emit.mul(emit.sub(emit.coordinates(held.layout, bits), start), 1 if step > 0 else -1)
        coordinate, on_step = emit.floordiv(distance, abs(step)), emit.eq(emit.mod(distance, abs(step)), 0)
        chosen = emit.and_(chosen, emit.and_(on_step, emit.and_(emit.le(0, coordinate), emit.lt(coordinate, size))))
        place = emit.add(place, emit.mul(coordinate, (own or [0])[0] * dtype.size))
    emit.emit("store_shared", [emit.broadcast(place, vector(held.layout.count)), chosen, held.registers], width=1)
    emit.barrier()
    return read_shared(emit, SharedTile(base, dtype, {bit: bit * dtype.size for axis in axes for bit in axis}), layout)
