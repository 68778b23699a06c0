import numpy as np
import pytest
from support import peek, raising_at_the_end

import tilewright as tw


@tw.kernel
def describe(out: tw.Out, x: tw.In):
    total = x.load_like(out)[:, :1].sum()
    out.store(tw.stack((out.segment, out.index[0], out.extent[0], total)))


@tw.thread_kernel(threads=8)
def describe_by_threads(out: tw.Out, x: tw.In):
    for row in range(tw.this_block().rank, out.extent[0], 8):
        for i, value in enumerate((out.segment, out.index[0], out.extent[0], out.extent[0] * x[0, 0])):
            out[row, i] = value


def expected_rows(offsets, size, rows):
    expected = np.full((rows, 4), -1)
    for segment, (low, high) in enumerate(zip(offsets, offsets[1:], strict=False)):
        for index, start in enumerate(range(low, high, size)):
            extent = min(size, high - start)
            expected[start : start + extent] = segment, index, extent, extent
    return expected


@pytest.mark.parametrize(
    ("kernel", "size"), [(describe, 4), (describe, 1), (describe_by_threads, 5), (describe_by_threads, None)]
)
def test_pieces_restart_at_each_split(device, kernel, size):
    for offsets in ([0, 0, 9, 10, 10, 14, 23], [0, 23]):
        out = tw.full((23, 4), -1, tw.int64)
        kernel(out.partition((size, 4), splits=tw.tensor(offsets, tw.uint8)), tw.ones((23, 4), tw.int64))
        assert np.array_equal(out.numpy(), expected_rows(offsets, size or 99, 23))


def test_many_segments_and_a_foreign_output(cpu):
    offsets, out = np.sort([0, 3000, *np.random.default_rng(0).integers(0, 3000, 700)]), np.full((3000, 4), -1)
    describe(tw.partition(out, (4, 4), splits=offsets), np.ones((3000, 4), np.int64))
    assert np.array_equal(out, expected_rows(offsets, 4, 3000))


LATE_DESCENT = [0] * 300 + [5, 4, 8]


@pytest.mark.parametrize(
    ("offsets", "words"),
    [
        ([0, 6, 5, 8], "entry 2 of the offsets is 5, which is less than the 6 before it"),
        ([0, 9], "entry 1 of the offsets is 9, which is past the end, 8"),
        ([-1, 8], "start at -1, not 0"),
        ([0, 2**62, 8], f"entry 1 of the offsets is {2**62}, which is past"),
        ([0, 7], "end at 7, not 8\n.*padded=True"),
        ([1, 8], "start at 1, not 0"),
        (LATE_DESCENT, "entry 301 of the offsets is 4, which is less than the 5"),
        (np.array([0, 2**64 - 1, 8], np.uint64), f"entry 1 of the offsets is {2**64 - 1}, which is out of range"),
    ],
    ids=["descent", "long", "negative", "huge", "short", "late start", "late descent", "unsigned"],
)
def test_splits_that_do_not_ascend_from_end_to_end_write_nothing(device, offsets, words):
    whole = tw.zeros((8, 4), tw.int64)
    seen, splits, x = peek(whole), tw.tensor(offsets), tw.ones((8, 4), tw.int64)
    with raising_at_the_end(tw.BoundsError, words):
        describe(whole.partition((4, 4), splits=splits), x)
    assert not seen.any()


def test_splits_that_leave_no_piece_are_checked_too(any_device):
    with pytest.raises(tw.BoundsError, match="^the offsets end at 0, not 3\n") as caught:
        tw.zeros((3, 4)).partition((4, 4), splits=tw.tensor([0]))
        tw.synchronize()
    assert caught.value.location is None  # it would be the library's


