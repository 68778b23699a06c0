"""Emits the moves of misaligned rows through the buffer that `staging` plans."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.backends.cuda.memory.access import SHORTEST_RUN, Access, by_short_rows
from tilewright.backends.cuda.memory.realign import Unshifted, misalignment, shifted
from tilewright.backends.cuda.memory.staging import plan_staging
from tilewright.backends.cuda.memory.tiles import GlobalTiles, Located
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.backends.cuda.thread_builder import Held, ThreadBuilder, vector
from tilewright.dtypes import DType, int64, uint32
from tilewright.ir.core import Value
from tilewright.ir.layout import Layout, dealt, log2
from tilewright.ir.ops.copies import CpAsync
from tilewright.ir.ops.threads import LoadShared, StoreShared


class _Rows(NamedTuple):
    """For each register's row: where its first vector lies, and the positions from there that are inside the view."""

    place: Value
    address: Value  # from the buffer's start
    shift: Value
    begin: Value
    end: Value


class _Moves(NamedTuple):
    """Accesses of `width` elements. Those that are `used` touch the buffer, and those `inside` the tensor too."""

    places: Value
    addresses: Value
    used: Value
    inside: Value
    width: int
    shift: Value


class StagedTile:
    """One load, store or copy. `base` is its buffer's address."""

    def __init__(self, tiles: GlobalTiles, op: Located, access: Access, layout: Layout | None = None) -> None:
        """A copy to a ring has no `layout`, since a later operation reads it."""
        self.emit, self.tiles, self.op, self.access = tiles.emit, tiles, op, access
        self.block_bits, self.size = log2(tiles.emit.threads), op.root.dtype.size
        self.layout = layout or Layout((), ())
        staging = plan_staging(op, access, self.layout.threads[self.block_bits :])
        assert staging is not None
        self.staging = staging
        self._loaded: list[tuple[_Moves, Value]] = []

    def start_load(self, fill: Value) -> None:
        ends, spare = self._ends()
        for moves in (self._vectors(), ends):
            self._loaded.append(
                (moves, self.tiles.elements.load(self.op.root, moves.places, moves.inside, moves.width, fill))
            )
        self._loaded.append((spare, fill))

    def finish_load(self, base: Value, dtype: DType) -> Value:
        for moves, values in self._loaded:
            self.emit.insert(StoreShared(self.emit.add(base, moves.addresses), moves.used, values, moves.width))
        self.emit.barrier()
        return self.read(base, dtype)

    def start_copy(self, base: Value, fill: Value) -> StoreShared:
        """Copy the vectors by `cp.async`. Give the store that is left to do, of the rows' ends."""
        emit, root, vectors, (ends, spare) = self.emit, self.op.root, self._vectors(), self._ends()
        targets, is_outside = emit.add(base, vectors.addresses), emit.xor(vectors.used, vectors.inside)
        emit.insert(CpAsync(targets, vectors.places, emit.true(), vectors.inside, root, vectors.width))
        emit.insert(StoreShared(targets, is_outside, fill, vectors.width))
        emit.insert(StoreShared(emit.add(base, spare.addresses), spare.used, fill, width=1))
        loaded = self.tiles.elements.load(root, ends.places, ends.inside, 1, fill)
        return StoreShared(emit.add(base, ends.addresses), ends.used, loaded, width=1)

    def read(self, base: Value, dtype: DType) -> Value:
        emit, bits = self.emit, self._run()
        if self.size << len(bits) < 4:
            bits = self.access.vector_bits(self.layout)
        layout, starts = self.layout.leading(bits), self.layout.lacking(bits)
        addresses, real = self._own(base, starts)
        values = self._read_shifted(
            addresses, emit.mul(self._rows(starts).shift, self.size), real, 1 << len(bits), dtype
        )
        return emit.renamed(Held(values, layout), self.layout.registers)

    def store(self, base: Value, registers: Value, mask: Value) -> None:
        """Single elements are shifted as they are written to the buffer, and vectors as they are read."""
        emit, bits = self.emit, self._run()
        starts, shifts_on_entry = self.layout.lacking(bits), 1 << len(bits) <= self.access.width
        addresses, real = self._own(base, starts)
        if shifts_on_entry:
            addresses = emit.add(addresses, emit.mul(self._rows(starts).shift, self.size))
        values = emit.renamed(Held(registers, self.layout), self.layout.leading(bits).registers)
        emit.insert(StoreShared(addresses, real, values, 1 << len(bits)))
        emit.barrier()
        for moves in (self._vectors(), self._ends()[0]):
            back = emit.const(0) if shifts_on_entry else emit.mul(moves.shift, -self.size)
            values = self._read_shifted(
                emit.add(base, moves.addresses), back, moves.inside, moves.width, registers.dtype
            )
            self.tiles.elements.store(self.op.root, moves.places, emit.and_(moves.inside, mask), values, moves.width)

    def _run(self) -> list[int]:
        """The index bits of each vector that a thread holds."""
        return self.layout.run(self.staging.columns[: log2(self.staging.width)])

    def _own(self, base: Value, starts: Layout) -> tuple[Value, Value]:
        """Where a thread's vectors would lie in the buffer with no shift, and whether they have a place there."""
        emit, staging = self.emit, self.staging
        row = emit.mul(emit.coordinates(starts, staging.numbers), staging.pitch * self.size)
        own, registers = emit.coordinate_parts(starts, staging.columns)
        first = emit.add(emit.add(base, row), emit.mul(own, self.size))
        addresses = emit.add(first, emit.table([column * self.size for column in registers]))
        return addresses, self._live(self._are_real(starts), starts, by_columns=True)

    def _read_shifted(self, addresses: Value, offsets: Value, mask: Value, width: int, dtype: DType) -> Value:
        """The vectors that lie so many bytes from these aligned ones."""
        emit, nbytes, count = self.emit, width * self.size, addresses.size
        if width <= self.access.width or offsets.constant == 0:
            return emit.result(LoadShared(emit.add(addresses, offsets), mask, width), dtype, vector(count * width))
        firsts = emit.add(addresses, emit.and_(offsets, -nbytes))
        pairs = emit.add(emit.repeated(firsts, 2), emit.table([0, nbytes] * count))
        masks = emit.repeated(mask, 2) if mask.shape else mask
        loaded = emit.result(LoadShared(pairs, masks, width), dtype, (2 * count * width,))
        shifts = emit.broadcast(emit.and_(offsets, nbytes - 1), addresses.shape)
        return shifted(emit, Unshifted(emit.repack(loaded, uint32), shifts, dtype))

    def _vectors(self) -> _Moves:
        emit, staging = self.emit, self.staging
        within = staging.columns[: log2(staging.width)]
        local = dealt(
            by_short_rows(staging.columns, staging.numbers, staging.width, SHORTEST_RUN // VECTOR_BYTES)[len(within) :],
            1,
            self.block_bits,
        )
        layout = Layout(local.registers, local.threads + staging.ranks)
        rows, first = self._rows(layout), emit.coordinates(layout, staging.columns)
        head, tail = (emit.and_(position, -staging.width) for position in (rows.begin, rows.end))
        takes_part = emit.and_(emit.is_owner(local.copies), self._are_real(layout))
        used = emit.and_(takes_part, emit.and_(emit.ne(first, head), emit.ne(first, tail)))
        inside = emit.and_(takes_part, emit.and_(emit.lt(head, first), emit.lt(first, tail)))
        return self._moves(layout, rows, first, used, inside, staging.width)

    def _ends(self) -> tuple[_Moves, _Moves]:
        """The vectors in which a row begins and ends, and then the buffer's spare one, if it is neither."""
        emit, staging = self.emit, self.staging
        *within, which = staging.columns[: log2(staging.width) + 1]
        local = dealt([*within, which, *staging.numbers], 1, self.block_bits)
        layout = Layout(local.registers, local.threads + staging.ranks)
        rows, is_tail = self._rows(layout), emit.ne(emit.coordinates(layout, [which]), 0)
        head, tail = (emit.and_(position, -staging.width) for position in (rows.begin, rows.end))
        position = emit.add(emit.where(is_tail, tail, head), emit.coordinates(layout, within))
        takes_part = emit.and_(emit.is_owner(local.copies), self._are_real(layout, of_rows=True))
        used = emit.and_(takes_part, emit.or_(is_tail, emit.ne(head, tail)))
        inside = emit.and_(used, emit.and_(emit.le(rows.begin, position), emit.lt(position, rows.end)))
        last = -(-staging.length // staging.width) * staging.width
        is_spare = emit.and_(emit.and_(takes_part, is_tail), emit.ne(tail, last))
        spare = emit.add(emit.coordinates(layout, within), last)
        return self._moves(layout, rows, position, used, inside, 1), self._moves(
            layout, rows, spare, is_spare, inside, 1
        )

    def _moves(self, layout: Layout, rows: _Rows, position: Value, used: Value, inside: Value, width: int) -> _Moves:
        emit, shape = self.emit, vector(layout.count)
        places = emit.broadcast(emit.add(rows.place, emit.cast(position, int64)), shape)
        addresses = emit.broadcast(emit.add(rows.address, emit.mul(position, self.size)), shape)
        is_whole_row = width > 1 and self.staging.columns == self.access.inner_bits
        used, inside = (self._live(flags, layout, by_columns=is_whole_row) for flags in (used, inside))
        return _Moves(places, addresses, used, inside, width, rows.shift)

    def _are_real(self, layout: Layout, *, of_rows: bool = False) -> Value:
        """Whether each element, or just its row, has a place in the buffer."""
        emit, staging = self.emit, self.staging
        real = emit.true()
        if staging.rows < 1 << len(staging.numbers):
            real = emit.lt(emit.coordinates(layout, staging.numbers), staging.rows)
        if of_rows:
            return real
        if staging.length < 1 << len(staging.columns):
            real = emit.and_(real, emit.lt(emit.coordinates(layout, staging.columns), staging.length))
        return real

    def _live(self, flags: Value, layout: Layout, *, by_columns: bool) -> Value:
        """Without the registers that hold only padding."""
        bits = tuple(bit if by_columns or bit not in self.staging.columns else 0 for bit in layout.registers)
        return self.emit.without_padding(flags, Layout(bits, ()), self.op.shape, self.op.sizes)

    def _rows(self, layout: Layout) -> _Rows:
        emit, staging = self.emit, self.staging
        assert self.access.inner is not None
        rows = layout.lacking(staging.columns)
        places, begin, end = self.tiles.runs(self.op, rows, self.access.inner, staging.length)
        # A row outside the view may lie anywhere, since an axis of length 1 may have any stride.
        shift = emit.and_(misalignment(emit, self.op.root, places, staging.width), -self.access.width)
        address = emit.mul(emit.coordinates(rows, staging.numbers), staging.pitch * self.size)
        found = emit.sub(places, emit.cast(shift, int64)), address, shift, emit.add(begin, shift), emit.add(end, shift)
        return _Rows(*(_spread(emit, value, rows, layout) for value in found))


def _spread(emit: ThreadBuilder, value: Value, rows: Layout, layout: Layout) -> Value:
    return emit.renamed(Held(value, rows), layout.registers) if value.shape else value
