"""Loops that do more than add up products: what runs beside what, and that no result changes."""

import numpy as np
import pytest
from support import integers, launch_saying, whole_numbers

import tilewright as tw
from tilewright.launch.dump import printed_ir

BK = 32


@tw.kernel
def block_scaled(c: tw.Out, a: tw.In, b: tw.In, row_scales: tw.In, scales: tw.In, start: int, stop: int, by: tw.Const):
    (BM, BN), (i, j) = c.shape, c.index
    acc = tw.zeros((BM, BN))
    for k in range(start, stop, by):
        product = a.tiles((BM, 128))[i, k] @ b.tiles((BN, 128))[j, k].T
        acc += product * (row_scales.tiles((BM, 1))[i, k] * scales[j, k])
    c.store(acc)


def scaled_case(dtype, steps):
    a, b = integers(70, 128 * steps, low=-1, high=2), integers(64, 128 * steps, low=-1, high=2, seed=1)
    row_scales, scales = integers(70, steps, seed=2), integers(2, steps, seed=3)
    terms = np.einsum("msk,nsk->smn", a.reshape(70, steps, 128), b.reshape(64, steps, 128))
    terms *= row_scales.T[:, :, None] * scales.T.repeat(32, axis=1)[:, None]
    return (tw.tensor(a, dtype), tw.tensor(b, dtype), *(tw.tensor(x, tw.float32) for x in (row_scales, scales))), terms


@pytest.mark.parametrize(
    ("dtype", "trips", "stages"),
    [
        (tw.float8_e4m3fn, (0, 5, 1), None),
        (tw.float8_e4m3fn, (1, 5, 1), 1),
        (tw.bfloat16, (4, -1, -2), 2),
        (tw.bfloat16, (3, 3, 1), None),
    ],
    ids=str,
)
def test_the_scales_of_products_are_fetched_ahead(every_target, dtype, trips, stages):
    inputs, terms = scaled_case(dtype, 5)
    c, says = tw.zeros((70, 64)), ["`row_scales`, 64x1 float32: fetched", "one float32: fetched"]
    launch_saying(block_scaled.using(stages=stages), c.partition((64, 32)), *inputs, *trips, says=says)
    np.testing.assert_array_equal(c.numpy(), terms[list(range(*trips))].sum(axis=0))


@pytest.mark.parametrize(("cluster", "says"), [(None, "no clusters: each trip waits"), (2, "clusters of 2 blocks")])
def test_two_warpgroups_of_scaled_products_join_a_cluster_only_if_asked(device, cluster, says):
    (inputs, terms), c = scaled_case(tw.float8_e4m3fn, 3), tw.zeros((70, 64))
    kernel, args = block_scaled.using(warps=8, cluster=cluster), (c.partition((128, 32)), *inputs, 0, 3, 1)
    launch_saying(kernel, *args, says=[says])
    np.testing.assert_array_equal(c.numpy(), terms.sum(axis=0))


def test_a_bad_index_of_a_scale_is_a_fault(every_target):
    inputs, _ = scaled_case(tw.bfloat16, 3)
    with pytest.raises(tw.BoundsError, match="index 3 is out of range"):
        block_scaled(tw.zeros((70, 64)).partition((64, 32)), *inputs, 0, 4, 1)
        tw.synchronize()


@tw.kernel
def gated(c: tw.Out, a: tw.In, b: tw.In, shifts: tw.In, at: tw.In):
    """Like attention's backward pass, it has a product that needs nothing of the work on the one before."""
    acc = tw.zeros(c.shape)
    for k in range(0, a.shape[1], BK):
        left = a.load((0, k), (64, BK))
        gate = tw.maximum(left @ b.load((k, 0), (BK, 32)) - shifts.load(k, 32), 0)
        acc += gate * (left @ b.load((k, at[k] * 8), (BK, 32)))
    c.store(acc)


def test_independent_products_start_together(every_target):
    (a, xs), (b, ys), c = whole_numbers(64, 96), whole_numbers(96, 64, seed=1), tw.zeros((64, 32))
    shifts, at = integers(96, dtype=np.float32), integers(96, low=0, high=4)
    says = ["starts with the trip's first", "`shifts`, 32 float32: fetched ahead", "another load depends on it"]
    launch_saying(gated, c.partition((64, 32)), a, b, tw.tensor(shifts), tw.tensor(at), says=says)
    expected = 0
    for k in range(0, 96, BK):
        products = xs[:, k : k + BK] @ ys[k : k + BK]
        expected += np.maximum(products[:, :32] - shifts[k : k + 32], 0) * products[:, at[k] * 8 :][:, :32]
    np.testing.assert_array_equal(c.numpy(), expected)


