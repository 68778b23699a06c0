"""Reports and prints, for tile and thread kernels alike."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.backends.cuda.thread_builder import Held, ThreadBuilder, in_range, vector
from tilewright.dtypes import bool_, int64
from tilewright.ir.core import Shape, Value
from tilewright.ir.layout import Layout, padded_shape, without
from tilewright.ir.ops.faults import Check, Require
from tilewright.ir.ops.threads import Record, Report


class Reporter:
    """Its methods take operations whose operands are a thread's own. `number` names the piece, or the thread."""

    number: Value

    def __init__(self, emit: ThreadBuilder, *, remembers: bool = False) -> None:
        self.emit = emit
        self.has_failed = emit.variable(emit.const(False, bool_)) if remembers else None
        self._prints = emit.variable(emit.const(0))

    def check(self, op: Check, count: int = 1) -> Value:
        emit = self.emit
        inside = emit.broadcast(in_range(emit, op.index, op.limit), vector(count))
        failed, index = emit.and_(op.active, emit.apply("not", inside)), emit.broadcast(op.index, inside.shape)
        while failed.shape:  # find the first of the thread's elements that failed
            (low, high), indices = emit.split(failed, 2), emit.split(index, 2)
            failed, index = emit.or_(low, high), emit.where(low, *indices)
        self._report(failed, [index, op.limit], op.site)
        return inside

    def require(self, op: Require) -> None:
        self._report(self.emit.apply("not", op.condition), [op.first, op.second, *op.shown], op.site)

    def _report(self, failed: Value, numbers: list[Value], site: int) -> None:
        emit = self.emit
        emit.insert(Report(failed, self.number, numbers, site))
        if self.has_failed:
            emit.set(self.has_failed, emit.or_(emit.get(self.has_failed), failed))

    def print(self, message: int, values: Sequence[Held], scalar: Layout, shapes: Sequence[Shape] = ()) -> None:
        """A message with no values still makes one record, in the layout of a `scalar`.

        If any value is padded, `shapes` has the real ones.
        """
        emit, start = self.emit, 0
        sequence = emit.get(self._prints)
        emit.set(self._prints, emit.add(sequence, 1))
        for i, (registers, layout) in enumerate(values or [Held(sequence, scalar)]):
            bits = sorted(without((*layout.registers, *layout.threads)))
            positions = emit.cast(emit.add(emit.coordinates(layout, bits), start), int64)
            raw = emit.broadcast(emit.raw_bits(registers), vector(layout.count))
            sizes = shapes[i] if shapes else ()
            shown = emit.and_(emit.is_owner(layout.copies), emit.lies_within(layout, padded_shape(sizes), sizes))
            emit.insert(Record(shown, self.number, sequence, positions, raw, message))
            start += 1 << len(bits)
