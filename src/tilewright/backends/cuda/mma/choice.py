"""Chooses the engine of a product: `wgmma`, `mma.sync` or FMA."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.backends.cuda.mma.fragments import STEP_BYTES
from tilewright.backends.cuda.mma.unpacking import choose_unpacking
from tilewright.backends.cuda.mma.wgmma import PROMOTED_DEPTH
from tilewright.backends.cuda.remarks import Refusal, dimensions
from tilewright.backends.cuda.target import REGISTER_FILE_BYTES, Target
from tilewright.dtypes import DType, bfloat16, float16, float32, float64, int8, tfloat32, uint8
from tilewright.ir.ops.tiles import Dot, is_zeros
from tilewright.ir.resources import MmaChoice

Instruction = tuple[int, int, int]  # the M, N and K of one `mma.sync`

MAX_RESULT_BYTES = REGISTER_FILE_BYTES * 3 // 4  # on tensor cores, whose results cannot spill
_TENSOR_CORE_TYPES = (float16, bfloat16, tfloat32, int8, uint8)  # of both engines; only `mma.sync` has float64
_FLOAT64_INSTRUCTIONS = [(16, 8, 8), (16, 8, 4), (8, 8, 4)]  # a K of 16 would only hold more operands in registers
_WGMMA_ROWS, _WGMMA_COLUMNS = 64, 8  # of the smallest instruction
_MAX_IN_FLIGHT = 128 * 128  # elements of a partial product that fit in registers beside the sum that it goes into


class Source(NamedTuple):
    """Where an operand comes from. With neither field set, nothing of it is fetched ahead."""

    inner: int | None = None  # its contiguous axis, -1 or -2, if the product can read it where it was copied to
    converted: bool = False  # whether threads compute it from a tile that was fetched ahead

    @property
    def in_place(self) -> bool:
        return self.inner is not None


def choose_mma(
    dot: Dot, left: Source, right: Source, target: Target, chained: bool, has_room: bool
) -> tuple[MmaChoice, Refusal | None]:
    """The fastest engine that can compute `dot`, and why the next faster one cannot.

    It `has_room` beside a sum, whatever its size, if threads can add it to that in parts, or three warpgroups hold it.
    """
    dtype, (*batch, rows, _) = _operand_type(dot), dot.result.shape
    if dot.real_bytes > MAX_RESULT_BYTES and (batch or rows < 16 or dtype is float64):  # others get an error
        return MmaChoice("fma", dtype, chained=chained), Refusal("the result is too large for tensor cores")
    if unpacking := choose_unpacking(dot):
        return unpacking._replace(chained=chained), None
    by_wgmma = _choose_wgmma(dot, left, right, target, chained, has_room) if dtype in _TENSOR_CORE_TYPES else None
    if isinstance(by_wgmma, MmaChoice):
        return by_wgmma, None
    instruction = _choose_instruction(dot, dtype, target)
    if isinstance(instruction, Refusal):
        return MmaChoice("fma", dtype, chained=chained), instruction
    fills_transpose = dot.result.shape[-1] >= instruction[0]
    swapped = fills_transpose and _is_right_in_registers(left, right, chained)
    if target.float8_mma and not target.emulates_float8 and _is_deep_float8(dot) and _are_along_k(left, right):
        native = (16, 8, STEP_BYTES)
        return MmaChoice(
            "mma.sync", dot.left.dtype, swapped, promoted=True, chained=chained, instruction=native
        ), by_wgmma
    return MmaChoice("mma.sync", dtype, swapped, chained=chained, instruction=instruction), by_wgmma


def fits_one_run(dot: Dot, *, in_parts: bool = False) -> bool:
    """Whether tensor cores may add up all of a float8 product, and its result has room beside a sum."""
    return dot.left.shape[-1] <= PROMOTED_DEPTH and (in_parts or dot.result.size <= _MAX_IN_FLIGHT)


def _is_right_in_registers(left: Source, right: Source, chained: bool) -> bool:
    """Only an engine's left operand can come from registers, so the transpose spares a trip through shared memory."""
    return right.converted and left.in_place and not chained


