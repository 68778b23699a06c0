"""Lowers the operations on tiles, for the threads that compute."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright.dtypes import bool_, float32, int32, int64
from tilewright.ir.core import Op, Region, Value, types_of, users
from tilewright.ir.operations import POINTWISE
from tilewright.ir.program import ACCESSES, Window, root_of
from tilewright.lowering import exchange, reductions
from tilewright.lowering.emitter import Emitter, Held, vector
from tilewright.lowering.flight import Baton, Flight
from tilewright.lowering.grid import Place
from tilewright.lowering.layouts import Layout, axis_bits, inverted, log2, projection, row_major
from tilewright.lowering.plan import REARRANGING, Plan, bits_in_load
from tilewright.lowering.products import Product, Staged
from tilewright.lowering.rings import Buffers
from tilewright.lowering.roles import Role
from tilewright.lowering.shared import read_shared
from tilewright.lowering.stores import Boxes, store_boxes
from tilewright.lowering.streams import source_load


class _Touch(NamedTuple):
    """An access to an output. Two with one `pattern` touch each element from the same thread, or commute."""

    root: str
    writes: bool
    pattern: Any = None


class Worker(Role):
    def __init__(
        self, emit: Emitter, plan: Plan, buffers: Buffers, layouts: dict[Value, Layout], stores: dict[Op, Boxes]
    ) -> None:
        super().__init__(emit, plan, buffers)
        self.layouts, self.buffers, self.stores = layouts, buffers, stores
        self._hoisted = self._hoist() if plan.streams.rings else set()
        self.flight, self.baton = Flight(emit, self.values), Baton(emit) if plan.turn_taking else None
        bodies = [loop.regions[0].ops for loop in plan.turn_taking]
        self._turns = [(next(filter(self.wants, ops)), [op for op in ops if op.kind == "dot"][-1]) for ops in bodies]
        if self.baton:
            emit.before_barrier = self.baton.give  # the other warpgroup could not get to the barrier without it
        self.faulted = emit.value("variable", [emit.const(False, bool_)], bool_)
        self.printed = emit.value("variable", [emit.const(0)], int32)
        # A ring of one stage must be released before its next load can start, so nothing may stay in flight.
        self.overlapped = plan.overlapped if buffers.depths.streamed > 1 else {}
        self._read = set(users(plan.program.body))
        self._unordered: list[tuple[int, _Touch]] = []  # each with the count of barriers when it happened

    def _hoist(self) -> set[Op]:
        """Compute once, ahead of all pieces, the floats that only parameters decide.

        Left alone, NVRTC repeats their float64 arithmetic in each trip, where the tensor cores wait for it.
        """
        hoisted: set[Op] = set()
        for op in self.plan.ops:
            is_scalar = op.kind in (*POINTWISE, "const", "argument") and not op.result.shape
            if is_scalar and op.result.dtype.is_float and all(arg.op in hoisted for arg in op.args):
                Role.lower_one(self, op)
                hoisted.add(op)
                if op.kind == "cast" and op.result.dtype is float32:
                    self.values[op.result] = self.emit.known_uniform(self.values[op.result])
        return hoisted

    def wants(self, item: Op | Value) -> bool:
        return item not in self._hoisted

    def layout_of(self, value: Value) -> Layout:
        return self.layouts.get(value) or row_major(value.size, self.plan.thread_bits)

    def held(self, value: Value) -> Held:
        return Held(self.get(value, self.layout_of(value)), self.layout_of(value))

    def get(self, value: Value, layout: Layout) -> Value:
        if value.op.kind == "dot":
            self.flight.land(lambda dot: dot is value.op)
        if not value.shape or (value in self.values and self.layouts[value] == layout):
            return self.values[value]
        known = self.emit.recall((value, layout))
        if known is not None:
            return known
        if value in self.plan.recomputed or value.op.kind == "broadcast":
            return self.emit.remember((value, layout), self.compute(value.op, layout))
        return self.emit.remember((value, layout), exchange.convert(self.emit, self.held(value), layout))

    def lower_one(self, op: Op) -> None:
        self._before(op)
        lazy = op.results and (op.result in self.plan.recomputed or self.plan.streams.is_streamed(op.result))
        if not lazy or op.kind == "load":
            super().lower_one(op)
        for batch, cursor in self.cursors.items():
            if batch.last_use is op:
                loop = self._overlapping_loop(op)
                if loop is None or batch.loads[0] not in loop.regions[0].ops:
                    self.flight.release_after(batch.dots, cursor)
                else:
                    is_later = self.emit.ne(self.values[loop.regions[0].params[0]], self.values[loop.args[0]])
                    cursor.release(cursor.previous_stage(), is_later)
                cursor.advance()
        if self.baton and any(op is last for _, last in self._turns):
            self.baton.give()

    def _before(self, op: Op) -> None:
        """Take the baton, and wait for the products that cannot stay in flight across `op`."""
        if self.baton and any(op is first for first, _ in self._turns):
            self.baton.take()
        if op.kind == "exit":
            self.flight.land_own()
        elif op.regions:
            inner = list(op.walk())
            used = {arg.op for each in inner for arg in each.args}
            starts = op.escapes() or any(each.kind == "dot" or each in self.plan.streams.batch_of for each in inner)
            self.flight.land(lambda dot: bool(starts) or dot in used)
        if op in self.plan.refills:
            self.flight.land()

    def run(self, place: Place) -> None:
        super().run(place)
        self.flight.land()

    def compute(self, op: Op, layout: Layout) -> Value:
        emit = self.emit
        if op.kind == "arange":
            return emit.cast(emit.coordinates(layout, axis_bits(op.result.shape)[0]), op.result.dtype)
        if op.kind not in REARRANGING:
            return super().compute(op, layout)
        bits = projection(op) if op.kind == "broadcast" else inverted(projection(op))
        source = layout.through(bits)
        return emit.renamed(Held(self.get(op.args[0], source), source), [bits.get(bit, 0) for bit in layout.registers])

    def on_slice(self, op: Op) -> Value:
        return exchange.take_slice(self.emit, op, self.held(op.args[0]), self.layout_of(op.result))

    def on_load(self, op: Op) -> Value | None:
        batch = self.plan.streams.batch_of.get(op)
        if batch is not None:
            cursor = self.cursors[batch]
            if op is batch.loads[0]:
                self.flight.make_room(cursor)
                cursor.await_full()
            is_read = op in self.plan.streams.converted
            return read_shared(self.emit, cursor.tile(op), self.layout_of(op.result)) if is_read else None
        access, wanted = self.plan.accesses.of(op), self.layout_of(op.result)
        layout = wanted if wanted.copies else access.nearest_layout(wanted)
        self._order(op, layout)
        return exchange.convert(self.emit, Held(self.memory.load(op, access, layout), layout), wanted)

    def on_store(self, op: Op) -> None:
        if op in self.stores:
            starts, buffers = [self.values[start] for start in Window.of(op.args[0]).starts], self.buffers
            store_boxes(
                self.emit, self.plan, self.stores[op], self.held(op.args[1]), starts, buffers.store_area, buffers.maps
            )
            return
        access, (_, value, mask, *_) = self.plan.accesses.of(op), op.args
        held = next((self.layouts[tile] for tile in (value, mask) if tile in self.layouts), None)
        layout = access.nearest_layout(held) if held else access.natural_layout(self.plan.thread_bits)
        layout = layout.leading(access.vector_bits(layout))
        registers, allowed = self.get(value, layout), self.get(mask, layout)
        self._order(op, layout)
        self.memory.store(op, access, Held(registers, layout), allowed)

    def on_gather(self, op: Op) -> Value:
        self._order(op, None)
        return super().on_gather(op)

    def on_atomic(self, op: Op) -> Value:
        """Of the threads that hold copies of an element, one acts. Barriers extend its order to the whole block."""
        emit, layout, order = self.emit, self.layout_of(op.result), op.attrs["order"]
        mask, value, expected, *coordinates = (self.get(arg, layout) for arg in op.args)
        if order in ("release", "acq_rel", "seq_cst"):
            emit.barrier()
        self._order(op, None)
        old = self.memory.update(
            op, [emit.and_(mask, emit.is_owner(layout.copies)), value, expected], coordinates, layout.count
        )
        if layout.copies and op.result in self._read:
            return exchange.from_owners(emit, Held(old, layout))
        if order in ("acquire", "acq_rel", "seq_cst"):
            emit.barrier()
        return old

    def on_asm(self, op: Op) -> None:
        layout = self.layout_of(op.result) if op.results else self.uniform
        types = [(result.dtype, vector(layout.count)) for result in op.results]
        lowered = self.emit.emit("asm", [self.get(arg, layout) for arg in op.args], types, **op.attrs)
        self.values.update(zip(op.results, lowered.results, strict=True))

    def _touch(self, op: Op) -> _Touch:
        operation, pattern = op.attrs.get("operation"), None
        if op.attrs.get("adds") or (operation == "add" and op.result not in self._read):
            pattern = "adds"
        elif operation and not op.result.shape:
            pattern = "the first thread"
        return _Touch(root_of(op).name, op.kind == "store" or operation not in (None, "load"), pattern)

    def _order(self, op: Op, layout: Layout | None) -> None:
        """Put a barrier before an access to an output that another thread's earlier access may conflict with."""
        if not root_of(op).writable:
            return
        touch = self._touch(op)
        if layout and not layout.copies and not touch.pattern:
            offsets = op.args[2 if op.kind == "load" else 3 :]
            shape = (op.args[1] if op.kind == "store" else op.result).shape
            touch = touch._replace(pattern=(op.args[0], *offsets, shape, layout.threads))
        if any(
            since == self.emit.barriers
            and earlier.root == touch.root
            and (earlier.writes or touch.writes)
            and (touch.pattern is None or earlier.pattern != touch.pattern)
            for since, earlier in self._unordered
        ):
            self.emit.barrier()
        self._unordered.append((self.emit.barriers, touch))

    def lower_region(self, op: Op, region: Region) -> Region:
        # A barrier in a region may be skipped, and a loop's accesses also precede those of its next trip.
        inside = [self._touch(inner) for inner in op.walk() if inner.kind in ACCESSES]
        before = [touch for since, touch in self._unordered if since == self.emit.barriers]
        self._unordered = [(self.emit.barriers, touch) for touch in before + inside * op.is_loop]
        lowered = super().lower_region(op, region)
        self._unordered = [(self.emit.barriers, touch) for touch in dict.fromkeys(before + inside)]
        return lowered

    def on_reduce(self, op: Op) -> None:
        layout = next((self.layouts[tile] for tile in op.args if tile in self.layouts), self.layout_of(op.args[0]))
        axes = axis_bits(op.args[0].shape)
        chosen = op.attrs["axes"] if op.kind == "reduce" else [op.attrs["axis"]]
        bits = sorted(bit for axis in chosen for bit in axes[axis])
        method = reductions.reduce_any_order if op.attrs.get("commutative") else reductions.reduce_in_order
        method = reductions.scan if op.kind == "scan" else method
        tiles = [self.get(tile, layout) for tile in op.args]
        results = method(self.emit, lambda a, b: self._combine(op.regions[0], a, b), tiles, layout, bits)
        for result, (registers, found) in zip(op.results, results, strict=True):
            held = Held(registers, found.through(projection(op)))
            self.values[result] = exchange.convert(self.emit, held, self.layout_of(result))

    on_scan = on_reduce

    def _combine(self, region: Region, a: list[Value], b: list[Value]) -> list[Value]:
        self.values.update(zip(region.params, [*a, *b], strict=True))
        self.lower(region.ops[:-1])
        return [self.emit.broadcast(self.values[result], a[0].shape) for result in region.ops[-1].args]

    def on_dot(self, op: Op) -> Value | None:
        layout, operands = self.layouts[op.result], [self._operand(operand) for operand in op.args[:2]]
        product = Product(self.emit, self.plan, op, layout)
        if product.is_promoted:
            self.flight.land()
        self.values[op.result] = product.multiply(operands, self.get(op.args[2], layout))
        if (loop := self._overlapping_loop(op)) is not None:
            self.emit.emit("wgmma_wait", pending=len(self.overlapped[loop]))  # for this product's previous trip
        elif product.engine == "wgmma" and not product.is_promoted:
            self.flight.start(op)
            if product.used_scratch:  # which the next exchange would overwrite
                self.flight.land()
        return None

    def _operand(self, value: Value) -> Held | Staged:
        load = source_load(value)
        if load is None or not self.plan.streams.is_streamed(value):
            return self.held(value)
        tile = self.cursors[self.plan.streams.batch_of[load]].tile(load).through(bits_in_load(value))
        return Staged(tile, value.shape, self.plan.contiguous_axis(value))

    def _overlapping_loop(self, dot: Op) -> Op | None:
        return next((loop for loop, dots in self.overlapped.items() if dot in dots), None)

    def on_for(self, op: Op) -> None:
        super().on_for(op)
        if op not in self.overlapped:
            return
        emit = self.emit
        totals = [op.results[op.carried.index(dot.args[2])] for dot in self.overlapped[op]]
        flying = [self.values[total] for total in totals]
        self.values.update(
            zip(totals, emit.emit("wgmma_wait", flying, types_of(flying), pending=0).results, strict=True)
        )
        start, stop = (self.values[bound] for bound in op.args[:2])
        for batch, cursor in self.cursors.items():
            if batch.loads[0] in op.regions[0].ops:
                cursor.release(
                    cursor.previous_stage(), emit.lt(start, stop) if op.attrs["step"] > 0 else emit.lt(stop, start)
                )

    def on_check(self, op: Op) -> Value:
        emit, inside = self.emit, super().on_check(op)
        index, limit, active = (self.get(arg, self.layout_of(op.result)) for arg in op.args)
        self._report(op, emit.and_(active, emit.apply("not", inside)), index, limit)
        return inside

    def on_require(self, op: Op) -> None:
        condition, *numbers = (self.values[arg] for arg in op.args)
        self._report(op, self.emit.apply("not", condition), *numbers)

    def _report(self, op: Op, failed: Value, first: Value, *others: Value) -> None:
        emit, first = self.emit, self.emit.broadcast(first, failed.shape)
        while failed.shape:
            (low, high), firsts = emit.split(failed, 2), emit.split(first, 2)
            failed, first = emit.or_(low, high), emit.where(low, *firsts)
        emit.emit("report", [failed, self.place.number, first, *others], site=op.attrs["site"])
        emit.emit("set", [self.faulted, emit.or_(emit.value("get", [self.faulted], bool_), failed)])

    def on_faulted(self, op: Op) -> Value:
        own = self.emit.value("get", [self.faulted], bool_)
        if any(root.scope for root in self.plan.program.roots.values()):  # the loop may wait for a block that failed
            own = self.emit.or_(own, self.emit.value("launch_faulted", (), bool_))
        elif not any(check.kind == "check" and check.result.shape for check in self.plan.ops):
            return own  # every thread makes the scalar checks, so they agree
        return self.emit.value("barrier_any", [own], bool_, threads=self.plan.threads)

    def on_print(self, op: Op) -> None:
        emit, start = self.emit, 0
        sequence = emit.value("get", [self.printed], int32)
        emit.emit("set", [self.printed, emit.add(sequence, 1)])
        for registers, layout in [self.held(value) for value in op.args] or [Held(sequence, self.uniform)]:
            size = layout.count << len(layout.threads) - layout.copies.bit_count()
            positions = emit.add(emit.coordinates(layout, [1 << i for i in range(log2(size))]), start)
            args = [emit.is_owner(layout.copies), self.place.number, sequence, emit.cast(positions, int64)]
            emit.emit("record", [*args, emit.broadcast(emit.raw_bits(registers), vector(layout.count))], **op.attrs)
            start += size
