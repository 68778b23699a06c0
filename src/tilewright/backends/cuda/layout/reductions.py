"""Reductions and scans, one index bit at a time: within a thread, across a warp's lanes, then across warps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.backends.cuda.layout.exchange import Exchange, Scratch, convert, from_lanes, partner, partner_bytes
from tilewright.backends.cuda.thread_builder import Held, ThreadBuilder
from tilewright.dtypes import bool_
from tilewright.ir.core import Value
from tilewright.ir.layout import LANE_BITS, Layout, axis_bits, log2, without
from tilewright.ir.ops.tiles import Reduce, Scan
from tilewright.ir.projections import projection

Values = list[Value]  # a thread's registers of each of the tiles that are combined together


def combined_bits(op: Reduce | Scan) -> list[int]:
    axes = axis_bits(op.tiles[0].shape)
    return sorted(bit for axis in (op.axes if isinstance(op, Reduce) else [op.axis]) for bit in axes[axis])


def result_layout(op: Reduce | Scan, layout: Layout) -> Layout:
    """Where the results end, if the operands have `layout`. A reduced bit's threads all have a copy."""
    return layout if isinstance(op, Scan) else layout.through(projection(op))


def scratch_bytes(op: Reduce | Scan, layout: Layout, block_bits: int) -> int:
    """How much shared memory it takes to combine across warps."""
    bits, sizes = combined_bits(op), {tile.dtype.size for tile in op.tiles}
    if isinstance(op, Scan):
        rest = layout.lacking(layout.run(bits))
        return max((partner_bytes(rest, size, bit) for size in sizes for bit in bits), default=0)
    if not op.commutative:
        remaining = {bit: layout.lacking(bits[:i]) for i, bit in enumerate(bits)}
        return max((partner_bytes(remaining[bit], size, bit) for size in sizes for bit in bits), default=0)
    partial = layout.lacking(bit for bit in bits if bit in layout.registers)
    for bit, register_bit in _trades(partial, bits):
        partial = _traded(partial, bit, register_bit)
    partial = partial.lacking(without(bits, layout.warps))
    most = 0
    while not set(partial.warps).isdisjoint(bits):
        gathered = _gathered(partial, bits, block_bits)
        if exchange := Exchange.between(partial, gathered, max(sizes), block_bits):
            most = max(most, exchange.bytes_for(len(op.tiles)))
        partial = gathered.lacking(without(bits, gathered.warps))
    return most


def _trades(layout: Layout, bits: Sequence[int]) -> list[tuple[int, int]]:
    """The steps of a reduce-scatter: in each, lanes give up a reduced bit, and share out a register bit instead.

    That halves the work of all later steps, but the results must be shared again. So it is only for threads with many.
    """
    lanes = [bit for bit in layout.lanes if bit in bits and len(layout.lanes) == LANE_BITS]
    trades = list(zip(lanes, reversed(layout.registers), strict=False))
    across = sum(bit in bits for bit in layout.warps)

    def shuffles(traded: int) -> int:
        idle = layout.lanes.count(0) + len(lanes) - traded
        return (layout.count >> traded) * (len(lanes) - traded + min(across, idle))

    scattering = 2 * layout.count - (layout.count >> len(trades)) + shuffles(len(trades))
    return trades if layout.count >= 4 and 3 * scattering <= 2 * shuffles(0) else []


def _traded(layout: Layout, bit: int, register_bit: int) -> Layout:
    threads = (register_bit if own == bit else own for own in layout.threads)
    return Layout.of(without(layout.registers, [register_bit]), threads)


def _gathered(partial: Layout, bits: Sequence[int], block_bits: int) -> Layout:
    """Every warp takes all the warps' partial results, in its idle lanes and then in registers, to finish alone.

    Those of its own block come first, so that fewer cross between a cluster's blocks.
    """
    across = [bit for bit in partial.threads[LANE_BITS:block_bits] if bit in bits]
    across = across or [bit for bit in partial.warps if bit in bits]
    warps = partial.lacking(across).warps
    lanes = [across.pop() if across and not bit else bit for bit in partial.lanes]
    return Layout.of([*partial.registers, *across], [*lanes, *warps])


