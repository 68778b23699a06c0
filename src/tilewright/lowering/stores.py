"""Stores by TMA. Each warp hands its part of a piece to the copy engine in boxes, and goes on to the next piece."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.dtypes import int32
from tilewright.ir.core import Op, Value
from tilewright.ir.program import ACCESSES, Window, root_of
from tilewright.ir.threads import WARP, TensorMap
from tilewright.lowering.access import Access
from tilewright.lowering.emitter import Emitter, Held
from tilewright.lowering.layouts import Layout, axis_bits, log2, span, without
from tilewright.lowering.plan import Plan
from tilewright.lowering.shared import BANK_ROW_BYTES, SharedTile, swizzled, write_shared

BOX_BYTES = 2048


class Boxes(NamedTuple):
    """`inner` and `outer` are the index bits within a box, and `rest` the register bits that choose one."""

    access: Access
    layout: Layout
    inner: list[int]
    outer: list[int]
    rest: list[int]


def plan_store(plan: Plan, store: Op, layout: Layout | None) -> Boxes | str:
    """How the copy engine can perform a store, or why it cannot."""
    window, (_, tile, mask, *offsets) = Window.of(store.args[0]), store.args
    root, memory = window.root, plan.setting.memory_of(window.root.name)
    if tile.shape != root.piece or not store.args[0].op.attrs["is_piece"] or any(x.constant != 0 for x in offsets):
        return "TMA clips to a whole tensor, so it stores only whole pieces"
    if root.splits:
        return "TMA cannot clip to a split"
    if mask.constant is not True:
        return "it has a mask"
    if (
        store in plan.program.body.looped()
        or sum(op.kind in ACCESSES and root_of(op).name == root.name for op in plan.ops) > 1
    ):
        return "the kernel touches the piece more than once"
    if not memory.describable or not memory.whole:
        return f"TMA needs rows that start and end at multiples of {VECTOR_BYTES} bytes"
    access = plan.accesses.of(store)
    others = [bits for axis, bits in enumerate(axis_bits(tile.shape)) if bits and axis != access.inner]
    if layout is None or layout.copies or access.inner is None or len(others) != 1:
        return "the tile is not one matrix that the threads share out"
    warp = Layout.of([*layout.registers, *layout.lanes], ())
    inner = warp.run(access.inner_bits)[: log2(BANK_ROW_BYTES // tile.dtype.size)]
    outer = warp.run(others[0])[: log2(BOX_BYTES // tile.dtype.size) - len(inner)]
    if tile.dtype.size << len(inner) < 32 or without(layout.lanes, inner, outer):
        return "a warp's share is not made of boxes with rows of 32 bytes or more"
    return Boxes(access, layout, inner, outer, without(layout.registers, inner, outer))


def store_boxes(
    emit: Emitter,
    plan: Plan,
    boxes: Boxes,
    tile: Held,
    starts: list[Value],
    area: tuple[int, int],
    maps: list[TensorMap],
) -> None:
    """`area` has the start of the warps' buffers, and how many each has."""
    (access, layout, inner, outer, rest), dtype, (area_start, buffers) = boxes, tile.registers.dtype, area
    name, bits = access.window.root.name, axis_bits(access.shape)
    order, within = plan.setting.memory_of(name).order, [*inner, *outer]
    recipe = TensorMap(
        name, order, tuple(1 << len(set(bits[a]) & set(within)) for a in order), dtype.size << len(inner)
    )
    maps += [recipe] * (recipe not in maps)
    arranged = swizzled((1 << len(outer), 1 << len(inner)), 1, dtype)
    places = {bit: arranged[1 << i] for i, bit in enumerate(within)}
    weights = [{bit: 1 << i for i, bit in enumerate(bits[axis])} for axis in order]
    corner = [
        emit.add(emit.cast(starts[axis], int32), emit.linear(emit.warp, [weight.get(bit, 0) for bit in layout.warps]))
        for axis, weight in zip(order, weights, strict=True)
    ]
    part, first = layout.lacking(rest), emit.is_owner(WARP - 1)
    base = emit.add(emit.mul(emit.warp, buffers * BOX_BYTES), area_start)
    shares = emit.split(emit.renamed(tile, [*part.registers, *rest]), 1 << len(rest))
    for i, (registers, index) in enumerate(zip(shares, span(rest), strict=True)):
        if i == 0 or i >= buffers:
            emit.emit("tma_store_wait", [first], pending=buffers - 1 if i else 0)
            emit.barrier(WARP)
        address = emit.add(base, i % buffers * BOX_BYTES)
        write_shared(emit, SharedTile(address, dtype, places), Held(registers, part), 0, by_matrices=True)
        emit.emit("proxy_fence")
        emit.barrier(WARP)
        moves = [sum(step for bit, step in weight.items() if index & bit) for weight in weights]
        coordinates = [emit.add(start, move) for start, move in zip(corner, moves, strict=True)]
        emit.emit("tma_store", [address, first, *coordinates], map=maps.index(recipe))
