"""Which of a tile's index bits become which of another's, in the operations that rearrange or shrink it."""

from __future__ import annotations

from tilewright.ir.layout import axis_bits, inverted, log2
from tilewright.ir.ops.tiles import Broadcast, Combining, Permute, Rearrangement, Reshape, Slice


def projection(op: Rearrangement | Slice | Combining) -> dict[int, int]:
    """Map the index bits of an operation's larger side to those of its smaller side.

    The operand is the larger side, except in a broadcast.
    """
    operand = op.tiles[0] if isinstance(op, Combining) else op.source
    large, small = axis_bits(operand.shape), axis_bits(op.result.shape)
    if isinstance(op, Reshape):
        return {bit: bit for axis in large for bit in axis}
    if isinstance(op, Permute):
        large = [large[axis] for axis in op.order]
    elif isinstance(op, Slice):
        large = [axis[log2(abs(step)) :] for axis, step in zip(large, op.steps, strict=True)]
    elif isinstance(op, Broadcast):
        large, small = small, large
    return {a: b for wide, narrow in zip(large, small, strict=False) for a, b in zip(wide, narrow, strict=False)}


def source_bits(op: Rearrangement) -> dict[int, int]:
    """Map the result's index bits to the source's."""
    return projection(op) if isinstance(op, Broadcast) else inverted(projection(op))
