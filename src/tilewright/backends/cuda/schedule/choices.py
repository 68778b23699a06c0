"""What is decided about a tile kernel before it is scheduled: what is fetched ahead, the engines, and the threads."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from tilewright import wording
from tilewright.backends.cuda.layout.assign import recomputed_tiles
from tilewright.backends.cuda.memory.staging import MIN_DIRECT_BYTES
from tilewright.backends.cuda.mma.choice import MAX_RESULT_BYTES, choose_mma
from tilewright.backends.cuda.remarks import Refusal
from tilewright.backends.cuda.schedule.compaction import compact_stages
from tilewright.backends.cuda.schedule.prefetch import NoRoom, Prefetch, choose_prefetch, result_bytes
from tilewright.backends.cuda.schedule.promotion import promotion_of
from tilewright.backends.cuda.schedule.repeatable import Reporting, choose_reporting
from tilewright.backends.cuda.schedule.spreading import choose_spread
from tilewright.backends.cuda.schedule.three_warpgroups import fits_three_warpgroups, suits_three_warpgroups
from tilewright.backends.cuda.schedule.transport import is_small
from tilewright.backends.cuda.schedule.warps import SMALL_PIECE, choose_threads, lanes_of_short_piece
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import REGISTER_FILE_BYTES, Target
from tilewright.errors import CompileError
from tilewright.ir.core import REGION_PARAMETER, Op, Value, users
from tilewright.ir.ops.control import If
from tilewright.ir.ops.tiles import Dot, Permute, Reshape
from tilewright.ir.ops.values import Cast, Pointwise
from tilewright.ir.program import Program
from tilewright.ir.resources import MmaChoice
from tilewright.ir.roots import Root
from tilewright.ir.scheduled import RegisterSplit
from tilewright.ir.threads import BLOCK, WARP, WARPGROUP

_THREADS_OF_SMALL_PIECES = 128
_MAX_CONSUMERS = 512  # threads, beside a producer
_MAX_REGISTERS = 255
_MOST_BESIDE_A_SUM = 96  # registers for a product's result, when its running sum takes as many again
_FEW_COPIES = 4 * WARP  # a producer of one warp has registers for the addresses of this many copies
_MOST_PADDING = 4  # times a tile's real size, beyond which the padding counts against the limits
# By the consumer's threads. A producer needs more if its threads copy, or if it reports faults.
_REGISTER_SPLITS = {256: RegisterSplit(40, 232), 384: RegisterSplit(32, 160), 512: RegisterSplit(32, 112)}
_SPLITS_FOR_BUSY_PRODUCER = {256: RegisterSplit(56, 224), 384: RegisterSplit(56, 152), 512: RegisterSplit(64, 104)}
_SMALL_RESULTS, _SPLIT_FOR_LARGE_PRODUCER = 96 * 1024, RegisterSplit(104, 200)  # bytes of all products' results


class Choices(NamedTuple):
    prefetch: Prefetch
    reporting: Reporting
    mma: dict[Dot, MmaChoice]
    slower_engines: dict[Dot, Refusal]  # why a product does not use a faster one
    threads: int
    pieces_per_block: int
    idle_threads: int
    spread: int  # blocks for each piece
    moves_registers: bool  # from a producer to the consumer
    may_take_three: bool  # whether the consumer may have three warpgroups

    @property
    def copying_threads(self) -> int:
        """TMA needs only one thread, and a warp is enough for the small tiles that go with it."""
        by_threads = [read for read, transport in self.prefetch.transports.items() if transport.by_threads]
        if not by_threads:
            return 1
        if not self.prefetch.has_producer:
            return self.threads
        copies = sum(read.result.size // self.prefetch.transports[read].access.width for read in by_threads)
        return WARP if all(map(is_small, by_threads)) and copies <= _FEW_COPIES else min(self.threads, WARPGROUP)

    @property
    def register_split(self) -> RegisterSplit | None:
        if not self.moves_registers:
            return None
        is_busy = self.copying_threads > WARP or self.reporting.ahead
        holds_tiles = any(each.by_registers and not is_small(read) for read, each in self.prefetch.transports.items())
        if is_busy and self.threads == 2 * WARPGROUP and (holds_tiles or result_bytes(self.mma) <= _SMALL_RESULTS):
            return _SPLIT_FOR_LARGE_PRODUCER
        return (_SPLITS_FOR_BUSY_PRODUCER if is_busy else _REGISTER_SPLITS).get(self.threads - self.idle_threads)

    @property
    def registers(self) -> int:
        """The most that a computing thread can have."""
        split = self.register_split
        return split.consumer if split else min(REGISTER_FILE_BYTES // 4 // self.threads, _MAX_REGISTERS)


def choose(program: Program, setting: Setting, no_room: NoRoom) -> Choices:
    dots = program.body.find(Dot)
    spreading: int | Refusal = Refusal("its loop is split among blocks instead")
    if not setting.split:
        spreading = choose_spread(program, setting.target, 1 if no_room.cluster_buffers else setting.hints.cluster)
    spread = 1 if isinstance(spreading, Refusal) else spreading
    prefetch = choose_prefetch(program, setting, no_room._replace(rings=spread > 1))
    chained = any(map(is_chained, dots))
    mma: dict[Dot, MmaChoice] = {}
    slower_engines: dict[Dot, Refusal] = {}
    readers = users(program.body)
    partial = {dot for dot in program.body.looped() if isinstance(dot, Dot) and promotion_of(dot, readers)}
    may_take_three = prefetch.has_producer and not no_room.three_warpgroups and setting.hints.warps in (None, 12)
    for dot in dots:
        left, right = prefetch.source_of(dot.left), prefetch.source_of(dot.right)
        has_room = dot in partial or (may_take_three and fits_three_warpgroups(dot))
        mma[dot], refusal = choose_mma(dot, left, right, setting.target, chained, has_room)
        if refusal:
            slower_engines[dot] = refusal

    tiles = [
        value for op in program.body.walk() for value in op.results if value.shape and not prefetch.in_place(value)
    ]
    _refuse_oversized(
        program, tiles, {dot for dot, choice in mma.items() if choice.engine != "fma"}, spreading, setting.target
    )
    is_misaligned = any(_has_misaligned_rows(root, setting) for root in program.roots.values())
    wanted = choose_threads(program, tiles, mma, setting.hints.warps, prefetch, spread, is_misaligned)
    threads = min(wanted, _MAX_CONSUMERS if prefetch.has_producer else BLOCK)
    idle = 0
    if may_take_three and suits_three_warpgroups(mma):
        threads, idle = 4 * WARPGROUP, WARPGROUP
    largest, pieces = max((tile.size for tile in tiles), default=1), 1
    if threads == WARP and largest <= SMALL_PIECE and not (dots or prefetch.rings or program.ordered):
        if setting.hints.warps is None and not no_room.part_of_a_warp:
            threads = lanes_of_short_piece(program, largest)
        pieces = _THREADS_OF_SMALL_PIECES // threads
    for dot in partial:
        if mma[dot].is_asynchronous and dot.real_bytes > _MOST_BESIDE_A_SUM * 4 * (threads - idle):
            mma[dot] = mma[dot]._replace(parts=2)
    compact_stages(prefetch, mma, threads)
    reporting = choose_reporting(program, prefetch.batch_of, prefetch.has_producer)
    # Products that mostly unpack need few registers. Taking the whole register file would only lower occupancy.
    only_unpacks = all(choice.k_order for choice in mma.values()) and result_bytes(mma) <= _SMALL_RESULTS
    moves_registers = prefetch.has_producer and setting.target.setmaxnreg and not only_unpacks
    return Choices(
        prefetch, reporting, mma, slower_engines, threads, pieces, idle, spread, moves_registers, may_take_three
    )


def _has_misaligned_rows(root: Root, setting: Setting) -> bool:
    """A matrix of narrow elements whose rows would be shifted."""
    memory, size = setting.memory_of(root.name), root.dtype.size
    return len(memory.order) > 1 and memory.contiguous and size < 4 and memory.alignment * size < MIN_DIRECT_BYTES


def _is_same_or_cast(tile: Value, source: Value) -> bool:
    return tile is source or (isinstance(tile.op, Cast) and tile.op.source is source)


def _refuse_oversized(
    program: Program, tiles: list[Value], on_tensor_cores: Collection[Op], spread: int | Refusal, target: Target
) -> None:
    most, whose, advice = REGISTER_FILE_BYTES, "block", "Use smaller pieces, or loop over smaller tiles."
    if isinstance(spread, Refusal):
        advice = f"It cannot spread over a cluster, since {spread.reason}. {advice}"
    elif spread > 1:
        most, whose = target.tile_bytes, "cluster"
    for tile in tiles:
        limit = MAX_RESULT_BYTES if tile.op in on_tensor_cores else most
        nbytes = max(program.real_size(tile) * tile.dtype.size, tile.nbytes // _MOST_PADDING)
        if nbytes > limit and tile not in recomputed_tiles(program.body):
            needed, allowed = wording.amounts(nbytes, limit)
            padding = (
                f" counting its padding to {tile.shape}" if nbytes > program.real_size(tile) * tile.dtype.size else ""
            )
            size = f"{needed}{padding}, and the limit here is {allowed}"
            what = f"{wording.a(tile.dtype)} tile of shape {program.real_shape(tile)}"
            message = f"{what} cannot fit in a {whose}'s registers: it is {size}"
            raise CompileError(message, advice, tile.op.location)


def _keeps_rows(op: Op) -> bool:
    """Whether it only regroups or reorders what lies within each row."""
    if isinstance(op, Permute):
        return op.order[0] == 0
    return isinstance(op, Reshape) and op.source.shape[:1] == op.result.shape[:1]


def is_chained(dot: Dot) -> bool:
    """Whether the left operand comes from a product. What a branch or a loop gives may, as attention's scores do."""
    pending, seen = [dot.left], set()
    while pending:
        tile = pending.pop()
        op = tile.op
        if isinstance(op, Dot | If) or (op is REGION_PARAMETER and _is_same_or_cast(dot.left, tile)):
            return True
        if op not in seen and (isinstance(op, Pointwise) or _keeps_rows(op)):
            seen.add(op)
            pending += [operand for operand in op.operands if operand.shape]
    return False
