"""Turns the branches of a combining function into selects, so that it can run on many elements at once."""

from collections.abc import Sequence

from tilewright.dtypes import bool_
from tilewright.errors import CompileError
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.ops.control import Exit, If, Scope
from tilewright.ir.ops.tiles import BlockIndex
from tilewright.ir.ops.values import Const, LaunchArgument, Pointwise
from tilewright.ir.rewrite import Rewriter


class _Predicator(Rewriter):
    """If-conversion: runs every region, and lets each exit take effect only under the predicate that reaches it."""

    def __init__(self) -> None:
        super().__init__()
        self.active = self.builder.true()
        self.arrived: dict[Label, tuple[Value, list[Value]]] = {}  # whether an exit got there, and with what values

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, Exit):
            self._arrive(op.target, operands)
            return []
        if isinstance(op, If):
            (condition,) = operands
            return self._flatten(op, [condition, self.builder.apply("not", condition)])
        if isinstance(op, Scope):
            return self._flatten(op, [self.active])
        if not isinstance(op, Pointwise | Const | LaunchArgument | BlockIndex) or op.result.shape:
            message = "a combining function can only compute with scalars: no loops, tiles, memory or checks"
            raise CompileError(message, "Move this outside the function.", op.location)
        return super().rewrite(op, operands)

    def _arrive(self, target: Label, values: list[Value]) -> None:
        builder = self.builder
        reached, earlier = self.arrived.get(target, (builder.const(False, bool_), values))
        merged = [builder.where(self.active, new, old) for new, old in zip(values, earlier, strict=True)]
        self.arrived[target] = builder.or_(reached, self.active), merged

    def _flatten(self, op: If | Scope, conditions: list[Value]) -> list[Value]:
        entered = self.active
        for condition, region in zip(conditions, op.regions, strict=True):
            self.active = self.builder.and_(entered, condition)
            self.inline(region.ops)
        self.active, results = self.arrived.get(op.label, (entered, []))
        return results


def without_branches(region: Region, label: Label) -> Region:
    """Rewrite `region`, which leaves by exits to `label`, as straight-line code with one exit."""
    predicator = _Predicator()
    predicator.mapped = {operand: operand for op in region.walk() for operand in op.operands}
    predicator.builder.region.params = region.params
    predicator.inline(region.ops)
    _, results = predicator.arrived[label]
    predicator.builder.exit(label, results)
    return predicator.builder.region
