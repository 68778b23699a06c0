"""Fuses `c + a * b` and `c + a @ b`.

The CUDA compiler is not allowed to fuse by itself: it may do so differently in two threads that hold copies of one
value, and they could then disagree at a branch that has a barrier in it.
"""

from collections.abc import Sequence

from tilewright.ir.core import Op, Value, users
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter


class _Fuser(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.users = users(program.body)
        self.home = {inner: region for op in program.body.walk() for region in op.regions for inner in region.ops}

    def only_for(self, value: Value, user: Op) -> bool:
        return self.users[value] == [user] and self.home.get(value.op) is self.home.get(user)

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        fused = (self.into_product(op, args) or self.into_multiply(op, args)) if op.kind in ("add", "sub") else None
        return [fused] if fused else super().rewrite(op, args)

    def into_product(self, op: Op, args: list[Value]) -> Value | None:
        for side in (1, 0) if op.kind == "add" else ():
            value, user = op.args[side], op
            if value.op.kind == "reshape" and self.only_for(value, user):
                value, user = value.op.args[0], value.op
            if value.op.kind == "dot" and self.only_for(value, user) and value.size == op.result.size:
                left, right, addend = value.op.args
                if addend.op.kind == "broadcast" and addend.op.args[0].constant == 0:
                    builder = self.builder
                    other = builder.reshape(builder.broadcast(args[1 - side], op.result.shape), value.shape)
                    total = builder.pure(
                        "dot", [self.mapped[left], self.mapped[right], other], value.dtype, value.shape
                    )
                    return builder.reshape(total, op.result.shape)
        return None

    def into_multiply(self, op: Op, args: list[Value]) -> Value | None:
        for side, value in enumerate(op.args):
            fusable = value.op.kind == "mul" and value.dtype.is_float and value.shape == op.result.shape
            if fusable and self.only_for(value, op):
                terms = [*(self.mapped[arg] for arg in value.op.args), args[1 - side]]
                if op.kind == "sub":
                    negated = 2 if side == 0 else 1
                    terms[negated] = self.builder.apply("neg", terms[negated])
                return self.builder.apply("fma", *terms)
        return None


def fuse(program: Program) -> Program:
    return _Fuser(program).run(program)
