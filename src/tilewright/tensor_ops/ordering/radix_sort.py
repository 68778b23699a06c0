"""Sorts long rows a byte at a time, from the lowest. Each pass reads and writes the elements once ("onesweep").

A block ranks its elements by their digit, and looks back to learn how many of each digit the blocks before it hold.
The elements move as they are, and each pass derives their keys again, so a zero keeps its sign and a NaN its bits.
"""

from __future__ import annotations

from typing import Any

from tilewright.dtypes import int64, uint32, uint64
from tilewright.dtypes.composites import atomic
from tilewright.ir.threads import WARP
from tilewright.language.arithmetic import where
from tilewright.language.arrays import local, shared
from tilewright.language.atomics import Atomic
from tilewright.language.coop.reduce_scan import scan
from tilewright.language.functions import cdiv, minimum, popcount
from tilewright.language.groups import this_block, this_warp
from tilewright.language.views import In, block_index, grid_shape
from tilewright.launch.decorators import thread_kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops.arrays import Array, dtype_of, empty
from tilewright.tensor_ops.ordering.order import Order

_DIGITS = 256  # a block has a thread for each
_THREADS, _ITEMS = _DIGITS, 16
_WINDOW = 4  # the blocks that are looked back at together, since many start in the time of one load
_COUNTED_AT_ONCE, _COUNTING_BLOCKS = 8, 1056
_OWN, _RUNNING = 1, 2  # in a published count's low bits: it is one block's, or that of all blocks up to it
_LONGEST_IN_32_BITS = 2**30 - 2**16  # so that a count, with the last block's padding, leaves room for those bits
_Counter = atomic(uint32, "block")


def _digit(key: Any, shift: Any) -> Any:
    return (key >> key.dtype(shift)).astype(uint32) & _DIGITS - 1


@thread_kernel(threads=_DIGITS)
def _count_digits(totals: Atomic, x: In, ORDER: Const) -> None:
    block, (row, part), (_, parts), n = this_block(), block_index(), grid_shape(), x.shape[1]
    counts, size = shared((x.dtype.size, _DIGITS), _Counter), _COUNTED_AT_ONCE * block.size
    for start in range(part * size + block.rank, n, parts * size):
        places = [start + i * block.size for i in range(_COUNTED_AT_ONCE)]
        keys = [ORDER(x[row].gather(place, mask=place < n)) for place in places]
        for place, key in zip(places, keys, strict=True):
            for byte in range(x.dtype.size):
                counts.add((byte, _digit(key, 8 * byte)), 1, mask=place < n)
    block.sync()
    for byte in range(x.dtype.size):
        totals.add((byte, row, block.rank), counts.load((byte, block.rank)))


def _lanes_with(digit: Any) -> Any:
    """`warp.match(digit)`, which is slow when the digits are many.

    Lane r finds the lanes whose five low bits are r, and those whose three high bits are, and others ask it for them.
    """
    warp = this_warp()
    clear = [warp.ballot(digit & 1 << bit == 0) for bit in range(8)]  # with `!= 0`, each test is three instructions
    low = high = ~uint32(0)
    for bit in tuple(range(5)):
        flip = -(uint32(warp.rank) >> bit & 1)
        low &= clear[bit] ^ flip
        if bit < 3:
            high &= clear[5 + bit] ^ flip
    return warp.shuffle(low, digit & 31) & warp.shuffle(high, digit >> 5 & 7)


def _rank_in_warp(counts: Any, digit: Any) -> Any:
    """Count an element of each lane, and give the number of the warp's earlier ones with its digit."""
    warp = this_warp()
    peers, seen = _lanes_with(digit), counts.load(digit)
    warp.sync()
    counts.store(digit, seen + popcount(peers))  # with no branch, which would hold back the loads of later elements
    warp.sync()
    return seen + popcount(peers & (uint32(1) << uint32(warp.rank)) - 1)


def _look_back(progress: Any, b: Any, own: Any) -> Any:
    """How many elements with this thread's digit lie in the blocks before `b`."""
    before, is_done = progress.dtype(0), b == 0
    for nearest in range(b - 1, -1, -_WINDOW):
        window = [progress.load(nearest - i, mask=nearest >= i) for i in range(_WINDOW)]
        for i, seen in enumerate(window):
            if not is_done and nearest >= i:
                while seen == 0:
                    seen = progress.load(nearest - i)
                before += seen >> 2
                is_done = seen & _RUNNING != 0
        if is_done:
            break
    progress.store(b, before + own << 2 | _RUNNING)
    return before


