"""Emits a thread kernel. It describes one thread already, so what remains is addresses, clearing and reporting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.backends.cuda.emit.faults import Reporter
from tilewright.backends.cuda.emit.grid import Grid, Place
from tilewright.backends.cuda.emit.waiting import start_next_if_in_graph
from tilewright.backends.cuda.memory.access import Accesses
from tilewright.backends.cuda.memory.arrays import SharedArrays, array_bytes
from tilewright.backends.cuda.memory.elements import Elements
from tilewright.backends.cuda.schedule.early_start import why_not_early
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.backends.cuda.thread_builder import Held, ThreadBuilder
from tilewright.dtypes import bool_, int64, uint32
from tilewright.ir.core import AnyOp, Op, Value
from tilewright.ir.layout import Layout
from tilewright.ir.ops.control import Loop
from tilewright.ir.ops.engines import AwaitEarlierLaunch
from tilewright.ir.ops.faults import TRIPS_BETWEEN_POLLS, Check, Faulted, Print, Require
from tilewright.ir.ops.groups import Sync, ThreadRank, Vote
from tilewright.ir.ops.memory import Allocate, Atomic, Read, Write
from tilewright.ir.ops.threads import LaunchFaulted, StoreShared
from tilewright.ir.ops.tiles import BlockIndex
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.scheduled import TileScheduler
from tilewright.ir.threads import BLOCK, ThreadProgram

_OWN = Layout((), ())  # of a value that each thread has for itself


def emit_thread_kernel(program: Program, setting: Setting) -> ThreadProgram:
    emit, arrays = ThreadBuilder(program.block_size), SharedArrays(program)
    thread = ThreadEmitter(emit, program, setting, arrays)
    grid = Grid(emit, TileScheduler(program.rank, setting.huge_grid, persistent=setting.huge_grid))
    nbytes = arrays.nbytes
    starts_early = why_not_early(program, setting.target) is None
    start_next_if_in_graph(emit, program, setting.target, prefetches=starts_early)
    if starts_early:
        emit.insert(AwaitEarlierLaunch())
    if program.ordered:
        grid.number_in_order(emit.const(nbytes), thread.barrier)
        nbytes += VECTOR_BYTES
    grid.for_each_piece(thread.run_piece)
    lowered = replace(program, body=emit.region)
    return ThreadProgram(
        lowered,
        program.block_size,
        nbytes,
        resident=setting.huge_grid,
        notes=arrays.notes,
        starts_early=starts_early,
        converts_float8=setting.target.float8_mma,
    )


class ThreadEmitter(Rewriter):
    """A method `on_x` emits an `x`. Operations that thread IR has too are copied."""

    def __init__(self, emit: ThreadBuilder, program: Program, setting: Setting, arrays: SharedArrays) -> None:
        super().__init__(emit)
        self.emit, self.program, self.setting, self.arrays = emit, program, setting, arrays
        self.accesses = Accesses(setting, program.body)
        self.elements = Elements(emit, setting, arrays.starts)
        self.reporter = Reporter(emit)
        self._trip_counters: list[Value] = []

    def run_piece(self, place: Place) -> None:
        emit, self.position = self.emit, place.position
        first_thread = emit.mul(place.number, self.program.block_size)
        self.reporter.number = emit.add(first_thread, emit.cast(emit.hardware_thread, int64))
        if self.setting.huge_grid:
            self.barrier()
        self._clear(0, self.arrays.cleared_at_start)
        self.inline(self.program.body.ops)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if method := getattr(self, f"on_{op.kind}", None):
            return method(op) or []
        return super().rewrite(op, operands)

    def _own(self, op: AnyOp) -> AnyOp:
        return op.with_operands([self.mapped[operand] for operand in op.operands])

    def barrier(self) -> None:
        self.emit.insert(Sync(size=BLOCK, present=BLOCK, ragged=False, name="a barrier"))

    def on_block_index(self, op: BlockIndex) -> list[Value]:
        return [self.position[op.axis]]

    def on_thread_rank(self, op: ThreadRank) -> list[Value]:
        return [self.emit.hardware_thread]

    # Memory.

    def on_allocate(self, op: Allocate) -> None:
        if op.root.space == "local":
            self.emit.insert(Allocate(op.root))
        elif op.root.array and op in self.arrays.cleared_in_place:
            self.barrier()
            self._clear(self.arrays.starts[op.root.array], array_bytes(op.root))

    def _clear(self, start: int, nbytes: int) -> None:
        emit, units, threads = self.emit, nbytes // VECTOR_BYTES, self.program.block_size

        def lap(number: Value) -> None:
            unit = emit.add(emit.mul(number, threads), emit.hardware_thread)
            inside = emit.lt(unit, units) if units % threads else emit.true()
            address = emit.add(emit.mul(unit, VECTOR_BYTES), start)
            emit.insert(StoreShared(address, inside, emit.const(0, uint32), width=4))

        if units:
            emit.count(emit.const(0), emit.const(-(-units // threads)), [], lap)
            self.barrier()

    def on_read(self, op: Read) -> list[Value]:
        def load(places: Value, width: int) -> list[Value]:
            return self.emit.split(self.elements.load(op.root, places, self.mapped[op.mask], width), len(op.results))

        return self._move(op, len(op.results), load)

    def on_write(self, op: Write) -> None:
        own = self._own(op)

        def store(places: Value, width: int) -> list[Value]:
            self.elements.store(op.root, places, own.mask, self.emit.join(own.values), width)
            return []

        self._move(op, len(op.values), store)

    def _move(self, op: Read | Write, count: int, move: Callable[[Value, int], list[Value]]) -> list[Value]:
        """Call `move(places, width)` for a run of elements, in the widest vectors that its alignment allows."""
        emit, first = self.emit, self.elements.place(op.root, self._own(op).coordinates)

        def at_width(width: int) -> list[Value]:
            if count == width or op.axis is None:
                return move(first, width)
            distances = emit.table([i * op.step for i in range(0, count, width)], first.dtype)
            return move(emit.add(first, emit.mul(distances, self.elements.stride(op.root, op.axis))), width)

        sure, widest = self.accesses.widths_of_run(op, count)
        if sure == widest or op.root.array:
            return at_width(sure)
        return emit.branch(emit.eq(emit.and_(first, widest - 1), 0), lambda: at_width(widest), lambda: at_width(sure))

    def on_atomic(self, op: Atomic) -> list[Value]:
        return [self.elements.update(self._own(op), self.mapped[op.mask])]

    # Faults and printing.

    def on_check(self, op: Check) -> list[Value]:
        return [self.reporter.check(self._own(op))]

    def on_require(self, op: Require) -> None:
        self.reporter.require(self._own(op))

    def on_print(self, op: Print) -> None:
        self.reporter.print(op.message, [Held(self.mapped[value], _OWN) for value in op.values], _OWN)

    def on_loop(self, op: Loop) -> None:
        self._trip_counters.append(self.emit.variable(self.emit.const(0)))
        super().rewrite(op, [self.mapped[value] for value in op.initial])
        self._trip_counters.pop()

    def on_faulted(self, op: Faulted) -> list[Value]:
        """Now and then, ask whether any thread of the launch has failed. Those that loop together decide together."""
        emit, counter = self.emit, self._trip_counters[-1]
        trips = emit.add(emit.get(counter), 1)
        emit.set(counter, trips)

        def poll() -> list[Value]:
            failed = emit.result(LaunchFaulted(), bool_)
            if op.voters <= 1:
                return [failed]
            vote = Vote(failed, size=op.voters, present=op.voters, ragged=True, name="a vote to leave a loop")
            return [emit.ne(emit.result(vote, uint32), 0)]

        return emit.branch(emit.eq(emit.mod(trips, TRIPS_BETWEEN_POLLS), 0), poll, lambda: [emit.const(False, bool_)])