def test_splits_are_copied_and_a_graph_copies_them_each_time(any_device):
    out, x, offsets = tw.zeros((8, 4), tw.int64), tw.ones((8, 4), tw.int64), tw.tensor([0, 3, 8])
    pieces = out.partition((4, 4), splits=offsets)
    with tw.capture() as graph:
        describe(out.partition((4, 4), splits=offsets), x)
    offsets[1] = 6
    for launch, middle in ((lambda: describe(pieces, x), 3), (graph.replay, 6)):
        launch()
        assert np.array_equal(out.numpy(), expected_rows([0, middle, 8], 4, 8))


def test_each_output_has_its_own_splits(any_device):
    @tw.thread_kernel(threads=1)
    def swap_lengths(a: tw.Out, b: tw.Out):
        for own, other in ((a, b), (b, a)):
            for row in range(own.extent[0]):
                own[row] = other.extent[0]

    a, b = tw.zeros(3, tw.int64), tw.zeros(4, tw.int64)
    swap_lengths(a.partition(None, splits=tw.tensor([0, 2, 2, 3])), b.partition(None, splits=tw.tensor([0, 1, 4, 4])))
    assert (a.tolist(), b.tolist()) == ([1, 1, 0], [2, 0, 0, 0])


def test_one_output_s_wrong_splits_stop_the_others(device):
    @tw.kernel
    def mark(a: tw.Out, b: tw.Out):
        a.store(1), b.store(1)

    a, b, right, wrong = tw.zeros(8), tw.zeros(8), tw.tensor([0, 3, 8]), tw.tensor([0, 9, 8])
    seen = peek(a)
    with raising_at_the_end(tw.BoundsError, "entry 1 of the offsets is 9"):
        mark(a.partition(4, splits=right), b.partition(4, splits=wrong))
    assert not seen.any()


@tw.kernel
def centre(y: tw.Out, sums: tw.Out, x: tw.In):
    """`y` has a piece for each segment, and `sums` a row."""
    own, total = x[y.offset[0] : y.offset[0] + y.extent[0]].tiles((4, 2)), tw.zeros(2, tw.int64)
    for i in range(own.count[0]):
        total += own[i, y.index[1]].sum(axis=0)
    for i in range(own.count[0]):
        y.tiles((4, 2))[i, 0] = own[i, y.index[1]] - total
    sums.store(total + 100 * y.segment)


@pytest.mark.parametrize("offsets", [[0, 0, 6, 6, 9, 9], [0, 9], [0, 2, 2, 5]])
def test_a_size_of_none_gives_a_piece_for_each_segment(device, offsets):
    x, count = np.arange(36).reshape(9, 4), len(offsets) - 1
    y, sums = tw.full(x.shape, -1, tw.int64), tw.full((count, 4), -1, tw.int64)
    pieces = y.partition((None, 2), splits=tw.segments(tw.tensor(offsets), padded=offsets[-1] < 9))
    centre(pieces, sums.partition((1, 2)), tw.tensor(x))
    totals = np.array([part.sum(axis=0) for part in np.split(x, offsets[1:])[:-1]])
    assert pieces.grid == (count, 2) and np.array_equal(sums.numpy(), totals + 100 * np.arange(count)[:, None])
    assert np.array_equal(y[: offsets[-1]].numpy(), x[: offsets[-1]] - np.repeat(totals, np.diff(offsets), axis=0))
    assert (y[offsets[-1] :].numpy() == -1).all()


def mark_first(y: tw.Out, count: tw.Atomic, numbers: tw.In):
    if count is not None:
        count.add(0, 1)
    if count is None or y.extent[0] > 0:
        y[0] = numbers[y.segment]


@pytest.mark.parametrize("kernel", [tw.kernel(mark_first), tw.thread_kernel(threads=1)(mark_first)])
def test_an_empty_segment_s_block_runs_only_if_it_can_write(device, kernel):
    """The last segment has no number, which is no fault if its block does not look for one."""
    for count in (None, tw.zeros(1, tw.int32)):
        y = tw.zeros(4, tw.int64)
        kernel(y.partition((None,), splits=tw.tensor([0, 2, 2, 4, 4])), count, tw.tensor([1, 2, 3]))
        assert y.tolist() == [1, 0, 3, 0]
    assert count.tolist() == [4]


