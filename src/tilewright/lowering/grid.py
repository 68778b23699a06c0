"""The code that takes a hardware block to its pieces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from tilewright.dtypes import int64, uint32, uint64
from tilewright.ir.core import Value
from tilewright.ir.program import Argument
from tilewright.lowering.emitter import Emitter
from tilewright.lowering.tour import Tour

_BAND = 16


class Place(NamedTuple):
    """A piece's position in the grid, and its row-major number."""

    position: list[Value]
    number: Value


def _sizes(emit: Emitter, tour: Tour) -> tuple[list[Value], Value]:
    """The number of pieces along each axis, and in all. A cluster's pieces count as one."""
    dtype = uint64 if tour.huge else uint32
    sizes = [emit.cast(emit.argument(Argument("grid", axis=axis)), dtype) for axis in range(tour.rank)]
    sizes = [emit.shr(size, tour.cluster.count(axis)) for axis, size in enumerate(sizes)]
    return sizes, functools.reduce(emit.mul, sizes, emit.const(1, dtype))


def _hardware(emit: Emitter, name: str) -> Value:
    return emit.value("hardware", (), uint32, register=name)


def cluster_rank(emit: Emitter, tour: Tour) -> Value:
    return emit.and_(_hardware(emit, "block"), tour.cluster_size - 1)


def _draw(emit: Emitter, tour: Tour) -> Value:
    """A number from the launch's counter, which returns to zero after one draw for each piece."""
    return emit.value("take_turn", [emit.sub(_sizes(emit, tour)[1], 1)], uint32)


def take_turn(emit: Emitter, tour: Tour, address: Value, barrier: Callable[[], None]) -> Value:
    """This block's number among those that have started. The hardware does not promise to start them in order."""

    def ask() -> None:
        emit.emit("store_shared", [address, emit.true(), _draw(emit, tour)], width=1)

    emit.branch(emit.eq(emit.hardware_thread, 0), ask)
    barrier()
    return emit.value("load_shared", [address, emit.true()], uint32, width=1)


def next_unclaimed(emit: Emitter, tour: Tour) -> Value:
    """Each block starts with the piece of its own number, and the rest go to whoever asks first."""
    return emit.add(_hardware(emit, "blocks"), _draw(emit, tour))


def for_each_piece(
    emit: Emitter,
    tour: Tour,
    body: Callable[[Place], None],
    turn: Value | None = None,
    following: Callable[[], Value] | None = None,
) -> None:
    """`turn` stands in for the hardware's number of this block, and `following` gives its next piece on demand."""
    sizes, total = _sizes(emit, tour)
    block, blocks = (
        emit.cast(emit.shr(_hardware(emit, name), len(tour.cluster)), total.dtype) for name in ("block", "blocks")
    )
    first = emit.mul(turn or block, tour.pieces_per_block)
    if tour.pieces_per_block > 1:
        first = emit.add(first, emit.cast(emit.warp, total.dtype))

    def run(number: Value) -> None:
        body(_locate(emit, tour, number, sizes))

    def run_and_advance(number: Value) -> tuple[Value, list[Value]]:
        emit.loop_depth += 1
        run(number)
        emit.loop_depth -= 1
        number = following() if following else emit.add(number, emit.mul(blocks, tour.pieces_per_block))
        return emit.lt(number, total), [number]

    def run_all() -> None:
        emit.repeat([first], run_and_advance)

    exists = emit.lt(first, total) if tour.pieces_per_block > 1 else emit.true()
    emit.branch(exists, run_all if tour.resident else lambda: run(first))


def _divide(emit: Emitter, number: Value, size: Value) -> tuple[Value, Value]:
    """The remainder and the quotient. Saying that `size` is not 0 spares a branch."""
    quotient = emit.floordiv(number, emit.maximum(size, 1))
    return emit.sub(number, emit.mul(quotient, size)), quotient


def _locate(emit: Emitter, tour: Tour, number: Value, sizes: list[Value]) -> Place:
    index: dict[int, Value] = {}
    if tour.band is not None:
        # Walking down bands of rows keeps the blocks that run together on few rows and columns, which L2 then holds.
        (rows, columns), band = (sizes[axis] for axis in tour.band), _BAND >> tour.cluster.count(tour.band[0])
        within, number = _divide(emit, number, emit.mul(rows, columns)) if len(sizes) > 2 else (number, number)
        top = emit.and_(_divide(emit, within, columns)[1], 2**number.dtype.bits - band)
        within, height = emit.sub(within, emit.mul(top, columns)), emit.minimum(emit.sub(rows, top), band)
        row, column = _divide(emit, within, height)
        index = {tour.band[0]: emit.add(top, row), tour.band[1]: column}
    remaining = [axis for axis in range(len(sizes)) if axis not in index]
    for axis in reversed(remaining):
        index[axis], number = (number, number) if axis == remaining[0] else _divide(emit, number, sizes[axis])
    for axis in tour.backward:
        index[axis] = emit.sub(emit.sub(sizes[axis], 1), index[axis])
    for bit, axis in enumerate(tour.cluster):
        index[axis] = emit.add(emit.shl(index[axis], 1), emit.and_(emit.shr(cluster_rank(emit, tour), bit), 1))
    flat = emit.const(0, number.dtype)
    for axis, size in enumerate(sizes):
        flat = emit.add(emit.mul(flat, emit.shl(size, tour.cluster.count(axis))), index[axis])
    return Place([emit.cast(index[axis], int64) for axis in range(len(sizes))], emit.cast(flat, int64))
