"""Has loops and branches pass on a sum of products in the products' own shape.

A sum of shape (1, M, N) is otherwise reshaped round each product, and waits for it there.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir.core import Label, Op, Region, Shape, Value
from tilewright.ir.ops.control import Exit, For, If
from tilewright.ir.ops.tiles import Dot, Reshape
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter


def reshape_accumulators(program: Program) -> Program:
    controls = {op.label: op for op in program.body.walk() if isinstance(op, For | If)}
    shapes: dict[Value, Shape] = {}
    changed: dict[Label, list[Shape]] = {}
    for op in program.body.walk():
        if isinstance(op, Reshape) and isinstance(op.source.op, Dot):
            shapes[op.result] = op.source.shape
        elif isinstance(op, Exit) and op.target in controls and not shapes.keys().isdisjoint(op.values):
            control = controls[op.target]
            for result, value in zip(control.results, op.values, strict=True):
                if value in shapes:
                    shapes[result] = shapes[value]
            changed[op.target] = [shapes.get(result, result.shape) for result in control.results]
    return _Reshaper(changed).run(program) if changed else program


class _Reshaper(Rewriter):
    def __init__(self, shapes: dict[Label, list[Shape]]) -> None:
        super().__init__()
        self.shapes = shapes

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, Exit) and op.target in self.shapes:
            operands = self._reshaped(operands, self.shapes[op.target])
        if not isinstance(op, For | If) or op.label not in self.shapes:
            return super().rewrite(op, operands)
        types = [(result.dtype, shape) for result, shape in zip(op.results, self.shapes[op.label], strict=True)]
        old_shapes = [result.shape for result in op.results]
        if isinstance(op, For):
            operands[2:] = self._reshaped(operands[2:], self.shapes[op.label])
            with self.builder.inside(Region([Value(*each) for each in (op.index.type, *types)])) as body:
                self.mapped.update(zip(op.body.params, self._reshaped(body.params, [(), *old_shapes]), strict=True))
                self.inline(op.body.ops)
            regions = [body]
        else:
            regions = [self.copy(region) for region in op.regions]
        self.builder.location = op.location
        return self._reshaped(self.builder.insert(op.with_operands(operands, regions), types).results, old_shapes)

    def _reshaped(self, values: Sequence[Value], shapes: Sequence[Shape]) -> list[Value]:
        return [self.builder.reshape(value, shape) for value, shape in zip(values, shapes, strict=True)]
