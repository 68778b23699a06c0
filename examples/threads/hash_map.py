"""A hash map with open addressing. Threads claim slots with compare_exchange, and the finished map is read plainly."""

import numpy as np

import tilewright as tw

FREE = 0  # so 0 is not a key


def slot_for(key, size, attempt):
    return ((tw.uint32(key) * 0x9E3779B1 >> 8) + attempt) % size


def own_index():
    return tw.block_index()[0] * tw.this_block().size + tw.this_block().rank


@tw.thread_kernel(threads=128)
def insert(slots: tw.Atomic, sums: tw.Atomic, keys: tw.In, values: tw.In):
    i, size = own_index(), slots.shape[0]
    if i >= keys.shape[0]:
        return
    for attempt in range(size):
        slot = slot_for(keys[i], size, attempt)
        if slots.compare_exchange(slot, FREE, keys[i]) in (FREE, keys[i]):
            sums.add(slot, values[i])
            return
    assert False, "the map is full"  # noqa: B011


@tw.thread_kernel(threads=128)
def look_up(found: tw.Out, slots: tw.In, sums: tw.In, keys: tw.In):
    t, size = tw.this_block().rank, slots.shape[0]
    if t < found.extent[0]:
        key = keys[own_index()]
        for attempt in range(size):
            slot = slot_for(key, size, attempt)
            if slots[slot] in (key, FREE):
                found[t] = sums[slot]
                break


def check(n: int = 100_003) -> None:
    random = np.random.default_rng(0)
    keys, values = random.integers(1, n // 2, n, np.int32), random.integers(0, 100, n, np.int32)
    slots, sums = (tw.zeros(n, tw.int32).into_atomic() for _ in range(2))
    insert.using(grid=tw.cdiv(n, 128))(slots, sums, tw.tensor(keys), tw.tensor(values))
    wanted, found = tw.arange(1, n, dtype=tw.int32), tw.zeros(n - 1, tw.int32)
    look_up(found.partition(128), slots.into_plain(), sums.into_plain(), wanted)
    assert np.array_equal(found.numpy(), np.bincount(keys, values, n)[1:])


if __name__ == "__main__":
    check()
    print("every key has its sum")
