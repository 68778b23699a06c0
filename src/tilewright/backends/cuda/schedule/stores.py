"""Hands a pipelined kernel's stores and atomic tile additions to TMA where it can, to run beside the work that follows.

Nothing waits until they have reached memory but the end of the launch, so nothing in the kernel may depend on them.
"""

from __future__ import annotations

from tilewright.backends.cuda.memory.access import Access, Accesses
from tilewright.backends.cuda.memory.shared import BANK_ROW_BYTES
from tilewright.backends.cuda.memory.tma import ADDED_AS
from tilewright.backends.cuda.remarks import Refusal, Remarks
from tilewright.backends.cuda.schedule.transport import sliced_axes
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.builder import Builder
from tilewright.ir.core import Op, Region, Shape, Value
from tilewright.ir.layout import Layout, axis_bits, log2, without
from tilewright.ir.ops.memory import Atomic, MemoryAccess, Store
from tilewright.ir.ops.scheduled import AsyncStore, Role, WaitStores
from tilewright.ir.ops.values import Asm
from tilewright.ir.rewrite import prune
from tilewright.ir.scheduled import STORE_BOX_BYTES, ScheduledProgram
from tilewright.ir.threads import WARP

Box = tuple[tuple[int, ...], tuple[int, ...]]  # the index bits of its columns, and of its rows


def store_by_tma(
    kernel: ScheduledProgram, setting: Setting, layouts: dict[Value, Layout], accesses: Accesses, remarks: Remarks
) -> None:
    if not (kernel.has_producer and setting.target.tma):
        return
    consumer = kernel.program.body.find(Role)[-1].body
    found = {
        store: _why_not(store, consumer, setting)
        or _box_of(accesses.of(store), store.sizes or store.shape, layouts.get(store.tile))
        for store in consumer.find(Store)
    }
    by_threads = {store.root.name for store, box in found.items() if isinstance(box, Refusal)}
    replacements: dict[Op, list[Op]] = {}
    for store, box in found.items():
        if store.root.name not in by_threads:
            assert not isinstance(box, Refusal)
            replacements[store] = _by_tma(store, box)
        else:  # additions are atomic with each other only within one proxy
            reason = box.reason if isinstance(box, Refusal) else "threads make another addition to it"
            remarks.note(store, f"`{store.root.name}` is stored by threads, and not by TMA: {reason}")
    for region in [consumer, *(region for op in consumer.walk() for region in op.regions)]:
        region.ops = [new for op in region.ops for new in replacements.get(op, [op])]
    if replacements:
        consumer.ops.insert(-1, WaitStores())
        prune(kernel.program.body)


def _why_not(store: Store, body: Region, setting: Setting) -> Refusal | None:
    if refusal := _why_not_add(store, body) if store.adds else _why_not_store(store, body):
        return refusal
    memory = setting.memory_of(store.root.name)
    if not memory.describable or not memory.whole:
        return Refusal(f"TMA needs rows that start and end at multiples of {VECTOR_BYTES} bytes")
    return None


def _why_not_store(store: Store, body: Region) -> Refusal | None:
    root = store.root
    if (
        (store.sizes or store.tile.shape) != root.piece
        or not store.window.is_piece
        or any(x.constant != 0 for x in store.offsets)
    ):
        return Refusal("TMA clips to a whole tensor, so it stores only whole pieces")
    if root.splits:
        return Refusal("TMA cannot clip to a split")
    if store.mask.constant is not True:
        return Refusal("it has a mask")
    *earlier, last = [op for op in body.find(MemoryAccess) if op.root.name == root.name]
    if store in body.looped() or last is not store or any(isinstance(op, Store | Atomic) for op in earlier):
        return Refusal("the kernel writes the piece more than once, or reads it afterwards")
    return None


def _why_not_add(store: Store, body: Region) -> Refusal | None:
    root, window = store.root, store.window
    if root.dtype not in ADDED_AS:
        return Refusal(f"TMA cannot add {root.dtype}")
    if root.scope != "device":
        return Refusal("TMA's additions are atomic only within the device")
    if sliced_axes(window) or any(step != 1 for step in window.steps) or not store.forward:
        return Refusal("TMA clips to a whole tensor, not to a slice, and cannot follow a step or an added axis")
    if store.mask.shape:
        return Refusal("its mask is a tile")
    if not all(isinstance(op, Store) and op.adds for op in body.find(MemoryAccess) if op.root.name == root.name):
        return Refusal("the kernel does more with it than add tiles")
    if any(op.order != "relaxed" for op in body.find(Atomic)) or body.find(Asm):
        return Refusal("an ordered atomic, or inline PTX, may have to wait for it")
    return None


def _box_of(access: Access, sizes: Shape, layout: Layout | None) -> Box | Refusal:
    """A box is all real or all padding."""
    size = access.root.dtype.size
    axes = [bits[: log2(real & -real)] for bits, real in zip(axis_bits(access.shape), sizes, strict=True)]
    others = [bits for axis, bits in enumerate(axes) if sizes[axis] > 1 and axis != access.inner]
    if layout is None or layout.copies % WARP or access.inner is None or len(others) != 1:
        return Refusal("the tile is not one matrix that the threads share out")
    in_warp = Layout.of([*layout.registers, *layout.lanes], ())
    columns = in_warp.run(axes[access.inner])[: log2(BANK_ROW_BYTES // size)]
    rows = in_warp.run(others[0])[: log2(STORE_BOX_BYTES // size) - len(columns)]
    if size << len(columns) < 32 or without(layout.lanes, columns, rows):
        return Refusal("a warp's share is not made of boxes with rows of 32 bytes or more")
    return tuple(columns), tuple(rows)


def _by_tma(store: Store, box: Box) -> list[Op]:
    builder, window = Builder(Region()), store.window
    builder.location = store.location
    origin = list(window.starts)
    for axis, offset in zip(window.axes, store.offsets, strict=True):
        assert axis is not None
        origin[axis] = builder.add(origin[axis], offset)
    mask = builder.and_(store.mask, window.enabled)
    builder.insert(AsyncStore(store.tile, mask, origin, store.root, window.axes, *box, store.adds, store.sizes))
    return builder.region.ops
