"""Drops the checks that a launch does not need, and computes its indices in 32 bits where they fit."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dtypes import bool_, int32, int64
from tilewright.ir.core import Op, Region, Value, types_of
from tilewright.ir.elementwise import CLIPS
from tilewright.ir.ops.control import For
from tilewright.ir.ops.faults import Check, Fallible, Faulted
from tilewright.ir.ops.memory import Atomic, Gather, Load, Read, Store, View, Write
from tilewright.ir.ops.tiles import Arange, Broadcast, Reshape, Stepped, Take
from tilewright.ir.ops.values import Apply
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter

WIDTH_MATTERS = ("popcount", "clz")


def specialise(program: Program, kept: frozenset[int], narrow: set[Value]) -> Program:
    """Copy the program with only the `kept` checks, and with the `narrow` int64 values computed as int32."""
    return _Specialiser(kept, narrow).run(program)


def index_values(body: Region, small: set[Value]) -> set[Value]:
    """Find the integers that feed addresses, loop bounds and comparisons between `small` values."""
    pending = [value for op in body.walk() for value in _used_as_indices(op, small)]
    found: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in found and value.dtype.is_integer:
            found.add(value)
            if not value.op.regions:
                pending += value.op.operands
    return found


def _used_as_indices(op: Op, small: set[Value]) -> Sequence[Value]:
    match op:
        case Apply():
            return op.inputs if op.kind in ("lt", "le", "eq", "ne") and small.issuperset(op.inputs) else ()
        case View() | Check() | Gather() | Load():
            return op.operands
        case Read() | Write() | Atomic():
            return op.coordinates
        case Store():
            return op.offsets
        case Take():
            return op.indices
        case For():
            return op.start, op.stop, op.index
    return ()


class _Specialiser(Rewriter):
    def __init__(self, kept: frozenset[int], narrow: set[Value]) -> None:
        super().__init__()
        self.kept, self.narrow = kept, narrow

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        builder = self.builder
        if isinstance(op, Fallible) and op.site not in self.kept:
            return [builder.broadcast(builder.true(), result.shape) for result in op.results]
        if op.kind in CLIPS:
            return [builder.apply(CLIPS[op.kind], *operands)]
        if isinstance(op, Stepped) or op.kind == "detach":
            return operands[:1]
        if isinstance(op, Faulted) and not self.kept:
            return [builder.const(False, bool_)]
        if isinstance(op, For) and self.narrow.issuperset((op.start, op.stop, op.index)) and abs(op.step) < 2**31:
            return self._narrow_loop(op)
        wide = [value for value in (*op.operands, *op.results) if value.dtype is int64]
        if not wide or not self.narrow.issuperset(wide):
            return super().rewrite(op, operands)
        narrowed = [builder.cast(operand, int32) if operand.dtype is int64 else operand for operand in operands]
        if isinstance(op, Arange):
            result = builder.shared(Arange(), int32, op.result.shape)
        elif isinstance(op, (Apply, Reshape, Broadcast)) and op.kind not in WIDTH_MATTERS:
            (result,) = super().rewrite(op, narrowed)
        else:
            return super().rewrite(op, operands)
        return [builder.cast(result, op.result.dtype)]

    def _narrow_loop(self, op: For) -> Sequence[Value]:
        builder = self.builder
        start, stop = (builder.cast(self.mapped[bound], int32) for bound in (op.start, op.stop))
        initial = [self.mapped[value] for value in op.initial]
        index = Value(int32)
        carried = [Value(value.dtype, value.shape) for value in op.carried]
        with builder.inside(Region([index, *carried])) as body:
            self.mapped[op.index] = builder.cast(index, int64)
            self.mapped.update(zip(op.carried, carried, strict=True))
            self.inline(op.body.ops)
        builder.location = op.location
        return builder.insert(op.with_operands([start, stop, *initial], [body]), types_of(op.results)).results
