"""The code that takes a hardware block to its pieces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from tilewright.dtypes import int64, uint32, uint64
from tilewright.ir.core import Value
from tilewright.ir.roots import Argument
from tilewright.lowering.emitter import Emitter
from tilewright.lowering.tour import Tour


class Place(NamedTuple):
    """A piece's position in the grid, and its row-major number."""

    position: list[Value]
    number: Value


class _Divisor(NamedTuple):
    size: Value
    inverse: Value | None  # (2**32 - 1) // size, where one division by it will be made for each of many pieces


def cluster_rank(emit: Emitter, tour: Tour) -> Value:
    return emit.and_(emit.value("hardware", (), uint32, register="block"), tour.cluster_size - 1)


class Grid:
    """Made where all threads still run together. A cluster's pieces count as one."""

    def __init__(self, emit: Emitter, tour: Tour) -> None:
        self.emit, self.tour, dtype = emit, tour, uint64 if tour.huge else uint32
        sizes = [emit.cast(emit.argument(Argument("grid", axis=axis)), dtype) for axis in range(tour.rank)]
        self.sizes = [emit.shr(size, tour.cluster.count(axis)) for axis, size in enumerate(sizes)]
        self.total = functools.reduce(emit.mul, self.sizes, emit.const(1, dtype))
        self.block, self.blocks = (
            emit.cast(emit.shr(emit.value("hardware", (), uint32, register=name), len(tour.cluster)), dtype)
            for name in ("block", "blocks")
        )
        self._divisors = [self._divisor(size) for size in self.sizes]
        if tour.band is not None:
            (rows, columns), self._height = (
                (self.sizes[axis] for axis in tour.band),
                tour.band_height >> tour.cluster.count(tour.band[0]),
            )
            self._plane, self._last_band = (
                self._divisor(emit.mul(rows, columns)),
                self._divisor(emit.mod(rows, self._height)),
            )

    def _divisor(self, size: Value) -> _Divisor:
        emit = self.emit
        if self.tour.huge or not self.tour.resident:
            return _Divisor(size, None)
        return _Divisor(size, emit.known_uniform(emit.floordiv(emit.const(2**32 - 1, uint32), size)))

    def _divide(self, number: Value, divisor: _Divisor) -> tuple[Value, Value]:
        """The remainder and the quotient. By an inverse, the first guess is at most one too small."""
        emit, (size, inverse) = self.emit, divisor
        if inverse is None:
            return emit.mod(number, size), emit.floordiv(number, size)
        guess = emit.cast(emit.shr(emit.mul(emit.cast(number, uint64), emit.cast(inverse, uint64)), 32), uint32)
        rest = emit.sub(number, emit.mul(guess, size))
        is_short = emit.le(size, rest)
        return emit.where(is_short, emit.sub(rest, size), rest), emit.where(is_short, emit.add(guess, 1), guess)

    def _draw(self) -> Value:
        """A number from the launch's counter, which returns to zero after one draw for each piece."""
        return self.emit.value("draw_number", [self.emit.sub(self.total, 1)], uint32)

    def number_in_order(self, address: Value, barrier: Callable[[], None]) -> None:
        """Number this block among those that have started. The hardware does not promise to start them in order."""
        emit = self.emit

        def ask() -> None:
            emit.emit("store_shared", [address, emit.true(), self._draw()], width=1)

        emit.branch(emit.eq(emit.hardware_thread, 0), ask)
        barrier()
        self.block = emit.value("load_shared", [address, emit.true()], uint32, width=1)

    def next_unclaimed(self) -> Value:
        """Each block starts with the piece of its own number, and the rest go to whoever asks first."""
        return self.emit.add(self.blocks, self._draw())

    def for_each_piece(self, body: Callable[[Place], None], following: Callable[[], Value] | None = None) -> None:
        """`following` gives the next piece on demand."""
        emit, count = self.emit, self.tour.pieces_per_block
        first = emit.mul(self.block, count)
        if count > 1:
            first = emit.add(first, emit.cast(emit.warp, first.dtype))

        def run_and_advance(number: Value) -> tuple[Value, list[Value]]:
            emit.loop_depth += 1
            body(self._locate(number))
            emit.loop_depth -= 1
            number = following() if following else emit.add(number, emit.mul(self.blocks, count))
            return emit.lt(number, self.total), [number]

        def run() -> None:
            emit.repeat([first], run_and_advance) if self.tour.resident else body(self._locate(first))

        emit.branch(emit.lt(first, self.total) if count > 1 else emit.true(), run)

    def _locate(self, number: Value) -> Place:
        emit, tour, sizes = self.emit, self.tour, self.sizes
        index: dict[int, Value] = {}
        if tour.band is not None:
            within, number = self._divide(number, self._plane) if tour.rank > 2 else (number, number)
            index = dict(zip(tour.band, self._in_bands(within, *tour.band), strict=True))
        remaining = [axis for axis in range(tour.rank) if axis not in index]
        for axis in reversed(remaining):
            index[axis], number = (
                (number, number) if axis == remaining[0] else self._divide(number, self._divisors[axis])
            )
        for axis in tour.backward:
            index[axis] = emit.sub(emit.sub(sizes[axis], 1), index[axis])
        for bit, axis in enumerate(tour.cluster):
            index[axis] = emit.add(emit.shl(index[axis], 1), emit.and_(emit.shr(cluster_rank(emit, tour), bit), 1))
        flat = emit.const(0, number.dtype)
        for axis, size in enumerate(sizes):
            flat = emit.add(emit.mul(flat, emit.shl(size, tour.cluster.count(axis))), index[axis])
        return Place([emit.cast(index[axis], int64) for axis in range(tour.rank)], emit.cast(flat, int64))

    def _in_bands(self, number: Value, rows: int, columns: int) -> tuple[Value, Value]:
        """Bands of rows keep the blocks that run together on few rows and columns, which L2 then holds."""
        emit, height = self.emit, self._height
        top = emit.mul(emit.floordiv(self._divide(number, self._divisors[columns])[1], height), height)
        within, is_whole = (
            emit.sub(number, emit.mul(top, self.sizes[columns])),
            emit.le(height, emit.sub(self.sizes[rows], top)),
        )
        whole, last = (emit.mod(within, height), emit.floordiv(within, height)), self._divide(within, self._last_band)
        row, column = (emit.where(is_whole, a, b) for a, b in zip(whole, last, strict=True))
        return emit.add(top, row), column
