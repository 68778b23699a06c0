"""Merges two sorted arrays. A binary search finds how much of each comes before a thread's part of the result."""

import numpy as np

import tilewright as tw

THREADS, ITEMS = 256, 4


def taken_from_first(a, b, count):
    """How many of the result's first `count` elements are from `a`, which wins ties."""
    low, high = max(count - b.shape[0], 0), min(count, a.shape[0])
    while low < high:
        middle = (low + high) // 2
        if a[middle] <= b[count - 1 - middle]:
            low = middle + 1
        else:
            high = middle
    return low


@tw.thread_kernel(threads=THREADS)
def merge(merged: tw.Out, a: tw.In, b: tw.In):
    first = tw.this_block().rank * ITEMS
    before = merged.offset[0] + first
    i = taken_from_first(a, b, before)
    j = before - i
    for k in range(first, min(first + ITEMS, merged.extent[0])):
        if j >= b.shape[0] or (i < a.shape[0] and a[i] <= b[j]):
            merged[k] = a[i]
            i += 1
        else:
            merged[k] = b[j]
            j += 1


def check(n: int = 1_000_003) -> None:
    random = np.random.default_rng(0)
    a, b = (np.sort(random.integers(0, n, length, np.int32)) for length in (n, n // 3))
    merged = tw.empty(len(a) + len(b), tw.int32)
    merge(merged.partition(THREADS * ITEMS), tw.tensor(a), tw.tensor(b))
    assert np.array_equal(merged.numpy(), np.sort(np.concatenate([a, b])))


if __name__ == "__main__":
    check()
    print("the merge is in order")
