"""Gives every operation its operands in the layouts that it needs.

Afterwards each tile has one layout. Where two meet there is a `convert_layout`, or a cheap tile is computed again. An
operation that passes elements through shared memory has a buffer.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.backends.cuda.layout import exchange, reductions
from tilewright.backends.cuda.layout.assign import recomputed_tiles
from tilewright.backends.cuda.memory.access import Accesses
from tilewright.backends.cuda.memory.allocate import aligned
from tilewright.backends.cuda.memory.staging import Staging, can_realign, choose_staging
from tilewright.backends.cuda.mma.fragments import Sides, can_read_across_k
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.builder import Builder
from tilewright.ir.core import Label, Op, Region, Value, users
from tilewright.ir.layout import Layout, axis_bits, row_major
from tilewright.ir.ops.control import AnyLoop, Control, Exit
from tilewright.ir.ops.faults import Print
from tilewright.ir.ops.memory import Atomic, Load, Store
from tilewright.ir.ops.parts import CombineParts
from tilewright.ir.ops.scheduled import (
    AsyncStore,
    ConvertLayout,
    FinishLoad,
    FromOwners,
    InShared,
    Product,
    ThreadCopy,
    WriteShared,
)
from tilewright.ir.ops.tiles import Broadcast, Rearrangement, Reduce, Scan, Slice, Take
from tilewright.ir.projections import source_bits
from tilewright.ir.resources import Buffer
from tilewright.ir.scheduled import SWIZZLE_REPEAT, ScheduledProgram


def insert_conversions(kernel: ScheduledProgram, assigned: dict[Value, Layout], accesses: Accesses) -> None:
    _Converter(kernel, assigned, accesses).visit(kernel.program.body)


class _Converter:
    def __init__(self, kernel: ScheduledProgram, assigned: dict[Value, Layout], accesses: Accesses) -> None:
        self.kernel, self.assigned, self.accesses = kernel, assigned, accesses
        self.builder = Builder(Region())
        self.recomputed = recomputed_tiles(kernel.program.body)
        self.has_products = bool(kernel.program.body.find(Product))
        self.repeated = set(kernel.program.body.walk()) if kernel.scheduler.persistent else kernel.program.body.looped()
        self.laid_out = set(kernel.layouts)
        self.used = set(users(kernel.program.body))
        self.moved: dict[Value, Value] = {}  # results that their operation does not leave as their users want them
        self.unconverted: dict[Value, Value] = {}
        self.slots: dict[Label, Sequence[Value]] = {}

    def visit(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        self.kernel.layouts.update({param: self.assigned[param] for param in region.params if param.shape})
        with self.builder.inside(region):
            for op in ops:
                if isinstance(op, ThreadCopy) or not self.laid_out.isdisjoint(op.results):
                    region.ops.append(op)
                elif not self.recomputed.issuperset(op.results) or not op.results:
                    self.builder.location = op.location
                    self._place(op)

    def _place(self, op: Op) -> None:
        """Append `op`, after what its operands need and before what its results do."""
        made: Layout | None = None  # the layout of its results, if that is not the assigned one
        staging: Staging | None = None
        match op:
            case Control():
                self._control(op)
            case Exit():
                op.values = self._for_slots(op.values, self.slots[op.target])
            case Load():
                wanted = self._wanted(op.result)
                staging = self._stage(op, wanted)
                made = (
                    wanted
                    if wanted.copies or staging or self._realign(op, wanted)
                    else self.accesses.of(op).nearest_layout(wanted)
                )
                self._all_in(op, made)
            case Store():
                held = self._first_assigned([op.tile, op.mask])
                layout = held or self.accesses.of(op).natural_layout(self.kernel.thread_bits)
                if stored := self._stage(op, layout):
                    self._all_in(op, layout)
                    self._reserve(op, stored.nbytes, within_block=True)
                else:
                    self._all_in(op, self._store_layout(op, held))
            case Reduce() | Scan():
                layout = self._first_assigned(op.tiles) or self._wanted(op.tiles[0])
                self._all_in(op, layout)
                for inner in op.combine.ops:  # which may use scalars from outside
                    self._all_in(inner, self.kernel.scalar_layout)
                ranks = layout.threads[self.kernel.block_bits :]
                is_local = (
                    isinstance(op, Reduce) and op.commutative and set(ranks).isdisjoint(reductions.combined_bits(op))
                )
                self._reserve(op, reductions.scratch_bytes(op, layout, self.kernel.block_bits), within_block=is_local)
                made = reductions.result_layout(op, layout)
            case Slice():
                source = self._wanted(op.source)
                self._all_in(op, source)
                if bit := exchange.flipped_bit(op):
                    made = source
                    self._reserve(op, exchange.partner_bytes(source, op.result.dtype.size, bit))
                elif exchange.slice_picks(op, source, self._wanted(op.result)) is None:
                    self._reserve(op, op.result.nbytes)
            case Take():
                op.source = self._in(op.source, self._wanted(op.source))
                op.indices = [self._in(index, self._wanted(op.result)) for index in op.indices]
                self._reserve(op, op.source.nbytes)
            case CombineParts():
                op.sums = self._for_slots(op.sums, op.results[:-1])
            case Product():
                self._product(op)
            case Print() | AsyncStore():
                op.set_operands([self._in(operand, self._wanted(operand)) for operand in op.operands])
            case _:
                made = self._wanted(op.result) if op.results else self.kernel.scalar_layout
                op.set_operands(self._operands_for(op, made))
        self.builder.region.ops.append(op)
        for result in op.results:
            self._settle(result, made or self._wanted(result))
        if staging:
            self.moved[op.result] = self._append(FinishLoad(op.result), op.result, self._wanted(op.result))
            self._reserve(self.moved[op.result].op, staging.nbytes, within_block=True)

    def _settle(self, result: Value, made: Layout) -> None:
        if isinstance(result.op, InShared):
            return
        if result.shape:
            self.kernel.layouts[result] = made
        if isinstance(result.op, Atomic) and made.copies and result in self.used:  # only an element's owner acts
            self.moved[result] = self._append(FromOwners(result), result, made)
            self._reserve(self.moved[result].op, exchange.bytes_of(made, result.dtype.size))
        elif made != self._wanted(result) and result in self.used:
            self.moved[result] = self._convert(result, self._wanted(result))

    def _wanted(self, value: Value) -> Layout:
        return self.assigned.get(value) or row_major(value.size, self.kernel.thread_bits)

    def _first_assigned(self, tiles: Sequence[Value]) -> Layout | None:
        return next((self.assigned[tile] for tile in tiles if tile in self.assigned), None)

    def _all_in(self, op: Op, layout: Layout) -> None:
        op.set_operands([self._in(operand, layout) for operand in op.operands])

    def _operands_for(self, op: Op, layout: Layout) -> list[Value]:
        """The operands from which `op` makes a result in `layout`."""
        if isinstance(op, Rearrangement):
            layout = layout.through(source_bits(op))
        return [self._in(operand, layout) for operand in op.operands]

    def _in(self, value: Value, layout: Layout) -> Value:
        """`value` in `layout`. Scalars have none, nor have tiles in shared memory."""
        if not value.shape or isinstance(value.op, InShared):
            return self.moved.get(value, value)
        value = self.unconverted.get(value, value)
        current = self.moved.get(value, value)
        if self.kernel.layouts.get(current) == layout:
            return current
        if known := self.builder.recall((value, layout)):
            return known
        if value in self.recomputed or isinstance(value.op, Broadcast):
            copy = self._append(value.op.with_operands(self._operands_for(value.op, layout)), value, layout)
            copy.op.location = value.op.location
            return self.builder.remember((value, layout), copy)
        converted = self._convert(current, layout)
        self.unconverted[converted] = value
        return self.builder.remember((value, layout), converted)

    def _convert(self, tile: Value, layout: Layout) -> Value:
        if exchange.traded_bits(self.kernel.layout_of(tile), layout, tile.dtype):
            return self._append(ConvertLayout(tile, by_shuffles=True), tile, layout)
        converted = self._append(ConvertLayout(tile), tile, layout)
        if found := exchange.Exchange.between(
            self.kernel.layout_of(tile), layout, tile.dtype.size, self.kernel.block_bits
        ):
            self._reserve(converted.op, found.nbytes, per_warp=found.within_warp, within_block=found.within_block)
        return converted

    def _append(self, op: Op, like: Value, layout: Layout) -> Value:
        result = self.builder.result(op, *like.type)
        if result.shape:
            self.kernel.layouts[result] = layout
        return result

    def _reserve(self, op: Op, nbytes: int, *, per_warp: bool = False, within_block: bool = False) -> None:
        if nbytes and self.kernel.scheduler.spread > 1 and not within_block:
            nbytes = aligned(nbytes, Buffer.alignment)
            reduces = isinstance(op, Reduce) and op.commutative
            local = nbytes if reduces else 0  # for its first level
            is_counted = reduces and op not in self.repeated and all(tile.dtype.size >= 4 for tile in op.operands)
            self.kernel.scratch[op] = Buffer(nbytes + local, in_cluster=True, local_bytes=local, is_counted=is_counted)
        elif nbytes:
            self.kernel.scratch[op] = Buffer(nbytes, per_warp or self.kernel.scheduler.pieces_per_block > 1)

    def _stage(self, op: Load | Store, layout: Layout) -> Staging | None:
        """Not beside products, whose rings need the memory."""
        if self.has_products or layout.copies:
            return None
        ranks = layout.threads[self.kernel.block_bits :]
        staging = choose_staging(op, self.accesses.of(op), self.kernel.thread_bits, ranks)
        if staging:
            self.kernel.staged.add(op)
        return staging

    def _realign(self, op: Load, layout: Layout) -> bool:
        access = self.accesses.of(op)
        has_vectors = op.root.dtype.size << len(layout.run(access.inner_bits)) >= VECTOR_BYTES
        if has_vectors and can_realign(op, access) and not self.has_products:
            self.kernel.realigned.add(op)
        return op in self.kernel.realigned

    def _control(self, op: Control) -> None:
        self.slots[op.label] = op.slots
        initial = self._for_slots(op.initial, op.carried) if isinstance(op, AnyLoop) else []
        op.set_operands([*(self._in(scalar, self.kernel.scalar_layout) for scalar in op.deciding), *initial])
        for region in op.regions:
            self.visit(region)

    def _for_slots(self, values: Sequence[Value], slots: Sequence[Value]) -> list[Value]:
        return [self._in(value, self._wanted(slot)) for value, slot in zip(values, slots, strict=True)]

    def _store_layout(self, op: Store, held: Layout | None) -> Layout:
        access = self.accesses.of(op)
        layout = access.nearest_layout(held) if held else access.natural_layout(self.kernel.thread_bits)
        return layout.leading(access.vector_bits(layout))

    def _product(self, op: Product) -> None:
        """Operands go to shared memory, except a left one that is already where tensor cores want it."""
        layout = self._wanted(op.result)
        op.left, op.right = (self._in(operand, self._wanted(operand)) for operand in (op.left, op.right))
        op.accumulator = self._in(op.accumulator, layout)
        fragment = None if op.mma.engine == "fma" else Sides.of(op).left_fragment(layout, whole=True)
        rank = len(op.left.shape)
        op.left = self._staged(op, op.left, rank - 1, None if op.mma.swapped else fragment)
        op.right = self._staged(op, op.right, rank - 2, fragment if op.mma.swapped else None)

    def _staged(self, op: Product, operand: Value, k_axis: int, fragment: Layout | None) -> Value:
        if isinstance(operand.op, InShared):
            return operand
        layout, shape = self.kernel.layouts[operand], operand.shape
        if fragment and layout.threads == fragment.threads:
            return operand
        if fragment and exchange.traded_bits(layout, fragment, operand.dtype):
            return self._convert(operand, fragment)
        # Keep contiguous the axis along which threads hold runs, if the engine can read it so.
        other = len(shape) - 1 if k_axis == len(shape) - 2 else len(shape) - 2
        transposable = can_read_across_k(op.mma, shape[other])
        runs_along_other = shape[other] > 1 and axis_bits(shape)[other][0] in (*layout.registers[:1], layout.lanes[0])
        buffer = Buffer(operand.nbytes, alignment=SWIZZLE_REPEAT)
        inner = other if transposable and runs_along_other else k_axis
        key = operand, inner, self.builder.region if op.mma.k_order else op  # such products share a small operand
        written = self.builder.recall(key) or self.builder.result(WriteShared(operand, buffer, inner), *operand.type)
        return self.builder.remember(key, written)