def test_a_skipped_block_does_not_read_its_empty_piece(device):
    @tw.kernel
    def bump(y: tw.Out):
        y[0] += 1

    y = tw.zeros(3)
    bump(y.partition((None,), splits=tw.tensor([0, 0, 2, 3, 3])))
    assert y.tolist() == [1, 0, 1]


def test_wrong_segments_stop_an_unsplit_output(device):
    y, sums, x = (tw.zeros((rows, 4), tw.int64) for rows in (9, 2, 9))
    seen, offsets = peek(sums), tw.tensor([0, 4, 10])
    with raising_at_the_end(tw.BoundsError, "is 10, which is past the end, 9"):
        centre(y.partition((None, 2), splits=tw.segments(offsets, padded=True)), sums.partition((1, 2)), x)
    assert not seen.any()


@pytest.mark.parametrize("count", [4, 300])
def test_segments_are_copied_and_serve_any_size_of_piece(real_device, count):
    offsets = np.sort([0, *np.random.default_rng(0).integers(0, 900, count)])
    given = tw.tensor(offsets)
    segments = tw.segments(given, padded=True)
    given[1:] = 0
    for size, rows in ((4, 900), (1, 900), (4, 950)):
        out = tw.full((rows, 4), -1, tw.int64)
        describe(out.partition((size, 4), splits=segments), tw.ones((rows, 4), tw.int64))
        assert np.array_equal(out.numpy(), expected_rows(offsets, size, rows))


def test_segments_are_checked_when_made_and_against_each_length(any_device):
    with pytest.raises(tw.BoundsError, match="entry 2 of the offsets is 2, which is less"):
        tw.segments(tw.tensor([0, 3, 2]))
        tw.synchronize()
    with pytest.raises(tw.BoundsError, match="end at 3, not 4"):
        tw.zeros(4).partition(2, splits=tw.segments(tw.tensor([0, 3])))
        tw.synchronize()


@pytest.mark.parametrize("whose", ["ours", "another library's"])
def test_a_table_of_segments_outlives_no_graph_that_changes_it(late, whose):
    def run(splits):
        describe(out.partition((4, 4), splits=splits), x)
        return out

    out, x, offsets = tw.zeros((8, 4), tw.int64), tw.ones((8, 4), tw.int64), tw.tensor([0, 3, 8])
    before = tw.segments(offsets)
    with tw.capture() if whose == "ours" else out._geometry.device.foreign_graph() as graph:
        run(before)
        run(inside := tw.segments(offsets))
    assert np.array_equal(run(before).numpy(), expected_rows([0, 3, 8], 4, 8))  # before any replay
    for middle in (6, 1):
        offsets[1] = middle
        getattr(graph, "replay", graph)()
        assert np.array_equal(out.numpy(), expected_rows([0, middle, 8], 4, 8))
        assert np.array_equal(run(inside).numpy(), expected_rows([0, middle, 8], 4, 8))


def test_a_wrong_shape_is_refused_at_the_launch(any_device):
    with pytest.raises(ValueError, match="does not broadcast"):
        describe(tw.zeros((8, 4), tw.int64).partition((4, 4), splits=tw.tensor([0, 8])), tw.ones((7, 4), tw.int64))


def test_mistakes_are_explained(cpu):
    @tw.kernel
    def two(a: tw.Out, b: tw.Out):
        a.store(a.segment)

    x, y = tw.zeros(8), tw.zeros(8)
    for wrong, error, words in (
        (lambda: x.partition(4, splits=[0, 8]), TypeError, "a tensor of integers"),
        (lambda: x.partition(4, splits=tw.zeros(2)), TypeError, "must hold integers"),
        (lambda: x.partition(4, splits=tw.zeros(0, tw.int64)), ValueError, "at least one entry"),
        (lambda: two(x.partition(4, splits=tw.tensor([0, 8])), y.partition(4)), ValueError, "all of them need splits"),
        (lambda: two(x.partition(4), y.partition(4)), tw.CompileError, "has no segments"),
    ):
        with pytest.raises(error, match=words):
            wrong()


