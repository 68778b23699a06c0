"""What rotation and early products both ask of a loop."""

from __future__ import annotations

from collections.abc import Collection

from tilewright.backends.cuda.remarks import Refusal
from tilewright.backends.cuda.schedule.choices import Choices
from tilewright.ir.core import Op, Region
from tilewright.ir.ops.faults import Check, Fallible, Require
from tilewright.ir.ops.memory import MemoryAccess
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.rewrite import downstream, has_effect, upstream


def independent_products(trip: Region, dots: Collection[Dot]) -> list[Dot]:
    """Those that need the result of none of the trip's products."""
    later = downstream(trip, [result for op in trip.ops if _has_product(op) for result in op.results])
    return [dot for dot in dots if dot not in later]


def trip_head(trip: Region, firsts: Collection[Dot], fixed: set[Op]) -> set[Op] | Refusal:
    """What must run if these products are to start. An assert that may explain a check's fault stays ahead of it."""
    body, head = trip.ops, upstream(trip, [dot.result for dot in firsts])
    end = max((at for at, op in enumerate(body) if op in head and isinstance(op, Check)), default=0)
    asserts = [op for op in body[:end] if isinstance(op, Require)]
    found = upstream(trip, (operand for op in asserts for operand in op.operands)).union(asserts)
    acts = any(has_effect(inner) and not isinstance(inner, Fallible) for op in found for inner in op.walk())
    return Refusal("an index's check would overtake an assert") if acts or found & fixed else head | found


def reads_an_output(ops: Collection[Op]) -> bool:
    moved = (inner for op in ops for inner in op.walk())
    return any(isinstance(op, MemoryAccess) and op.results and op.root.writable for op in moved)


def fit_in_registers(tile_bytes: int, choices: Choices, spare: int) -> bool:
    return tile_bytes // 4 // (choices.threads - choices.idle_threads) <= choices.registers - spare


def _has_product(op: Op) -> bool:
    return any(isinstance(inner, Dot) for inner in op.walk())
