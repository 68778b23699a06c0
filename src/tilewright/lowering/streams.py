"""Chooses the loads that a copy warp fetches ahead with TMA, and groups them into rings of buffers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewright.ir.core import Op, Region, Value, users
from tilewright.ir.program import Argument, Program, Window
from tilewright.ir.rewrite import needed
from tilewright.lowering.access import Access, Accesses
from tilewright.lowering.engines import operand_type
from tilewright.lowering.target import VECTOR_BYTES, Setting

SWIZZLE_REPEAT = 1024  # bytes after which the widest swizzle repeats; every staged tile is aligned to it
_ONCE_ONLY = ("faulted", "atomic", "asm")  # the copy warp cannot repeat these for itself


@dataclass(eq=False)
class Ring:
    """Loads that are filled, used and released together."""

    loads: list[Op]
    dots: list[Op]
    last_use: Op  # in the loads' own region
    deep: bool  # whether running ahead pays; a tile that a whole loop reuses gets one buffer
    starts: dict[Op, int] = field(default_factory=dict)
    stage_bytes: int = 0

    def add(self, load: Op) -> None:
        self.loads.append(load)
        self.starts[load] = self.stage_bytes
        self.stage_bytes += -(-tile_bytes(load.result) // SWIZZLE_REPEAT) * SWIZZLE_REPEAT


def tile_bytes(value: Value) -> int:
    return value.size * value.dtype.size


def source_load(value: Value) -> Op | None:
    """The load that `value` is, but for transposition and axes of size 1."""
    while _keeps_matrix(value.op):
        value = value.op.args[0]
    return value.op if value.op.kind == "load" else None


def _keeps_matrix(op: Op) -> bool:
    if op.kind != "reshape":
        return op.kind == "permute"
    return [size for size in op.result.shape if size > 1] == [size for size in op.args[0].shape if size > 1]


class Streams:
    """`rings` holds the loads that stream, and `refusals` says why the other operands of products do not."""

    def __init__(self, program: Program, setting: Setting, accesses: Accesses, veto: str) -> None:
        self._veto = veto
        self._program, self._setting, self._accesses = program, setting, accesses
        self._users = users(program.body)
        self.rings: list[Ring] = []
        self.refusals: dict[Op, str] = {}
        if setting.target.hopper:
            self._scan(program.body, in_loop=False)
        self.ring_of = {load: ring for ring in self.rings for load in ring.loads}

    def is_streamed(self, value: Value) -> bool:
        return source_load(value) in self.ring_of

    def _scan(self, region: Region, *, in_loop: bool) -> None:
        for at, op in enumerate(region.ops):
            for inner in op.regions:
                self._scan(inner, in_loop=in_loop or op.kind in ("for", "loop"))
            uses = list(self._uses(op.result)) if op.kind == "load" else []
            dots = [user for user, is_operand in uses if is_operand]
            if not dots:
                continue
            last = max(i for i, other in enumerate(region.ops) if any(inner in dots for inner in other.walk()))
            refusal = self._veto or self._why_not(op, self._accesses.of(op), dots)
            if len(dots) < len(uses):
                refusal = "it is also used outside a product"
            elif any(other.escapes() for other in region.ops[at : last + 1]):
                refusal = "control may leave between the load and its last use"
            if refusal:
                self.refusals[op] = refusal
            else:
                self._ring_for(dots, region, at, last, in_loop).add(op)

    def _ring_for(self, dots: list[Op], region: Region, at: int, last: int, in_loop: bool) -> Ring:
        ring = self.rings[-1] if self.rings else None
        if ring is None or ring.dots != dots or ring.loads[0] not in region.ops[:at]:
            last_use = region.ops[last]
            ring = Ring([], dots, last_use, deep=in_loop or last_use.kind == "dot")
            self.rings.append(ring)
        return ring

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
        if sum(size > 1 for size in tile.shape) != 2 or any(len(dot.result.shape) != 2 for dot in dots):
            return "the tile is not one matrix"
        if access.inner is None or tile.shape[access.inner] * tile.dtype.size < 32:
            return "the tile has less than 32 contiguous bytes"
        if access.width * tile.dtype.size < VECTOR_BYTES:
            return "its offset is not known to be a multiple of 16 bytes"
        if tile.size < 8 * tile.shape[access.inner]:
            return "the tile has fewer than 8 rows"
        if tile.dtype.kind == "bool" or operand_type(dots[0]) is not tile.dtype:
            return f"{tile.dtype} is converted on the way"
        ops, values = needed(self._program.body, lambda op: op is load)
        reads_output = any(op.kind == "gather" and Window.of(op.args[0]).root.writable for op in ops)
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