@pytest.mark.parametrize("is_slice", [False, True])
def test_an_index_into_the_whole_is_told_how_a_segment_counts(real_device, is_slice):
    @tw.kernel
    def mark(y: tw.Out, offsets: tw.In):
        first = offsets[y.segment]
        if is_slice:
            y[first:].tiles(1)[0] = 1
        else:
            y[first] = 1

    offsets = tw.tensor([0, 6, 8])
    with pytest.raises(tw.BoundsError, match=r"piece of a segment.*subtract y.offset\[0\]"):
        mark(tw.zeros(8).partition((None,), splits=offsets), offsets)
        tw.synchronize()


@tw.kernel
def add_segment(out: tw.Out, BY: tw.Const):
    out.store(out.load() + out.segment * BY)


OFFSETS, SEGMENTS = [0, 3, 3, 10], [0] * 3 + [2] * 7


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))


def test_a_tuned_kernel_takes_splits(real_device, empty_cache):
    tuned, out = tw.autotune(out=[4, 8], BY=[1])(add_segment), tw.zeros(10, tw.int64)
    assert tuned.best(out, splits=tw.tensor(OFFSETS))["out"] in (4, 8)
    how = "nothing is timed: it takes" if real_device == "cpu" else "tuned to"
    assert f"{how} out=" in tuned.explain(out, splits=tw.tensor(OFFSETS), target="sm_90a")
    tuned(out, splits=tw.tensor(OFFSETS))
    assert out.tolist() == SEGMENTS
    tuned(out.partition(2), splits=tw.tensor([0, 9, 10, 10]))
    assert out.tolist() == [*SEGMENTS[:-1], 3]


def test_a_tuned_kernel_takes_a_partition_that_has_splits(real_device, empty_cache):
    out = tw.zeros(10, tw.int64)
    tw.autotune(BY=[1], warps=[1, 2])(add_segment)(out.partition(4, splits=tw.tensor(OFFSETS)))
    assert out.tolist() == SEGMENTS


def test_a_tuned_kernel_splits_foreign_arrays(cpu):
    tuned, out, offsets = tw.autotune(out=[4], BY=[1])(add_segment), np.zeros(10, np.int64), np.array(OFFSETS)
    tuned(out, splits=offsets)
    tuned(tw.partition(out, 2, splits=offsets))
    assert out.tolist() == [2 * segment for segment in SEGMENTS]


def test_trials_with_splits_write_only_copies(cpu):
    tuned, out = tw.autotune(out=[4, 8], BY=[1])(add_segment), tw.zeros(10, tw.int64)
    for given in (
        tuned._given((out,), {"splits": tw.tensor(OFFSETS)}),
        {"out": out.partition(2, splits=tw.tensor(OFFSETS))},
    ):
        trials = tuned._trials(given)
        assert trials._sampler(1)() >= 0 and trials._values["out"].tolist() == SEGMENTS
        assert not out.numpy().any()


def test_mistakes_with_a_tuned_kernel_s_splits(real_device, empty_cache):
    tuned, out, offsets = tw.autotune(out=[4, 8], BY=[1])(add_segment), tw.zeros(10, tw.int64), tw.tensor(OFFSETS)
    with pytest.raises(TypeError, match="a partition that has its own"):
        tuned(out.partition(4, splits=offsets), splits=offsets)
    with pytest.raises(TypeError, match="must be a tensor of integers"):
        tuned(out, splits=OFFSETS)
    with pytest.raises(tw.BoundsError, match="less than the 5 before it"):
        tuned(out, splits=tw.tensor([0, 5, 4, 10]))
        tw.synchronize()


def test_a_parameter_named_splits_keeps_its_keyword(cpu):
    @tw.autotune(out=[4])
    @tw.kernel
    def fill(out: tw.Out, splits: int):
        out.store(splits)

    fill(out := tw.zeros(2, tw.int64), splits=7)
    assert out.tolist() == [7, 7]
