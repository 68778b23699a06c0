"""Chooses how many threads compute a piece."""

from __future__ import annotations

from tilewright.backends.cuda.schedule.prefetch import Prefetch, result_bytes
from tilewright.backends.cuda.schedule.spreading import held_tiles
from tilewright.ir.core import Value
from tilewright.ir.layout import log2, padded_shape
from tilewright.ir.ops.control import Control
from tilewright.ir.ops.memory import Load
from tilewright.ir.ops.tiles import Dot, Reduce
from tilewright.ir.ops.values import Asm
from tilewright.ir.program import Program
from tilewright.ir.resources import MmaChoice
from tilewright.ir.threads import WARP, WARPGROUP

SMALL_PIECE = 512  # elements; one warp takes such a piece, and a block takes several
_ELEMENTS_IF_UNEVEN, _ELEMENTS_IN_A_CLUSTER = 48, 64  # at most, in each thread
_SHORT_PIECES, _LANE_ELEMENTS, _MOST_LANES = (32, 64, 128), 8, 8
_FEWEST_ELEMENTS, _STREAMED_ELEMENTS = 24, 16
_MOST_IN_TWO_WARPGROUPS = 256 * 192  # elements
_RESULTS_OF_A_WARPGROUP = 96 * 1024  # bytes, which take three quarters of its registers


def choose_threads(
    program: Program,
    tiles: list[Value],
    mma: dict[Dot, MmaChoice],
    warps: int | None,
    prefetch: Prefetch,
    blocks: int,
    is_misaligned: bool,
) -> int:
    """How many in each of its `blocks` compute a piece that holds these tiles in registers.

    It `is_misaligned` if some matrix of narrow elements is.
    """
    real = max(map(program.real_size, tiles), default=1)
    (largest,) = padded_shape((max(real // blocks, 1),))
    if mma and real <= _MOST_IN_TWO_WARPGROUPS < largest:
        largest //= 2
    by_wgmma = {dot: choice for dot, choice in mma.items() if choice.engine == "wgmma"}
    if warps is not None:
        # A hint may not leave a thread so many elements that compiling takes minutes.
        return max(WARP << log2(warps), largest // 256, WARPGROUP if by_wgmma else WARP)
    if by_wgmma:
        spills = result_bytes(mma) > _RESULTS_OF_A_WARPGROUP
        warpgroups = 2 if any(_fills_two_warpgroups(dot, choice, spills) for dot, choice in by_wgmma.items()) else 1
        return max(warpgroups * WARPGROUP, largest // 128)
    if mma:
        most = 128 if _is_limited_by_fragments(mma, prefetch) else 256
        # A transposed product's warps share out the operand that they convert, in rows of 16. More would repeat that.
        useful = [max(dot.result.shape[-1] // 16, 2) * WARP for dot, choice in mma.items() if choice.swapped]
        return max(min(max(largest // 32, 64), most, *useful), largest // 128)
    if blocks > 1 or is_misaligned or (program.unpadded and program.body.find(Reduce)):
        # Such a thread has much to do besides its elements, so it takes many.
        each = _ELEMENTS_IN_A_CLUSTER if blocks > 1 else _ELEMENTS_IF_UNEVEN
        (threads,) = padded_shape((-(-real // (max(each // held_tiles(program, real), _FEWEST_ELEMENTS) * blocks)),))
        return max(threads, WARP)
    if prefetch.rings:  # a ring hides latency, and each thread pays for a trip's barrier, addresses and reductions
        return max(min(largest // _STREAMED_ELEMENTS, WARPGROUP), largest // 32, WARP)
    # Every thread pays in full for a row of weights that is broadcast, so with several of those few threads are best.
    broadcast_rows = sum(isinstance(tile.op, Load) and 1 < tile.size <= largest // 16 for tile in tiles)
    most = 128 if broadcast_rows > 2 else 256
    return WARP if largest <= SMALL_PIECE else max(min(largest // 8, most), largest // 32)


def lanes_of_short_piece(program: Program, largest: int) -> int:
    """Part of a warp, so that each lane still moves whole vectors, if all of a warp's pieces take one path."""
    takes_one_path = not any(isinstance(op, Control | Asm) for op in program.body.walk())
    return min(largest // _LANE_ELEMENTS, _MOST_LANES) if takes_one_path and largest in _SHORT_PIECES else WARP


def _is_limited_by_fragments(mma: dict[Dot, MmaChoice], prefetch: Prefetch) -> bool:
    """`mma.sync` is fastest with few warps, whose large tiles reuse each fragment that they read."""
    is_narrow = all(choice.engine == "mma.sync" and dot.left.dtype.size == 2 for dot, choice in mma.items())
    if not is_narrow or prefetch.has_producer or not all(prefetch.in_place(dot.right) for dot in mma):
        return False
    first, *others = mma
    if not others:
        return bool(prefetch.in_place(first.left))
    return len(others) == 1 and result_bytes(mma) <= _RESULTS_OF_A_WARPGROUP  # as in attention


def _fills_two_warpgroups(dot: Dot, choice: MmaChoice, one_would_spill: bool) -> bool:
    if choice.from_threads and max(dot.left.size, dot.right.size) >= 128 * 128:  # one would spill it
        return True
    size = dot.result.size
    rows = size // dot.result.shape[-2 if choice.swapped else -1]  # the engine's, over the whole batch
    return size > 128 * 128 or (rows >= 128 and (size == 128 * 128 or one_would_spill))
