"""Lowers the scalar and control operations, which every role runs, and the copy warp's share of a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.ir.rewrite import needed
from tilewright.lowering.emitter import Emitter, vector
from tilewright.lowering.grid import Place
from tilewright.lowering.layouts import Layout
from tilewright.lowering.memory import GlobalMemory
from tilewright.lowering.plan import Plan
from tilewright.lowering.rings import Buffers, Cursor


class Role:
    """`values` has the thread's registers for each value of the tile program. A method `on_x` lowers an `x`."""

    def __init__(self, emit: Emitter, plan: Plan, buffers: Buffers) -> None:
        self.emit, self.plan = emit, plan
        self.values: dict[Value, Value] = {}
        self.memory = GlobalMemory(emit, plan.setting, self.values.__getitem__)
        cursors = {ring: Cursor(emit, buffers, ring) for ring in buffers.stages}
        self.cursors = {batch: cursors[ring] for batch, ring in plan.streams.ring_of.items()}
        self.pieces = cursors[buffers.pieces] if buffers.pieces else None
        self.uniform = Layout((), (0,) * plan.thread_bits)
        self._targets: dict[Label, tuple[Label, list[Value]]] = {}  # each role needs labels of its own

    def run(self, place: Place) -> None:
        self.place = place
        self.lower(self.plan.program.body.ops)

    def wants(self, item: Op | Value) -> bool:
        return True

    def layout_of(self, value: Value) -> Layout:
        return self.uniform

    def get(self, value: Value, layout: Layout) -> Value:
        """The registers of `value` in `layout`. A scalar stays one register."""
        return self.values[value]

    def lower(self, ops: Sequence[Op]) -> None:
        for op in filter(self.wants, ops):
            self.emit.location = op.location
            self.lower_one(op)

    def lower_one(self, op: Op) -> None:
        method = getattr(self, "on_" + op.kind, None)
        result = method(op) if method else self.compute(op, self.layout_of(op.result))
        if result is not None:
            self.values[op.result] = result

    def compute(self, op: Op, layout: Layout) -> Value:
        """An element-wise operation."""
        emit, args = self.emit, [self.get(arg, layout) for arg in op.args]
        if op.kind in ELEMENTWISE:
            return emit.apply(op.kind, *args)
        return (emit.cast if op.kind == "cast" else emit.bitcast)(args[0], op.result.dtype)

    def on_const(self, op: Op) -> Value:
        return self.emit.table(op.attrs["value"], op.result.dtype)

    def on_argument(self, op: Op) -> Value:
        return self.emit.argument(op.attrs["which"], op.result.dtype)

    def on_block_index(self, op: Op) -> Value:
        return self.place.position[op.attrs["axis"]]

    def on_view(self, op: Op) -> None:
        pass

    def on_check(self, op: Op) -> Value:
        emit, layout = self.emit, self.layout_of(op.result)
        index, limit = (self.get(arg, layout) for arg in op.args[:2])
        return emit.broadcast(emit.in_range(index, limit), vector(layout.count))

    def on_gather(self, op: Op) -> Value:
        layout = self.layout_of(op.result)
        indices = [self.get(index, layout) for index in op.args[3:]]
        return self.memory.gather(op, self.get(op.args[1], layout), indices, layout.count)

    def on_exit(self, op: Op) -> None:
        label, slots = self._targets[op.attrs["target"]]
        self.emit.exit(label, self._passed(op.args, slots))

    def on_if(self, op: Op) -> None:
        emit, is_loop = self.emit, op.is_loop
        label, slots = self._targets[op.attrs["label"]] = Label(), op.slots
        args = [self.values[arg] for arg in op.deciding]
        args += self._passed(op.initial, slots) if is_loop else []
        emit.loop_depth += is_loop
        regions = [self.lower_region(op, region) for region in op.regions]
        emit.loop_depth -= is_loop
        emit.location = op.location
        lowered = emit.emit(op.kind, args, (), regions, **op.attrs | {"label": label})
        for result, slot in zip(op.results, slots, strict=False):
            if self.wants(slot):
                self.values[result] = lowered.add_result(slot.dtype, vector(self.layout_of(slot).count))

    on_scope = on_for = on_loop = on_if

    def lower_region(self, op: Op, region: Region) -> Region:
        params = [
            param for param in region.params if self.wants(param) or (op.kind == "for" and param not in op.carried)
        ]
        with self.emit.inside(Region([Value(p.dtype, vector(self.layout_of(p).count)) for p in params])) as lowered:
            self.values.update(zip(params, lowered.params, strict=True))
            self.lower(region.ops)
        return lowered

    def _passed(self, values: Sequence[Value], slots: Sequence[Value]) -> list[Value]:
        return [self.get(v, self.layout_of(slot)) for v, slot in zip(values, slots, strict=True) if self.wants(slot)]


class Copier(Role):
    """One thread that runs just enough of the kernel to know which tiles the others will need, and fetches them."""

    def __init__(self, emit: Emitter, plan: Plan, buffers: Buffers) -> None:
        super().__init__(emit, plan, buffers)
        ops, values = needed(plan.program.body, lambda op: op in plan.streams.batch_of)
        self._needed: set[Op | Value] = {*ops, *values}

    def wants(self, item: Op | Value) -> bool:
        return item in self._needed

    def on_load(self, op: Op) -> None:
        self.cursors[self.plan.streams.batch_of[op]].fetch(op, self.values.__getitem__)
