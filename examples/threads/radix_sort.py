"""Sorts fewer than 2**30 uint32 keys, a byte at a time. Each pass reads and writes the keys once.

A block ranks its keys by their digit, and looks back to learn how many of each digit the blocks before it hold.
"""

import numpy as np

import tilewright as tw

DIGITS, ITEMS = 256, 16  # a block has one thread for each digit
OWN, RUNNING, COUNT = 1 << 30, 2 << 30, (1 << 30) - 1  # a published count, and its status in the top bits
Counter = tw.types.atomic(tw.uint32, "block")


@tw.thread_kernel(threads=DIGITS)
def count_digits(totals: tw.Atomic, keys: tw.In):
    block, (b,), (blocks,), n = tw.this_block(), tw.block_index(), tw.grid_shape(), keys.shape[0]
    counts, size = tw.shared((4, DIGITS), Counter), 8 * block.size
    for start in range(b * size, n, blocks * size):
        items = tw.coop.load(block, keys, 8, offset=start, valid=n - start, default=0)
        for i, key in enumerate(items):
            for byte in range(4):
                counts.add((byte, key >> 8 * byte & 255), 1, mask=start + 8 * block.rank + i < n)
    block.sync()
    for byte in range(4):
        totals.add((byte, block.rank), counts.load((byte, block.rank)))


def same_digit(warp, digit):
    """`warp.match(digit)`, by one ballot for each bit, which is faster when the digits are many."""
    peers = ~tw.uint32(0)
    for bit in range(8):
        is_set = digit >> bit & 1 != 0
        votes = warp.ballot(is_set)
        peers &= votes if is_set else ~votes
    return peers


def look_back(progress, b, own):
    """How many keys with this thread's digit lie in the blocks before `b`."""
    before = tw.uint32(0)
    for other in range(b - 1, -1, -1):
        while (seen := progress.load(other)) == 0:
            pass
        before += seen & COUNT
        if seen & RUNNING:
            break
    progress.store(b, before + own | RUNNING)
    return before


@tw.thread_kernel(threads=DIGITS, ordered=True)
def sort_pass(out: tw.Atomic, keys: tw.In, totals: tw.In, progress: tw.Atomic, shift: tw.uint32, N: tw.Const):
    block, warp, (b,) = tw.this_block(), tw.this_warp(), tw.block_index()
    t, size, warps = block.rank, N * block.size, block.size // warp.size
    counts, staged = tw.shared((warps, DIGITS), Counter), tw.shared(size, Counter)
    targets, ranks = tw.shared(DIGITS, tw.uint32), tw.local(N, tw.uint32)
    start, earlier_lanes = b * size + warp.index * N * warp.size, (tw.uint32(1) << tw.uint32(warp.rank)) - 1
    # Past the end, the greatest key stands in. It sorts last, and is not written.
    items = tw.coop.load(
        warp, keys, N, offset=start, algorithm="striped", valid=keys.shape[0] - start, default=2**32 - 1
    )

    for i in range(N):  # each key's rank among its warp's keys with that digit
        digit = items[i] >> shift & 255
        peers = same_digit(warp, digit)
        is_last = peers >> tw.uint32(warp.rank) == 1
        seen = counts.add((warp.index, digit), tw.popcount(peers), mask=is_last)
        ranks[i] = warp.shuffle(seen, 31 - tw.clz(peers) & 31) + tw.popcount(peers & earlier_lanes)
        warp.sync()
    block.sync()

    by_warp = [counts.load((w, t)) for w in range(warps)]  # from here, thread t speaks for digit t
    own = sum(by_warp)
    progress.store((b, t), own | OWN)
    in_block, in_all = tw.coop.scan(block, (own, totals[t]), lambda p, q: (p[0] + q[0], p[1] + q[1]), True, (0, 0))
    for w in tuple(range(warps)):
        counts.store((w, t), sum(by_warp[:w], in_block))
    block.sync()

    for i in range(N):
        staged.store(counts.load((warp.index, items[i] >> shift & 255)) + ranks[i], items[i])
    targets[t] = in_all + look_back(progress[:, t], b, own) - in_block
    block.sync()
    for i in range(N):
        place = i * block.size + t
        key = staged.load(place)
        out.store(targets[key >> shift & 255] + tw.uint32(place), key, mask=b * size + place < keys.shape[0])


def sort(keys: tw.Tensor, items: int = ITEMS) -> tw.Tensor:
    (n,), totals = keys.shape, tw.zeros((4, DIGITS), tw.uint32)
    if n > COUNT:
        raise ValueError(f"this sort takes fewer than 2**30 keys, not {n}")
    blocks, buffers = tw.cdiv(n, items * DIGITS), [tw.empty(n, tw.uint32) for _ in range(2)]
    progress = tw.zeros((4, blocks, DIGITS), tw.uint32)
    count_digits.using(grid=min(blocks, 1056))(totals, keys)
    for byte in range(4):
        sort_pass.using(grid=blocks)(buffers[byte % 2], keys, totals[byte], progress[byte], 8 * byte, items)
        keys = buffers[byte % 2]
    return keys


def check(n: int = 100_003) -> None:
    keys = np.random.default_rng(0).integers(0, 2**32, n, np.uint32)
    assert np.array_equal(sort(tw.tensor(keys), ITEMS if n > 10_000 else 1).numpy(), np.sort(keys))


if __name__ == "__main__":
    check()
    print("the keys are sorted")
