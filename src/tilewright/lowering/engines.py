"""The three ways to multiply matrices, and the layout in which each leaves its result."""

from __future__ import annotations

from typing import Literal, NamedTuple

from tilewright.dtypes import DType, bfloat16, float16, int8, tfloat32, uint8
from tilewright.ir.core import Op
from tilewright.lowering.layouts import LANE_BITS, Layout, axis_bits, log2, without

Engine = Literal["wgmma", "mma.sync", "fma"]
STEP_BYTES = 32  # of K, in one tensor-core instruction
_TENSOR_CORE_TYPES = (float16, bfloat16, tfloat32, int8, uint8)


def operand_type(dot: Op) -> DType:
    """Where wgmma cannot take float8 as it lies, it is multiplied as float16, which holds it exactly."""
    dtype = dot.args[0].dtype
    return float16 if dtype.is_float and dtype.size == 1 else dtype


def why_not_tensor_cores(dot: Op) -> str:
    dtype, (*batch, m, n), k = operand_type(dot), dot.result.shape, dot.args[0].shape[-1]
    if dtype not in _TENSOR_CORE_TYPES:
        return f"{dtype} is multiplied exactly"
    if batch:
        return "the tiles have a batch axis"
    if m < 16 or n < 8 or k * dtype.size < STEP_BYTES:
        return f"tensor cores need at least 16x8x{STEP_BYTES // dtype.size}"
    return ""


class Sides(NamedTuple):
    """A product as its engine sees it. A `swapped` one computes the transpose, so its left operand is the dot's second.

    `m` and `n` are the result's index bits, and `to_left` and `to_right` map them to an operand's.
    """

    m: list[int]
    n: list[int]
    left_k: list[int]
    right_k: list[int]
    to_left: dict[int, int]
    to_right: dict[int, int]

    @staticmethod
    def of(dot: Op, *, swapped: bool) -> Sides:
        *batch, m, n = axis_bits(dot.result.shape)
        *left_batch, left_m, left_k = axis_bits(dot.args[0].shape)
        *right_batch, right_k, right_n = axis_bits(dot.args[1].shape)
        to_left, to_right = _pair([*batch, m], [*left_batch, left_m]), _pair([*batch, n], [*right_batch, right_n])
        return (
            Sides(n, m, right_k, left_k, to_right, to_left)
            if swapped
            else Sides(m, n, left_k, right_k, to_left, to_right)
        )

    def left_fragment(self, result: Layout, dtype: DType, *, whole: bool = False) -> Layout:
        """The left operand as tensor cores hold it in registers: one step of K, or the `whole` of it."""
        k, rows, p = self.left_k, result.through(self.to_left), log2(max(4 // dtype.size, 1))
        steps = k[log2(STEP_BYTES // dtype.size) :] if whole else []
        return Layout.of(
            [*k[:p], rows.registers[0], k[p + 2], *rows.registers[1:], *steps], [k[p], k[p + 1], *rows.threads[2:]]
        )


def _pair(axes: list[list[int]], others: list[list[int]]) -> dict[int, int]:
    return {a: b for axis, other in zip(axes, others, strict=True) for a, b in zip(axis, other, strict=True)}


def accumulator_layout(dot: Op, sides: Sides, engine: Engine, thread_bits: int, *, chained: bool) -> Layout:
    """`chained` keeps whole rows in one warp, so that a result can be the next product's left operand in place."""
    batches, m, n = axis_bits(dot.result.shape)[:-2], sides.m, sides.n
    batch = [bit for axis in batches for bit in axis]
    if engine == "fma":
        low = n[: max(0, min(2, len(batch + m + n) - thread_bits))]
        lanes = [*n[len(low) : len(low) + 3], *m[:2]]
        threads = lanes + _deal([batch, without(m, lanes), without(n, low, lanes)], thread_bits - len(lanes), len(low))
        return Layout.of([*low, *without(n + m + batch, low, threads)], threads)
    lanes, spare = [n[1], n[2], *m[:3]], thread_bits - LANE_BITS
    if engine == "wgmma":
        warps = [*m[4:], *n[:5:-1], *[0] * spare][:spare]
    elif chained:
        warps = [*m[4:], *n[:2:-1], *[0] * spare][:spare]
    else:
        warps = _deal([[], m[4:], n[3:]], spare, -1)
    return Layout.of([n[0], m[3], *without(n[3:] + m[4:], warps)], lanes + warps)


def _deal(axes: list[list[int]], count: int, column_surplus: int) -> list[int]:
    """Take `count` bits from the top of the batch, rows and columns, leaving each thread's share near square."""
    batch, rows, columns = (list(axis) for axis in axes)
    taken = []
    for _ in range(count):
        source = batch or (rows if rows and (not columns or len(rows) >= len(columns) + column_surplus) else columns)
        taken.append(source.pop() if source else 0)
    return taken
