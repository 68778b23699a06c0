"""Recognises an index that counts through the whole grid, as CUDA's do, and says what to write in its place."""

from __future__ import annotations

import collections
from typing import Any

from tilewright.ir.core import Value
from tilewright.ir.ops.tiles import BlockIndex
from tilewright.ir.roots import Root
from tilewright.language import trace
from tilewright.language.tile import Tile

_MAX_STEPS = 64  # such an index is a short sum


def is_global(index: Any) -> bool:
    """Whether `index` is a sum with a positive multiple of a block's position in it, and nothing subtracted."""
    if not isinstance(index, Tile) or not index.dtype.is_integer:
        return False
    terms: dict[Value | int, int] = collections.defaultdict(int)  # a block's position goes by its axis
    pending = [(index._value, 1)]
    for _ in range(_MAX_STEPS):
        if not pending:
            has_block = any(isinstance(term, int) and factor > 0 for term, factor in terms.items())
            return has_block and min(terms.values()) >= 0
        value, factor = pending.pop()
        if parts := _parts(value):
            pending += [(part, factor * own) for part, own in parts]
        elif value.constant is None:
            terms[value.op.axis if isinstance(value.op, BlockIndex) else value] += factor
    return False


def _parts(value: Value) -> list[tuple[Value, int]]:
    """Write `value` as a sum of multiples of its operands, or give nothing."""
    op = value.op
    if op.kind in ("add", "sub"):
        return [(op.operands[0], 1), (op.operands[1], 1 if op.kind == "add" else -1)]
    if op.kind == "mul":
        pairs = (op.operands, op.operands[::-1])
        return [(a, b.constant) for a, b in pairs if b.constant is not None][:1]
    if op.kind in ("cast", "broadcast", "reshape") and op.operands[0].dtype.is_integer:
        return [(op.operands[0], 1)]
    return []


def is_cut(root: Root, axis: int | None) -> bool:
    """Whether this axis of an output has pieces of a fixed size."""
    return root.piece is not None and axis is not None and root.piece[axis] is not None


def advice_for(root: Root, axis: int | None, index: Tile) -> str:
    """Say what may have put an index out of range along an axis of `root`."""
    program = trace.current().program
    if is_cut(root, axis) and (program.threads or is_global(index)):
        name = root.label
        extent = f"{name}.extent[{axis}]"
        advice = (
            f"`{name}` is this block's piece, so its indices start at 0: subtract {name}.offset[{axis}] from an index "
            f"into the whole tensor. They end at {extent}, which at a ragged edge is less than {name}.shape[{axis}]."
        )
        loop = f" A grid-stride loop becomes a partition, and a loop over range(rank, {extent}, threads)."
        return advice + loop if program.threads else advice
    if not program.threads or root.piece is not None:
        return ""
    ragged = [each.label for each in program.roots.values() if any(size not in (None, 1) for size in each.piece or ())]
    if not ragged or not is_global(index):
        return ""
    name = ragged[0]
    return f"The last piece of `{name}` may be ragged. Its real sizes are {name}.extent, not {name}.shape."
