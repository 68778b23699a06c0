"""Gives a loop whose range can be checked before it a copy without those checks, with the original as fallback."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dtypes import int32
from tilewright.ir.builder import Builder
from tilewright.ir.core import Effect, Op, Region, Value, types_of
from tilewright.ir.ops.control import AnyLoop, For
from tilewright.ir.ops.faults import Check
from tilewright.ir.ops.memory import Allocate
from tilewright.ir.rewrite import Rewriter
from tilewright.transforms.checks.loop_ranges import LoopRange, loop_range, passes_throughout

_MAX_COPIED_OPS = 400


class LoopCopier(Rewriter):
    def __init__(self, builder: Builder | None = None) -> None:
        super().__init__(builder)
        self.before_loop: set[int] = set()  # the sites that are checked once for all trips
        self.settled: set[Check] = set()  # before the loop that is being copied
        self._links: set[Op] = set()  # of their indices, which fit in 32 bits

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        builder = self.builder
        if op in self.settled:
            return [builder.true()]
        if op in self._links:
            narrowed = [builder.cast(operand, int32) for operand in operands]
            (link,) = narrowed if op.kind == "cast" else super().rewrite(op, narrowed)
            return [builder.cast(link, op.result.dtype)]
        return self.versions_of(op) if isinstance(op, For) else super().rewrite(op, operands)

    def versions_of(self, loop: For) -> Sequence[Value]:
        found = loop_range(loop, loop.body.find(Check)) if may_copy(loop) else None
        if found is None:
            return self.copy_without(loop, None)
        sides = (lambda: self.copy_without(loop, found)), (lambda: self.copy_without(loop, None))
        return self.builder.branch(self.test(found), *sides)

    def test(self, found: LoopRange) -> Value:
        Rewriter.inline(self, found.invariants)  # which start no stretch
        self.builder.location = found.loop.location
        self.before_loop.update(check.site for check in found.chains)
        return passes_throughout(self.builder, found, self.mapped)

    def copy_without(self, loop: For, found: LoopRange | None, extra: Sequence[Value] = ()) -> Sequence[Value]:
        """Leave out the checks that were `found` to pass. The copy also carries `extra`."""
        builder, chains, saved = self.builder, found.chains if found else {}, (self.settled, self._links)
        self.settled, self._links = self.settled | set(chains), self._links.union(*chains.values())
        start, stop = (builder.cast(self.mapped[x], int32 if found else x.dtype) for x in (loop.start, loop.stop))
        initial = [*(self.mapped[value] for value in loop.initial), *extra]
        with builder.inside(Region([Value(*value.type) for value in (start, *initial)])) as body:
            self.mapped.update(zip(loop.body.params, body.params, strict=False))
            self.mapped[loop.index] = builder.cast(body.params[0], loop.index.dtype)
            self.fill(loop, body.params[len(loop.body.params) :])
        self.settled, self._links = saved
        builder.location = loop.location
        return builder.insert(For(start, stop, initial, body, loop.label, loop.step), types_of(initial)).results

    def fill(self, loop: AnyLoop, extra: Sequence[Value]) -> None:
        """Emit a copy's body, which sees these values of what else it carries."""
        self.inline(loop.body.ops)


def may_copy(loop: For) -> bool:
    """Whether threads may take different copies of it. Only innermost loops do, so that copies cannot multiply."""
    inner = list(loop.body.walk())
    waits = any(
        Effect.SYNCHRONIZES in op.effects or (isinstance(op, Allocate) and op.root.space == "shared") for op in inner
    )
    return not waits and len(inner) <= _MAX_COPIED_OPS and not any(op.is_loop for op in inner)