@tw.kernel
def with_an_assert_between(c: tw.Out, a: tw.In, b: tw.In, at: tw.In, CHAINED: tw.Const):
    acc = tw.zeros(c.shape)
    for k in range(3):
        left = a.tiles((64, BK))[0, k]
        gate = left @ b.tiles((BK, 32))[k, 0]
        assert gate.max() < 0, "the gate is open"
        gated = gate * (left @ b.tiles((BK, 32))[at[k], 0])
        acc += gated.astype(a.dtype) @ b.tiles((BK, 32))[2 - k, 0] if CHAINED else gated
    c.store(acc)


@pytest.mark.parametrize("chained", [False, True])
def test_no_check_overtakes_an_assert(every_target, chained):
    (a, _), (b, _), c = whole_numbers(64, 96), whole_numbers(96, 32, seed=1), tw.zeros((64, 32))
    with pytest.raises(AssertionError, match="the gate is open"):
        with_an_assert_between(c.partition((64, 32)), a, b, tw.tensor([9, 0, 0]), chained)
        tw.synchronize()


def test_a_loop_loads_a_tensor_with_no_axes(every_target):
    @tw.kernel
    def scaled(c: tw.Out, a: tw.In, b: tw.In, scale: tw.In):
        acc = tw.zeros(c.shape)
        for k in range(3):
            acc += (a.tiles((64, BK))[0, k] @ b.tiles((BK, 32))[k, 0]) * (scale.load() + scale[()])
        c.store(acc)

    (a, xs), (b, ys), c = whole_numbers(64, 96), whole_numbers(96, 32, seed=1), tw.zeros((64, 32))
    scaled(c.partition((64, 32)), a, b, tw.full((), 1.5))
    np.testing.assert_array_equal(c.numpy(), 3 * xs @ ys)


@tw.kernel
def with_row_sums(c: tw.Out, a: tw.In, b: tw.In):
    acc, sums = tw.zeros(c.shape), tw.zeros((64, 1))
    for k in range(0, a.shape[1], BK):
        left = a.load((0, k), (64, BK))
        acc += left @ b.load((k, 0), (BK, 32))
        sums += left.astype(tw.float32).sum(axis=1, keepdims=True)
    c.store(acc + sums)


def test_a_product_reads_a_tile_in_place_that_threads_read_too(every_target):
    (a, xs), (b, ys), c = whole_numbers(64, 160), whole_numbers(160, 32, seed=1), tw.zeros((64, 32))
    launch_saying(with_row_sums.using(stages=2), c.partition((64, 32)), a, b, says=["products stay in flight"])
    np.testing.assert_array_equal(c.numpy(), xs @ ys + xs.sum(axis=1, keepdims=True))


@tw.kernel
def block_sparse(c: tw.Out, a: tw.In, b: tw.In, keep: tw.In, form: tw.Const):
    (i, j), acc, count = c.index, tw.zeros(c.shape), 0
    rows, columns = a.tiles((c.shape[0], BK)), b.tiles((BK, c.shape[1]))
    for k in range(rows.count[1]):
        if form == "if":
            if keep[i, k] > 0:
                acc += rows[i, k] @ columns[k, j]
                count += 1
        elif form == "continue":
            if keep[i, k] == 0:
                continue
            count += 1
            if keep[i, k] < 0:
                count -= 1
                continue
            acc += rows[i, k] @ columns[k, j]
        else:
            left = rows[i, k]
            if keep[i, k] > 0:
                acc += left @ columns[k, j]
                count += 1
    c.store(acc + count)


