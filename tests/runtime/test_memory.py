import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.runtime.allocator import Allocator
from tilewright.runtime.device import Stream
from tilewright.runtime.host import HostDevice
from tilewright.runtime.overlap import Strided
from tilewright.runtime.storage import Storage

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
    held, addresses = {}, itertools.count(1)

    def obtain(nbytes):
        if sum(held.values()) + nbytes <= 1 << 20:
            held[address := next(addresses)] = nbytes
            return address
        return None

    allocator = Allocator(obtain, lambda freed: [held.pop(address) for address in freed])
    first = allocator.allocate(600_000)
    assert allocator.allocate(600_000) is None
    allocator.freed.append(first)
    assert allocator.allocate(600_000) is first
    allocator.freed.append(first)
    assert allocator.allocate(1_000_000).address != first.address and len(held) == 1


class Recording(HostDevice):
    def __init__(self):
        super().__init__()
        self.waits = []

    def order(self, stream, after):
        self.waits.append((stream.handle, after.handle))


@pytest.mark.parametrize(
    ("uses", "waits"),
    [
        ("w1 r1 w1", []),
        ("w1 r2 r2 r3", [(2, 1), (3, 1)]),
        ("r1 r2 w3", [(3, 1), (3, 2)]),
        ("w1 r2 w1", [(1, 2), (2, 1)]),
    ],
)
def test_a_stream_waits_only_for_conflicting_uses(uses, waits):
    device, streams = Recording(), {str(n): Stream(n) for n in (1, 2, 3)}
    storage = Storage.allocate(device, 16)
    for kind, name in uses.split():
        if (storage.writable_on if kind == "w" else storage.readable_on) is not streams[name]:
            storage.expose(streams[name], write=kind == "w")
    assert sorted(device.waits) == waits


def test_cached_memory_is_given_back_to_make_room(gpu):
    total = tw.zeros(1)._geometry.device.total_bytes
    for share in (0.2, 0.23, 0.27, 0.31, 0.36):
        assert tw.zeros(int(total * share), tw.uint8)[-1].item() == 0
    tw.zeros(1)._geometry.device.allocator.empty()
