"""Tiles in global memory: the place of each of a thread's elements, and whether it lies inside the view."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.backends.cuda.memory.access import Access
from tilewright.backends.cuda.memory.elements import Elements
from tilewright.backends.cuda.memory.realign import Vectors, read_unaligned, shifted
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.backends.cuda.thread_builder import Held, is_narrow, vector
from tilewright.dtypes import bool_, int32, int64, uint32
from tilewright.ir.core import Value
from tilewright.ir.layout import Layout, axis_bits, log2
from tilewright.ir.ops.memory import Atomic, Gather, Load, Store, View
from tilewright.ir.ops.scheduled import CopyRows, CopyTile, ReadShifted
from tilewright.ir.ops.values import LaunchArgument

Located = Load | Store | CopyTile | ReadShifted
Move = Callable[[list[int]], list[Value]]  # takes the index bits that one instruction covers


class GlobalTiles:
    """`own` gives the thread's value for one of the scheduled program."""

    def __init__(self, elements: Elements, own: Callable[[Value], Value]) -> None:
        self.emit, self.elements, self.own = elements.emit, elements, own

    def load(self, op: Load, access: Access, layout: Layout) -> Value:
        def move(bits: list[int]) -> list[Value]:
            ordered = layout.leading(bits)
            offsets, inside = self._locate(op, ordered.lacking(bits))
            loaded = self.elements.load(op.root, offsets, inside, 1 << len(bits), self.own(op.fill))
            return [self.emit.renamed(Held(loaded, ordered), layout.registers)]

        bits = access.vector_bits(layout)
        is_narrow_vector = (
            op.result.dtype.size < 4 <= op.result.dtype.size << len(bits) and op.result.dtype is not bool_
        )
        has_long_rows = len(set(layout.registers) & set(access.inner_bits)) > len(bits)
        if not access.whole and has_long_rows and is_narrow_vector and not op.root.writable:
            return self._load_cut_rows(op, access, layout, bits)
        return self._widest(op, access, layout, bits, move)[0]

    def _load_cut_rows(self, op: Load, access: Access, layout: Layout, bits: list[int]) -> Value:
        """Every thread loads the one cut vector of an input's row singly. A branch would cost many more registers."""
        emit, width, fill, inner = self.emit, 1 << len(bits), self.own(op.fill), access.inner
        assert inner is not None
        starts, rows = layout.lacking(bits), layout.lacking(access.inner_bits)
        room, columns = self._room(op, inner), emit.coordinates(starts, access.inner_bits)
        cut = emit.and_(room, -width)
        offsets, inside = self._locate(op, starts)
        is_cut = emit.and_(inside, emit.eq(columns, cut))
        whole = self.elements.load(op.root, offsets, emit.and_(inside, emit.ne(columns, cut)), width, fill)

        # Only the offsets and the limits vary, so that each element's address and test have a constant.
        places, begin, end = self.runs(op, rows, inner, op.shape[inner])
        places, begin, end = (
            emit.repeated(emit.broadcast(x, vector(rows.count)), width)
            for x in (emit.add(places, emit.cast(cut, int64)), emit.sub(begin, cut), emit.sub(end, cut))
        )
        at = emit.table([*range(width)] * rows.count)
        wanted = emit.and_(emit.lt(at, end), True if self._is_forward(op, inner) else emit.le(begin, at))
        tails = self.elements.load(op.root, emit.add(places, emit.cast(at, int64)), wanted, 1, fill)
        spread = emit.renamed(Held(tails, Layout.of([*bits, *rows.registers], ())), [*bits, *starts.registers])
        words = emit.repack(whole, uint32)
        merged = emit.where(emit.repeated(is_cut, words.size // starts.count), emit.repack(spread, uint32), words)
        return emit.renamed(Held(emit.repack(merged, fill.dtype), layout.leading(bits)), layout.registers)

    def store(self, op: Store, access: Access, held: Held, mask: Value) -> None:
        emit, layout = self.emit, held.layout
        write = self.elements.add if op.adds else self.elements.store

        def move(bits: list[int]) -> list[Value]:
            ordered = layout.leading(bits)
            offsets, inside = self._locate(op, ordered.lacking(bits))
            allowed = emit.and_(emit.and_(mask, emit.is_owner(layout.copies)), inside)
            write(op.root, offsets, allowed, emit.renamed(held, ordered.registers), 1 << len(bits))
            return []

        self._widest(op, access, layout, [] if mask.shape else access.vector_bits(layout), move)

    def gather(self, op: Gather, access: Access, layout: Layout) -> Value:
        emit, bits = self.emit, access.vector_bits(layout)
        ordered = layout.leading(bits)
        mask, *indices = self._at_vector_starts([op.mask, *op.indices], layout, bits)
        offsets = emit.broadcast(self._place(op.window, indices), vector(ordered.lacking(bits).count))
        allowed = emit.and_(mask, self.own(op.window.enabled))
        loaded = self.elements.load(op.root, offsets, allowed, 1 << len(bits), self.own(op.fill))
        return emit.renamed(Held(loaded, ordered), layout.registers)

    def scatter(self, op: Atomic, bits: list[int], layout: Layout) -> None:
        """Store or add whole vectors, whose index bits these are."""
        emit, ordered = self.emit, layout.leading(bits)
        mask, *coordinates = self._at_vector_starts([op.mask, *op.coordinates], layout, bits)
        places = emit.broadcast(self.elements.place(op.root, coordinates), vector(ordered.lacking(bits).count))
        values = emit.renamed(Held(self.own(op.value), layout), ordered.registers)
        write = self.elements.add if op.operation == "add" else self.elements.store
        write(op.root, places, emit.and_(mask, emit.is_owner(layout.copies)), values, 1 << len(bits))

    def _at_vector_starts(self, operands: Sequence[Value], layout: Layout, bits: list[int]) -> list[Value]:
        firsts, values = layout.lacking(bits).registers, map(self.own, operands)
        return [self.emit.renamed(Held(value, layout), firsts) if value.shape else value for value in values]

    def aligned_vectors(self, op: CopyTile | CopyRows) -> tuple[Value, Value]:
        """The offset of each of this thread's vectors, and whether, or how much of it, is read."""
        emit, plan = self.emit, op.plan
        if isinstance(op, CopyRows):
            indices = list(map(self.own, op.indices))
            valid = emit.and_(self.own(op.mask), self.own(op.window.enabled))
        else:
            indices, (_, valid) = self._indices(op, plan.starts), self._locate(op, plan.starts)
            if not op.whole:
                within = emit.coordinates(plan.starts, axis_bits(op.shape)[plan.inner])
                valid = emit.where(valid, emit.minimum(emit.sub(self._room(op, plan.inner), within), plan.width), 0)
        return emit.broadcast(self._place(op.window, indices, plan.width), vector(plan.starts.count)), valid

    def load_realigned(self, op: Load, inner: int, layout: Layout) -> Value:
        """Rows that start anywhere, for a layout in which threads hold whole vectors."""
        bits = axis_bits(op.shape)[inner][: log2(VECTOR_BYTES // op.root.dtype.size)]
        ordered = layout.leading(bits)
        vectors = self.vectors(op, ordered, 1 << len(bits), range(layout.count >> len(bits)))
        loaded = shifted(self.emit, read_unaligned(self.elements, op.root, vectors, self.own(op.fill)))
        return self.emit.renamed(Held(loaded, ordered), layout.registers)

    def vectors(self, op: Load | CopyTile | CopyRows, layout: Layout, width: int, part: Sequence[int]) -> Vectors:
        """Those of this thread's that have these numbers. They may start anywhere."""
        emit, within = self.emit, list(layout.registers[: log2(width)])

        def inside() -> Value:
            if isinstance(op, CopyRows):
                flags = emit.and_(self.own(op.mask), self.own(op.window.enabled))
            else:
                _, flags = self._locate(op, layout)
            return emit.pick(flags, [number * width + i for number in part for i in range(width)])

        if isinstance(op, CopyRows):
            indices, deciding = self._at_vector_starts(op.indices, layout, within), inside()
        else:
            ends = [width - 1] if op.forward else [0, width - 1]
            indices = self._indices(op, layout.lacking(within))
            deciding = emit.pick(inside(), [i * width + end for i in range(len(part)) for end in ends])
        columns = self._coordinates(op.window, indices)[self.elements.setting.memory_of(op.root.name).order[0]]
        places, columns = (emit.pick(value, part) for value in (self._place(op.window, indices), columns))
        return Vectors(places, columns, width, emit.all(deciding), inside)

    def _indices(self, op: Load | CopyTile, layout: Layout) -> list[Value]:
        within = (self.emit.coordinates(layout, bits) for bits in axis_bits(op.shape))
        return [self.emit.add(self.own(at), self.emit.cast(x, int64)) for at, x in zip(op.offsets, within, strict=True)]

    def _place(self, window: View, indices: Sequence[Value], alignment: int = 1) -> Value:
        return self.elements.place(window.root, self._coordinates(window, indices), alignment)

    def _coordinates(self, window: View, indices: Sequence[Value]) -> list[Value]:
        return self.emit.coordinates_in(window, list(map(self.own, window.starts)), indices)

    def _widest(self, op: Load | Store, access: Access, layout: Layout, bits: list[int], move: Move) -> list[Value]:
        """Move vectors, except in a thread that has one which the view's edge cuts through."""
        if not bits or access.whole or access.inner is None:
            return move(bits)
        emit, room = self.emit, self._room(op, access.inner)
        own, _ = emit.coordinate_parts(layout, access.inner_bits)
        shared = sum(1 << i for i, bit in enumerate(access.inner_bits) if bit in layout.threads)
        uncut = emit.or_(emit.eq(emit.and_(room, (1 << len(bits)) - 1), 0), emit.ne(emit.and_(room, shared), own))
        return emit.branch(uncut, lambda: move(bits), lambda: move([]))

    def runs(self, op: Located, layout: Layout, inner: int, length: int) -> tuple[Value, Value, Value]:
        """For a run of `length` from each element of `layout`: its offset, and where it enters and leaves the view."""
        emit, (places, inside) = self.emit, self._locate(op, layout, unchecked=inner)
        first = emit.coordinates(layout, axis_bits(op.shape)[inner])
        end = emit.where(inside, emit.minimum(emit.maximum(emit.sub(self._room(op, inner), first), 0), length), 0)
        before = emit.const(0) if self._is_forward(op, inner) else self._before(op, inner)
        return places, emit.minimum(emit.maximum(emit.sub(emit.sub(0, before), first), 0), end), end

    def _locate(self, op: Located, layout: Layout, unchecked: int | None = None) -> tuple[Value, Value]:
        """For each register of `layout`, its element's offset in the tensor, and whether that is inside the view."""
        emit, window, shape = self.emit, op.window, op.shape
        start = self._origin(window)
        spread = emit.const(0, int64)
        inside = self.own(window.enabled)
        for axis, bits in enumerate(axis_bits(shape)):
            offset, stride = self.own(op.offsets[axis]), self._stride(window, axis)
            own, registers = emit.coordinate_parts(layout, bits)
            start = emit.add(start, emit.mul(emit.add(offset, emit.cast(own, int64)), stride))
            if any(registers):
                spread = emit.add(spread, emit.mul(emit.table(registers, int64), stride))
            if axis != unchecked:
                inside = emit.and_(inside, self._is_inside(op, axis, own, registers))
        return emit.broadcast(emit.add(start, spread), vector(layout.count)), emit.without_padding(
            inside, layout, shape, op.sizes
        )

    def _is_inside(self, op: Located, axis: int, own: Value, registers: list[int]) -> Value:
        """Whether each coordinate, which is the thread's `own` part plus a register's, lies in the view."""
        emit, room = self.emit, self._room(op, axis)
        if self._is_forward(op, axis):
            if not any(registers):
                return emit.lt(own, room)
            return emit.lt(emit.table(registers), emit.sub(emit.maximum(room, 0), own))  # no register for each sum
        # One unsigned comparison tests both ends. `room` and `before` are clamped to the tile's size, so nothing wraps.
        before = self._before(op, axis)
        position = emit.add(emit.add(own, before), emit.table(registers)) if any(registers) else emit.add(own, before)
        return emit.lt(emit.cast(position, uint32), emit.cast(emit.maximum(emit.add(room, before), 0), uint32))

    def _is_forward(self, op: Located, axis: int) -> bool:
        offset = self.own(op.offsets[axis]).constant
        return op.forward or (offset is not None and offset >= 0)

    def _before(self, op: Located, axis: int) -> Value:
        """The offset if it is negative, down to minus the tile's size, as int32."""
        emit, offset = self.emit, self.own(op.offsets[axis])
        offset = emit.cast(offset, int32) if is_narrow(offset) else offset
        return emit.cast(emit.minimum(emit.maximum(offset, -op.shape[axis]), 0), int32)

    def _is_short_length(self, extent: Value) -> bool:
        """Whether this is a length of a tensor that TMA could describe, which is below 2**30."""
        op = extent.op
        if not isinstance(op, LaunchArgument) or op.which.kind != "shape":
            return False
        return self.elements.setting.memory_of(op.which.name).describable

    def _room(self, op: Located, axis: int) -> Value:
        """How many of the tile's coordinates along `axis` lie before the view's end, as int32."""
        emit, size = self.emit, (op.sizes or op.shape)[axis]
        extent, offset = self.own(op.window.extents[axis]), self.own(op.offsets[axis])
        if op.forward and is_narrow(extent) and is_narrow(offset):
            return emit.minimum(emit.sub(emit.cast(extent, int32), emit.cast(offset, int32)), size)
        if is_narrow(offset) and self._is_short_length(extent):
            room = emit.sub(emit.cast(extent, int32), emit.maximum(emit.cast(offset, int32), -size))
            return emit.minimum(emit.maximum(room, 0), size)
        # This can wrap only for an offset so far below zero that the tile is outside anyway.
        return emit.cast(emit.minimum(emit.maximum(emit.sub(extent, offset), 0), size), int32)

    def _origin(self, window: View) -> Value:
        total = self.emit.const(0, int64)
        for axis, start in enumerate(window.starts):
            total = self.emit.add(total, self.emit.mul(self.own(start), self.elements.stride(window.root, axis)))
        return total

    def _stride(self, window: View, axis: int) -> Value:
        root_axis = window.axes[axis]
        if root_axis is None:
            return self.emit.const(0, int64)
        return self.emit.mul(self.elements.stride(window.root, root_axis), window.steps[axis])
