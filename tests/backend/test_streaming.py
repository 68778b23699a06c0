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


DEFERRED = "they meet only after the loop"


@tw.kernel
def running(y: tw.Out, x: tw.In, shape: tw.Const, step: tw.Const):
    a, b = tw.full(y.shape[0], 3, x.dtype), tw.full(y.shape[0], -5, x.dtype)
    for start in range(0, x.shape[1], shape[1]):
        a, b = step(tw, a, b, x.load((y.offset[0], start), shape))
    y.store(a * 1000 + b)


STEPS = {
    "a sum and a maximum": (True, lambda m, a, b, t: (a + t.sum(axis=1), m.maximum(t.max(axis=1), b))),
    "a sum of another kind": (False, lambda m, a, b, t: (a + t.max(axis=1), b)),
    "a total that is read": (False, lambda m, a, b, t: (a + t.sum(axis=1), b + a)),
    "a new total that is read": (False, lambda m, a, b, t: (a + t.sum(axis=1), a + t.sum(axis=1))),
    "a term that is read": (False, lambda m, a, b, t: (a + t.sum(axis=1), b - t.sum(axis=1))),
    "totals that swap": (False, lambda m, a, b, t: (b, a + t.sum(axis=1))),
}


@pytest.mark.parametrize(
    ("step", "shape", "dtype", "trips"),
    [
        *((step, (2, 128), np.int32, 3) for step in STEPS),
        ("a sum and a maximum", (3, 700), np.float32, 2),
        ("a sum and a maximum", (4, 8), np.float32, 3),
        ("a sum and a maximum", (1, 256), np.float32, 0),
    ],
)
def test_threads_meet_after_the_loop_if_nothing_needs_the_total_sooner(device, step, shape, dtype, trips):
    (is_deferred, function), x = STEPS[step], integers(5, trips * shape[1], dtype=dtype)
    y, a, b = tw.tensor(np.zeros(5, dtype)), np.full(5, 3), np.full(5, -5)
    args = y.partition(shape[0]), tw.tensor(x), shape, function
    assert (DEFERRED in running.explain(*args, target="sm_90a")) == is_deferred
    running(*args)
    for start in range(0, x.shape[1], shape[1]):
        a, b = function(np, a, b, x[:, start : start + shape[1]])
    np.testing.assert_array_equal(y.numpy(), a * 1000 + b)


@tw.kernel
def times_vector(y: tw.Out, w: tw.In, x: tw.In, BK: tw.Const, FROM_LEFT: tw.Const):
    acc = tw.zeros(y.shape, y.dtype)
    for start in range(0, x.shape[0], BK):
        rows, part = w.load((y.offset[0], start), (y.shape[0], BK)), x.load(start, BK)
        acc += part @ rows.T if FROM_LEFT else rows @ part
    y.store(acc)


@pytest.mark.parametrize(
    ("dtype", "rows", "from_left", "split"),
    [(np.float16, 8, False, 2), (np.int8, 6, False, 1), (np.float32, 4, True, 1)],
)
def test_a_product_with_a_vector_streams(device, dtype, rows, from_left, split):
    w, x = integers(9, 400, dtype=dtype), integers(400, seed=1, dtype=dtype)
    y = tw.zeros(9, tw.int32 if dtype is np.int8 else tw.float32)
    args = y.partition(rows), tw.tensor(w), tw.tensor(x), 128, from_left
    launch_saying(times_vector.using(split=split), *args, says=[DEFERRED, "fetched ahead"])
    np.testing.assert_array_equal(y.numpy(), w.astype(np.float64) @ x)


