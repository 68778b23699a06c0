"""Tiles too large for a block spread over a cluster, and reduce through its distributed shared memory."""

import numpy as np
import pytest
from support import integers, launch_saying

import tilewright as tw
from tilewright.launch.dump import printed_ir


@tw.kernel
def centred(y: tw.Out, places: tw.Atomic, x: tw.In, axis: tw.Const, trips: int):
    tile = x.load_like(y, fill=0).astype(tw.float32)
    for _ in range(trips):
        tile -= tile.max(axis, keepdims=True)
    y.store(tile + tile.sum(axis, keepdims=True) % 7)
    places.add(0, tile.argmin().astype(tw.int32))


@pytest.mark.parametrize(
    ("shape", "piece", "axis", "blocks"),
    [((2, 20000), (1, 20000), 1, 2), ((1, 40001), (1, 40001), 1, 4), ((1100, 32), (1100, 32), 0, 4)],
    ids=str,
)
def test_reductions(device, shape, piece, axis, blocks):
    xs, y, places = (
        integers(*shape, low=1, high=99, dtype=np.float16),
        tw.zeros(shape, tw.float16),
        tw.zeros(1, tw.int32),
    )
    args = y.partition(piece), places, tw.tensor(xs), axis, 2
    launch_saying(centred.using(cluster=blocks), *args, says=[f"spread over a cluster of {blocks} blocks"])
    lowered = xs.astype(np.float32) - xs.max(axis, keepdims=True)
    np.testing.assert_array_equal(y.numpy(), lowered + lowered.sum(axis, keepdims=True) % 7)
    assert places.numpy()[0] == lowered.reshape(-1, piece[0] * piece[1]).argmin(axis=1).sum()


@pytest.mark.parametrize(
    "moved", [lambda x: x.cumsum(1), lambda x: x.T.reshape(x.shape), lambda x: x + x[:1, 5:6], lambda x: x[::-1]]
)
def test_other_operations_work_across_the_blocks(device, clusters, moved):
    @tw.kernel
    def applied(y: tw.Out, x: tw.In):
        y.store(moved(x.load_like(y).astype(tw.int32)).astype(tw.int8))
        y[0, 0] = y[1, -1 % y.shape[1]]

    xs, y = integers(2, 10000, dtype=np.int8), tw.zeros((2, 10000), tw.int8)
    launch_saying(applied.using(cluster=2, warps=8), y.partition(y.shape), tw.tensor(xs), says=["a cluster of 2"])
    expected = moved(xs.astype(np.int32)).astype(np.int8)
    expected[0, 0] = expected[1, -1]
    np.testing.assert_array_equal(y.numpy(), expected)


def test_the_largest_tile(real_device, clusters):
    xs, y = integers(3, 2**18, low=0, high=3, dtype=np.float32), tw.zeros((3, 2**18))
    centred(y.partition((1, 2**18)), tw.zeros(1, tw.int32), tw.tensor(xs), 1, 0)
    np.testing.assert_array_equal(y.numpy(), xs + xs.sum(1, keepdims=True) % 7)


@pytest.mark.parametrize(
    ("width", "target", "words"),
    [(300000, "sm_90a", r"\(1, 300000\) cannot fit in a cluster's"), (70000, "sm_80", "sm_80 has no clusters")],
)
def test_a_size_past_the_limit_is_refused_by_name(nvrtc, width, target, words):
    y = tw.zeros((1, width))
    with pytest.raises(tw.CompileError, match=words):
        centred.compile(tw.zeros(y.shape).partition(y.shape), tw.zeros(1, tw.int32), y, 1, 0, target=target)


@tw.kernel
def statistics(y: tw.Out, x: tw.In, shape: tw.Const, axis: tw.Const):
    t = x.load((0, 0), shape)
    sums = sum(term.sum(axis) for term in (t, t * t, abs(t), t * t * t))
    y.store(sums + t.max(axis) + t.min(axis))


def test_independent_reductions_of_several_long_rows_meet_together(device):
    xs, y = integers(3, 11000), tw.zeros(3, tw.int64)
    args = y.partition(3), tw.tensor(xs), xs.shape, 1
    launch_saying(statistics, *args, says=["spread over a cluster of 4 blocks"])
    assert printed_ir(statistics, *args, target="sm_90a")["padding"].count(" = reduce ") == 2
    np.testing.assert_array_equal(y.numpy(), (xs + xs**2 + abs(xs) + xs**3).sum(1) + xs.max(1) + xs.min(1))


@pytest.mark.parametrize(("shape", "cluster"), [((16, 2048), None), ((64, 512), None), ((16, 4096), 8)], ids=str)
def test_many_wide_reductions_fit_in_little_shared_memory(nvrtc, shape, cluster):
    args = tw.zeros(shape[1]).partition(shape[1]), tw.zeros(shape), shape, 0
    assert statistics.using(cluster=cluster).compile(*args, target="sm_120").cubin


def test_a_cluster_shrinks_until_its_buffers_fit(nvrtc):
    args = tw.zeros(512).partition(512), tw.zeros((128, 512)), (128, 512), 0
    assert "over a cluster" not in statistics.using(cluster=8).explain(*args, target="sm_120")