class Combiner:
    """Emits one reduction or scan. `combine(earlier, later)` emits its function."""

    def __init__(
        self, emit: ThreadBuilder, combine: Callable[[Values, Values], Values], scratch: Scratch | None
    ) -> None:
        self.emit, self.combine, self.scratch = emit, combine, scratch

    def run(self, op: Reduce | Scan, values: Values, layout: Layout) -> Values:
        """The results' registers, in `result_layout`."""
        if isinstance(op, Scan):
            values, found = self._scan(values, layout, combined_bits(op))
        else:
            reduce = self._reduce_in_any_order if op.commutative else self._reduce_in_order
            values, found = reduce(values, layout, combined_bits(op))
            found = found.through(projection(op))
        return [self.emit.renamed(Held(value, found), result_layout(op, layout).registers) for value in values]

    def _reduce_in_any_order(self, values: Values, layout: Layout, bits: Sequence[int]) -> tuple[Values, Layout]:
        for bit in [bit for bit in reversed(layout.registers) if bit in bits]:
            values, layout = self._fold_registers(values, layout, bit)
        wanted = layout.lacking(bits)
        for bit, register_bit in _trades(layout, bits):
            values, layout = self._fold_and_scatter(values, layout, bit, register_bit)
        values, layout = self._fold_threads(values, layout, bits)
        return [from_lanes(self.emit, Held(value, layout), wanted) for value in values], wanted

    def _fold_and_scatter(self, values: Values, layout: Layout, bit: int, register_bit: int) -> tuple[Values, Layout]:
        """Each of two lanes keeps one half of its registers, and combines them with the other's."""
        (lows, highs), upper = self._halves(values, layout, register_bit), self._is_set(layout, bit)
        received = self._partners(self._select(upper, lows, highs), layout.lacking([register_bit]), bit)
        return self.combine(self._select(upper, highs, lows), received), _traded(layout, bit, register_bit)

    def _fold_threads(self, values: Values, layout: Layout, bits: Sequence[int]) -> tuple[Values, Layout]:
        for bit in [bit for bit in reversed(layout.registers) if bit in bits]:
            values, layout = self._fold_registers(values, layout, bit)
        for bit in [bit for bit in layout.lanes if bit in bits]:
            values = self.combine(values, self._partners(values, layout, bit))
            layout = layout.lacking([bit])
        if set(layout.warps).isdisjoint(bits):
            return values, layout
        gathered = _gathered(layout, bits, log2(self.emit.threads))
        values = convert(self.emit, values, layout, gathered, self.scratch)
        return self._fold_threads(values, gathered, bits)

    def _reduce_in_order(self, values: Values, layout: Layout, bits: Sequence[int]) -> tuple[Values, Layout]:
        for bit in bits:
            if bit in layout.registers:
                values, layout = self._fold_registers(values, layout, bit)
            else:
                others = self._partners(values, layout, bit)
                values = self._in_order(self._is_set(layout, bit), values, others)
                layout = layout.lacking([bit])
        return values, layout

    def _scan(self, values: Values, layout: Layout, bits: Sequence[int]) -> tuple[Values, Layout]:
        """Each thread scans its own run of elements, the runs' totals are scanned, and each adds what precedes it."""
        emit, run = self.emit, layout.run(bits)
        rest = layout.lacking(run)
        ordered = Layout.of([*rest.registers, *run], layout.threads)
        columns = [emit.split(emit.renamed(Held(value, layout), ordered.registers), 1 << len(run)) for value in values]
        local = [[column[0] for column in columns]]
        for i in range(1, 1 << len(run)):
            local.append(self.combine(local[-1], [column[i] for column in columns]))

        total = before = local[-1]
        preceded = emit.const(False, bool_)
        for bit in without(bits, run):
            upper = self._is_set(rest, bit)
            others = self._partners(total, rest, bit)
            before = self._select(upper, self._select(preceded, self.combine(others, before), others), before)
            preceded = emit.or_(preceded, upper)
            total = self._in_order(upper, total, others)

        finished = [self._select(preceded, self.combine(before, step), step) for step in local]
        return [emit.join(parts) for parts in zip(*finished, strict=True)], ordered

    def _fold_registers(self, values: Values, layout: Layout, bit: int) -> tuple[Values, Layout]:
        return self.combine(*self._halves(values, layout, bit)), layout.lacking([bit])

    def _halves(self, values: Values, layout: Layout, bit: int) -> tuple[Values, Values]:
        """The registers whose index lacks `bit`, and those that have it."""
        order = [*without(layout.registers, [bit]), bit]
        halves = [self.emit.split(self.emit.renamed(Held(value, layout), order), 2) for value in values]
        return [low for low, _ in halves], [high for _, high in halves]

    def _partners(self, values: Values, layout: Layout, bit: int) -> Values:
        return [partner(self.emit, Held(value, layout), bit, self.scratch) for value in values]

    def _is_set(self, layout: Layout, bit: int) -> Value:
        own, registers = self.emit.coordinate_parts(layout, [bit])
        return self.emit.ne(self.emit.table(registers) if bit in layout.registers else own, 0)

    def _select(self, condition: Value, a: Values, b: Values) -> Values:
        return [self.emit.where(condition, x, y) for x, y in zip(a, b, strict=True)]

    def _in_order(self, upper: Value, own: Values, others: Values) -> Values:
        return self.combine(self._select(upper, others, own), self._select(upper, own, others))
