"""Hands a pipelined kernel's stores and atomic tile additions to TMA where it can, to run beside the work that follows.

Nothing waits until they have reached memory but the end of the launch, so nothing in the kernel may depend on them.
"""

from __future__ import annotations

from tilewright.backends.cuda.memory.access import Access, Accesses
from tilewright.backends.cuda.memory.alignment import Alignment
from tilewright.backends.cuda.memory.shared import BANK_ROW_BYTES
from tilewright.backends.cuda.memory.tma import ADDED_AS
from tilewright.backends.cuda.remarks import Cost, Refusal, Remarks
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.backends.cuda.thread_builder import in_range
from tilewright.ir.builder import Builder
from tilewright.ir.core import Op, Region, Shape, Value
from tilewright.ir.layout import Layout, axis_bits, log2, without
from tilewright.ir.ops.control import AnyLoop, For
from tilewright.ir.ops.memory import Atomic, MemoryAccess, Store, partial_axes
from tilewright.ir.ops.scheduled import AsyncStore, Role, WaitStores
from tilewright.ir.ops.tiles import BlockIndex
from tilewright.ir.ops.values import Apply, Asm, Cast, Const, LaunchArgument
from tilewright.ir.rewrite import prune
from tilewright.ir.scheduled import STORE_BOX_BYTES, ScheduledProgram
from tilewright.ir.threads import WARP

_LONGEST_MOVE = 2**16  # so that an offset cannot wrap round to where a store is still in flight
_LARGE_TILE_BYTES = 8 * 1024

Box = tuple[tuple[int, ...], tuple[int, ...]]  # the index bits of its columns, and of its rows


def store_by_tma(
    kernel: ScheduledProgram, setting: Setting, layouts: dict[Value, Layout], accesses: Accesses, remarks: Remarks
) -> None:
    if not (kernel.has_producer and setting.target.tma):
        return
    consumer = kernel.program.body.find(Role)[-1].body
    alignment, looped = Alignment(setting, kernel.program.body, _LONGEST_MOVE), consumer.looped()
    found = {
        store: _why_not(store, consumer, setting, alignment)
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
            text = f"`{store.root.name}` is stored by threads, and not by TMA: {reason}"
            remarks.note(store, text)
            if store in looped and store.tile.nbytes >= _LARGE_TILE_BYTES:
                remarks.limit(store, Cost.PERCENTS, text)
    for region in [consumer, *(region for op in consumer.walk() for region in op.regions)]:
        region.ops = [new for op in region.ops for new in replacements.get(op, [op])]
    if replacements:
        consumer.ops.insert(-1, WaitStores())
        prune(kernel.program.body)


def _why_not(store: Store, body: Region, setting: Setting, alignment: Alignment) -> Refusal | None:
    if refusal := _why_not_add(store, body) if store.adds else _why_not_store(store, body, alignment):
        return refusal
    memory = setting.memory_of(store.root.name)
    if not memory.describable or not memory.whole:
        return Refusal(f"TMA needs rows that start and end at multiples of {VECTOR_BYTES} bytes")
    return None


def _why_not_store(store: Store, body: Region, alignment: Alignment) -> Refusal | None:
    root, window = store.root, store.window
    if root.splits:
        return Refusal("TMA cannot clip to a split")
    if root.rows or root.has_word_axis or None in window.axes or any(step != 1 for step in window.steps):
        return Refusal("TMA cannot follow chosen rows, a step or an added axis, nor take elements apart")
    if not all(_is_clipped_alike(store, axis, alignment) for axis in range(len(window.axes))):
        return Refusal("TMA clips to a whole tensor, and the tile may cross an edge of its piece or its slice")
    if store.mask.constant is not True:
        return Refusal("it has a mask")
    *earlier, last = [op for op in body.find(MemoryAccess) if op.root.name == root.name]
    loops = [loop for loop in body.find(AnyLoop) if store in loop.walk()]
    if last is not store or any(isinstance(op, Store | Atomic) for op in earlier) or (loops and earlier):
        return Refusal("the kernel writes the piece more than once, or reads it afterwards")
    if not all(_trips_write_apart(loop, store) for loop in loops):
        return Refusal("a loop may write an element more than once")
    return None


def _is_clipped_alike(store: Store, axis: int, alignment: Alignment) -> bool:
    """Whether, along this axis, TMA's clipping to the tensor leaves out the same elements as the view's would."""
    window, offset, size = store.window, store.offsets[axis], (store.sizes or store.shape)[axis]

    def is_multiple(value: Value) -> bool:
        return (alignment.factor(value) if value.constant is None else value.constant) % size == 0

    own = window.axes[axis]
    if store.root.piece is None or own is None:
        return False
    if axis in window.sliced:
        return is_multiple(offset) and is_multiple(window.extents[axis])
    if (cut := store.root.piece[own]) is None:
        return store.forward or is_multiple(offset)
    return is_multiple(offset) and cut % size == 0


def _trips_write_apart(loop: AnyLoop, store: Store) -> bool:
    """Whether, along some axis, each trip moves the tile by at least its size."""
    if not isinstance(loop, For):
        return False
    inside = {value for op in loop.walk() for value in (*op.results, *(x for r in op.regions for x in r.params))}

    def move(value: Value) -> int | None:
        """How far each trip moves an integer, if that is a constant."""
        if value is loop.index:
            return loop.step
        if value not in inside or isinstance(op := value.op, Const | LaunchArgument | BlockIndex):
            return 0
        if not isinstance(op, Apply | Cast) or value.dtype.size < 4 or not value.dtype.is_integer:
            return None
        moves = [known for known in map(move, op.operands) if known is not None]
        if len(moves) < len(op.operands):
            return None
        if isinstance(op, Cast) or not any(moves):
            return moves[0]
        first, last = op.operands[0].constant, op.operands[-1].constant
        match op.kind:
            case "add":
                return moves[0] + moves[1]
            case "sub":
                return moves[0] - moves[1]
            case "mul" if first is not None or last is not None:
                return sum(moves) * int(last if first is None else first)
            case "floordiv" | "shr" if last is not None and 0 < last < (_LONGEST_MOVE if op.kind == "floordiv" else 32):
                quotient, rest = divmod(moves[0], int(last) if op.kind == "floordiv" else 1 << int(last))
                return None if rest else quotient
        return None

    window = store.window
    placed = dict(zip(window.axes, zip(map(move, store.offsets), store.sizes or store.shape, strict=True), strict=True))
    for axis, start in enumerate(map(move, window.starts)):
        offset, size = placed.get(axis, (0, 1))
        if start is not None and offset is not None and size <= abs(start + offset) <= _LONGEST_MOVE:
            return True
    return False


def _why_not_add(store: Store, body: Region) -> Refusal | None:
    root, window = store.root, store.window
    if root.dtype not in ADDED_AS:
        return Refusal(f"TMA cannot add {root.dtype}")
    if root.scope != "device":
        return Refusal("TMA's additions are atomic only within the device")
    if partial_axes(window) or any(step != 1 for step in window.steps) or not store.forward:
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
    if access.width * size < VECTOR_BYTES and not access.root.scope:
        return Refusal(f"its rows are not known to start at multiples of {VECTOR_BYTES} bytes")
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
    if not store.adds:
        for axis, (offset, extent) in enumerate(zip(store.offsets, window.extents, strict=True)):
            if offset.constant != 0 or axis in window.sliced:
                mask = builder.and_(mask, in_range(builder, offset, extent))
    builder.insert(AsyncStore(store.tile, mask, origin, store.root, window.axes, *box, store.adds, store.sizes))
    return builder.region.ops
