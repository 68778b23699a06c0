"""Hands a pipelined kernel's stores to TMA where it can, so that they run beside the next piece's work."""

from __future__ import annotations

from tilewright.backends.cuda.memory.access import Access, Accesses
from tilewright.backends.cuda.memory.shared import BANK_ROW_BYTES
from tilewright.backends.cuda.remarks import Refusal, Remarks
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.core import Op, Region, Value
from tilewright.ir.layout import Layout, axis_bits, log2, without
from tilewright.ir.ops.memory import Atomic, MemoryAccess, Store
from tilewright.ir.ops.scheduled import AsyncStore, Role, WaitStores
from tilewright.ir.rewrite import prune
from tilewright.ir.scheduled import STORE_BOX_BYTES, ScheduledProgram


def store_by_tma(
    kernel: ScheduledProgram, setting: Setting, layouts: dict[Value, Layout], accesses: Accesses, remarks: Remarks
) -> None:
    if not kernel.has_producer:
        return
    consumer = kernel.program.body.find(Role)[-1].body
    replacements: dict[Op, Op] = {}
    for store in consumer.find(Store):
        found = _why_not(store, consumer, setting) or _in_boxes(store, accesses.of(store), layouts.get(store.tile))
        if isinstance(found, Refusal):
            remarks.note(store, f"`{store.root.name}` is stored by threads, and not by TMA: {found.reason}")
        else:
            replacements[store], found.location = found, store.location
    for op in list(consumer.walk()):
        for region in op.regions:
            region.ops = [replacements.get(inner, inner) for inner in region.ops]
    if replacements:
        consumer.ops.insert(-1, WaitStores())
        prune(kernel.program.body)


def _why_not(store: Store, body: Region, setting: Setting) -> Refusal | None:
    root, memory = store.root, setting.memory_of(store.root.name)
    if store.adds:
        return Refusal("it is an atomic addition")
    if store.tile.shape != root.piece or not store.window.is_piece or any(x.constant != 0 for x in store.offsets):
        return Refusal("TMA clips to a whole tensor, so it stores only whole pieces")
    if root.splits:
        return Refusal("TMA cannot clip to a split")
    if store.mask.constant is not True:
        return Refusal("it has a mask")
    *earlier, last = [op for op in body.find(MemoryAccess) if op.root.name == root.name]
    if store in body.looped() or last is not store or any(isinstance(op, Store | Atomic) for op in earlier):
        return Refusal("the kernel writes the piece more than once, or reads it afterwards")
    if not memory.describable or not memory.whole:
        return Refusal(f"TMA needs rows that start and end at multiples of {VECTOR_BYTES} bytes")
    return None


def _in_boxes(store: Store, access: Access, layout: Layout | None) -> AsyncStore | Refusal:
    size = store.tile.dtype.size
    others = [bits for axis, bits in enumerate(axis_bits(access.shape)) if bits and axis != access.inner]
    if layout is None or layout.copies or access.inner is None or len(others) != 1:
        return Refusal("the tile is not one matrix that the threads share out")
    in_warp = Layout.of([*layout.registers, *layout.lanes], ())
    columns = in_warp.run(access.inner_bits)[: log2(BANK_ROW_BYTES // size)]
    rows = in_warp.run(others[0])[: log2(STORE_BOX_BYTES // size) - len(columns)]
    if size << len(columns) < 32 or without(layout.lanes, columns, rows):
        return Refusal("a warp's share is not made of boxes with rows of 32 bytes or more")
    return AsyncStore(store.tile, store.window.starts, store.root, tuple(columns), tuple(rows))
