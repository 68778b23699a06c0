"""Running sums in one pass over memory. Each block learns what precedes it by looking back at what others publish.

How the blocks' sums are grouped depends on timing, so the last bits of a float result may differ between runs.
"""

import numpy as np

import tilewright as tw

THREADS, ITEMS = 256, 32
OWN, RUNNING = 1, 2  # a block has published its own sum, or the sum of everything up to its end


def progress_of(dtype):
    """A sum and its status, which one atomic access moves together."""

    @tw.types.struct(align=8)
    class Progress:
        sum: dtype
        status: tw.uint32

    return Progress


def look_back(progress, b, own):
    """The sum of all blocks before `b`. One warp calls this, and inspects 32 blocks at a time."""
    warp, Progress, before = tw.this_warp(), progress.dtype, own.dtype(0)
    progress.store(b, Progress(own, OWN), mask=warp.rank == 0)
    for edge in range(b, 0, -warp.size):
        other, seen = edge - 1 - warp.rank, Progress(0, RUNNING)
        if other >= 0:
            while (seen := progress.load(other)).status == 0:
                pass
        finished = warp.ballot(seen.status == RUNNING)
        nearest = tw.popcount((finished & -finished) - 1)
        before += tw.coop.reduce(warp, seen.sum if warp.rank <= nearest else 0, "sum")
        if finished:
            break
    progress.store(b, Progress(before + own, RUNNING), mask=warp.rank == 0)
    return before


def sum_before(progress, own):
    """The same for a whole block, whose last thread has its sum."""
    block, (b,) = tw.this_block(), tw.block_index()
    warp, before = tw.this_warp(), own.dtype(0)
    if warp.index == block.size // warp.size - 1:
        before = look_back(progress, b, warp.broadcast(own, warp.size - 1))
    return block.broadcast(before, block.size - 1)


@tw.thread_kernel(threads=THREADS, ordered=True)
def scan(y: tw.Out, x: tw.In, progress: tw.Atomic):
    block, (start,), (n,) = tw.this_block(), y.offset, y.extent
    count = y.shape[0] // block.size
    items = tw.coop.load(block, x, count, offset=start, algorithm="warp_transpose", valid=n, default=0)
    sums = tw.coop.scan(block, items, "sum")
    before = sum_before(progress, sums[count - 1])
    for i in range(count):
        sums[i] += before
    tw.coop.store(block, y, sums, algorithm="warp_transpose", valid=n)


PROGRESS = {dtype: progress_of(dtype) for dtype in (tw.float32, tw.int32, tw.uint32)}


def cumsum(y: tw.Tensor, x: tw.Tensor, threads: int = THREADS, items: int = ITEMS) -> None:
    size = threads * items
    scan.using(threads=threads)(y.partition(size), x, tw.zeros(tw.cdiv(x.shape[0], size), PROGRESS[x.dtype]))


def check(n: int = 1_000_003) -> None:
    x, y = np.random.default_rng(0).integers(-100, 100, n, np.int32), tw.empty(n, tw.int32)
    cumsum(y, tw.tensor(x), *(() if n > 10_000 else (64, 2)))
    assert np.array_equal(y.numpy(), x.cumsum())


if __name__ == "__main__":
    check()
    print("the running sums are right")
