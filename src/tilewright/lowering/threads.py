"""Lowers a thread kernel. It describes one thread already, so what remains is addresses, clearing and reporting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.dtypes import bool_, int32, int64, uint32
from tilewright.ir.core import Op, Value
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.roots import Root
from tilewright.ir.threads import BLOCK, ThreadProgram
from tilewright.lowering import atomics
from tilewright.lowering.access import Accesses
from tilewright.lowering.arrays import SharedArrays, array_bytes
from tilewright.lowering.emitter import Emitter, vector
from tilewright.lowering.grid import Grid, Place
from tilewright.lowering.memory import root_stride
from tilewright.lowering.tour import Tour

_TRIPS_BETWEEN_POLLS = 64  # above 1, because the proofs let a loop's first trip go unasked


def lower_threads(program: Program, setting: Setting) -> ThreadProgram:
    emit, shared = Emitter(program.block_size, 1, 0), SharedArrays(program)
    thread, tour = (
        _Thread(emit, program, setting, shared),
        Tour(program.rank, setting.huge_grid, setting.huge_grid),
    )
    grid = Grid(emit, tour)
    if program.ordered:
        grid.number_in_order(emit.const(shared.nbytes), thread.barrier)
    grid.for_each_piece(thread.run_piece)
    nbytes = shared.nbytes + VECTOR_BYTES * program.ordered
    return ThreadProgram(
        replace(program, body=emit.region), program.block_size, nbytes, 1, tour.resident, notes=shared.notes
    )


class _Thread(Rewriter):
    """A method `on_x` lowers an `x`. Other operations are copied."""

    def __init__(self, emit: Emitter, program: Program, setting: Setting, shared: SharedArrays) -> None:
        super().__init__(emit)
        self.emit, self.program, self.setting, self.shared = emit, program, setting, shared
        self.accesses = Accesses(setting, list(program.body.walk()))
        self.printed = emit.value("variable", [emit.const(0)], int32)
        self._trip_counters: list[Value] = []

    def run_piece(self, place: Place) -> None:
        emit = self.emit
        self.place = place
        self.number = emit.add(emit.mul(place.number, self.program.block_size), emit.cast(emit.hardware_thread, int64))
        if self.setting.huge_grid:
            self.barrier()
        self._clear(0, self.shared.cleared_at_start)
        self.inline(self.program.body.ops)

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        method = getattr(self, "on_" + op.kind, None)
        return method(op, args) or [] if method else super().rewrite(op, args)

    def barrier(self) -> None:
        self.emit.emit("sync", size=BLOCK, present=BLOCK, ragged=False, name="a barrier")

    def on_block_index(self, op: Op, args: list[Value]) -> list[Value]:
        return [self.place.position[op.attrs["axis"]]]

    def on_thread_rank(self, op: Op, args: list[Value]) -> list[Value]:
        return [self.emit.hardware_thread]

    # Memory.

    def on_allocate(self, op: Op, args: list[Value]) -> None:
        root = op.attrs["root"]
        if root.space == "local":
            super().rewrite(op, args)
        elif op in self.shared.cleared_in_place:
            self.barrier()
            self._clear(self.shared.starts[root.array], array_bytes(root))

    def _clear(self, start: int, nbytes: int) -> None:
        emit, units, threads = self.emit, nbytes // VECTOR_BYTES, self.program.block_size

        def lap(number: Value) -> None:
            unit = emit.add(emit.mul(number, threads), emit.hardware_thread)
            inside = emit.lt(unit, units) if units % threads else emit.true()
            emit.emit(
                "store_shared", [emit.add(emit.mul(unit, VECTOR_BYTES), start), inside, emit.const(0, uint32)], width=4
            )

        if units:
            emit.count(emit.const(0), emit.const(-(-units // threads)), [], lap)
            self.barrier()

    def _stride(self, root: Root, axis: int) -> Value:
        """In what a place counts: elements, except for the bytes of shared memory."""
        if root.array is None:
            return root_stride(self.emit, self.setting, root, axis)
        return self.emit.const(
            math.prod(root.array.sizes[axis + 1 :]) * (root.dtype.size if root.space == "shared" else 1)
        )

    def _place(self, root: Root, coordinates: Sequence[Value]) -> Value:
        emit, dtype = self.emit, int32 if root.array or self.setting.memory_of(root.name).compact else int64
        place = emit.const(self.shared.starts.get(root.array, 0), dtype)
        for axis, coordinate in enumerate(coordinates):
            place = emit.add(place, emit.mul(emit.cast(coordinate, dtype), emit.cast(self._stride(root, axis), dtype)))
        return place if root.array else emit.cast(place, int64)

    def _run(self, op: Op, first: Value, count: int, width: int) -> Value:
        """The place of every `width`th element of a run."""
        if count == width:
            return first
        distances = self.emit.table([i * op.attrs["step"] for i in range(0, count, width)], first.dtype)
        return self.emit.add(first, self.emit.mul(distances, self._stride(op.attrs["root"], op.attrs["axis"])))

    def _widths(self, op: Op, count: int) -> tuple[int, int]:
        """How many elements of a run one instruction can surely move, and how many if the run turns out aligned."""
        root, axis = op.attrs["root"], op.attrs["axis"]
        if axis is None or op.attrs["step"] != 1:
            return 1, 1
        if root.array is None:
            memory = self.setting.memory_of(root.name)
            widest = math.gcd(count, memory.alignment) if memory.contiguous and memory.order[0] == axis else 1
        else:
            sizes = root.array.sizes
            row = sizes[-1] if math.prod(sizes[:-1]) > 1 else 0
            widest = math.gcd(count, VECTOR_BYTES // root.dtype.size, row) if axis == len(sizes) - 1 else 1
        return math.gcd(widest, self.accesses.factor(op.args[1 + axis])), widest

    def _move(self, op: Op, mask: Value, first: Value, count: int, values: Sequence[Value]) -> list[Value]:
        emit, root = self.emit, op.attrs["root"]

        def at_width(width: int) -> list[Value]:
            args = [self._run(op, first, count, width), mask]
            attrs: dict[str, Any] = {"width": width} if root.array else {"width": width, "root": root}
            if values:
                attrs |= {} if root.array else {"adds": False}
                emit.emit(f"store_{root.space}", [*args, emit.join(values)], **attrs)
                return []
            args += [] if root.array else [emit.const(0, root.dtype)]
            return emit.split(emit.value(f"load_{root.space}", args, root.dtype, vector(count), **attrs), count)

        if root.space == "local" or (root.array and root.scope):
            places = emit.split(self._run(op, first, count, 1), count)
            return [self._move_one(root, place, mask, values[i : i + 1]) for i, place in enumerate(places)]
        sure, widest = self._widths(op, count)
        if sure == widest or root.array:
            return at_width(sure)
        return emit.branch(emit.eq(emit.and_(first, widest - 1), 0), lambda: at_width(widest), lambda: at_width(sure))

    def _move_one(self, root: Root, place: Value, mask: Value, value: Sequence[Value]) -> Value:
        emit, zero = self.emit, self.emit.const(0, root.dtype)
        if root.scope:
            args = [place, mask, *(value or [zero]), zero]
            return atomics.update(emit, self.setting.target, root, "store" if value else "load", "relaxed", args)
        if value:
            emit.emit("store_local", [place, mask, *value], root=root)
            return zero
        return emit.value("load_local", [place, mask], root.dtype, root=root)

    def on_read(self, op: Op, args: list[Value]) -> list[Value]:
        return self._move(op, args[0], self._place(op.attrs["root"], args[1:]), len(op.results), [])

    def on_write(self, op: Op, args: list[Value]) -> None:
        root = op.attrs["root"]
        values = args[1 + root.ndim :]
        self._move(op, args[0], self._place(root, args[1 : 1 + root.ndim]), len(values), values)

    def on_atomic(self, op: Op, args: list[Value]) -> list[Value]:
        root, operation, order = op.attrs.values()
        return [
            atomics.update(
                self.emit, self.setting.target, root, operation, order, [self._place(root, args[3:]), *args[:3]]
            )
        ]

    # Faults and printing.

    def on_check(self, op: Op, args: list[Value]) -> list[Value]:
        emit, (index, limit, active) = self.emit, args
        inside = emit.in_range(index, limit)
        emit.emit("report", [emit.and_(active, emit.apply("not", inside)), self.number, index, limit], **op.attrs)
        return [inside]

    def on_require(self, op: Op, args: list[Value]) -> None:
        self.emit.emit("report", [self.emit.apply("not", args[0]), self.number, *args[1:]], **op.attrs)

    def on_loop(self, op: Op, args: list[Value]) -> None:
        self._trip_counters.append(self.emit.value("variable", [self.emit.const(0)], int32))
        super().rewrite(op, args)
        self._trip_counters.pop()

    def on_faulted(self, op: Op, args: list[Value]) -> list[Value]:
        """Now and then, ask whether any thread of the launch has failed. Those that loop together decide together."""
        emit, counter, size = self.emit, self._trip_counters[-1], op.attrs["voters"]
        trips = emit.add(emit.value("get", [counter], int32), 1)
        emit.emit("set", [counter, trips])

        def poll() -> list[Value]:
            failed = emit.value("launch_faulted", (), bool_)
            attrs = {"size": size, "present": size, "ragged": True, "name": "a vote to leave a loop"}
            return [emit.ne(emit.value("vote", [failed], uint32, **attrs), 0) if size > 1 else failed]

        return emit.branch(emit.eq(emit.mod(trips, _TRIPS_BETWEEN_POLLS), 0), poll, lambda: [emit.const(False, bool_)])

    def on_print(self, op: Op, args: list[Value]) -> None:
        emit = self.emit
        sequence = emit.value("get", [self.printed], int32)
        emit.emit("set", [self.printed, emit.add(sequence, 1)])
        for position, value in enumerate(args or [sequence]):
            emit.emit(
                "record",
                [emit.true(), self.number, sequence, emit.const(position, int64), emit.raw_bits(value)],
                **op.attrs,
            )