@pytest.mark.parametrize(
    ("form", "stages", "says"),
    [
        ("if", 2, "products stay in flight"),
        ("if", 1, "in 1 stage"),
        ("continue", None, "products stay in flight"),
        ("a load outside", 2, "in a branch that lacks another"),
    ],
)
def test_products_stay_in_flight_while_trips_are_skipped(every_target, form, stages, says):
    (a, xs), (b, ys), c = whole_numbers(192, 7 * BK), whole_numbers(7 * BK, 32, seed=1), tw.zeros((192, 32))
    keep = np.array([[1, 1, 0, -1, 1, 1, 0], [0, 0, -1, 0, 0, 0, 0], [0, 1, 1, 1, 1, 0, 1]])
    launch_saying(block_sparse.using(stages=stages), c.partition((64, 32)), a, b, tw.tensor(keep), form, says=[says])
    kept = (keep > 0).repeat(64, axis=0)
    np.testing.assert_array_equal(c.numpy(), (xs * kept.repeat(BK, axis=1)) @ ys + kept.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("target", ["sm_80", "sm_89"])
def test_trips_that_may_be_skipped_get_a_producer_before_hopper_too(nvrtc, target):
    (a, _), (b, _), c = whole_numbers(192, 7 * BK), whole_numbers(7 * BK, 32), tw.zeros((192, 32))
    args = c.partition((64, 32)), a, b, tw.ones((3, 7), tw.int32), "continue"
    assert "pipeline: `a` and `b` by cp.async" in block_sparse.explain(*args, target=target)
    assert "mbarrier.test_wait" in block_sparse.compile(*args, target=target).cuda


@tw.kernel
def sparse_attention(o: tw.Out, q: tw.In, k: tw.In, v: tw.In, keep: tw.In, by: tw.Const, form: tw.Const):
    """With a ReLU for its softmax."""
    i, acc, total, count = o.index[0], tw.zeros(o.shape), tw.zeros((o.shape[0], 1)), 0
    query = q.tiles((o.shape[0], 128))[i, 0]
    for j in range(0 if by > 0 else 5, 6 if by > 0 else -1, by):
        count += form == "counts"
        if keep[i, j] == 0:
            continue
        if form == "twice" and keep[i, j] < 0:
            continue
        weights = tw.minimum(tw.maximum(query @ k.tiles(query.shape)[j, 0].T, 0), 3)
        total += weights.sum(axis=1, keepdims=True)
        acc += weights.astype(q.dtype) @ v.tiles(query.shape)[j, 0]
    o.store(acc + total + count)


@pytest.mark.parametrize(
    ("rows", "by", "form", "stages", "says"),
    [
        (128, 1, "once", None, ["is rotated", "warpgroups take turns"]),
        (64, -1, "twice", 1, ["is rotated"]),
        (64, 1, "counts", 2, ["not rotated: a trip that skips its products has other work"]),
    ],
)
def test_attention_is_rotated_across_the_trips_that_it_skips(every_target, rows, by, form, stages, says):
    keep = np.array([[0, 0, 1, -1, 0, 1], [0] * 6, [1, 0, 0, 0, 0, 0], [1, 1, 1, 0, -1, 0]])
    (q, qs), (k, ks), (v, vs) = (
        whole_numbers(n, 128, seed=seed) for seed, n in enumerate([4 * rows, 6 * rows, 6 * rows])
    )
    o = tw.zeros(q.shape)
    args = o.partition((rows, 128)), q, k, v, tw.tensor(keep), by, form
    launch_saying(sparse_attention.using(stages=stages), *args, says=says)
    weights = (qs @ ks.T).clip(0, 3) * np.kron(keep > 0 if form == "twice" else keep != 0, np.ones((rows, rows)))
    np.testing.assert_array_equal(o.numpy(), weights @ (vs + 1) + 6 * (form == "counts"))


@tw.kernel
def numbered_tiles(c: tw.Out, a: tw.In, b: tw.In, order: tw.In, columns: int):
    tile, acc = order[c.index[0]], tw.zeros(c.shape)
    for k in range(0, a.shape[1], BK):
        acc += a.load((tile // columns * 64, k), (64, BK)) @ b.load((k, tile % columns * 32), (BK, 32))
    c.store(acc)


def test_a_loop_does_not_repeat_its_divisions(device):
    (a, xs), (b, ys), c = whole_numbers(128, 64), whole_numbers(64, 96, seed=1), tw.zeros((64, 32))
    args = c.partition((64, 32)), a, b, tw.tensor([4]), 3
    numbered_tiles(*args)
    np.testing.assert_array_equal(c.numpy(), xs[64:] @ ys[:, 32:64])
    before, loop = printed_ir(numbered_tiles, *args, target="sm_90a")["hoisting"].split(" = for ")
    assert [(kind in before, kind in loop) for kind in ("floordiv", "mod")] == [(True, False)] * 2


@tw.kernel
def powers(c: tw.Out, a: tw.In, count: tw.Const):
    square = a.load((0, 0), (64, 64))
    power = square @ square
    for _ in range(count):
        power = tw.minimum(power.astype(tw.tfloat32) @ power.T.astype(tw.tfloat32), 9) - 4
    c.store(power)


@pytest.mark.parametrize(("count", "says"), [(2, "fetched ahead by TMA"), (4, "a loop that loads nothing")])
def test_chained_tfloat32_products_and_whether_they_get_a_producer(every_target, count, says):
    (a, xs), c = whole_numbers(64, 64), tw.zeros((64, 64))
    launch_saying(powers, c.partition((64, 64)), a, count, says=[says])
    expected = xs @ xs
    for _ in range(count):
        expected = np.minimum(expected @ expected.T, 9) - 4
    np.testing.assert_array_equal(c.numpy(), expected)
