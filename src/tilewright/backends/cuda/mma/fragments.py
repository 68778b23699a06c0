"""The layouts in which each engine takes its left operand and leaves its result."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.backends.cuda.memory.shared import SharedTile, swizzled
from tilewright.dtypes import DType
from tilewright.ir.core import Region, Shape, Value
from tilewright.ir.layout import LANE_BITS, Layout, axis_bits, log2, without
from tilewright.ir.ops.scheduled import InShared, Product, StageTile
from tilewright.ir.ops.tiles import Reduce
from tilewright.ir.resources import MmaChoice

STEP_BYTES = 32  # of K, in one tensor-core instruction, but for float64
_WGMMA_COLUMNS, _DEPTH_WORTH_HALVES = 64, 256


class Staged(NamedTuple):
    """An operand in shared memory, swizzled, and contiguous along axis `inner`."""

    tile: SharedTile
    shape: Shape
    inner: int
    box_rows: int | None = None  # if its boxes have no room for padding


def staged(tile: Value, base: Value) -> Staged:
    """How a tile in shared memory lies there, from the address `base`."""
    assert isinstance(tile.op, InShared)
    places, box_rows = swizzled(tile.shape, tile.op.inner, tile.dtype), None
    if isinstance(tile.op, StageTile):
        places, box_rows = dict(tile.op.places or places), tile.op.box_rows
    return Staged(SharedTile(base, tile.dtype, places), tile.shape, tile.op.inner, box_rows)


class Sides(NamedTuple):
    """A product as its engine sees it, so with the operands exchanged if it is swapped.

    `batch`, `m` and `n` are the result's index bits, and `to_left` and `to_right` map them to an operand's.
    """

    batch: list[int]
    m: list[int]
    n: list[int]
    left_k: list[int]
    right_k: list[int]
    to_left: dict[int, int]
    to_right: dict[int, int]
    dtype: DType
    step_bits: int  # how many of K's bits lie within one instruction
    depth: int  # how much of K is multiplied
    are_padded: tuple[bool, bool]  # M and N

    @staticmethod
    def of(op: Product) -> Sides:
        *batch, m, n = axis_bits(op.result.shape)
        *left_batch, left_m, left_k = axis_bits(op.left.shape)
        *right_batch, right_k, right_n = axis_bits(op.right.shape)
        to_left = _pair([*batch, m], [*left_batch, left_m])
        to_right = _pair([*batch, n], [*right_batch, right_n])
        if order := op.mma.k_order:
            left_k, right_k = ([k[i] for i in order] for k in (left_k, right_k))
            m, n = (m, _neighbours_first(n)) if op.mma.swapped else (_neighbours_first(m), n)
        dtype, instruction = op.mma.dtype, op.mma.instruction
        step_bits = log2(instruction[-1] if instruction else STEP_BYTES // dtype.size)
        batch_bits = [bit for axis in batch for bit in axis]
        *_, rows, columns, depth = op.real_sizes
        cut = rows < 1 << len(m), columns < 1 << len(n)
        if op.mma.swapped:
            return Sides(batch_bits, n, m, right_k, left_k, to_right, to_left, dtype, step_bits, depth, cut[::-1])
        return Sides(batch_bits, m, n, left_k, right_k, to_left, to_right, dtype, step_bits, depth, cut)

    @property
    def steps(self) -> int:
        return -(-self.depth >> self.step_bits)

    @property
    def word_bits(self) -> int:
        """How many of K's bits lie within one 32-bit register."""
        return log2(max(4 // self.dtype.size, 1))

    def left_fragment(self, result: Layout, *, whole: bool = False) -> Layout:
        """The left operand as tensor cores hold it in registers: one step of K, or the `whole` of it."""
        k, rows, word = self.left_k, result.through(self.to_left), self.word_bits
        steps = k[self.step_bits :] if whole else []
        lower_half = [self.to_left[bit] for bit in self.m[3:4]]
        registers = [
            *k[:word],
            *lower_half,
            *k[word + 2 : self.step_bits],
            *without(rows.registers, lower_half),
            *steps,
        ]
        return Layout.of(registers, [k[word], k[word + 1], *rows.threads[2:]])


def _neighbours_first(rows: list[int]) -> list[int]:
    """An order of the engine's rows in which a thread has four neighbours, whose packed words it reads at once."""
    return [*rows[2:5], *rows[:2], *rows[5:]] if len(rows) >= 5 else rows


def _pair(axes: list[list[int]], others: list[list[int]]) -> dict[int, int]:
    return {a: b for axis, other in zip(axes, others, strict=True) for a, b in zip(axis, other, strict=True)}


def padded(bits: list[int]) -> list[int]:
    """The three bits that count 8 rows or columns, with 0 for those that a shorter side lacks."""
    return [*bits, 0, 0, 0][:3]


def can_read_across_k(mma: MmaChoice, length: int) -> bool:
    """Whether the engine can read an operand that is contiguous along its M or N, of this length."""
    return mma.engine == "fma" or mma.dtype.size == 8 or (mma.dtype.size == 2 and length >= 16)


def narrowest_wgmma(body: Region) -> int:
    """The fewest columns that a warpgroup takes. If a product has too few for all, some repeat the others' work.

    Halves instead pass through shared memory to the next product or reduction, which only deep products make up for.
    """
    narrow = [op for op in body.find(Product) if op.mma.chained and op.result.shape[-1] == _WGMMA_COLUMNS]
    depth = max((op.real_sizes[-1] for op in narrow), default=0)
    return _WGMMA_COLUMNS // 2 if depth >= _DEPTH_WORTH_HALVES and not body.find(Reduce) else _WGMMA_COLUMNS


def accumulator_layout(op: Product, thread_bits: int, wgmma_columns: int) -> Layout:
    sides = Sides.of(op)
    batch, m, n = sides.batch, sides.m, sides.n
    if op.mma.engine == "fma":
        return _fma_layout(op, sides, thread_bits)
    warp_bits = thread_bits - LANE_BITS
    if op.mma.engine == "wgmma" or op.mma.chained:
        # Warps take one instruction's rows, the batch, the other rows, and then columns from the top, down to the
        # narrowest instruction that is worth having.
        height, narrowest = (64, wgmma_columns) if op.mma.engine == "wgmma" else (16, 8)
        rows = [*m[4 : log2(height)], *batch, *m[log2(height) :]]
        warps = [*rows, *reversed(n[log2(narrowest) :]), *[0] * warp_bits][:warp_bits]
    else:
        warps = _deal(sides, m[4:], n[3:], warp_bits, column_surplus=-1)
    # Every engine's instruction leaves a 16x8 block in this way, or part of one. Lanes repeat what a side lacks.
    registers, lanes = [*n[:1], *m[3:4]], [*padded(n)[1:], *padded(m)]
    return Layout.of([*registers, *without(n[3:] + m[4:] + batch, warps)], lanes + warps)


def _fma_layout(op: Product, sides: Sides, thread_bits: int) -> Layout:
    """A thread holds the runs of rows and of columns that one read gives, and a warp's lanes cover 4 by 8 such runs.

    Shared memory serves a wide read in half the time if lanes 1 apart, or else lanes 2 apart, want the same bytes. So
    the lowest lane bit is a column's, which the left operand lacks, and the next a row's, which the right one lacks.
    """
    batch, m, n = sides.batch, sides.m, sides.n
    of_rows, of_columns = _in_one_read(op.left, m, sides.to_left), _in_one_read(op.right, n, sides.to_right)
    run = [*(n[:2] if of_columns is None else of_columns), *(of_rows or ())]
    run = run[: max(0, len(batch + m + n) - thread_bits)]
    down, across = without(m, run), without(n, run)
    lanes = [*across[:1], *down[:1], *across[1:3], *down[1:2]]
    surplus = len(down) - len(m) + len(n) - len(across)
    others = _deal(sides, without(down, lanes), without(across, lanes), thread_bits - len(lanes), surplus)
    return Layout.of([*run, *without(n + m + batch, run, lanes, others)], lanes + others)


def _in_one_read(operand: Value, side: list[int], to_operand: dict[int, int]) -> list[int] | None:
    """The bits of a side that walk within 16 bytes of an operand's stage. None if threads will place the operand."""
    if not isinstance(operand.op, StageTile) or operand.dtype.size != 4:
        return None
    contiguous = staged(operand, operand).tile.contiguous_bits
    return [bit for bit in side if to_operand[bit] in contiguous]


def _deal(sides: Sides, rows: list[int], columns: list[int], count: int, column_surplus: int) -> list[int]:
    """Take `count` bits from the top of the batch, rows and columns, leaving each thread's share near square.

    A padded side gives its lowest instead, so that all threads have their padding in the same registers.
    """
    batch = list(sides.batch)
    rows, columns = (
        bits[::-1] if is_cut else bits[:] for bits, is_cut in zip((rows, columns), sides.are_padded, strict=True)
    )
    taken = []
    for _ in range(count):
        if batch:
            taken.append(batch.pop())
        elif rows and (not columns or len(rows) >= len(columns) + column_surplus):
            taken.append(rows.pop())
        else:
            taken.append(columns.pop() if columns else 0)
    return taken
