"""Gives every tile a layout.

A layout spreads from an anchor to every tile that can share it at no cost. Matrix products anchor first, then memory
accesses, largest first. Where two layouts meet, the user of a tile converts it.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from tilewright.ir.core import Op, Value
from tilewright.ir.operations import POINTWISE
from tilewright.lowering.engines import accumulator_layout
from tilewright.lowering.layouts import BitMap, Layout, dealt, inverted, projection, row_major
from tilewright.lowering.plan import Plan


def assign_layouts(plan: Plan) -> dict[Value, Layout]:
    graph = _Graph(plan)
    products = plan.engines.items()
    graph.spread(
        (dot.result, accumulator_layout(dot, plan.sides(dot), engine, plan.thread_bits, chained=plan.chained))
        for dot, engine in products
    )
    for dot, engine in products:  # an operand that threads read from a ring is read as tensor cores want it
        left = dot.args[dot in plan.swapped]
        if engine != "fma" and plan.streams.is_converted(left):
            graph.spread(
                [(left, plan.sides(dot).left_fragment(graph.layouts[dot.result], plan.operand_type(dot), whole=True))]
            )

    moved = {op: op.args[1] if op.kind == "store" else op.result for op in plan.ops if op.kind in ("load", "store")}
    accesses = {op: plan.accesses.of(op) for op, tile in moved.items() if graph.holds(tile)}
    anchors = []
    for op, access in accesses.items():
        # Neighbours of one order share a layout, so the one with the narrowest vectors sets it.
        width = min(other.width for other in accesses.values() if other.order == access.order)
        anchors.append((moved[op], dealt(access.order, width, plan.thread_bits), op.kind != "store"))
    anchors += [(tile, row_major(tile.size, plan.thread_bits), True) for tile in graph.tiles]
    for tile, layout, _ in sorted(anchors, key=lambda anchor: (-anchor[0].size, anchor[2])):
        graph.spread([(tile, layout)])
    # A loop's result is the very registers that it carried, so two layouts cannot meet between them.
    for loop in (op for op in plan.ops if op.is_loop):
        pairs = zip(loop.results, loop.carried, strict=False)
        graph.layouts.update({result: graph.layouts[slot] for result, slot in pairs if graph.holds(slot)})
    return graph.layouts


class _Graph:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.layouts: dict[Value, Layout] = {}
        self.edges: dict[Value, list[tuple[Value, BitMap | None]]] = defaultdict(list)
        self.tiles: list[Value] = []
        targets: dict[object, list[Value]] = {}
        for op in plan.ops:
            slots = op.slots
            self.tiles += filter(self.holds, dict.fromkeys([*op.results, *slots]))
            if op.kind in ("if", "scope", "for", "loop"):
                targets[op.attrs["label"]] = slots
            self._connect(op, targets)

    def holds(self, value: Value) -> bool:
        return bool(value.shape) and value not in self.plan.recomputed and not self.plan.streams.is_streamed(value)

    def spread(self, anchors: Iterable[tuple[Value, Layout]]) -> None:
        pending = deque(anchors)
        while pending:
            value, layout = pending.popleft()
            if value not in self.layouts:
                self.layouts[value] = layout
                pending += [
                    (other, layout if bits is None else layout.through(bits)) for other, bits in self.edges[value]
                ]

    def _connect(self, op: Op, targets: dict[object, list[Value]]) -> None:
        if op.kind in POINTWISE or op.kind in ("gather", "check", "store", "scan", "atomic", "asm"):
            self._alike([*op.args, *op.results])
        elif op.kind == "dot":
            self._alike([op.args[2], op.result])
        elif op.kind in ("reshape", "permute"):
            self._link(op.args[0], op.result, projection(op))
            self._link(op.result, op.args[0], inverted(projection(op)))
        elif op.kind == "broadcast":
            self._link(op.result, op.args[0], projection(op))
        elif op.kind in ("reduce", "slice"):
            self._alike(op.args)
            for result in op.results:
                for arg in op.args:
                    self._link(arg, result, projection(op))
        elif op.kind == "exit":
            for pair in zip(op.args, targets.get(op.attrs["target"], ()), strict=False):
                self._alike(pair)
        elif op.is_loop:
            for slot, pair in enumerate(zip(op.initial, op.carried, strict=True)):
                self._alike([*pair, *op.results[slot : slot + 1]])

    def _alike(self, values: Sequence[Value]) -> None:
        tiles = list(filter(self.holds, values))
        for a, b in zip(tiles, tiles[1:], strict=False):
            self._link(a, b, None)
            self._link(b, a, None)

    def _link(self, source: Value, target: Value, bits: BitMap | None) -> None:
        if self.holds(source) and self.holds(target):
            self.edges[source].append((target, bits))
