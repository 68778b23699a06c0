"""Products of few rows with packed weights, whose time goes into unpacking.

A sum does not depend on the order of K if both operands take it. So one thread can take all the fields of a word, which
four lanes would otherwise each read and shift, and in the pairs that a mask leaves in the halves of a register. The
other operand must then be read in that order too, which threads can do for `mma.sync`, but `wgmma` cannot.
"""

from __future__ import annotations

from tilewright.dtypes import bfloat16, float16
from tilewright.ir.core import Value
from tilewright.ir.layout import axis_bits, log2
from tilewright.ir.ops.tiles import Broadcast, Dot, Permute, Reshape
from tilewright.ir.ops.values import Pointwise
from tilewright.ir.projections import source_bits
from tilewright.ir.resources import MmaChoice

_INSTRUCTION = 16, 8, 16
_MOST_ROWS = 32  # with more rows, the tensor cores' time matters as well as the unpacking
_LANE_BITS = 2  # of K, in one instruction
_BYTE_BITS = 2  # which choose a byte of a word


def choose_unpacking(dot: Dot) -> MmaChoice | None:
    """Choose `mma.sync` for a thin product with packed weights, which become its A operand, in registers."""
    if dot.sizes or dot.left.dtype not in (float16, bfloat16):
        return None
    (rows, columns), k = dot.result.shape[-2:], range(log2(dot.left.shape[-1]))
    for weights, axis, few, many in ((dot.right, -2, rows, columns), (dot.left, -1, columns, rows)):
        fields = _field_bits(weights, tuple(axis_bits(weights.shape)[axis]))
        is_thin = many >= _INSTRUCTION[0] and _INSTRUCTION[1] <= few <= _MOST_ROWS
        if is_thin and _BYTE_BITS <= fields <= len(k) - _LANE_BITS:
            pair = 0 if fields == _BYTE_BITS else fields - 1  # one instruction brings any two bytes together
            lane = min(fields + 1, len(k) - _LANE_BITS)  # every other word, which the swizzle puts in other banks
            leading = [pair, *k[lane : lane + _LANE_BITS]]
            order = *leading, *(bit for bit in k if bit not in leading)
            return MmaChoice("mma.sync", weights.dtype, axis == -2, instruction=_INSTRUCTION, k_order=order)
    return None


def _field_bits(tile: Value, k: tuple[int, ...]) -> int:
    """Count the leading bits of `k` that choose a field within a packed word, from which the tile is computed."""
    pending, seen = [(tile, k)], set()
    while pending:
        tile, bits = state = pending.pop()
        if state in seen or not tile.shape:
            continue
        seen.add(state)
        op = tile.op
        if op.kind in ("shl", "shr") and isinstance(words := op.operands[0].op, Broadcast):
            return next((i for i, bit in enumerate(bits) if bit in source_bits(words)), len(bits))
        if isinstance(op, Permute | Reshape):
            pending.append((op.source, tuple(source_bits(op)[bit] for bit in bits)))
        elif isinstance(op, Pointwise):
            pending += [(operand, bits) for operand in reversed(op.operands)]
    return 0
