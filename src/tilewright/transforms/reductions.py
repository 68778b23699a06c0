"""Merges reductions that do not depend on one another, so that the warps meet once for all of them."""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.core import Effect, Label, Op, Region
from tilewright.ir.ops.control import Control, Exit
from tilewright.ir.ops.tiles import Dot, Reduce
from tilewright.ir.program import Program
from tilewright.ir.rewrite import Rewriter

SMALL_RESULT = 512  # elements, up to which a reduction waits for longer than it takes to exchange them
_MOST_TILES = 4  # in one reduction, since all are then alive together


def merge_reductions(program: Program) -> Program:
    """Not beside products, whose rows each lie within a warp."""
    if len(program.body.find(Reduce)) < 2 or program.body.find(Dot):
        return program
    body = Rewriter().run(program).body  # a copy, to change in place
    for region in [body, *(region for op in body.find(Control) for region in op.regions)]:
        while any(_merge_with_later(region, at) for at in range(len(region.ops))):
            pass
    return replace(program, body=body)


def _merge_with_later(region: Region, at: int) -> bool:
    """What needs the first one's result moves down with it."""
    first, moved = region.ops[at], list[Op]()
    if not isinstance(first, Reduce) or not first.commutative or first.results[0].size > SMALL_RESULT:
        return False
    waiting = set(first.results)
    for end, op in enumerate(region.ops[at + 1 :], at + 1):
        depends = any(not waiting.isdisjoint(inner.operands) for inner in op.walk())
        if not depends and isinstance(op, Reduce) and _are_alike(first, op):
            between = [each for each in region.ops[at + 1 : end] if each not in moved]
            region.ops[at : end + 1] = [*between, _merged(first, op), *moved]
            return True
        if isinstance(op, Control | Exit) or (depends and op.effects is not Effect.NONE):
            return False
        if depends:
            moved.append(op)
            waiting.update(op.results)
    return False


def _are_alike(a: Reduce, b: Reduce) -> bool:
    fits = b.commutative and len(a.tiles) + len(b.tiles) <= _MOST_TILES
    return fits and (a.axes, a.tiles[0].shape) == (b.axes, b.tiles[0].shape)


def _merged(a: Reduce, b: Reduce) -> Reduce:
    m, n, label = len(a.tiles), len(b.tiles), Label()
    combine = Region([*a.combine.params[:m], *b.combine.params[:n], *a.combine.params[m:], *b.combine.params[n:]])
    (*first, a_exit), (*second, b_exit) = a.combine.ops, b.combine.ops
    combine.ops = [*first, *second, Exit([*a_exit.operands, *b_exit.operands], label)]
    merged = Reduce([*a.tiles, *b.tiles], combine, label, a.axes, commutative=True)
    merged.location, merged.results = b.location, [*a.results, *b.results]
    for result in merged.results:
        result.op = merged
    return merged
