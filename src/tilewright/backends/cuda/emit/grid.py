"""The code that takes a hardware block to its pieces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from tilewright.backends.cuda.memory.tma import cluster_rank
from tilewright.backends.cuda.thread_builder import ThreadBuilder
from tilewright.dtypes import int64, uint32, uint64
from tilewright.ir.core import Value
from tilewright.ir.layout import log2
from tilewright.ir.ops.threads import DrawNumber, LoadShared, StoreShared
from tilewright.ir.roots import Argument
from tilewright.ir.scheduled import TileScheduler


class Part(NamedTuple):
    """Which of a piece's `parts` a block runs. `piece` counts only the pieces that are split."""

    number: Value
    parts: Value
    piece: Value


class Place(NamedTuple):
    """A piece's position in the grid, and its row-major number."""

    position: list[Value]
    number: Value
    part: Part


class _Divisor(NamedTuple):
    size: Value
    inverse: Value | None  # (2**32 - 1) // size, where one division by it will be made for each of many pieces


class Grid:
    """Made where all threads still run together. A cluster's pieces count as one.

    Blocks take items. Those are the pieces that are not split, and then all the others once for each of their parts.
    """

    def __init__(self, emit: ThreadBuilder, scheduler: TileScheduler) -> None:
        self.emit, self.scheduler = emit, scheduler
        dtype, cluster = uint64 if scheduler.huge else uint32, scheduler.cluster
        sizes = [emit.cast(emit.argument(Argument("grid", axis=axis)), dtype) for axis in range(scheduler.rank)]
        self.sizes = [emit.shr(size, cluster.count(axis)) for axis, size in enumerate(sizes)]
        self.total = functools.reduce(emit.mul, self.sizes, emit.const(1, dtype))
        self.block = emit.cast(emit.shr(emit.hardware("block", uint32), log2(scheduler.cluster_size)), dtype)
        self.blocks = emit.cast(emit.shr(emit.hardware("blocks", uint32), log2(scheduler.cluster_size)), dtype)
        if scheduler.splits:
            whole, self._parts = (
                emit.cast(emit.argument(Argument("split", name)), dtype) for name in ("whole", "parts")
            )
            self._whole = emit.shr(whole, len(cluster))
            remaining = emit.sub(self.total, self._whole)
            self._remaining = self._divisor(remaining)
            self.total = emit.add(self._whole, emit.mul(remaining, self._parts))
        self._divisors = [self._divisor(size) for size in self.sizes]
        if scheduler.band is not None:
            rows, columns = scheduler.band
            self._height = scheduler.band_height >> cluster.count(rows)
            self._plane = self._divisor(emit.mul(self.sizes[rows], self.sizes[columns]))
            self._last_band = self._divisor(emit.mod(self.sizes[rows], self._height))

    def _divisor(self, size: Value) -> _Divisor:
        emit = self.emit
        if self.scheduler.huge or not self.scheduler.persistent:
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
        """A number from the launch's counter, which returns to zero after one draw for each item."""
        return self.emit.result(DrawNumber(last=self.emit.sub(self.total, 1)), uint32)

    def number_in_order(self, address: Value, barrier: Callable[[], None]) -> None:
        """Number this block among those that have started. The hardware does not promise to start them in order."""
        emit = self.emit

        def ask() -> None:
            emit.insert(StoreShared(address, emit.true(), self._draw(), width=1))

        emit.branch(emit.eq(emit.hardware_thread, 0), ask)
        barrier()
        self.block = emit.result(LoadShared(address, emit.true(), width=1), uint32)

    def next_unclaimed(self) -> Value:
        """Each block starts with the piece of its own number, and the rest go to whoever asks first."""
        return self.emit.add(self.blocks, self._draw())

    def _first_item(self) -> Value:
        emit, count = self.emit, self.scheduler.pieces_per_block
        first = emit.mul(self.block, count)
        return emit.add(first, emit.cast(emit.group, first.dtype)) if count > 1 else first

    def for_first_piece(self, body: Callable[[Place], None]) -> None:
        first = self._first_item()
        self.emit.branch(self.emit.lt(first, self.total), lambda: body(self._locate(first)))

    def for_each_piece(self, body: Callable[[Place], None], following: Callable[[], Value] | None = None) -> None:
        """`following` gives the next piece on demand."""
        emit, count, first = self.emit, self.scheduler.pieces_per_block, self._first_item()

        def run_and_advance(number: Value) -> tuple[Value, list[Value]]:
            body(self._locate(number))
            number = following() if following else emit.add(number, emit.mul(self.blocks, count))
            return emit.lt(number, self.total), [number]

        def run() -> None:
            if self.scheduler.persistent:
                emit.repeat([first], run_and_advance)
            else:
                body(self._locate(first))

        emit.branch(emit.lt(first, self.total) if count > 1 else emit.true(), run)

    def _part_of(self, item: Value) -> tuple[Value, Part]:
        """Give the item's piece too. The owners' parts come last, so that the others have started before them."""
        emit, zero = self.emit, self.emit.const(0, uint32)
        if not self.scheduler.splits:
            return item, Part(zero, emit.const(1, uint32), zero)
        is_whole = emit.lt(item, self._whole)
        piece, round_ = self._divide(emit.sub(emit.maximum(item, self._whole), self._whole), self._remaining)
        count = emit.where(is_whole, 1, self._parts)
        rank = emit.cast(cluster_rank(emit, self.scheduler), uint32) if self.scheduler.cluster else zero
        own = emit.add(emit.shl(piece, len(self.scheduler.cluster)), rank)
        return emit.where(is_whole, item, emit.add(self._whole, piece)), Part(
            emit.sub(emit.sub(count, 1), round_), count, own
        )

    def _locate(self, item: Value) -> Place:
        emit, scheduler, sizes = self.emit, self.scheduler, self.sizes
        number, part = self._part_of(item)
        index: dict[int, Value] = {}
        if scheduler.band is not None:
            within = number
            if scheduler.rank > 2:
                within, number = self._divide(number, self._plane)
            index = dict(zip(scheduler.band, self._in_bands(within, *scheduler.band), strict=True))
        remaining = [axis for axis in range(scheduler.rank) if axis not in index]
        for axis in reversed(remaining[1:]):
            index[axis], number = self._divide(number, self._divisors[axis])
        if remaining:
            index[remaining[0]] = number
        for axis in scheduler.backward:
            index[axis] = emit.sub(emit.sub(sizes[axis], 1), index[axis])
        for bit, axis in enumerate(scheduler.cluster):
            doubled = emit.shl(index[axis], 1)
            index[axis] = emit.add(doubled, emit.and_(emit.shr(cluster_rank(emit, scheduler), bit), 1))
        flat = emit.const(0, number.dtype)
        for axis, size in enumerate(sizes):
            flat = emit.add(emit.mul(flat, emit.shl(size, scheduler.cluster.count(axis))), index[axis])
        return Place([emit.cast(index[axis], int64) for axis in range(scheduler.rank)], emit.cast(flat, int64), part)

    def _in_bands(self, number: Value, rows: int, columns: int) -> tuple[Value, Value]:
        """Bands of rows keep the blocks that run together on few rows and columns, which L2 then holds."""
        emit, height = self.emit, self._height
        _, plain_row = self._divide(number, self._divisors[columns])
        top = emit.mul(emit.floordiv(plain_row, height), height)
        within = emit.sub(number, emit.mul(top, self.sizes[columns]))
        is_whole = emit.le(height, emit.sub(self.sizes[rows], top))
        in_whole_band = emit.mod(within, height), emit.floordiv(within, height)
        in_last_band = self._divide(within, self._last_band)
        row, column = (emit.where(is_whole, a, b) for a, b in zip(in_whole_band, in_last_band, strict=True))
        return emit.add(top, row), column
