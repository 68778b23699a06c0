"""Gathered, sliced, reshaped and unpacked operands are fetched ahead, and keep their meaning and their checks."""

import re

import numpy as np
import pytest
from exact_products import product
from support import integers, launch_saying, whole_numbers

import tilewright as tw

BK = 32


@tw.kernel
def gathered(c: tw.Out, a: tw.In, b: tw.In, rows: tw.In):
    (BM, BN), (i, j) = c.shape, c.index
    chosen, acc = rows.tiles(BM, fill=-1)[i][:, None], tw.zeros((BM, BN))
    for k in range(tw.cdiv(a.shape[1], BK)):
        columns = k * BK + tw.arange(BK)[None, :]
        left = a.gather((chosen, columns), mask=(chosen != -1) & (columns < a.shape[1]))
        acc += left @ b.tiles((BK, BN))[k, j]
    c.store(acc)


@pytest.mark.parametrize(("piece", "warps", "stages"), [((64, 32), None, 2), ((128, 16), 8, None), ((16, 16), None, 1)])
def test_gathered_rows_are_fetched_ahead_and_masked_ones_are_zero(every_target, piece, warps, stages):
    (_, xs), (b, ys), c = whole_numbers(40, 104), whole_numbers(104, 32), tw.zeros((150, 32))
    rows = integers(150, low=-1, high=39)
    xs[-1] = np.nan  # where a masked -1 would land if it counted from the end
    args = c.partition(piece), tw.tensor(xs, tw.float16), b, tw.tensor(rows)
    launch_saying(gathered.using(warps=warps, stages=stages), *args, says=["fetched ahead by cp.async, 16 bytes"])
    np.testing.assert_array_equal(c.numpy(), np.where(rows[:, None] == -1, 0, xs[rows]) @ ys)


@pytest.mark.parametrize(("dtype", "width", "stages"), [(tw.float16, 101, None), (tw.float16, 3, 1), (tw.int8, 77, 2)])
def test_gathered_rows_may_start_anywhere(every_target, dtype, width, stages):
    xs, ys, c = integers(40, width, low=-2, high=3), integers(width, 32, low=-2, high=3), tw.zeros((70, 32))
    rows = np.array([0, 39, -1, *integers(67, low=-1, high=40)], np.int32)
    args = c.partition((64, 32)), tw.tensor(xs, dtype), tw.tensor(ys, dtype), tw.tensor(rows)
    launch_saying(gathered.using(stages=stages), *args, says=["through their registers"])
    np.testing.assert_array_equal(c.numpy(), np.where(rows[:, None] == -1, 0, xs[rows]) @ ys)


@pytest.mark.parametrize(("width", "says"), [(72, "by cp.async"), (73, "through their registers")])
def test_any_fill_is_fetched_ahead(every_target, width, says):
    @tw.kernel
    def padded(c: tw.Out, a: tw.In, b: tw.In, fill: float):
        acc = tw.zeros(c.shape)
        for k in range(0, b.shape[0], BK):
            acc += a.load((0, k), (64, BK), fill=fill) @ b.load((k, 0), (BK, 32))
        c.store(acc)

    (a, xs), (b, ys), c = whole_numbers(50, width), whole_numbers(160, 32), tw.zeros((64, 32))
    launch_saying(padded.using(stages=2), c.partition((64, 32)), a, b, 3.0, says=[says])
    np.testing.assert_array_equal(c.numpy(), np.pad(xs, ((0, 14), (0, 160 - width)), constant_values=3) @ ys)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_tiles_are_fetched_ahead(every_target, dtype):
    xs, ys = (integers(*shape, 2, dtype=float).view(complex)[..., 0] for shape in [(33, 40), (40, 35)])
    c = tw.zeros((33, 35), dtype)
    args = c.partition((32, 32)), tw.tensor(xs, dtype), tw.tensor(ys, dtype), 16
    launch_saying(product, *args, says=["fetched ahead by"])
    assert "not fetched" not in product.explain(*args)
    np.testing.assert_array_equal(c.numpy(), xs @ ys)


