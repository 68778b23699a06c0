"""Maps hardware blocks to pieces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from tilewright.dtypes import DType, int64, uint32, uint64
from tilewright.ir.core import Label, Region, Value
from tilewright.ir.program import Argument
from tilewright.ir.rewrite import needed
from tilewright.lowering.emitter import Emitter
from tilewright.lowering.plan import Plan

_BAND = 16


class Place(NamedTuple):
    """A piece's position in the grid, and its row-major number."""

    position: list[Value]
    number: Value


class Tour(NamedTuple):
    """How blocks go over a grid. A `resident` one takes many pieces, walking a `band` of two axes if there is one."""

    rank: int
    huge: bool
    resident: bool
    pieces_per_block: int = 1
    band: tuple[int, int] | None = None

    @staticmethod
    def of(plan: Plan) -> Tour:
        # With a pipeline, the next piece's loads overlap this one's end.
        resident = bool(plan.streams.rings) or plan.setting.huge_grid
        return Tour(plan.program.rank, plan.setting.huge_grid, resident, plan.pieces_per_block, band_axes(plan))

    def sizes(self, emit: Emitter) -> tuple[list[Value], Value]:
        """The number of pieces along each axis, and in all."""
        dtype = uint64 if self.huge else uint32
        sizes = [emit.cast(emit.argument(Argument("grid", axis=axis)), dtype) for axis in range(self.rank)]
        return sizes, functools.reduce(emit.mul, sizes, emit.const(1, dtype))


def band_axes(plan: Plan) -> tuple[int, int] | None:
    """Two grid axes such that one streamed load moves only with the first, and another only with the second."""
    moves = []
    for load in plan.streams.ring_of:
        ops, _ = needed(plan.program.body, lambda op, load=load: op is load)  # type: ignore[misc]
        moves.append({op.attrs["axis"] for op in ops if op.kind == "block_index"})
    pairs = [(max(a - b), max(b - a)) for a in moves for b in moves if a - b and b - a]
    return min(pairs, default=None)


def take_turn(emit: Emitter, tour: Tour, address: Value, barrier: Callable[[], None]) -> Value:
    """This block's number among those that have started. The hardware does not promise to start them in order."""

    def ask() -> None:
        number = emit.value("take_turn", [emit.sub(tour.sizes(emit)[1], 1)], uint32)
        emit.emit("store_shared", [address, emit.true(), number], width=1)

    emit.branch(emit.eq(emit.hardware_thread, 0), ask)
    barrier()
    return emit.value("load_shared", [address, emit.true()], uint32, width=1)


def for_each_piece(emit: Emitter, tour: Tour, body: Callable[[Place], None], turn: Value | None = None) -> None:
    """`turn` stands in for the hardware's number of this block."""
    sizes, total = tour.sizes(emit)
    dtype = total.dtype
    block, blocks = (
        emit.cast(emit.value("hardware", (), uint32, register=name), dtype) for name in ("block", "blocks")
    )
    first = emit.mul(turn or block, tour.pieces_per_block)
    if tour.pieces_per_block > 1:
        first = emit.add(first, emit.cast(emit.warp, dtype))

    def run(number: Value) -> None:
        body(_locate(emit, number, sizes, tour.band, dtype))

    if not tour.resident:
        emit.branch(emit.lt(first, total) if tour.pieces_per_block > 1 else emit.true(), lambda: run(first))
        return
    # Not `emit.count`, whose step is a constant.
    done, again, scope, trip = Label(), Label(), Region(), Region([Value(dtype)])
    with emit.inside(trip):
        emit.loop_depth += 1
        (number,) = trip.params
        leave, stay, test = Region(), Region(), Label()
        with emit.inside(leave):
            emit.exit(done)
        with emit.inside(stay):
            emit.exit(test)
        emit.emit("if", [emit.lt(number, total)], (), [stay, leave], label=test)
        run(number)
        emit.exit(again, [emit.add(number, emit.mul(blocks, tour.pieces_per_block))])
        emit.loop_depth -= 1
    with emit.inside(scope):
        emit.emit("loop", [first], (), [trip], label=again)
    emit.emit("scope", (), (), [scope], label=done)


def _locate(emit: Emitter, number: Value, sizes: list[Value], band: tuple[int, int] | None, dtype: DType) -> Place:
    index: dict[int, Value] = {}
    if band is not None:
        # Walking down bands of rows keeps the blocks that run together on few rows and columns, which L2 then holds.
        rows, columns = (sizes[axis] for axis in band)
        plane = emit.mul(rows, columns)
        within, number = emit.mod(number, plane), emit.floordiv(number, plane)
        top = emit.mul(emit.floordiv(emit.floordiv(within, columns), _BAND), _BAND)
        within, height = emit.sub(within, emit.mul(top, columns)), emit.minimum(emit.sub(rows, top), _BAND)
        index = {band[0]: emit.add(top, emit.mod(within, height)), band[1]: emit.floordiv(within, height)}
    remaining = [axis for axis in range(len(sizes)) if axis not in index]
    for axis in reversed(remaining):
        index[axis] = number if axis == remaining[0] else emit.mod(number, sizes[axis])
        number = emit.floordiv(number, sizes[axis])
    flat = emit.const(0, dtype)
    for axis, size in enumerate(sizes):
        flat = emit.add(emit.mul(flat, size), index[axis])
    return Place([emit.cast(index[axis], int64) for axis in range(len(sizes))], emit.cast(flat, int64))