@tw.kernel
def above_the_top(y: tw.Out, x: tw.In, first: int, stop: int, STEP: tw.Const):
    """As in an online softmax, one reduction needs another's result, and the trips' order matters."""
    top, total = tw.zeros(y.shape, tw.int64), tw.zeros(y.shape, tw.int64)
    for start in range(first, stop, STEP):
        chunk = x.load((y.offset[0], start), (1, 512))
        top = tw.maximum(top - 1, chunk.max(axis=1))
        total = 3 * total + (chunk > top[:, None] // 2).sum(axis=1)
    y.store(total)


@pytest.mark.parametrize(
    ("first", "stop", "step"), [(0, 4096, 512), (512, 2600, 512), (1024, 0, 512), (4096, -1, -512)]
)
def test_a_few_pieces_run_several_trips_at_once(device, first, stop, step):
    x, y, top, total = integers(1, 16384, dtype=np.int32), tw.zeros(1, tw.int64), 0, 0
    launch_saying(above_the_top, y.partition(1), tw.tensor(x), first, stop, step, says=["stages of 8 KiB"])
    for start in range(first, stop, step):
        top = max(top - 1, x[0, start : start + 512].max())
        total = 3 * total + (x[0, start : start + 512] > top // 2).sum()
    assert y.tolist() == [total]


@pytest.mark.parametrize(
    ("rows", "width", "stages"), [(1024, 16384, 8), (4096, 16384, 5), (1024, 1024, 3), (8192, 16384, 3)]
)
def test_few_pieces_with_much_to_read_get_deeper_rings(nvrtc, rows, width, stages):
    x, y = tw.empty((rows, width), tw.float16), tw.empty(rows)
    args = y.partition(8), x, x[0], (8, 512), 0, 0
    assert f"in {stages} stages" in running_top.using(split=1).explain(*args, target="sm_90a")


@pytest.mark.parametrize("shape", [(3, 600), (1, 1024)])
def test_running_trips_together_keeps_the_bits(device, shape):
    @tw.kernel
    def softmax_total(y: tw.Out, x: tw.In):
        top, total = tw.full(y.shape, -np.inf, tw.float32), tw.zeros(y.shape)
        for start in range(0, 4800, shape[1]):
            chunk = x.load((y.offset[0], start), shape)
            new = tw.maximum(top, chunk.max(axis=1))
            top, total = new, total * tw.exp(top - new) + tw.exp(chunk - new[:, None]).sum(axis=1)
        y.store(total)

    x, results = np.random.default_rng(0).normal(size=(96, 5120)).astype(np.float32), []
    for rows in 6, 96:  # only the larger tensor is taken to give each piece much to read
        results.append(y := tw.zeros(6))
        softmax_total.using(split=1)(y.partition(shape[0]), tw.tensor(x[:rows]))
    np.testing.assert_array_equal(*(y.numpy() for y in results))


def test_a_product_with_a_vector_of_zeros_is_positive_zero(device):
    @tw.kernel
    def each_product(y: tw.Out, w: tw.In, x: tw.In):
        for k in range(w.shape[0] // 8):
            y.tiles(8)[k] = w.tiles((8, 128))[k, 0] @ x.load(0, 128)

    y = tw.ones(16)
    each_product(y.partition((None,)), tw.full((16, 128), -1.0), tw.zeros(128))
    assert not np.signbit(y.numpy()).any() and not y.numpy().any()


@tw.kernel
def checked_total(y: tw.Out, x: tw.In, WITH_TOP: tw.Const):
    total = top = tw.zeros(1, tw.int32)
    for start in range(0, x.shape[1], 512):
        chunk = x.load((y.offset[0], start), (1, 512))
        total += chunk.sum(axis=1)
        if WITH_TOP:
            top = tw.maximum(top, chunk.max(axis=1))
    if total[0] < 0:
        raise tw.BoundsError(f"the total is {total[0]}")
    y.store(total + top)


def test_a_check_after_the_loop_and_a_value_that_never_changes_cost_it_nothing(device):
    x, y, kernel = tw.ones((2, 8192), tw.int32), tw.zeros(2, tw.int32), checked_total.using(split=2)
    launch_saying(kernel, y.partition(1), x, False, says=["`x` by cp.async", "is split among 2"])
    assert y.tolist() == [8192, 8192]
    with pytest.raises(tw.BoundsError, match="the total is -8192"):
        kernel(y.partition(1), -x, False)
        tw.synchronize()


def test_explain_leads_with_a_break_that_stops_prefetching(nvrtc):
    @tw.kernel
    def until_negative(y: tw.Out, x: tw.In):
        total = tw.zeros(y.shape)
        for start in range(0, x.shape[1], 1024):
            total += x.load((y.offset[0], start), (1, 1024)).sum(axis=1)
            if start > y.index[0] * 4096:
                break
        y.store(total)

    text = until_negative.explain(tw.empty(1024).partition(1), tw.empty((1024, 8192)), target="sm_90a")
    assert "each trip waits for `x`" in text.splitlines()[1]
