import functools

import numpy as np
import pytest
from support import integers, on_threads

import tilewright as tw

WARP_ALGORITHMS = ("direct", "striped", "vectorize", "transpose")
BLOCK_ALGORITHMS = (*WARP_ALGORITHMS, "warp_transpose", "warp_transpose_timesliced")


def group_of(width):
    return tw.this_warp().group_by(width) if width else tw.this_block()


def show(out, items):
    for i, item in enumerate(items):
        out[tw.this_block().rank, i] = item


@tw.thread_kernel(threads=64)
def round_trip(seen: tw.Out, left: tw.Out, y: tw.Out, x: tw.In, plan: tw.In, width: tw.Const, algorithm: tw.Const):
    group, count = group_of(width), seen.shape[1]
    offset, valid, default = plan[group.index]
    items = tw.coop.load(group, x, count, offset=offset, algorithm=algorithm, valid=valid, default=x.dtype(default))
    show(seen, items)
    tw.coop.store(group, y, items, offset=group.index * group.size * count + 1, algorithm=algorithm, valid=valid)
    show(left, items)


def check_round_trip(threads, width, algorithm, count, dtype=tw.int32):
    size = width or threads
    groups, total, random = threads // size, size * count, np.random.default_rng([threads, size, count])
    x = integers(total + 9, low=1, high=99).astype(dtype.numpy)
    plan = np.stack([random.integers(*span, groups) for span in ((0, 9), (-1, 3 * total // 2 + 2), (100, 120))], 1)
    seen, left, y = *(tw.zeros((threads, count), dtype) for _ in range(2)), tw.zeros(threads * count + 1, dtype)
    round_trip.using(threads=threads)(
        *(t.partition(t.shape) for t in (seen, left, y)),
        tw.tensor(x),
        tw.tensor(plan, tw.types.array(tw.int64, 3)),
        width,
        algorithm,
    )
    real = np.arange(total) < plan[:, 1:2]
    loaded = x[plan[:, :1] + np.arange(total)]
    flat = np.where(real, loaded, plan[:, 2:].astype(dtype.numpy))

    def striped(among):
        return flat.reshape(-1, count, among).transpose(0, 2, 1).reshape(threads, count)

    arranged = striped(size) if algorithm == "striped" else flat.reshape(threads, count)
    assert np.array_equal(seen.numpy(), arranged)
    assert np.array_equal(y.numpy(), [0, *np.where(real, loaded, 0).ravel()])
    assert np.array_equal(
        left.numpy(), striped(32 if "warp" in algorithm else size) if "transpose" in algorithm else arranged
    )


@pytest.mark.parametrize("algorithm", WARP_ALGORITHMS)
@pytest.mark.parametrize(("width", "count"), [(1, 3), (2, 16), (4, 1), (8, 4), (16, 7), (32, 8)])
def test_sibling_groups_load_and_store_with_their_own_offsets_counts_and_defaults(device, algorithm, width, count):
    check_round_trip(64, width, algorithm, count)


@pytest.mark.parametrize("algorithm", BLOCK_ALGORITHMS)
@pytest.mark.parametrize(("threads", "count", "dtype"), [(64, 8, tw.float16), (128, 3, tw.complex128)], ids=str)
def test_a_block_loads_and_stores(device, algorithm, threads, count, dtype):
    check_round_trip(threads, 0, algorithm, count, dtype)


@pytest.mark.parametrize("count", [*range(1, 17), 24, 32, 64])
def test_every_item_count_transposes(real_device, count):
    check_round_trip(45 if count % 2 else 32, 0 if count % 3 or count % 2 else 4, "transpose", count, tw.uint8)


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [("direct", [[10, 11], [12, 13], [14, -1], [-1, -1]]), ("striped", [[10, 14], [11, -1], [12, -1], [13, -1]])],
)
def test_items_past_the_valid_count_take_the_default(device, algorithm, expected):
    @tw.thread_kernel(threads=4)
    def load(out: tw.Out, x: tw.In):
        show(out, tw.coop.load(group_of(4), x, 2, algorithm=algorithm, valid=5, default=-1))

    out = tw.zeros((4, 2), tw.int64)
    load(out.partition((4, 2)), tw.arange(10, 18))
    assert out.tolist() == expected


@pytest.mark.parametrize("view", [np.s_[:], np.s_[1:], np.s_[::2], np.s_[::-1]], ids=str)
@pytest.mark.parametrize("offset", [0, 3])
def test_vectorize_is_right_at_any_alignment(device, view, offset):
    @tw.thread_kernel(threads=32)
    def copy(y: tw.Out, x: tw.In, at: int):
        items = tw.coop.load(tw.this_warp(), x, 4, offset=at, algorithm="vectorize")
        tw.coop.store(tw.this_warp(), y, items, offset=at, algorithm="vectorize")

    x, y, expected = tw.arange(300, dtype=tw.int32), tw.zeros(300, tw.int32), np.zeros(300)
    copy(y[view].partition(None), x[view], offset)
    expected[view][offset : offset + 128] = np.arange(300)[view][offset : offset + 128]
    assert np.array_equal(y.numpy(), expected)


def partial_items(x):
    return tw.coop.load(tw.this_block(), x, 2, valid=x[0])


def stored(valid, algorithm="direct"):
    def run(t, x):
        items = partial_items(x)
        tw.coop.store(tw.this_block(), tw.shared(8, tw.int64), items, algorithm=algorithm, valid=valid)
        return items[1] if t < 1 else 0

    return run


def assigned(t, x):
    items = partial_items(x)
    for i in range(2):
        if 2 * t + i >= 5:
            items[i] = -1
    return tw.coop.reduce(tw.this_block(), items, "sum")


FIVE = [5, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "fn",
    [
        lambda t, x: partial_items(x)[1],
        lambda t, x: tw.coop.reduce(tw.this_block(), partial_items(x), "sum"),
        lambda t, x: tw.coop.exchange(tw.this_block(), partial_items(x), to="striped")[1 if t < 2 else 0],
        stored(6),
        stored(6, "transpose"),
    ],
)
def test_an_item_with_no_default_is_invalid(device, fn):
    with pytest.raises(tw.BoundsError, match=r"item \d .*is invalid"):
        on_threads(fn, 4, FIVE)


def test_validity_follows_items_and_assignment_gives_it(device):
    assert on_threads(stored(5), 4, FIVE)[0] == 1
    assert on_threads(stored(5, "transpose"), 4, FIVE)[0] == 4
    assert set(on_threads(assigned, 4, FIVE)) == {12}


@pytest.mark.parametrize(("offset", "valid", "index"), [(-1, 4, -1), (2, 4, 5), (0, 9, 7)])
def test_a_run_that_leaves_the_view_is_a_fault(device, offset, valid, index):
    def load(t, x):
        return tw.coop.load(tw.this_block(), x[2:], 2, offset=x[0], valid=x[1], default=0)[0]

    with pytest.raises(tw.BoundsError, match=f"index {index} is out of range"):
        on_threads(load, 4, [offset, valid, 1, 2, 3, 4, 5])


def test_groups_loop_apart_and_store_to_an_atomic_view(device):
    @tw.thread_kernel(threads=32)
    def copy_runs(y: tw.Atomic, x: tw.In, edges: tw.In):
        group, area = group_of(4), tw.coop.storage()
        end = edges[group.index + 1]
        for start in range(edges[group.index], end, 8):
            options = {"offset": start, "valid": end - start, "algorithm": "transpose", "storage": area}
            tw.coop.store(group, y, tw.coop.load(group, x, 2, **options), **options)

    y = tw.zeros(90, tw.int64)
    copy_runs.using(grid=1)(y, tw.arange(90), tw.tensor([0, 0, 1, 9, 30, 46, 47, 80, 90]))
    assert y.tolist() == list(range(90))


def test_a_load_of_all_that_is_left_needs_no_check_on_the_device(nvrtc):
    @tw.thread_kernel(threads=32)
    def from_anywhere(y: tw.Out, x: tw.In, starts: tw.In):
        warp, start = tw.this_warp(), tw.int64(starts[0])
        y[warp.rank] = sum(tw.coop.load(warp, x, 4, offset=start, valid=x.shape[0] - start, default=0))

    checks = from_anywhere.compile(tw.zeros(32).partition(32), tw.zeros(999), tw.zeros(1, tw.uint16)).checks
    assert "device" not in {check.where for check in checks}


def then(f, g):
    """Composes maps x -> a * x + b, which is associative and not commutative."""
    return f[0] * g[0], f[1] * g[0] + g[1]


@pytest.mark.parametrize(
    ("threads", "width"), [(1, 0), (20, 0), (45, 0), (64, 0), (128, 0), (32, 1), (64, 4), (64, 32)]
)
def test_one_helper_reduces_and_scans_groups_of_any_size(device, threads, width):
    def everything(group, items, v):
        composed = tw.coop.scan(group, (2 * v + 1, v), then, exclusive=True, initial=(1, 7))
        return (
            *(tw.coop.reduce(group, items, "sum"), tw.coop.reduce(group, v, "min"), tw.coop.reduce(group, items, max)),
            *(tw.coop.scan(group, v, "sum"), tw.coop.scan(group, v, "max", exclusive=True), composed[1]),
            *(tw.coop.reduce(group, (2 * v + 1, v), then)[1], *tw.coop.scan(group, items, "sum", initial=100)),
            *tw.coop.scan(group, items, "sum", exclusive=True),
        )

    @tw.thread_kernel(threads=threads)
    def run(out: tw.Out, x: tw.In):
        items = tw.coop.load(tw.this_block(), x, 3)
        show(out, everything(group_of(width), items, items[0]))

    x, out = integers(threads * 3), tw.zeros((threads, 13), tw.int32)
    run(out.partition(out.shape), tw.tensor(x))
    size = width or threads
    for items, result in zip(x.reshape(-1, size, 3), out.numpy().reshape(-1, size, 13), strict=True):
        v, sums, maps = items[:, 0], items.cumsum().reshape(-1, 3), [np.array([7, 0], np.int32)]
        for value in v:
            maps.append(maps[-1] * (2 * value + 1) + value)
        assert (result[:, [0, 1, 2, 6]] == [items.sum(), v.min(), items.max(), maps[-1][1]]).all()
        columns = [v.cumsum(), [-(2**31), *np.maximum.accumulate(v)[:-1]], np.array(maps)[:-1, 0]]
        assert np.array_equal(result[:, 3:6].T, columns)
        assert np.array_equal(result[:, 7:], np.hstack([sums + 100, sums - items]))


@pytest.mark.parametrize("threads", [608, 1024])
def test_a_reduction_over_many_warps_keeps_its_order_and_is_uniform(device, threads):
    def composed(t, x):
        block = tw.this_block()
        scale, shift = tw.coop.reduce(block, (2 * x[t] + 1, x[t]), then)
        if scale % 2:
            block.sync()
        return shift

    x = integers(threads)
    expected = functools.reduce(then, [(2 * v + 1, v) for v in x.tolist()])[1] % 2**32
    assert set(on_threads(composed, threads, x) % 2**32) == {expected}


def test_a_sum_keeps_its_type_and_rounds_once(device):
    def total(t):
        result = tw.coop.reduce(tw.this_block(), tw.bfloat16(1 if t else 256), "sum")
        assert result.dtype == tw.bfloat16
        return result

    assert set(on_threads(total, 33, dtype=tw.float32)) == {288}


@tw.thread_kernel(threads=64)
def exchanged(out: tw.Out, x: tw.In, ranks: tw.In, width: tw.Const, to: tw.Const):
    group, count = group_of(width), out.shape[1]
    items, places = (t if t is None else tw.coop.load(tw.this_block(), t, count) for t in (x, ranks))
    show(out, tw.coop.exchange(group, items, to=to, ranks=places))


@pytest.mark.parametrize(("width", "count"), [(0, 8), (8, 3)])
def test_items_are_exchanged(device, width, count):
    size, x = width or 64, np.arange(64 * count) * 0.1
    ranks = np.random.default_rng(0).permuted(np.tile(np.arange(size * count), (64 // size, 1)), axis=1)
    for to, given, expected in (
        ("striped", None, x.reshape(-1, count, size).transpose(0, 2, 1)),
        ("blocked", None, x.reshape(-1, size, count).transpose(0, 2, 1)),
        (None, tw.tensor(ranks.ravel()), np.take_along_axis(x.reshape(ranks.shape), ranks.argsort(), 1)),
    ):
        out = tw.zeros((64, count), tw.float64)
        exchanged(out.partition(out.shape), tw.tensor(x), given, width, to)
        assert np.array_equal(out.numpy().ravel(), expected.ravel())


@pytest.mark.parametrize(("rank", "words"), [(5, "two items have rank 5"), (128, "rank 128 is out of range")])
def test_ranks_must_be_a_permutation(device, rank, words):
    out = tw.zeros((64, 2))
    with pytest.raises(tw.BoundsError, match=words):
        exchanged(out.partition(out.shape), tw.zeros(128), tw.tensor([rank, *range(1, 128)]), 0, None)
        out.numpy()


@pytest.mark.parametrize(
    ("threads", "width", "count", "dtype", "descending"),
    [
        (64, 0, 4, tw.float32, False),
        (45, 0, 3, tw.int64, True),
        (32, 8, 1, tw.float16, True),
        (2, 1, 16, tw.uint8, False),
    ],
    ids=str,
)
def test_a_sort_is_stable(device, threads, width, count, dtype, descending):
    @tw.thread_kernel(threads=threads)
    def run(keys: tw.Out, alone: tw.Out, values: tw.Out, x: tw.In, labels: tw.In):
        given, carried = (tw.coop.load(tw.this_block(), t, count) for t in (x, labels))
        for out, items in zip((keys, values), tw.coop.sort(group_of(width), given, carried, descending), strict=True):
            show(out, items)
        show(alone, tw.coop.sort(group_of(width), given, descending=descending))

    x = integers(threads * count, low=0, high=12).astype(dtype.numpy)
    if dtype.is_float:
        x[::7] = np.nan
    outs = [tw.zeros((threads, count), each) for each in (dtype, dtype, tw.int64)]
    run(*(out.partition(out.shape) for out in outs), tw.tensor(x), tw.arange(len(x)))
    rows = np.nan_to_num(x.astype(np.float64), nan=99).reshape(-1, (width or threads) * count)
    order = (
        np.argsort(-rows if descending else rows, kind="stable") + np.arange(0, len(x), rows.shape[1])[:, None]
    ).ravel()
    for out, expected in zip(outs, (x[order], x[order], order), strict=True):
        np.testing.assert_array_equal(out.numpy().ravel(), expected)


def test_explain_shows_the_scratch_layout(nvrtc):
    @tw.thread_kernel(threads=64)
    def copy(y: tw.Out, x: tw.In):
        area, stage = tw.coop.storage(), tw.shared((2, 3))
        items = tw.coop.load(group_of(16), x, 5, algorithm="transpose", storage=area)
        items[0] += stage[0, 0]
        tw.coop.store(tw.this_block(), y, items, algorithm="transpose", storage=area)

    text = copy.explain(tw.zeros(320).partition(320), tw.zeros(320))
    assert "shared `stage`, 2x3 float32: 32 bytes at offset 0" in text and "1312 bytes of shared memory" in text
    assert "scratch `area`, 320 bytes for each of 4 groups: 1280 bytes at offset 32" in text
    assert "scratch `area`, 1280 bytes for each of 1 group: 1280 bytes at offset 32" in text


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda t, x: tw.coop.load(group_of(8), x, 2, algorithm="warp_transpose"), "Choose from .*'transpose'.$"),
        (lambda t, x: tw.coop.load(group_of(0), x, 2, algorithm="warp_transpose"), "needs whole warps"),
        (lambda t, x: tw.coop.load(group_of(8), x, 0), "from 1 to 64 items"),
        (lambda t, x: tw.coop.load(group_of(8), x[None], 1), "with one axis"),
        (lambda t, x: tw.coop.load(x, x, 1), "needs a group"),
        (lambda t, x: tw.coop.store(group_of(8), x, (t,)), "read-only"),
        (lambda t, x: tw.coop.reduce(group_of(8), t, "mean"), "Choose from 'sum', 'min', 'max'"),
        (lambda t, x: tw.coop.reduce(group_of(8), t > 0, "sum"), "cannot count bools"),
        (lambda t, x: tw.coop.reduce(group_of(0), t, "sum", storage=x), "must come from tw.coop.storage"),
        (lambda t, x: tw.coop.scan(group_of(8), t, max, exclusive=True), "needs `initial`"),
        (lambda t, x: tw.coop.exchange(group_of(8), (t, t), ranks=(t,)), "2 items, but 1 ranks"),
    ],
)
def test_a_misuse_is_explained(cpu, fn, words):
    with pytest.raises(tw.CompileError, match=words):
        on_threads(fn, 8, np.arange(64))
