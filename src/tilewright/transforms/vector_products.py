"""Writes a product with a vector as `(w * x).sum()`, where tensor cores cannot take it.

The engines give each thread some of the result and all of K, and such a result is too small to share out.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dtypes import float32, float64
from tilewright.ir.core import Op, Value, users
from tilewright.ir.ops.tiles import Dot, Reshape, is_zeros
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter

_MAX_ELEMENTS = 16384  # of the matrix, which threads then hold


def expand_vector_products(program: Program) -> Program:
    return _Expander(program).run(program) if has_only_vector_products(program) else program


def has_only_vector_products(program: Program) -> bool:
    """Whether a loop has such products, and the kernel no others, so that it can be scheduled as any that streams."""
    dots = program.body.find(Dot)
    return all(map(_suits, dots)) and not program.body.looped().isdisjoint(dots)


def _suits(dot: Dot) -> bool:
    rows, columns = dot.result.shape[-2:]
    has_vector = columns == 1 or (rows == 1 and dot.left.dtype in (float32, float64))
    is_plain = is_zeros(dot.accumulator) and not dot.subtracts
    return has_vector and is_plain and max(dot.left.size, dot.right.size) <= _MAX_ELEMENTS


class _Expander(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.users = users(program.body)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, Dot):
            return super().rewrite(op, operands)
        builder, dtype, rank = self.builder, op.result.dtype, len(op.result.shape)
        left, right = (builder.cast(operand, dtype) for operand in operands[:2])
        matrix, vector, axis = (left, right, rank - 1) if right.shape[-1] == 1 else (right, left, rank - 2)
        turned = builder.reshape(vector, (*vector.shape[:-2], vector.shape[-1], vector.shape[-2]))
        terms = builder.mul(matrix, builder.broadcast(turned, matrix.shape))
        total = builder.reduce("add", terms, (axis,))
        return [total if self._is_only_added(op.result) else builder.add(operands[2], total)]  # or it could be -0.0

    def _is_only_added(self, value: Value) -> bool:
        readers = self.users.get(value, [])
        return all(self._is_only_added(op.result) if isinstance(op, Reshape) else op.kind == "add" for op in readers)
