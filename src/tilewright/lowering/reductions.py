"""Reductions and scans, one index bit at a time: within a thread, across a warp's lanes, then across warps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.dtypes import bool_
from tilewright.ir.core import Value
from tilewright.lowering.emitter import Emitter, Held
from tilewright.lowering.exchange import convert, partner
from tilewright.lowering.layouts import Layout, without

Values = list[Value]
Combine = Callable[[Values, Values], Values]


def reduce_any_order(
    emit: Emitter, combine: Combine, values: Values, layout: Layout, bits: Sequence[int]
) -> list[Held]:
    for bit in [bit for bit in reversed(layout.registers) if bit in bits]:
        values, layout = _fold_registers(emit, combine, values, layout, bit)
    for bit in [bit for bit in layout.lanes if bit in bits]:
        values = combine(values, [partner(emit, Held(value, layout), bit) for value in values])
        layout = layout.lacking([bit])
    across = [bit for bit in layout.warps if bit in bits]
    if not across:
        return [Held(value, layout) for value in values]
    # Every warp takes all the partial results, in its idle lanes and then in registers, and finishes alone.
    lanes = [bit or (across.pop() if across else 0) for bit in layout.lanes]
    gathered = Layout.of([*layout.registers, *across], [*lanes, *layout.lacking(bits).warps])
    return reduce_any_order(emit, combine, [convert(emit, Held(v, layout), gathered) for v in values], gathered, bits)


def reduce_in_order(emit: Emitter, combine: Combine, values: Values, layout: Layout, bits: Sequence[int]) -> list[Held]:
    for bit in bits:
        if bit in layout.registers:
            values, layout = _fold_registers(emit, combine, values, layout, bit)
        else:
            others = [partner(emit, Held(value, layout), bit) for value in values]
            values = _ordered(emit, combine, _is_set(emit, layout, bit), values, others)
            layout = layout.lacking([bit])
    return [Held(value, layout) for value in values]


def scan(emit: Emitter, combine: Combine, values: Values, layout: Layout, bits: Sequence[int]) -> list[Held]:
    """Each thread scans its own run of elements, the runs' totals are scanned, and each run adds what precedes it."""
    run = layout.run(bits)
    rest = layout.lacking(run)
    columns = [
        emit.split(emit.renamed(Held(value, layout), [*rest.registers, *run]), 1 << len(run)) for value in values
    ]
    local = [[column[0] for column in columns]]
    for i in range(1, 1 << len(run)):
        local.append(combine(local[-1], [column[i] for column in columns]))

    total = before = local[-1]
    preceded = emit.const(False, bool_)
    for bit in without(bits, run):
        upper, others = _is_set(emit, rest, bit), [partner(emit, Held(value, rest), bit) for value in total]
        before = _select(emit, upper, _select(emit, preceded, combine(others, before), others), before)
        preceded = emit.or_(preceded, upper)
        total = _ordered(emit, combine, upper, total, others)

    finished = [_select(emit, preceded, combine(before, step), step) for step in local]
    ordered = Layout.of([*rest.registers, *run], layout.threads)
    return [Held(emit.join(parts), ordered) for parts in zip(*finished, strict=True)]


def _fold_registers(emit: Emitter, combine: Combine, values: Values, layout: Layout, bit: int) -> tuple[Values, Layout]:
    rest = layout.lacking([bit])
    halves = [emit.split(emit.renamed(Held(value, layout), [*rest.registers, bit]), 2) for value in values]
    return combine([low for low, _ in halves], [high for _, high in halves]), rest


def _is_set(emit: Emitter, layout: Layout, bit: int) -> Value:
    own, registers = emit.coordinate_parts(layout, [bit])
    return emit.ne(emit.table(registers) if bit in layout.registers else own, 0)


def _select(emit: Emitter, condition: Value, a: Values, b: Values) -> Values:
    return [emit.where(condition, x, y) for x, y in zip(a, b, strict=True)]


def _ordered(emit: Emitter, combine: Combine, upper: Value, own: Values, others: Values) -> Values:
    return combine(_select(emit, upper, others, own), _select(emit, upper, own, others))
