import gc
import itertools
import random

from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.runtime.allocator import Allocator
from tilewright.runtime.host import HostDevice
from tilewright.runtime.intervals import IntervalMap
from tilewright.runtime.overlap import Strided

AXES = st.lists(st.tuples(st.integers(0, 4), st.integers(-7, 7)), max_size=3)
REGIONS = st.builds(
    lambda start, axes, size: Strided(4096 + start * size, tuple(a[0] for a in axes), tuple(a[1] for a in axes), size),
    st.integers(0, 12), AXES, st.sampled_from([1, 4]),
)  # fmt: skip


def bytes_of(region):
    offsets = itertools.product(
        *([i * stride for i in range(n)] for n, stride in zip(region.shape, region.strides, strict=True))
    )
    return [region.pointer + sum(offset) * region.itemsize + i for offset in offsets for i in range(region.itemsize)]


@settings(max_examples=400)
@given(REGIONS, REGIONS)
def test_overlap_is_exact(a, b):
    ours, theirs = bytes_of(a), bytes_of(b)
    assert a.overlaps(b) == bool(set(ours) & set(theirs))
    assert a.overlaps_itself() == (len(set(ours)) < len(ours))
    assert not a.covers(b) or set(theirs) <= set(ours)


def test_the_allocator_reuses_blocks_and_gives_them_back_when_memory_runs_out():
    held, addresses, queue = {}, itertools.count(1), HostDevice().default_queue

    def obtain(nbytes):
        if sum(held.values()) + nbytes <= 1 << 20:
            held[address := next(addresses)] = nbytes
            return address
        return None

    allocator = Allocator(obtain, held.pop)
    first = allocator.allocate(600_000, queue)
    assert allocator.allocate(600_000, queue) is None
    first.home.append(first)
    assert allocator.stats() == {"allocated": 0, "cached": first.nbytes, "reserved": first.nbytes}
    assert allocator.allocate(600_000, queue) is first
    first.home.append(first)
    assert allocator.allocate(1_000_000, queue).address != first.address and len(held) == 1


def test_memory_stats_follow_tensors(real_device):
    gc.collect(), tw.empty_cache()
    before = tw.memory_stats()["allocated"]
    tensor = tw.ones(1 << 20)
    assert tw.memory_stats()["allocated"] >= before + (4 << 20)
    del tensor
    tw.empty_cache()
    assert tw.memory_stats() == {"allocated": before, "cached": 0, "reserved": before}


def test_cached_memory_is_given_back_to_make_room(gpu):
    total = tw.zeros(1)._geometry.device.total_bytes
    for share in (0.2, 0.23, 0.27, 0.31, 0.36):
        assert tw.zeros(int(total * share), tw.uint8)[-1].copy().item() == 0
    tw.empty_cache()


def simulate(sizes):
    """Keep one tensor of each size in turn. Gives the most bytes reserved, and for each step whether any were freed."""
    freed, addresses, queue = [], itertools.count(1), HostDevice().default_queue
    allocator, held, most, frees = Allocator(lambda nbytes: next(addresses), freed.append), None, 0, []
    for size in sizes:
        held, old = allocator.allocate(size, queue), held
        if old:
            old.home.append(old)
        most = max(most, allocator.stats()["reserved"])
        frees.append(bool(freed))
        freed.clear()
    return most, frees


def test_a_tensor_that_grows_leaves_a_bounded_cache():
    assert simulate(range(1 << 20, 1 << 27, 1 << 18))[0] < 3.1 * (1 << 27)


def test_sizes_that_keep_changing_soon_free_nothing():
    generator = random.Random(0)
    most, frees = simulate(generator.randrange(1 << 30) for _ in range(3000))
    assert most < 7 << 30 and sum(frees[1000:]) < 20


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20), st.sampled_from([None, "a", "b"]))))
def test_an_interval_map_is_a_list(assignments):
    intervals, model = IntervalMap(), [None] * 20
    for low, high, value in assignments:
        assert [each for start, end, each in intervals.pieces(low, high) for _ in range(start, end)] == model[low:high]
        intervals.assign(low, high, value)
        model[low:high] = [value] * max(high - low, 0)


def test_an_evicted_size_does_not_inflate_what_is_kept_later():
    """A model's weights, after a phase in which a temporary of their size came and went."""
    addresses, queue, size = itertools.count(1), HostDevice().default_queue, 48 << 20
    for is_emptied, excess in ((False, 16 << 20), (True, 0)):
        evicted = []
        allocator = Allocator(lambda nbytes: next(addresses), evicted.append)
        for nbytes in (size, 40 << 20, 36 << 20):
            block = allocator.allocate(nbytes, queue)
            block.home.append(block)
        assert evicted
        if is_emptied:
            allocator.empty()
        weights = [allocator.allocate(size, queue) for _ in range(108)]
        assert sum(block.nbytes - size for block in weights) == excess
