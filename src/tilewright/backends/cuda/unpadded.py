"""Tiles and layouts without their padding, as messages and `explain` show them."""

from __future__ import annotations

from fractions import Fraction

from tilewright.backends.cuda.remarks import dimensions
from tilewright.ir.core import Shape, Value
from tilewright.ir.layout import LANE_BITS, axis_bits, is_padding, log2, span
from tilewright.ir.ops.memory import Load
from tilewright.ir.ops.scheduled import ConvertLayout, FinishLoad, Product, WriteShared
from tilewright.ir.ops.tiles import Permute
from tilewright.ir.ops.values import Pointwise
from tilewright.ir.program import Program
from tilewright.ir.scheduled import ScheduledProgram
from tilewright.ir.threads import WARPGROUP


def real_shape(tile: Value, program: Program) -> Shape:
    """Exact if it comes from a load or a product, and otherwise the largest that was padded to its shape."""
    pending, seen = [tile], {tile}
    while pending:
        match op := pending.pop().op:
            case Load():
                return op.sizes or tile.shape
            case Product():
                return op.real_sizes[:-1]
            case Permute():
                sizes = real_shape(op.source, program)
                return tuple(sizes[axis] for axis in op.order)
            case Pointwise() | ConvertLayout() | WriteShared() | FinishLoad():
                sources = [x for x in op.operands if x.shape == tile.shape and x not in seen]
                seen.update(sources)
                pending += sources
    return program.real_shape(tile)


def operand_shape(tile: Value, program: Program) -> Shape:
    """No more than its product reads."""
    shape = real_shape(tile, program)
    for op in program.body.find(Product):
        *batch, rows, columns, depth = op.real_sizes
        if tile is op.left or tile is op.right:
            read = (*batch, rows, depth) if tile is op.left else (*batch, depth, columns)
            return tuple(map(min, shape, read))
    return shape


def extents(tile: Value, sizes: Shape, kernel: ScheduledProgram) -> dict[str, list[int]]:
    """How many of each unit lie along each axis. Registers that hold only padding, and idle warps, do not exist."""
    layout, axes = kernel.layouts[tile], axis_bits(tile.shape)
    own, ranks = layout.threads[: kernel.block_bits], layout.threads[kernel.block_bits :]
    registers = (span(bit for bit in layout.registers if bit in axis) for axis in axes)
    found = {"registers": [sum(not is_padding(index, tile.shape, sizes) for index in each) for each in registers]}
    for unit, bits in {"lanes": own[:LANE_BITS], "warps": own[LANE_BITS:], "blocks": ranks}.items():
        found[unit] = [1 << len(set(bits) & set(axis)) for axis in axes]
    found["warps"] = [
        int(count * _running(axis, tile, kernel)) for count, axis in zip(found["warps"], axes, strict=True)
    ]
    if not ranks:
        del found["blocks"]
    return found


def describe_layout(tile: Value, sizes: Shape, kernel: ScheduledProgram) -> str:
    parts = [f"{dimensions(*counts)} {unit}" for unit, counts in extents(tile, sizes, kernel).items()]
    if copies := kernel.layouts[tile].copies:
        parts.append(f"{int((1 << copies.bit_count()) * _running([0], tile, kernel))} copies")
    return ", ".join(parts)


def _running(bits: list[int], tile: Value, kernel: ScheduledProgram) -> Fraction:
    """The share of the warpgroups that run, if they differ only in these index bits."""
    differing = kernel.layouts[tile].threads[log2(WARPGROUP) :]
    return Fraction(kernel.computing_threads, kernel.threads) if set(differing) <= set(bits) else Fraction(1)
