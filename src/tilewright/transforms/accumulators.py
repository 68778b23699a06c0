"""Has loops and branches pass on a sum of products in the products' own shape.

A sum of shape (1, M, N) is otherwise reshaped round each product, and waits for it there.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir.core import Label, Op, Shape, Value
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
        shapes = self.shapes[op.label]
        if isinstance(op, For):
            results = self.rebuild(op, [*operands[:2], *self._reshaped(operands[2:], shapes)], lambda: self._trip(op))
        else:
            branch = op.with_operands(operands, [self.copy(region) for region in op.regions])
            self.builder.location = op.location
            types = [(result.dtype, shape) for result, shape in zip(op.results, shapes, strict=True)]
            results = self.builder.insert(branch, types).results
        return self._reshaped(results, [result.shape for result in op.results])

    def _trip(self, loop: For) -> None:
        for carried in loop.carried:
            self.mapped[carried] = self.builder.reshape(self.mapped[carried], carried.shape)
        self.inline(loop.body.ops)

    def _reshaped(self, values: Sequence[Value], shapes: Sequence[Shape]) -> list[Value]:
        return [self.builder.reshape(value, shape) for value, shape in zip(values, shapes, strict=True)]
