"""Copies of tiles into a ring's stage by threads: with `cp.async`, or through their registers."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import NamedTuple

from tilewright.backends.cuda.memory.access import Access
from tilewright.backends.cuda.memory.realign import Unshifted, read_unaligned, shifted
from tilewright.backends.cuda.memory.shared import SharedTile, addresses, compacted
from tilewright.backends.cuda.memory.staged_tiles import StagedTile
from tilewright.backends.cuda.memory.tiles import GlobalTiles
from tilewright.ir.core import Value
from tilewright.ir.layout import axis_bits, is_padding, span
from tilewright.ir.ops.copies import CpAsync
from tilewright.ir.ops.scheduled import CopyRows, CopyTile
from tilewright.ir.ops.threads import StoreShared

_PART_REGISTERS = 32  # of loads that start together


class _Part(NamedTuple):
    """Loads that have started, and where they go."""

    read: Value | Unshifted
    registers: int
    addresses: Value
    takes_part: Value


class Copier:
    """Loads into registers are written to their stage as late as may be, with up to `registers` in flight."""

    def __init__(self, tiles: GlobalTiles, registers: int) -> None:
        self.emit, self.tiles, self.registers = tiles.emit, tiles, registers
        self._unwritten: dict[Value, deque[_Part]] = defaultdict(deque)  # by stage

    def start(self, op: CopyTile | CopyRows, tile: SharedTile, takes_part: Value) -> None:
        """Start this thread's copies to `tile`."""
        emit, plan = self.emit, op.plan
        targets = addresses(emit, tile, plan.starts.threads, plan.starts.registers, None)
        if plan.trimming:
            copied, box_rows = plan.trimming
            takes_part = emit.and_(takes_part, emit.lies_within(plan.starts, plan.shape, copied))
            takes_part = emit.without_padding(takes_part, plan.starts, plan.shape, copied)
            bits = axis_bits(plan.shape)[plan.inner]
            spared = [
                tile.places[bit] - compacted(tile.places[bit], plan.shape, plan.inner, tile.dtype, box_rows)
                for bit in bits
            ]
            targets = emit.sub(targets, emit.weighted(emit.coordinates(plan.starts, bits), spared))
        if op.plan.by_registers:
            self._by_registers(op, targets, takes_part)
        else:
            self._asynchronously(op, targets, takes_part)

    def start_shifted(self, op: CopyTile, access: Access, base: Value) -> None:
        ends = StagedTile(self.tiles, op, access).start_copy(base, self.tiles.own(op.fill))
        self._unwritten[op.stage].append(_Part(ends.values, ends.values.size, ends.addresses, ends.mask))

    def finish(self, stage: Value) -> None:
        for part in self._unwritten.pop(stage, ()):
            self._write(part)

    def _asynchronously(self, op: CopyTile | CopyRows, targets: Value, takes_part: Value) -> None:
        emit, width = self.emit, op.plan.width
        offsets, valid = self.tiles.aligned_vectors(op)
        if op.plan.stores_fill:
            fill = self.tiles.own(op.fill)
            emit.insert(StoreShared(targets, emit.and_(takes_part, emit.not_(valid)), fill, width))
            takes_part, valid = emit.and_(takes_part, valid), emit.true()
        emit.insert(CpAsync(targets, offsets, valid, takes_part, op.root, width))

    def _by_registers(self, op: CopyTile | CopyRows, targets: Value, takes_part: Value) -> None:
        emit, elements, width = self.emit, self.tiles.elements, op.plan.width
        each = max(2 * width * op.root.dtype.size // 4, 1)
        plan, count = op.plan, _PART_REGISTERS // each
        copied = plan.trimming.copied if plan.trimming else plan.shape
        real = [i for i, index in enumerate(span(plan.starts.registers)) if not is_padding(index, plan.shape, copied)]
        fill, queue = self.tiles.own(op.fill), self._unwritten[op.stage]
        for numbers in (real[first : first + count] for first in range(0, len(real), count)):
            while queue and len(numbers) * each + sum(part.registers for part in queue) > self.registers:
                self._write(queue.popleft())
            vectors = self.tiles.vectors(op, plan.index_layout, width, numbers)
            read: Value | Unshifted
            if width == 1:
                read = elements.load(op.root, vectors.places, vectors.inside(), 1, fill)
            else:
                read = read_unaligned(elements, op.root, vectors, fill)
            queue.append(_Part(read, len(numbers) * each, emit.pick(targets, numbers), emit.pick(takes_part, numbers)))

    def _write(self, part: _Part) -> None:
        values = shifted(self.emit, part.read) if isinstance(part.read, Unshifted) else part.read
        self.emit.insert(StoreShared(part.addresses, part.takes_part, values, values.size // part.addresses.size))