@pytest.mark.parametrize("bad", [40, -2, 2**31 - 1])
def test_a_bad_row_is_a_fault_with_its_line_and_the_pipeline_ends(every_target, bad):
    (a, _), (b, _), c = whole_numbers(40, 128), whole_numbers(128, 32), tw.zeros((128, 32))
    rows = np.zeros(128, np.int32)
    rows[77] = bad
    with pytest.raises(tw.BoundsError, match=rf"(?s)index {bad} is out of range for axis 0.*a\.gather"):
        gathered.using(stages=2)(c.partition((64, 32)), a, b, tw.tensor(rows))
        tw.synchronize()
    gathered.using(stages=2)(c.partition((64, 32)), a, b, tw.zeros(128, tw.int32))
    assert (c.numpy() == a.numpy()[0].astype(np.float64) @ b.numpy()).all()


@tw.kernel
def paged(o: tw.Out, q: tw.In, cache: tw.In, table: tw.In, lengths: tw.In, EXPLAINS: tw.Const = False):
    """Attention with a ReLU for its softmax, over pages of 8 tokens."""
    (BM, D), (i, _) = o.shape, o.index
    query, acc = q.tiles((BM, D))[i, 0], tw.zeros((BM, D))
    for j in range(tw.cdiv(lengths[i], 32)):
        at = j * 32 + tw.arange(32)
        live = at < lengths[i]
        pages = table[i].gather(at // 8, mask=live)
        if EXPLAINS:
            assert (pages < cache.shape[1]).all(), "the table is stale"
        key = cache[0].gather((pages, at % 8, slice(0, D)), mask=live[:, None])
        value = cache[1].gather((pages, at % 8, slice(0, D)), mask=live[:, None])
        acc += tw.maximum(query @ key.T, 0).astype(q.dtype) @ value
    o.store(acc)


def paged_problem(rows):
    lengths = np.array([100, 0, 33, 8], np.int32)
    table = np.random.default_rng(0).permutation(52).reshape(4, 13).astype(np.int32)
    (q, qs), (_, pool) = whole_numbers(4 * rows, 16), whole_numbers(2, 52, 8, 16)
    expected = []
    for i, length in enumerate(lengths):
        keys, values = pool[:, table[i]].reshape(2, -1, 16)[:, :length]
        expected.append(np.maximum(qs[i * rows :][:rows] @ keys.T, 0) @ values)
        pool[:, table[i, length // 8], length % 8 :] = np.nan
    return q, tw.tensor(pool, tw.float16), table, tw.tensor(lengths), np.concatenate(expected)


@pytest.mark.parametrize(("warps", "stages"), [(4, None), (8, 2)])
def test_pages_are_fetched_ahead_in_a_rotated_loop(every_target, warps, stages):
    q, cache, table, lengths, expected = paged_problem(16 * warps)
    o = tw.zeros(expected.shape)
    args = o.partition((16 * warps, 16)), q, cache, tw.tensor(table), lengths
    launch_saying(paged.using(warps=warps, stages=stages), *args, says=["is rotated", "by cp.async, in", "on demand"])
    np.testing.assert_array_equal(o.numpy(), expected)


def test_only_the_producer_reads_the_pages_of_a_rotated_loop(every_target):
    @tw.kernel
    def apart(o: tw.Out, q: tw.In, keys: tw.In, values: tw.In, table: tw.In):
        acc = tw.zeros(o.shape)
        for j in range(0, 8 * table.shape[0], 32):
            at = j + tw.arange(32)
            key = keys.gather((table.gather(at // 8), at % 8, slice(0, 16)))
            p = tw.maximum(q.load_like(o) @ key.T, 0).astype(q.dtype)
            acc += p @ values.gather((table.gather(at // 8), at % 8, slice(0, 16)))
        o.store(acc)

    q, cache = tw.ones((64, 16), tw.float16), tw.ones((12, 8, 16), tw.float16)
    args = tw.zeros((64, 16)).partition((64, 16)), q, cache, cache[:11], tw.arange(12)
    said = apart.explain(*args, target="sm_90a")
    assert "is rotated" in said and not re.search("pipeline:.*`table`", said)
    with pytest.raises(tw.BoundsError, match="index 11"):
        apart(*args), tw.synchronize()


@pytest.mark.parametrize(("explains", "error"), [(False, tw.BoundsError), (True, AssertionError)])
def test_a_bad_page_is_reported_by_the_first_check_that_sees_it(every_target, explains, error):
    q, cache, table, lengths, expected = paged_problem(64)
    table[0, 8:12] = 52
    with pytest.raises(error, match="stale" if explains else "index 52"):
        paged(tw.zeros(expected.shape).partition((64, 16)), q, cache, tw.tensor(table), lengths, explains)
        tw.synchronize()


@tw.kernel
def viewed(c: tw.Out, a: tw.In, b: tw.In, n: int, view: tw.Const, START: tw.Const):
    (BM, BN), (i, j), left = c.shape, c.index, view(a, n)
    acc = tw.zeros((BM, BN))
    for k in range(tw.cdiv(b.shape[0], BK)):
        acc += left.load((i * BM + START, k * BK + START), (BM, BK)) @ b.tiles((BK, BN))[k, j]
    c.store(acc)


@pytest.mark.parametrize(
    ("view", "n", "start", "says"),
    [
        (lambda a, n: a[n : n + 100], 7, 0, "by TMA, and at its slice's edge by cp.async"),
        (lambda a, n: a[n:, 16:88], 7, -8, "by TMA, and at its slice's edge by cp.async"),
        (lambda a, n: a[:, :n], 75, 0, "by TMA, and at its slice's edge by cp.async"),
        (lambda a, n: a[n:n], 7, 0, "by TMA, and at its slice's edge by cp.async"),
        (lambda a, n: a[n::2], 3, 0, "by cp.async, 16 bytes at a time (TMA cannot follow a step"),
        (lambda a, n: a[::-1], 0, 0, "by cp.async, 16 bytes at a time (TMA cannot follow a step"),
        (lambda a, n: a[:, 4 * n : 91], 3, 0, "by cp.async, 8 bytes at a time"),
        (lambda a, n: a[:, 2 * n : 91], 3, 0, "by cp.async, 4 bytes at a time"),
        (lambda a, n: a[:, n:], 3, 0, "through their registers (its rows are not known to start at"),
        (lambda a, n: a[:, n:90], 3, -5, "through their registers"),
        (lambda a, n: a[::-1, n:], 1, 0, "through their registers"),
        (lambda a, n: a[:, n::2], 1, 0, "through their registers (its elements lie apart"),
    ],
)
def test_nothing_outside_a_slice_reaches_a_product(every_target, view, n, start, says):
    (_, xs), (b, ys), c = whole_numbers(140, 96), whole_numbers(96, 64), tw.zeros((128, 64))
    poisoned = np.full_like(xs, np.nan)
    view(poisoned, n)[...] = view(xs, n)
    launch_saying(
        viewed.using(stages=2), c.partition((64, 32)), tw.tensor(poisoned, tw.float16), b, n, view, start, says=[says]
    )
    expected = np.pad(view(xs, n), (-start, 128))[:128, :96] @ ys
    np.testing.assert_array_equal(c.numpy(), expected)


@pytest.mark.parametrize(("order", "means"), [((0, 1, 2), "TMA"), ((1, 0, 2), "cp.async")])
def test_a_tile_of_three_axes_is_multiplied_where_it_lands(every_target, order, means):
    @tw.kernel
    def convolve(y: tw.Out, x: tw.In, w: tw.In):
        (H, W, N), (h, v, _) = y.shape, y.offset
        acc = tw.zeros((H * W, N))
        for tap in range(4):
            patch = x.load((h + tap // 2 - 1, v + tap % 2 - 1, 0), (H, W, BK))
            acc += patch.reshape(H * W, BK) @ w[tap].load((0, 0), (BK, N))
        y.store(acc.reshape(H, W, N))

    (_, xs), (w, ws), y = whole_numbers(6, 20, BK), whole_numbers(4, BK, 16), tw.zeros((6, 20, 16))
    x = tw.tensor(np.ascontiguousarray(xs.transpose(order)), tw.float16).permute(*order)
    says = [f"4x16x32 float16: fetched ahead by {means}", "stay in flight"]
    launch_saying(convolve, y.partition((4, 16, 16)), x, w, says=says)
    padded = np.pad(xs, ((1, 0), (1, 0), (0, 0)))
    np.testing.assert_array_equal(y.numpy(), sum(padded[t // 2 :, t % 2 :][:6, :20] @ ws[t] for t in range(4)))


@pytest.mark.parametrize("piece", [(16, 64), (64, 64)])
def test_packed_weights_and_their_scales_are_fetched_ahead(every_target, piece):
    @tw.kernel
    def unpacking(c: tw.Out, x: tw.In, w: tw.In, scales: tw.In):
        (BM, BN), (i, j) = c.shape, c.index
        shifts, acc = 4 * tw.arange(8, dtype=tw.int32)[None, :, None], tw.zeros((BM, BN))
        for k in range(scales.shape[0]):
            nibbles = (w.tiles((8, BN))[k, j][:, None, :] >> shifts & 15).reshape(64, BN)
            acc += x.tiles((BM, 64))[i, k] @ ((nibbles - 8).astype(x.dtype) * scales.tiles((1, BN))[k, j])
        c.store(acc)

    (x, xs), (scales, ss), c = whole_numbers(20, 192), whole_numbers(3, 72), tw.zeros((20, 72))
    nibbles = integers(192, 72, low=0, high=16, dtype=np.uint32)
    words = sum(nibbles[i::8] << 4 * i for i in range(8)).view(np.int32)
    says = ["`w`, `x` and `scales` by TMA, in", "through wgmma" if piece[0] > 32 else "through mma.sync"]
    launch_saying(unpacking, c.partition(piece), x, tw.tensor(words), scales, says=says)
    np.testing.assert_array_equal(c.numpy(), xs @ ((nibbles - 8.0) * ss.repeat(64, axis=0)))


@tw.kernel
def chased(c: tw.Out, a: tw.In, b: tw.In, links: tw.In):
    (BM, BN), (i, j) = c.shape, c.index
    k, acc = 0, tw.zeros((BM, BN))
    while k >= 0:
        acc += a.tiles((BM, BK))[i, k] @ b.tiles((BK, BN))[k, j]
        k = links[k]
    c.store(acc)


def test_a_while_loop_is_fetched_ahead_and_both_roles_leave_it_at_a_fault(every_target):
    (a, xs), (b, ys), c = whole_numbers(256, 4 * BK), whole_numbers(4 * BK, 32), tw.zeros((256, 32))
    kernel, piece = chased.using(stages=2), (64, 16)
    with pytest.raises(tw.BoundsError):  # a link that cannot be read is 0, which would go round for ever
        kernel(c.partition(piece), a, b, tw.tensor([2, 0, 9, 0]))
        tw.synchronize()
    c = tw.zeros((256, 32))
    launch_saying(
        kernel, c.partition(piece), a, b, tw.tensor([3, 0, -1, 2]), says=["`a` and `b` by TMA", "no clusters"]
    )
    np.testing.assert_array_equal(c.numpy(), xs @ ys - xs[:, BK : 2 * BK] @ ys[BK : 2 * BK])


@pytest.mark.parametrize("trips", [range(4), range(9, 1, -2), range(3, 3)], ids=str)
def test_indices_that_each_trip_moves_on_are_fetched_ahead(every_target, trips):
    @tw.kernel
    def bumping(c: tw.Out, a: tw.In, b: tw.In, start: int, stop: int, STEP: tw.Const):
        rows, columns, top = tw.arange(64)[:, None], tw.arange(BK)[None, :], 3 * BK
        acc = tw.zeros(c.shape)
        for _ in range(start, stop, STEP):
            acc += a.gather((rows, columns)) @ b.load((top, 0), (BK, 16))
            columns += BK
            top -= BK
        c.store(acc + top)

    (a, xs), (b, ys), c = whole_numbers(64, 4 * BK), whole_numbers(4 * BK, 16), tw.zeros((64, 16))
    args = c.partition((64, 16)), a, b, trips.start, trips.stop, trips.step
    assert "`a` and `b` by cp.async" in bumping.explain(*args, target="sm_80")
    launch_saying(bumping, *args, says=["`a` and `b` by TMA and cp.async"])
    products = (xs[:, k * BK :][:, :BK] @ ys[(3 - k) * BK :][:BK] for k in range(len(trips)))
    np.testing.assert_array_equal(c.numpy(), sum(products, np.zeros((64, 16))) + (3 - len(trips)) * BK)


@pytest.mark.parametrize("warps", [4, 8])
def test_a_rotated_loop_s_last_operand_has_index_arithmetic_of_its_own(every_target, warps):
    @tw.kernel
    def crossed(o: tw.Out, q: tw.In, k: tw.In, v: tw.In, table: tw.In):
        query, acc = q.load((0, 0), (o.shape[0], 16)), tw.zeros(o.shape)
        for j in range(table.shape[0]):
            digits = table[j].load(0, 8)
            rows = (digits[:, None] * 8 + digits[None, :]).reshape(64)
            acc += (query @ k.tiles((64, 16))[j, 0].T).astype(q.dtype) @ v.gather((rows, slice(0, 16)))
        o.store(acc)

    (q, qs), (k, ks), (v, vs) = whole_numbers(16 * warps, 16), whole_numbers(192, 16), whole_numbers(64, 16, seed=1)
    table, o = integers(3, 8, low=0, high=8), tw.zeros(qs.shape)
    launch_saying(crossed.using(warps=warps), o.partition(qs.shape), q, k, v, tw.tensor(table), says=["is rotated"])
    np.testing.assert_array_equal(o.numpy(), qs @ ks.T @ vs[(table[:, :, None] * 8 + table[:, None, :]).ravel()])


def test_an_assert_that_moves_takes_the_checks_before_it_along(every_target):
    @tw.kernel
    def counted(c: tw.Out, a: tw.In, b: tw.In, rows: tw.In, counts: tw.In):
        assert counts[rows[0]] > 0
        gathered.__wrapped__(c, a, b, rows)

    (a, _), (b, _), c = whole_numbers(40, 128), whole_numbers(128, 32), tw.zeros((64, 32))
    with pytest.raises(tw.BoundsError, match="`counts`"):
        counted(c.partition((64, 32)), a, b, tw.full(64, 9, tw.int32), tw.ones(4, tw.int32))
        tw.synchronize()


def test_a_step_so_large_that_later_trips_wrap(every_target):
    @tw.kernel
    def striding(c: tw.Out, a: tw.In, b: tw.In, n: int):
        acc = tw.zeros(c.shape)
        for k in range(0, n, 2**30):
            acc += a.load((0, k), (16, BK)) @ b.load((k, 0), (BK, 16))
        c.store(acc)

    (a, xs), (b, ys), c = whole_numbers(16, BK), whole_numbers(BK, 16), tw.zeros((16, 16))
    striding(c.partition((16, 16)), a, b, 5)
    np.testing.assert_array_equal(c.numpy(), xs @ ys)


@pytest.mark.parametrize(("length", "says"), [(104, "by cp.async"), (100, "the tensor ends inside a vector")])
def test_a_single_row_is_copied_from_aligned_places_and_never_past_its_end(every_target, length, says):
    (a, xs), (b, ys), c = whole_numbers(1, length), whole_numbers(length, 32), tw.zeros((1, 32))
    launch_saying(viewed, c.partition((16, 32)), a, b, 0, lambda a, n: a[n:], 0, says=[says])
    np.testing.assert_array_equal(c.numpy(), xs @ ys)
