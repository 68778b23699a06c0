"""Chooses the loads that a copy warp fetches ahead with TMA, and groups them into rings of buffers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.core import Op, Region, Value, users
from tilewright.ir.operations import POINTWISE
from tilewright.ir.program import Program, Window, root_of
from tilewright.ir.rewrite import needed
from tilewright.ir.roots import Argument
from tilewright.lowering.access import Access, Accesses

SWIZZLE_REPEAT = 1024  # bytes after which the widest swizzle repeats; every staged tile is aligned to it
_ONCE_ONLY = ("faulted", "atomic", "asm")  # the copy warp cannot repeat these for itself


@dataclass(eq=False)
class Ring:
    """Buffers that batches of one kind go through, in program order."""

    stage_bytes: int
    batches: list[Batch] = field(default_factory=list)

    @property
    def loads(self) -> list[Op]:
        return [load for batch in self.batches for load in batch.loads]

    @property
    def deep(self) -> bool:
        """Whether running far ahead pays, which it does not for a tile that a whole loop reuses."""
        return any(batch.deep for batch in self.batches)


@dataclass(eq=False)
class Batch:
    """Loads that are filled, used and released together."""

    dots: list[Op]
    last_use: Op  # in the loads' own region
    deep: bool
    starts: dict[Op, int] = field(default_factory=dict)
    nbytes: int = 0

    @property
    def loads(self) -> list[Op]:
        return list(self.starts)

    def add(self, load: Op) -> None:
        self.starts[load] = self.nbytes
        self.nbytes += -(-tile_bytes(load.result) // SWIZZLE_REPEAT) * SWIZZLE_REPEAT


def tile_bytes(value: Value) -> int:
    return value.size * value.dtype.size


def source_load(value: Value) -> Op | None:
    """The load that `value` is, but for transposition and axes of size 1."""
    while _keeps_matrix(value.op):
        value = value.op.args[0]
    return value.op if value.op.kind == "load" else None


def loads_behind(value: Value) -> list[Op]:
    """The loads that a tile is computed from, element by element."""
    pending = [value.op]
    seen: dict[Op, None] = {}
    while pending:
        op = pending.pop()
        if op not in seen:
            seen[op] = None
            if op.kind in POINTWISE or _keeps_matrix(op):
                pending += [arg.op for arg in op.args if arg.shape]
    return [op for op in seen if op.kind == "load"]


def _keeps_matrix(op: Op) -> bool:
    if op.kind != "reshape":
        return op.kind == "permute"
    return [size for size in op.result.shape if size > 1] == [size for size in op.args[0].shape if size > 1]


class Streams:
    """`rings` holds the loads that stream, and `refusals` says why the other operands of products do not.

    Products read most of them where they lie. Threads read the `converted` ones, which operands are computed from.
    """

    def __init__(self, program: Program, setting: Setting, accesses: Accesses, veto: str) -> None:
        self._veto = veto
        self._program, self._setting, self._accesses = program, setting, accesses
        self._users = users(program.body)
        self._batches: list[Batch] = []
        self.converted: set[Op] = set()
        self.refusals: dict[Op, str] = {}
        self._feeds: dict[Op, list[Op]] = {}  # the products that each load is, or goes into, a factor of
        for dot in (op for op in program.body.walk() if op.kind == "dot" and setting.target.wgmma):
            for load in dict.fromkeys(load for factor in dot.args[:2] for load in loads_behind(factor)):
                self._feeds.setdefault(load, []).append(dot)
        self._scan(program.body, in_loop=False)
        self.batch_of = {load: batch for batch in self._batches for load in batch.loads}
        self.rings = self._rings()
        self.ring_of = {batch: ring for ring in self.rings for batch in ring.batches}

    def is_streamed(self, value: Value) -> bool:
        """Whether `value` is never in registers."""
        load = source_load(value)
        return load in self.batch_of and load not in self.converted

    def is_converted(self, value: Value) -> bool:
        return not self.converted.isdisjoint(loads_behind(value))

    def _scan(self, region: Region, *, in_loop: bool) -> None:
        for at, op in enumerate(region.ops):
            for inner in op.regions:
                self._scan(inner, in_loop=in_loop or op.is_loop)
            if op not in self._feeds:
                continue
            dots, in_place = self._feeds[op], all(is_factor for _, is_factor in self._uses(op.result))
            users_at = [i for i, other in enumerate(region.ops) if any(inner in dots for inner in other.walk())]
            last = users_at[-1] if in_place else at
            refusal = self._veto or self._why_not(op, self._accesses.of(op), dots)
            if any(other.escapes() for other in region.ops[at : last + 1]):
                refusal = "control may leave between the load and its last use"
            if not refusal:
                self.converted |= set() if in_place else {op}
                self._batch_for(dots, region, at, last, in_loop or region.ops[users_at[-1]].kind == "dot").add(op)
            elif in_place or sum(size > 1 for size in op.result.shape) > 1:
                self.refusals[op] = refusal

    def _batch_for(self, dots: list[Op], region: Region, at: int, last: int, deep: bool) -> Batch:
        batch = self._batches[-1] if self._batches else None
        earlier = region.ops[:at]
        joins = batch and not set(dots).isdisjoint(batch.dots) and batch.deep == deep and batch.loads[0] in earlier
        if batch is None or not joins or any(op.escapes() for op in earlier[earlier.index(batch.loads[0]) :]):
            batch = Batch(dots, region.ops[last], deep)
            self._batches.append(batch)
        batch.dots = list(dict.fromkeys([*batch.dots, *dots]))
        batch.last_use = max(batch.last_use, region.ops[last], key=region.ops.index)
        return batch

    def _rings(self) -> list[Ring]:
        """Batches of the same tiles of the same tensors share a ring, if one is done with before the next is loaded."""
        order, rings = {op: i for i, op in enumerate(self._program.body.walk())}, []
        latest: dict[object, Ring] = {}
        for batch in self._batches:
            kind = tuple((root_of(load), load.result.shape) for load in batch.loads)
            ring = latest.get(kind)
            if ring is None or max(map(order.__getitem__, ring.batches[-1].last_use.walk())) >= order[batch.loads[0]]:
                ring = latest[kind] = Ring(batch.nbytes)
                rings.append(ring)
            ring.batches.append(batch)
        return rings

    def _uses(self, value: Value) -> Iterator[tuple[Op, bool]]:
        """Each final user of a tile, and whether it is a product that takes the tile as a factor."""
        for user in self._users.get(value, []):
            if _keeps_matrix(user):
                yield from self._uses(user.result)
            else:
                yield user, user.kind == "dot" and user.args[2] is not value

    def _why_not(self, load: Op, access: Access, dots: list[Op]) -> str:
        window, fill = access.window, load.args[1].op
        root, tile = window.root, load.result
        if root.writable:
            return "it reads an output, which may have just been written"
        if not self._setting.memory_of(root.name).describable:
            return "TMA needs a non-empty tensor with one contiguous axis, and the rest aligned to 16 bytes"
        if fill.kind != "const" or any(fill.attrs["value"].tobytes()):
            return "TMA fills only with zero"
        if not _is_unsliced(window):
            return "TMA clips to a whole tensor, not to a slice"
        if (
            sum(size > 1 for size in tile.shape) != 2
            or any(len(dot.result.shape) != 2 for dot in dots)
            or root.has_word_axis
        ):
            return "the tile is not one matrix"
        if access.inner is None or tile.shape[access.inner] * tile.dtype.size < 32:
            return "the tile has less than 32 contiguous bytes"
        if access.width * tile.dtype.size < VECTOR_BYTES:
            return "its offset is not known to be a multiple of 16 bytes"
        if tile.size < 8 * tile.shape[access.inner]:
            return "the tile has fewer than 8 rows"
        if tile.dtype.kind == "bool":
            return "a bool is converted on the way"
        ops, values = needed(self._program.body, lambda op: op is load)
        reads_output = any(op.kind == "gather" and root_of(op).writable for op in ops)
        if reads_output or any(value.shape for value in values) or any(op.kind in _ONCE_ONLY for op in ops):
            return "whether or where it loads depends on what the block computes"
        return ""


def _is_unsliced(window: Window) -> bool:
    for axis, step, extent in zip(window.axes, window.steps, window.extents, strict=True):
        if axis is None:
            return False
        whole = extent.op.attrs.get("which") == Argument("shape", window.root.name, axis)
        if step != 1 or not whole or window.starts[axis].constant != 0:
            return False
    return True
