"""Chooses the layout that each tile would best have.

A layout spreads from an anchor to every tile that can share it at no cost. Matrix products anchor first, then memory
accesses, largest first. `layout.convert` then puts a conversion wherever two layouts meet.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilewright.backends.cuda.layout.widths import Wish, suits_vectors
from tilewright.backends.cuda.memory.access import SHORTEST_RUN, Accesses, by_short_rows
from tilewright.backends.cuda.memory.staging import can_realign, choose_staging
from tilewright.backends.cuda.mma.fragments import Sides, accumulator_layout, narrowest_wgmma
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.layout import BitMap, Layout, axis_bits, dealt, inverted, log2, row_major, without
from tilewright.ir.ops.control import AnyLoop, Control, Exit
from tilewright.ir.ops.faults import Check
from tilewright.ir.ops.memory import Atomic, Gather, Load, Store
from tilewright.ir.ops.parts import CombineParts
from tilewright.ir.ops.scheduled import InShared, Product, ReadShared, ReadShifted
from tilewright.ir.ops.tiles import Arange, Broadcast, Permute, Rearrangement, Reduce, Reshape, Scan, Slice, Take
from tilewright.ir.ops.values import Asm, Pointwise
from tilewright.ir.projections import projection
from tilewright.ir.scheduled import ScheduledProgram

_MAX_RECOMPUTED_DEPTH = 16
_MANY_READS = 8
_RUN_ELEMENTS = 8  # for each thread
_SHARED_READ_ELEMENTS = 8  # at once; bytes that are widened then still fill just one vector


class _Anchor(NamedTuple):
    tile: Value
    layout: Layout
    is_store: bool = False
    scatter: Atomic | None = None  # that stores the tile in vectors


def recomputed_tiles(body: Region) -> set[Value]:
    """The cheap tiles, such as ranges and masks, which are made afresh in each layout that needs them."""
    depth: dict[Value, int] = {}
    for op in body.walk():
        if isinstance(op, Arange | Pointwise | Rearrangement) and op.result.shape:
            deepest = max((depth.get(x, _MAX_RECOMPUTED_DEPTH) for x in op.operands if x.shape), default=0)
            if deepest < _MAX_RECOMPUTED_DEPTH:
                depth[op.result] = deepest + 1
    return set(depth)


def assign_layouts(kernel: ScheduledProgram, accesses: Accesses) -> dict[Value, Layout]:
    """A layout for each tile that is neither recomputed, nor in shared memory, nor laid out already."""
    body, thread_bits = kernel.program.body, kernel.thread_bits
    graph, products = _Graph(body, accesses, kernel.layouts), body.find(Product)
    columns = narrowest_wgmma(body)
    graph.spread((op.result, accumulator_layout(op, thread_bits, columns)) for op in products)
    for op in products:  # an operand that threads unpack, or read from a ring, is read as tensor cores want it
        left = op.factors[0]
        if op.mma.engine != "fma" and (op.mma.k_order or _comes_from_ring(left)):
            graph.spread([(left, Sides.of(op).left_fragment(graph.layouts[op.result], whole=True))])

    anchors = _memory_anchors(body, graph, accesses, kernel.block_bits, thread_bits)
    anchors += [_Anchor(tile, row_major(tile.size, thread_bits)) for tile in graph.tiles]
    for anchor in sorted(anchors, key=lambda anchor: (-anchor.tile.size, not anchor.is_store)):
        graph.spread([(anchor.tile, anchor.layout)])
        if scatter := anchor.scatter:  # its values move to suit it, and its indices are made there
            layout = accesses.of_indexed(scatter).nearest_layout(graph.layouts[anchor.tile])
            graph.spread([(scatter.result, layout)])
    # A loop's result is the very registers that it carried, so two layouts cannot meet between them.
    for loop in body.find(AnyLoop):
        pairs = zip(loop.results, loop.carried, strict=False)
        graph.layouts.update({result: graph.layouts[slot] for result, slot in pairs if graph.holds(slot)})
    if not products:
        _share_out_loads(body, graph.layouts, accesses)
    return graph.layouts


def _share_out_loads(body: Region, layouts: dict[Value, Layout], accesses: Accesses) -> None:
    """A small tile that all threads would read in many scattered pieces is read once, and then passed round."""
    for load in body.find(Load):
        layout, access = layouts.get(load.result), accesses.of(load)
        if layout is None or not layout.copies or layout.count >> len(access.vector_bits(layout)) < _MANY_READS:
            continue
        shared_out = access.natural_layout(len(layout.threads))
        if 4 * shared_out.count <= layout.count:
            layouts[load.result] = shared_out


def _memory_anchors(
    body: Region, graph: _Graph, accesses: Accesses, block_bits: int, thread_bits: int
) -> list[_Anchor]:
    wishes: dict[Op, Wish] = {}
    may_shift = not body.find(Product)
    for op in body.walk():
        if isinstance(op, Load | Store | ReadShifted) and graph.holds(op.tile):
            access, width = accesses.of(op), VECTOR_BYTES // op.root.dtype.size
            ranks = _dealt_to_blocks(access.order, width, block_bits, thread_bits).threads[block_bits:]
            if isinstance(op, ReadShifted) or (may_shift and choose_staging(op, access, thread_bits, ranks)):
                wishes[op] = Wish(op.tile, access, width, is_staged=True)
            else:
                wishes[op] = Wish(op.tile, access, width if may_shift and can_realign(op, access) else None)
        elif (
            isinstance(op, Gather | Atomic) and graph.holds(op.result) and (access := accesses.of_indexed(op)).width > 1
        ):
            wishes[op] = Wish(op.value if isinstance(op, Atomic) and graph.holds(op.value) else op.result, access)
    # Neighbours of one order share a layout, so the one with the narrowest vectors sets it.
    component = graph.components()
    neighbours: dict[Value, list[Wish]] = defaultdict(list)
    for wish in wishes.values():
        neighbours[component[wish.tile]].append(wish)
    group_of = {op: (component[wish.tile], *wish.access.order) for op, wish in wishes.items()}
    narrowest: dict[object, int] = {}
    for op, wish in wishes.items():
        width = (suits_vectors(wish, neighbours[component[wish.tile]]) and wish.shifted_width) or wish.access.width
        narrowest[group_of[op]] = min(width, narrowest.get(group_of[op], width))
    anchors = []
    for op, (tile, access, _, is_staged) in wishes.items():
        width, order = narrowest[group_of[op]], access.order
        if is_staged or (isinstance(op, Load | Store) and op.sizes):
            run_bytes = VECTOR_BYTES if is_staged and width == access.width else SHORTEST_RUN
            lanes = max(run_bytes // (width * access.root.dtype.size), 1)
            order = by_short_rows(access.inner_bits, without(order, access.inner_bits), width, lanes)
        layout = _dealt_to_blocks(order, width, block_bits, thread_bits)
        anchors.append(_Anchor(tile, layout, isinstance(op, Store | Atomic), op if isinstance(op, Atomic) else None))
    for read in body.find(ReadShared):
        assert isinstance(read.tile.op, InShared)
        axes = axis_bits(read.result.shape)
        order = [*axes.pop(read.tile.op.inner), *(bit for axis in axes for bit in axis)]
        width = min(_SHARED_READ_ELEMENTS, VECTOR_BYTES // read.result.dtype.size)
        anchors.append(_Anchor(read.result, dealt(order, width, thread_bits)))
    return anchors


def _dealt_to_blocks(order: list[int], width: int, block_bits: int, thread_bits: int) -> Layout:
    """A cluster's blocks take turns in runs of the same length, whatever the vectors' width."""
    first = max(min(block_bits + log2(max(width, _RUN_ELEMENTS)), len(order) - (thread_bits - block_bits)), 0)
    ranks = [*order[first:], *[0] * thread_bits][: thread_bits - block_bits]
    local = dealt(without(order, ranks), width, block_bits)
    return Layout(local.registers, (*local.threads, *ranks))


def _comes_from_ring(tile: Value) -> bool:
    pending, seen = [tile.op], set()
    while pending:
        op = pending.pop()
        if isinstance(op, ReadShared):
            return True
        if op not in seen and isinstance(op, Pointwise | Rearrangement | Gather):
            seen.add(op)
            pending += [operand.op for operand in op.operands if operand.shape]
    return False


class _Graph:
    """An edge says that if one tile has a layout, the other can have it for free, through a map of index bits."""

    def __init__(self, body: Region, accesses: Accesses, laid_out: Iterable[Value]) -> None:
        self._left_out, self._accesses = recomputed_tiles(body).union(laid_out), accesses
        self._edges: dict[Value, list[tuple[Value, BitMap | None]]] = defaultdict(list)
        self._slots: dict[Label, Sequence[Value]] = {}
        self.layouts: dict[Value, Layout] = {}
        self.tiles: list[Value] = []
        for op in body.walk():
            self.tiles += filter(self.holds, op.results)
            if isinstance(op, Control):
                self._slots[op.label] = op.slots
                self.tiles += filter(self.holds, op.slots)
            self._connect(op)

    def holds(self, value: Value) -> bool:
        """Whether this is a tile that threads keep in registers."""
        return bool(value.shape) and value not in self._left_out and not isinstance(value.op, InShared)

    def spread(self, anchors: Iterable[tuple[Value, Layout]]) -> None:
        pending = deque(anchors)
        while pending:
            value, layout = pending.popleft()
            if value not in self.layouts:
                self.layouts[value] = layout
                for other, bits in self._edges[value]:
                    pending.append((other, layout if bits is None else layout.through(bits)))

    def components(self) -> dict[Value, Value]:
        """Map each tile to one that stands for all those that edges join it to, in either direction."""
        neighbours: dict[Value, list[Value]] = defaultdict(list)
        for tile, edges in self._edges.items():
            for other, _ in edges:
                neighbours[tile].append(other)
                neighbours[other].append(tile)
        component: dict[Value, Value] = {}
        for first in self.tiles:
            pending = [first]
            while pending:
                if (tile := pending.pop()) not in component:
                    component[tile] = first
                    pending += neighbours[tile]
        return component

    def _connect(self, op: Op) -> None:
        match op:
            case Atomic() if self._accesses.of_indexed(op).width > 1:
                self._alike([op.mask, *op.coordinates, op.result])
            case Pointwise() | Gather() | Check() | Store() | Scan() | Atomic() | Asm():
                self._alike([*op.operands, *op.results])
            case Take():
                self._alike([*op.indices, op.result])
            case CombineParts():
                for pair in zip(op.sums, op.results, strict=False):
                    self._alike(pair)
            case Product():
                self._alike([op.accumulator, op.result])
            case Reshape() | Permute():
                self._link(op.source, op.result, projection(op))
                self._link(op.result, op.source, inverted(projection(op)))
            case Broadcast():
                self._link(op.result, op.source, projection(op))
            case Reduce() | Slice():
                self._alike(op.operands)
                for result in op.results:
                    for operand in op.operands:
                        self._link(operand, result, projection(op))
            case Exit():
                for pair in zip(op.values, self._slots.get(op.target, ()), strict=False):
                    self._alike(pair)
            case AnyLoop():
                for slot, pair in enumerate(zip(op.initial, op.carried, strict=True)):
                    self._alike([*pair, *op.results[slot : slot + 1]])

    def _alike(self, values: Sequence[Value]) -> None:
        tiles = list(filter(self.holds, values))
        for a, b in zip(tiles, tiles[1:], strict=False):
            self._link(a, b, None)
            self._link(b, a, None)

    def _link(self, source: Value, target: Value, bits: BitMap | None) -> None:
        if self.holds(source) and self.holds(target):
            self._edges[source].append((target, bits))
