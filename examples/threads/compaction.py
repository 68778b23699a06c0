"""Keeps the elements that pass a test. Those of one block stay in order, and blocks land in the order they finish."""

import numpy as np

import tilewright as tw


@tw.thread_kernel(threads=256)
def compact(kept: tw.Atomic, count: tw.Atomic, x: tw.In, test: tw.Const):
    block, warp, (b,) = tw.this_block(), tw.this_warp(), tw.block_index()
    warps, i = block.size // warp.size, b * block.size + block.rank
    in_warp, start = tw.shared(warps, tw.int64), tw.shared(1, tw.int64)
    keep = i < x.shape[0] and test(x[i])
    votes = warp.ballot(keep)
    if warp.rank == 0:
        in_warp[warp.index] = tw.popcount(votes)
    block.sync()
    if block.rank == 0:
        start[0] = count.add(0, sum(in_warp[w] for w in range(warps)))
    block.sync()
    place = start[0] + tw.popcount(votes & ((1 << warp.rank) - 1))
    for w in range(warp.index):
        place += in_warp[w]
    if keep:
        kept.store(place, x[i])


def check(n: int = 1_000_003) -> None:
    x, kept, count = tw.randn(n, seed=0), tw.empty(n), tw.zeros(1, tw.int64)
    compact.using(grid=tw.cdiv(n, 256))(kept, count, x, lambda value: value > 0.5)
    expected = x.numpy()[x.numpy() > 0.5]
    assert np.array_equal(np.sort(kept.numpy()[: count.item()]), np.sort(expected))


if __name__ == "__main__":
    check()
    print("the right elements were kept")
