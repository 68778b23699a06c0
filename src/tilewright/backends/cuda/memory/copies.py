"""Copies of tiles into a ring's stage by threads: with `cp.async`, or through their registers."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tilewright.backends.cuda.memory.realign import Unshifted, read_unaligned, shifted
from tilewright.backends.cuda.memory.tiles import GlobalTiles, Vectors
from tilewright.dtypes import uint32
from tilewright.ir.core import Value
from tilewright.ir.ops.copies import CpAsync
from tilewright.ir.ops.scheduled import CopyRows, CopyTile
from tilewright.ir.ops.threads import StoreShared

_PART_REGISTERS = 32  # of loads that start together


class _Part(NamedTuple):
    """Loads that have started."""

    registers: int
    write: Callable[[], None]


class Copier:
    """Loads into registers are written to their stage as late as may be, with up to `registers` in flight."""

    def __init__(self, tiles: GlobalTiles, registers: int) -> None:
        self.emit, self.tiles, self.registers = tiles.emit, tiles, registers
        self._unwritten: dict[Value, deque[_Part]] = defaultdict(deque)  # by stage

    def start(self, op: CopyTile | CopyRows, addresses: Value, takes_part: Value) -> None:
        """Start this thread's copies, to these addresses in shared memory."""
        if op.plan.by_registers:
            self._by_registers(op, addresses, takes_part)
        else:
            self._asynchronously(op, addresses, takes_part)

    def finish(self, stage: Value) -> None:
        for part in self._unwritten.pop(stage, ()):
            part.write()

    def _asynchronously(self, op: CopyTile | CopyRows, addresses: Value, takes_part: Value) -> None:
        emit, width = self.emit, op.plan.width
        offsets, valid = self.tiles.aligned_vectors(op)
        if op.plan.stores_fill:
            fill = self.tiles.own(op.fill)
            emit.insert(StoreShared(addresses, emit.and_(takes_part, emit.not_(valid)), fill, width))
            takes_part, valid = emit.and_(takes_part, valid), emit.true()
        emit.insert(CpAsync(addresses, offsets, valid, takes_part, op.root, width))

    def _by_registers(self, op: CopyTile | CopyRows, addresses: Value, takes_part: Value) -> None:
        emit, elements, width = self.emit, self.tiles.elements, op.plan.width
        each = max(2 * width * op.root.dtype.size // 4, 1)
        parts = max(addresses.size * each // _PART_REGISTERS, 1)
        registers, queue = addresses.size * each // parts, self._unwritten[op.stage]
        fill = self.tiles.own(op.fill)
        for targets, part in zip(emit.split(addresses, parts), self.tiles.vectors(op).split(emit, parts), strict=True):
            while queue and registers + sum(other.registers for other in queue) > self.registers:
                queue.popleft().write()
            read: Value | Unshifted
            if width == 1:
                read = elements.load(op.root, part.places, part.wanted, 1, fill)
            else:
                read = read_unaligned(elements, op.root, part.places, part.wanted, width, fill)
            queue.append(_Part(registers, partial(self._write, read, part, fill, targets, takes_part)))

    def _write(self, read: Value | Unshifted, part: Vectors, fill: Value, targets: Value, takes_part: Value) -> None:
        emit = self.emit
        if isinstance(read, Unshifted):
            whole = shifted(emit, read)
            (words,) = emit.branch(
                emit.any(part.cut),
                lambda: [emit.repack(emit.where(part.inside, whole, fill), uint32)],
                lambda: [emit.repack(whole, uint32)],
            )
            read = emit.repack(words, fill.dtype)
        emit.insert(StoreShared(targets, takes_part, read, read.size // targets.size))
