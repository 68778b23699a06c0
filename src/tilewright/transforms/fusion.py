"""Fuses `c + a * b` and `c + a @ b`, and the same with a minus sign, and a load of words with their reinterpretation.

The CUDA compiler is not allowed to fuse by itself: it may do so differently in two threads that hold copies of one
value, and they could then disagree at a branch that has a barrier in it.
"""

from collections.abc import Sequence

from tilewright.ir.core import Op, Value, users
from tilewright.ir.ops.memory import Load
from tilewright.ir.ops.tiles import Broadcast, Dot, Reshape, is_zeros
from tilewright.ir.ops.values import Apply, Bitcast
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter


def fuse(program: Program) -> Program:
    return _Fuser(program).run(program)


class _Fuser(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.users = users(program.body)
        self.home = {inner: region for op in program.body.walk() for region in op.regions for inner in region.ops}

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, Apply) and op.kind in ("add", "sub"):
            fused = self._into_product(op) or self._into_multiply(op)
            if fused:
                return [fused]
        if isinstance(op, Load) and (bitcast := self._reinterpreting(op.result)):
            view, fill, *offsets = operands
            load = Load(view, self.builder.bitcast(fill, bitcast.result.dtype), offsets, op.forward)
            return [self.builder.result(load, *bitcast.result.type)]
        if isinstance(op, Bitcast):
            return [self.builder.bitcast(operands[0], op.result.dtype)]
        return super().rewrite(op, operands)

    def _reinterpreting(self, words: Value) -> Bitcast | None:
        """The parts of complex numbers are loaded as words. As floats, a product can read them where they land."""
        user, *others = self.users.get(words, [None])
        is_part = isinstance(words.op, Load) and words.op.root.element.kind == "complex"
        return user if is_part and isinstance(user, Bitcast) and not others else None

    def _is_only_for(self, value: Value, user: Op) -> bool:
        return self.users[value] == [user] and self.home.get(value.op) is self.home.get(user)

    def _into_product(self, op: Apply) -> Value | None:
        (first, second), mapped = op.inputs, self.mapped
        if op.kind == "sub":
            return self._accumulate(op, second, mapped[first], subtracts=True)
        return self._accumulate(op, second, mapped[first]) or self._accumulate(op, first, mapped[second])

    def _accumulate(self, op: Apply, term: Value, total: Value, *, subtracts: bool = False) -> Value | None:
        """If `term` is a product that starts from zero, or a sum of such, start them from `total` instead."""
        products = self._products_in(term, op, subtracts)
        # A broadcast is no cheaper to copy than to add, and ptxas would wait for earlier products before the copies.
        is_broadcast = not total.shape or (isinstance(total.op, Broadcast) and not is_zeros(total))
        if not products or is_broadcast:
            return None
        builder, shape = self.builder, op.result.shape
        for dot, is_negated in products:
            accumulator = builder.reshape(builder.broadcast(total, shape), dot.result.shape)
            fused = Dot(self.mapped[dot.left], self.mapped[dot.right], accumulator, is_negated)
            total = builder.reshape(builder.shared(fused, *dot.result.type), shape)
        return total

    def _products_in(self, term: Value, op: Apply, subtracts: bool) -> list[tuple[Dot, bool]]:
        """A sum's terms in order, or none unless all are products. An unrolled sum is too deep for recursion."""
        pending: list[tuple[Value, Op, bool]] = [(term, op, subtracts)]
        products = []
        while pending:
            term, user, subtracts = pending.pop()
            if term.op.kind in ("add", "sub") and self._is_only_for(term, user) and term.shape == op.result.shape:
                first, second = term.op.operands
                pending += [(second, term.op, subtracts ^ (term.op.kind == "sub")), (first, term.op, subtracts)]
            elif product := self._as_product(term, user, subtracts):
                products.append(product)
            else:
                return []
        return products

    def _as_product(self, term: Value, user: Op, subtracts: bool) -> tuple[Dot, bool] | None:
        """The product from zero that `term` is, but for its shape and its sign, and whether it is subtracted."""
        size = user.result.size
        while self._is_only_for(term, user) and (isinstance(term.op, Reshape) or term.op.kind == "neg"):
            subtracts ^= term.op.kind == "neg"
            user, (term,) = term.op, term.op.operands
        dot = term.op
        if not isinstance(dot, Dot) or not self._is_only_for(term, user) or term.size != size:
            return None
        if not is_zeros(dot.accumulator) or (subtracts and not term.dtype.is_float):  # wgmma negates only floats
            return None
        return dot, subtracts

    def _into_multiply(self, op: Apply) -> Value | None:
        for side, (term, other) in enumerate([op.inputs, op.inputs[::-1]]):
            is_product = term.op.kind == "mul" and term.dtype.is_float and term.shape == op.result.shape
            if is_product and self._is_only_for(term, op):
                a, b, c = (self.mapped[value] for value in (*term.op.operands, other))
                if op.kind == "sub" and side == 0:
                    c = self.builder.apply("neg", c)
                elif op.kind == "sub":
                    b = self.builder.apply("neg", b)
                return self.builder.apply("fma", a, b, c)
        return None
