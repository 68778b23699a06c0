"""Schedules products that start from zero in each trip, and that threads then add to a running sum.

    acc += (a @ b) * scale

A GEMM with block scales has this form. `partial_sums` gives it to float8 products without scales.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir.builder import Builder
from tilewright.ir.core import Op, Region, Value, users
from tilewright.ir.ops.scheduled import (
    AsyncDot,
    JoinParts,
    Product,
    ReadShared,
    Release,
    StageTile,
    WaitAgain,
    WaitFull,
)
from tilewright.ir.ops.tiles import Broadcast, Dot, Rearrangement, Reshape, is_zeros
from tilewright.ir.ops.values import Pointwise
from tilewright.ir.rewrite import upstream
from tilewright.ir.scheduled import ScheduledProgram

_ACCUMULATING = ("add", "sub", "fma", "maximum", "minimum")
_MOST_KEPT = 16  # registers that scales may hold from one part of a product to the next


def promotion_of(dot: Dot | Product, readers: dict[Value, list[Op]]) -> list[Op]:
    """The element-wise operations that add a product to a running sum, if it starts from zero and has no other use."""
    chain: list[Op] = []
    value = dot.result
    while is_zeros(dot.accumulator) and len(set(readers.get(value, ()))) == 1:
        op = readers[value][0]
        if not isinstance(op, Pointwise):
            break
        chain.append(op)
        if others := _whole_tiles(op, beside=value):
            return chain if len(others) == 1 and op.kind in _ACCUMULATING else []
        value = op.result
    return []


def sum_of(dot: Dot, promotion: Sequence[Op]) -> Value:
    """The tile that a product is added to."""
    return _whole_tiles(promotion[-1], beside=[dot, *promotion][-2].result)[0]


def _whole_tiles(op: Op, beside: Value) -> list[Value]:
    return [x for x in op.operands if x is not beside and x.shape and not _is_broadcast(x)]


def _is_broadcast(tile: Value) -> bool:
    """Whether it is made from smaller tiles alone, as the product of a row's scale and a column's is."""
    sources = tile.op.operands if isinstance(tile.op, Pointwise) else [tile]
    return all(isinstance(x.op, Broadcast) for x in sources if x.shape)


def schedule_promotions(kernel: ScheduledProgram) -> None:
    """Start each such product early. If it does not fit in registers beside its sum, it goes there part by part."""
    body = kernel.program.body
    readers, looped = users(body), body.looped()
    for region in [region for op in body.walk() if op in looped for region in op.regions]:
        for dot in [op for op in region.ops if isinstance(op, AsyncDot)]:
            chain = promotion_of(dot, readers)
            if chain and all(op in region.ops for op in chain):
                _start_before_scales(region, dot)
                if dot.mma.parts > 1:
                    _split(kernel, region, dot, chain)


def _start_before_scales(region: Region, dot: AsyncDot) -> None:
    """Move the product above the reads and arithmetic that it does not need, so that those overlap with it."""
    stop = start = region.ops.index(dot)
    while start and isinstance(region.ops[start - 1], Pointwise | Rearrangement | StageTile | ReadShared):
        start -= 1
    needed = upstream(region, [dot.result])
    region.ops[start : stop + 1] = sorted(region.ops[start : stop + 1], key=lambda op: op not in needed)


def _read_for_each_part(kernel: ScheduledProgram, between: Sequence[Op], chain: Sequence[Op]) -> set[Op]:
    """Find the reads to repeat in each part, and their users. A scale for each column is too large to keep."""
    found: set[Op] = set()
    for op in between:
        is_large = isinstance(op, ReadShared) and kernel.layouts[op.result].count > _MOST_KEPT
        follows = isinstance(op, Pointwise | Rearrangement) and any(x.op in found for x in op.operands)
        if op not in chain and (is_large or follows):
            found.add(op)
    return found


def _wait_before(kernel: ScheduledProgram, ops: list[Op], first: Op, dot: AsyncDot, user: Op) -> None:
    """Have the product's first use, and so the wait for it, come before `first`, whose result then lives briefly."""
    if ops.index(first) < ops.index(user):
        same = Reshape(dot.result)
        kernel.layouts[same.add_result(*dot.result.type)], same.location = kernel.layouts[dot.result], dot.location
        user.set_operands([same.result if operand is dot.result else operand for operand in user.operands])
        ops.insert(ops.index(first), same)


def _split(kernel: ScheduledProgram, region: Region, dot: AsyncDot, chain: Sequence[Op]) -> None:
    """Issue the product and its promotion once for each part, and join the results.

    The original operations become the first part. What they give in another part's registers is never used.
    """
    start, stop = region.ops.index(dot), region.ops.index(chain[-1]) + 1
    between = region.ops[start + 1 : stop]
    if any(op.regions or isinstance(op, Product | WaitFull) for op in between):
        return
    stages = [factor.op.stage for factor in dot.factors if isinstance(factor.op, StageTile)]
    again = _read_for_each_part(kernel, between, chain)
    read = [op.tile.op.stage for op in again if isinstance(op, ReadShared) and isinstance(op.tile.op, StageTile)]
    releases = [op for op in between if isinstance(op, Release) and op.stage in (*stages, *read)]
    if again:
        _wait_before(kernel, between, next(op for op in between if op in again), dot, chain[0])
    builder, total = Builder(Region(), share=False), chain[-1].result
    dot.part, parts = 0, [total]
    repeated = [dot, *(op for op in between if op in chain or op in again or dot.result in op.operands)]
    for part in range(1, dot.mma.parts):
        copies: dict[Value, Value] = {}
        builder.region.ops += [WaitAgain(stage) for stage in stages[:1]]  # or ptxas starts it before the last is added
        for op in repeated:
            copy = op.with_operands([copies.get(operand, operand) for operand in op.operands])
            builder.location = op.location
            copies[op.result] = builder.result(copy, *op.result.type)
            kernel.layouts[copy.result] = kernel.layouts[op.result]
            if isinstance(copy, AsyncDot):
                copy.part = part
                builder.region.ops += releases if part == dot.mma.parts - 1 and not again else []
        parts.append(copies[total])
    builder.region.ops += releases if again else []
    joined = builder.result(JoinParts(parts), *total.type)
    kernel.layouts[joined] = kernel.layouts[total]
    for op in (inner for later in region.ops[stop:] for inner in later.walk()):
        op.set_operands([joined if operand is total else operand for operand in op.operands])
    # Without a wait after the first part too, ptxas would wait for the scales between that part's instructions.
    kept = [*(WaitAgain(stage) for stage in stages[:1]), *(op for op in between if op not in releases)]
    region.ops[start + 1 : stop] = [*kept, *builder.region.ops]