def _operand_type(dot: Dot) -> DType:
    """Where tensor cores cannot take float8 as it lies, it is multiplied as float16, which holds it exactly."""
    dtype = dot.left.dtype
    return float16 if dtype.is_float and dtype.size == 1 else dtype


def _is_deep_float8(dot: Dot) -> bool:
    """Whether the operands are float8, and fill an instruction of that type."""
    return _operand_type(dot) is not dot.left.dtype and dot.left.shape[-1] >= STEP_BYTES


def _are_along_k(left: Source, right: Source) -> bool:
    """Whether both are contiguous along K. An operand that is not in place can be written so."""
    return left.inner != -2 and right.inner != -1


def _choose_instruction(dot: Dot, dtype: DType, target: Target) -> Instruction | Refusal:
    """The largest `mma.sync` that fits in the product. Too few rows are repeated, but for float64."""
    if dtype is float32:
        return Refusal("float32 is multiplied at full precision, so give both operands one 16-bit type, or tw.tfloat32")
    if dtype is float64:
        shapes = [shape for shape in _FLOAT64_INSTRUCTIONS if shape[0] <= target.float64_mma_rows]
        if not shapes:
            return Refusal(f"{target.name} has no fast tensor cores for float64")
    elif dtype in _TENSOR_CORE_TYPES:
        shapes = [(16, 8, STEP_BYTES // dtype.size)]
    else:
        return Refusal(f"{dtype} is multiplied at full precision")
    rows, columns = dot.result.shape[-2:]
    for m, n, k in shapes:
        if (m <= rows or dtype is not float64) and n <= columns and k <= dot.left.shape[-1]:
            return m, n, k
    fewest_rows = "8 rows, " if dtype is float64 else ""
    return Refusal(f"tensor cores need at least {fewest_rows}8 columns and a K of {shapes[-1][-1]}")


def _choose_wgmma(
    dot: Dot, left: Source, right: Source, target: Target, chained: bool, has_room: bool
) -> MmaChoice | Refusal:
    dtype, (rows, columns), depth = _operand_type(dot), dot.result.shape[-2:], dot.left.shape[-1]
    if not target.wgmma:
        return Refusal("wgmma needs sm_90a")
    if max(rows, columns) < _WGMMA_ROWS or min(rows, columns) < _WGMMA_COLUMNS or depth * dtype.size < STEP_BYTES:
        smallest = dimensions(_WGMMA_ROWS, _WGMMA_COLUMNS, STEP_BYTES // dtype.size)
        return Refusal(f"wgmma needs at least {smallest}, or its transpose")
    if rows < _WGMMA_ROWS and chained:
        return Refusal(f"wgmma needs at least {_WGMMA_ROWS} rows where one product feeds another")
    if dtype.size != 2 and not _are_along_k(left, right):
        return Refusal(f"wgmma needs {dtype} operands to be contiguous along K")
    swapped = rows < _WGMMA_ROWS or (columns >= _WGMMA_ROWS and _is_right_in_registers(left, right, chained))
    real_rows, real_columns = dot.real_sizes[-3:-1]
    if left.in_place and right.in_place and not chained and min(rows, columns) >= _WGMMA_ROWS:
        swapped = real_rows * columns < real_columns * rows  # only the engine's columns can skip any padding
    held = (columns * real_rows if swapped else rows * real_columns) * math.prod(dot.result.shape[:-2])
    if dot.sizes and held * dot.result.dtype.size > MAX_RESULT_BYTES >= dot.real_bytes:
        return Refusal("wgmma pads rows to a power of two, and the result would then not fit in registers")
    if _is_deep_float8(dot) and (left.in_place or not swapped) and right.in_place and _are_along_k(left, right):
        is_one_run = is_zeros(dot.accumulator) and fits_one_run(dot, in_parts=has_room)
        return MmaChoice("wgmma", dot.left.dtype, swapped, promoted=not is_one_run, chained=chained)
    return MmaChoice("wgmma", dtype, swapped, chained=chained, from_threads=left == right == Source())