def _store_inside(view: Any, place: Any, value: Any, exists: Any = True) -> None:
    """The place is always inside. Saying so in the mask is cheaper than a check."""
    at = place.astype(int64)
    view.store(at, value, mask=exists & (at >= 0) & (at < view.shape[0]))


@thread_kernel(threads=_THREADS, ordered=True)
def _sort_by_digit(
    values: Atomic, places: Atomic, progress: Atomic, x: In, origins: In, totals: In, byte: int, ORDER: Const, N: Const
) -> None:
    """`origins` has the places that the earlier passes left, if there were any. Either output may be None."""
    block, warp, (row, b) = this_block(), this_warp(), block_index()
    t, size, warps, shift = block.rank, N * block.size, block.size // WARP, 8 * byte & 8 * x.dtype.size - 1
    counts, targets = shared((warps, _DIGITS), _Counter), shared(_DIGITS, totals.dtype)
    staged = shared(size, atomic(x.dtype, "block"))
    count = minimum(x.shape[1] - b * size, size)
    sources = [(warp.index * N + i) * WARP + warp.rank for i in range(N)]
    items = [x[row].gather(b * size + source, mask=source < count) for source in sources]

    def digit_of(item: Any, source: Any) -> Any:
        return where(source < count, _digit(ORDER(item), shift), _DIGITS - 1)  # the padding sorts last

    ranks = local(N, uint32)  # with the digits above them, in one register
    for i, (item, source) in enumerate(zip(items, sources, strict=True)):
        digit = digit_of(item, source)
        ranks[i] = digit << 16 | _rank_in_warp(counts[warp.index], digit)
    block.sync()

    by_warp = [counts.load((w, t)) for w in range(warps)]  # from here, thread t speaks for digit t
    own = sum(by_warp)
    progress.store((row, b, t), own << 2 | _OWN)
    total = totals[byte, row, t]
    in_block, in_row = scan(block, (own, total), lambda p, q: (p[0] + q[0], p[1] + q[1]), True, (0, 0))
    for w in tuple(range(warps)):
        counts.store((w, t), sum(by_warp[:w], in_block))
    block.sync()

    for i, item in enumerate(items):
        ranks[i] = counts.load((warp.index, ranks[i] >> 16 & _DIGITS - 1)) + (ranks[i] & 0xFFFF)
        staged.store(minimum(ranks[i], size - 1), item)
    given = [b * size + source for source in sources]
    if origins is not None:  # they arrive during the look back
        given = [origins[row].gather(place, mask=place < origins.shape[1]) for place in given]
    targets[t] = in_row + _look_back(progress[row, :, t], b, own) - in_block
    if places is not None:
        staged_origins = shared(size, atomic(totals.dtype, "block"))
        for i, origin in enumerate(given):
            staged_origins.store(minimum(ranks[i], size - 1), origin.astype(totals.dtype))
    block.sync()

    for i in range(N):
        rank = i * block.size + t
        item = staged.load(rank)
        target = targets[_digit(ORDER(item), shift)] + totals.dtype(rank)
        if values is not None:
            _store_inside(values[row], target, item, rank < count)
        if places is not None:
            _store_inside(places[row], target, staged_origins.load(rank).astype(places.dtype), rank < count)


def sort_rows(values: Array, places: Array, x: Array, order: Order) -> None:
    """Either output may be None, or shorter than the rows of `x`."""
    rows, length = x.shape
    passes, counted = dtype_of(x).size, uint32 if length <= _LONGEST_IN_32_BITS else uint64
    blocks = cdiv(length, _THREADS * _ITEMS)
    totals = empty(x, (passes, rows, _DIGITS), counted, zeroed=True)
    progress = empty(x, (passes, rows, blocks, _DIGITS), counted, zeroed=True)
    _count_digits.using(grid=(rows, min(blocks, cdiv(_COUNTING_BLOCKS, rows))))(totals, x, order)

    # Passes write to two buffers in turn. The result is one of them, if it has the room.
    is_roomy = values is not None and values.shape[1] == length
    buffers = [values if is_roomy and i else empty(x, x.shape) for i in range(min(passes - 1, 2))]
    trails = [None if places is None else empty(x, x.shape, counted) for _ in buffers]
    sort_by_digit, origins = _sort_by_digit.using(grid=(rows, blocks)), None
    for byte in range(passes):
        moved, trail = (values, places) if byte == passes - 1 else (buffers[byte % 2], trails[byte % 2])
        sort_by_digit(moved, trail, progress[byte], x, origins, totals, byte, order, _ITEMS)
        x, origins = moved, trail
