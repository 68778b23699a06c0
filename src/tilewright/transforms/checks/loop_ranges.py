"""Settles a `for` loop's checks before it, by looking at its first and last trips.

That is enough for an index that only rises or only falls with the loop's: a chain of operations, each of which has one
operand that varies. If every link fits in 32 bits at both ends, none wraps in between.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from tilewright.dtypes import int32, int64
from tilewright.ir.builder import Builder
from tilewright.ir.core import Effect, Op, Value
from tilewright.ir.ops.control import For
from tilewright.ir.ops.faults import Check
from tilewright.ir.ops.values import Apply, Cast

_LOWEST, _HIGHEST = int32.limits
_MAX_LINKS = 6  # each costs a few comparisons before the loop


class LoopRange(NamedTuple):
    loop: For
    invariants: list[Op]  # in the loop, but the same in every trip
    chains: dict[Check, list[Op]]  # from the loop's index to each check's, unless that does not vary


def loop_range(loop: For, candidates: list[Check]) -> LoopRange | None:
    """Find those of the candidates that the loop's ends would settle."""
    varying = {param for op in loop.walk() for region in op.regions for param in region.params}
    invariants = []
    for op in loop.body.walk():
        if op.effects is Effect.NONE and varying.isdisjoint(op.operands):
            invariants.append(op)
        else:
            varying.update(op.results)
    found = {check: _chain(check.index, loop.index, varying) for check in candidates if check.limit not in varying}
    chains = {check: chain for check, chain in found.items() if chain is not None}
    return LoopRange(loop, invariants, chains) if chains and abs(loop.step) <= _HIGHEST else None


def _chain(value: Value, index: Value, varying: set[Value]) -> list[Op] | None:
    chain: list[Op] = []
    while value in varying and value is not index:
        sources = [operand for operand in value.op.operands if operand in varying]
        if len(sources) != 1 or not _is_monotonic(value.op, sources[0]):
            return None
        chain.insert(0, value.op)
        value = sources[0]
    return chain if sum(isinstance(op, Apply) for op in chain) <= _MAX_LINKS else None


def _is_monotonic(op: Op, source: Value) -> bool:
    if not isinstance(op, Apply | Cast) or not {source.dtype, op.result.dtype} <= {int32, int64}:
        return False
    if op.kind in ("floordiv", "shr", "shl"):
        amount = op.operands[1].constant
        return amount is not None and 0 < amount < (_HIGHEST if op.kind == "floordiv" else 31)
    return op.kind in ("cast", "add", "sub", "neg", "mul")


def passes_throughout(builder: Builder, found: LoopRange, mapped: Mapping[Value, Value]) -> Value:
    """Whether the checks pass in every trip, and the bounds and links fit in 32 bits. The invariants are `mapped`."""
    loop, step = found.loop, abs(found.loop.step)
    bounds = [builder.cast(mapped[bound], int64) for bound in (loop.start, loop.stop)]
    start, stop = bounds
    if loop.step > 0:
        is_empty = builder.le(stop, start)
        span = builder.sub(builder.sub(stop, 1), start)
        ends = [start, builder.sub(builder.sub(stop, 1), builder.mod(span, step))]
    else:
        is_empty = builder.le(start, stop)
        span = builder.sub(builder.sub(start, 1), stop)
        ends = [builder.add(builder.add(stop, 1), builder.mod(span, step)), start]

    conditions = []
    for check, chain in found.chains.items():
        if not chain and check.index is not loop.index:
            indices = [builder.cast(mapped[check.index], int64)]
        else:
            indices, source = ends, loop.index
            for op in chain:
                if isinstance(op, Apply):
                    fixed = {x: builder.cast(mapped[x], int64) for x in op.inputs if x is not source}
                    indices = [builder.apply(op.kind, *(fixed.get(x, end) for x in op.inputs)) for end in indices]
                    conditions += [_fits(builder, x) for x in (*indices, *(fixed.values() if op.kind == "mul" else ()))]
                source = op.result
        limit = builder.cast(mapped[check.limit], int64)
        conditions += [is_within(builder, index, limit) for index in indices]
    passes = builder.or_(is_empty, functools.reduce(builder.and_, conditions))
    return functools.reduce(builder.and_, [*(_fits(builder, bound) for bound in bounds), passes])


def is_within(builder: Builder, index: Value, limit: Value) -> Value:
    """Whether 0 <= index < limit, in a form from which the range analysis learns both."""
    return builder.and_(builder.le(0, index), builder.lt(index, limit))


def _fits(builder: Builder, value: Value) -> Value:
    if isinstance(value.op, Cast) and value.op.source.dtype is int32:
        return builder.true()
    return builder.and_(builder.le(_LOWEST, value), builder.le(value, _HIGHEST))
