"""A loop with no product fetches its tiles ahead too, with any fill and at any alignment."""

import numpy as np
import pytest
from support import integers, launch_saying

import tilewright as tw


@tw.kernel
def running_top(y: tw.Out, x: tw.In, w: tw.In, shape: tw.Const, fill: int, first: int):
    top = tw.full(shape, -99.0)
    for start in range(first, x.shape[1], shape[1]):
        chunk = x.load((y.offset[0], start), shape, fill=fill).astype(tw.float32)
        top = tw.maximum(top, chunk + w.load(start, shape[1]))
    y.store(top.max(axis=1))


@pytest.mark.parametrize(
    ("dtype", "width", "shape", "first", "stages", "says"),
    [
        (np.float16, 1096, (2, 256), 0, None, "by cp.async, 16 bytes"),
        (np.float16, 1096, (1, 512), -16, 2, "by cp.async, 16 bytes"),
        (np.float16, 1096, (1, 512), 0, 1, "the hint is one stage"),
        (np.float16, 1097, (2, 256), 0, None, "shifted as it is read"),
        (np.float16, 1097, (8, 256), -3, 2, "shifted as it is read"),
        (np.int8, 1001, (4, 128), 0, 2, "shifted as it is read"),
        (np.float32, 501, (2, 128), 0, None, "by cp.async, 4 bytes"),
        (np.float32, 501, (3, 100), 0, None, "shifted as it is read"),
        (np.float16, 501, (1, 256), 0, None, "through their registers"),
        (np.float32, 0, (2, 128), 0, None, "fetched ahead"),
        (np.float32, 504, (1, 32), 0, None, "reads less than 512 bytes"),
    ],
)
def test_a_reduction_over_chunks(device, dtype, width, shape, first, stages, says):
    x, w, y = integers(9, width, low=-90, high=-10, dtype=dtype), integers(width, dtype=np.float32), tw.zeros(9)
    args = y.partition(shape[0]), tw.tensor(x), tw.tensor(w), shape, -50, first
    launch_saying(running_top.using(stages=stages), *args, says=[says])
    np.testing.assert_array_equal(y.numpy(), (x + w).max(axis=1, initial=-99))
    running_top.using(stages=stages)(*args[:4], 7, first)
    assert (y.numpy() == (7 if width else -99)).all()


@pytest.mark.parametrize(("shape", "stages"), [((1, 512), 8), ((4, 512), 4), ((8, 1024), 3)])
def test_small_tiles_get_more_stages(nvrtc, shape, stages):
    x, y = tw.zeros((4096, 8192), tw.float16), tw.zeros(4096)
    args = y.partition(shape[0]), x, x[0], shape, 0, 0
    assert f"in {stages} stages" in running_top.using(warps=4).explain(*args, target="sm_90a")


@pytest.mark.parametrize("trips", [1, 3, 4, 11])
def test_a_deep_ring_serves_a_loop_of_any_length(device, trips):
    x, y = integers(2, 256 * trips - 8, dtype=np.float16), tw.zeros(2)
    args = y.partition(1), tw.tensor(x), tw.tensor(x[1]), (1, 256), -50, 0
    launch_saying(running_top.using(warps=2, split=1), *args, says=["in 5 stages"])
    np.testing.assert_array_equal(y.numpy(), (x + x[1]).max(axis=1))


@tw.kernel
def recurrence(y: tw.Out, x: tw.In, decay: tw.In, rows: tw.In):
    state = tw.zeros((1, 256))
    for t in range(y.extent[0]):
        state = state * decay.load((0, 0), (1, 256)) + x[rows[t]].load(0, 256)
        y.tiles((1, 256))[t, 0] = state


def test_a_recurrence_over_chosen_rows(device):
    x, decay, rows = integers(5, 256, dtype=np.float32), integers(1, 256, low=-1, high=2), np.array([4, 0, 0, 3, 1, 2])
    y, says = tw.zeros((6, 256)), ["`x`, 256 float32: fetched ahead", "each trip reads the same tile"]
    launch_saying(recurrence, y.partition((8, 256)), tw.tensor(x), tw.tensor(decay), tw.tensor(rows), says=says)
    np.testing.assert_array_equal(y.numpy(), np.vstack([0 * decay, y.numpy()[:-1]]) * decay + x[rows])
    rows[4] = 5
    with pytest.raises(tw.BoundsError, match=r"(?s)index 5 is out of range.*x\[rows\[t\]\]"):
        recurrence(y.partition((8, 256)), tw.tensor(x), tw.tensor(decay), tw.tensor(rows))
        tw.synchronize()


@pytest.mark.parametrize(("first", "stop"), [(0, 1000), (256, 257), (512, 100)])
def test_a_while_loop_that_counts_is_fetched_ahead(device, first, stop):
    @tw.kernel
    def total(y: tw.Out, x: tw.In, ends: tw.In):
        acc, k = tw.zeros(256), ends[0] // 256 * 256
        while k < ends[1]:
            acc += x.load(k, 256)
            k += 256
        y.store(acc + k)

    x, y, starts = integers(1024, dtype=np.float32), tw.zeros(256), range(first, stop, 256)
    launch_saying(total, y.partition(256), tw.tensor(x), tw.tensor([first, stop]), says=["`x` by cp.async"])
    np.testing.assert_array_equal(y.numpy(), sum(x[k : k + 256] for k in starts) + first + 256 * len(starts))
