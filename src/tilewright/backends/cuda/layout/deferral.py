"""Has each thread keep its own share of a loop's running reduction, so that the threads meet once, after the loop.

for k:                              for k:
    total += tile(k).sum()    ->        own += the sum of this thread's elements of tile(k)
                                    total += own.sum()

A thread's share takes as many registers as its copy of the total did.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.backends.cuda.layout.reductions import combined_bits, result_layout
from tilewright.backends.cuda.remarks import Remarks
from tilewright.ir.builder import Builder
from tilewright.ir.core import Op, Region, Value, users
from tilewright.ir.layout import Layout, log2
from tilewright.ir.ops.control import Exit, For
from tilewright.ir.ops.parts import identity
from tilewright.ir.ops.scheduled import Product
from tilewright.ir.ops.tiles import Reduce, Reshape
from tilewright.ir.ops.values import Apply
from tilewright.ir.rewrite import prune
from tilewright.transforms.accumulation import ASSOCIATIVE


class _Running(NamedTuple):
    """A carried value that each trip only combines with `term`, which is a reduction's result in some shape."""

    slot: int
    kind: str
    term: Value


def defer_reductions(body: Region, layouts: dict[Value, Layout], remarks: Remarks) -> None:
    """Skip kernels with products: a row of a product lies within a few lanes, so it is cheap to reduce."""
    if body.find(Product) or body.looped().isdisjoint(body.find(Reduce)):
        return
    for region in [body, *(region for op in body.walk() for region in op.regions)]:
        for loop in [op for op in region.ops if isinstance(op, For) and _has_one_end(op)]:
            for reduce in [op for op in loop.body.ops if isinstance(op, Reduce)]:
                layout, found = layouts.get(reduce.tiles[0]), _running_totals(loop, reduce)
                if layout and found and not set(layout.threads).isdisjoint(combined_bits(reduce)):
                    remarks.note(reduce, "each thread reduces its own elements, and they meet only after the loop")
                    at = region.ops.index(loop)
                    region.ops[at : at + 1] = _Deferral(layouts, loop, reduce, found).run(layout)
    prune(body)


def _has_one_end(loop: For) -> bool:
    return [jump for jump in loop.body.find(Exit) if jump.target is loop.label] == loop.body.ops[-1:]


def _running_totals(loop: For, reduce: Reduce) -> list[_Running] | None:
    """Match each result of `reduce` to a running total, or return None: any other use needs the full reduction."""
    readers, end, count = users(loop.body), loop.body.ops[-1], len(reduce.tiles)

    def only_user(value: Value) -> Op | None:
        return readers[value][0] if len(readers.get(value, ())) == 1 else None

    found = []
    for at, (term, combined) in enumerate(zip(reduce.results, reduce.combine.ops[-1].operands, strict=True)):
        kind = combined.op.kind
        if kind not in ASSOCIATIVE or combined.op.operands != reduce.combine.params[at::count]:
            return None
        while isinstance(step := only_user(term), Reshape):
            term = step.result
        if not isinstance(step, Apply) or step.kind != kind or only_user(step.result) is not end:
            return None
        slot = end.operands.index(step.result)
        if only_user(loop.carried[slot]) is not step:
            return None
        found.append(_Running(slot, kind, term))
    return found if reduce.commutative else None


class _Deferral:
    """Defers one reduction. Each index bit becomes an axis, so that the register bits can be reduced alone."""

    def __init__(self, layouts: dict[Value, Layout], loop: For, reduce: Reduce, totals: list[_Running]) -> None:
        self.layouts, self.loop, self.reduce, self.totals = layouts, loop, reduce, totals
        self.rank, self.before = log2(reduce.tiles[0].size), Region()
        self.builder = Builder(Region(), share=False)
        self.builder.location = reduce.location

    def run(self, layout: Layout) -> list[Op]:
        """Rewrite the loop in place, and return it with the operations that go before and after it."""
        builder, loop, bits = self.builder, self.loop, combined_bits(self.reduce)
        with builder.inside(Region()) as trip:
            tiles = [self._placed(Reshape(tile), tile, (2,) * self.rank, layout) for tile in self.reduce.tiles]
            own = self._reduced(tiles, [bit for bit in bits if bit in layout.registers])
            starts, results = [loop.initial[x.slot] for x in self.totals], [loop.results[x.slot] for x in self.totals]
            shares = [self._carry(total, term) for total, term in zip(self.totals, own, strict=True)]
        at = loop.body.ops.index(self.reduce)
        loop.body.ops[at:at] = trip.ops
        met = self._reduced(shares, [bit for bit in bits if bit not in layout.registers])
        for total, start, result, whole in zip(self.totals, starts, results, met, strict=True):
            term = self._placed(Reshape(whole), whole, total.term.shape, self.layouts[whole])
            last = builder.insert(Apply(total.kind, [start, term]))
            last.results, result.op = [result], last
        return [*self.before.ops, loop, *builder.region.ops]

    def _carry(self, total: _Running, term: Value) -> Value:
        """Have the loop carry each thread's partial result in place of the total, and return the final ones."""
        loop, layout, end = self.loop, self.layouts[term], self.loop.body.ops[-1]
        assert isinstance(end, Exit)
        carried, result = Value(*term.type), Value(*term.type, loop)
        self.layouts[carried] = self.layouts[result] = layout
        end.values[total.slot] = self._placed(Apply(total.kind, [carried, term]), term, term.shape, layout)
        loop.body.params[1 + total.slot] = carried
        loop.results = [result if slot == total.slot else old for slot, old in enumerate(loop.results)]
        with self.builder.inside(self.before):
            nothing = self.builder.const(identity(total.kind, term.dtype), term.dtype)
            loop.initial[total.slot] = self.builder.broadcast(nothing, term.shape)
        return result

    def _reduced(self, tiles: list[Value], bits: Sequence[int]) -> list[Value]:
        if not bits:
            return tiles
        axes = sorted(self.rank - 1 - log2(bit) for bit in bits)
        reduce = self.builder.reduce_together([total.kind for total in self.totals], tiles, axes)
        self.layouts |= dict.fromkeys(reduce.results, result_layout(reduce, self.layouts[tiles[0]]))
        return list(reduce.results)

    def _placed(self, op: Op, like: Value, shape: tuple[int, ...], layout: Layout) -> Value:
        result = self.builder.result(op, like.dtype, shape)
        if shape:
            self.layouts[result] = layout
        return result
