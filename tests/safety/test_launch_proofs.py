"""A proof for one launch's integers must never serve another's, by whatever path that launch comes."""

from unittest import mock

import pytest

import tilewright as tw
from tilewright.safety.races import launches

THREADS = 8


def rotation():
    """It is right exactly if n is at least the number of threads, or at most its negative."""

    @tw.thread_kernel(threads=THREADS)
    def rotate(y: tw.Out, n: int):
        y[abs((tw.this_block().rank + 3) % n)] = 1

    return rotate


def by_hand(rotate):
    y = tw.zeros(64)
    return y, lambda n: rotate(y.partition(64), n)


def on_pytorch(rotate):
    y = pytest.importorskip("torch").zeros(64)
    return y, lambda n: rotate(tw.partition(y, 64), n)


def tuned(rotate):
    y, choosing = tw.zeros(64), tw.autotune(y=[64, 128])(rotate)
    return y, lambda n: choosing(y, n)


def in_a_graph(rotate):
    y, launch = by_hand(rotate)

    def capture_and_replay(n):
        with tw.capture() as graph:
            launch(n)
        graph.replay()

    return y, capture_and_replay


def compiled_by_pytorch(rotate):
    torch = pytest.importorskip("torch")
    y = torch.zeros(64)
    launch = torch.compile(lambda y, n: rotate(tw.partition(y, 64), n), backend="aot_eager", dynamic=True)
    return y, lambda n: launch(y, n)


@pytest.mark.parametrize("path", [by_hand, on_pytorch, tuned, in_a_graph, compiled_by_pytorch])
def test_other_integers_are_proved_again(cpu, path):
    y, launch = path(rotation())
    for n in [*range(THREADS, 14), *[9] * 12]:  # enough to make rules, shortcuts and a repeat
        launch(n)
    for n in (7, 2, -5, 7):
        y[...] = 0
        with pytest.raises(tw.RaceError, match=f"with n = {n}"):
            launch(n)
        assert not any(y.tolist())
        launch(9)
        assert sum(y.tolist()) == THREADS


def test_other_shapes_are_proved_again(cpu):
    @tw.thread_kernel(threads=THREADS)
    def wrap(y: tw.Out):
        y[tw.this_block().rank % y.extent[0]] = 1

    for length in (16, 24, 25, 26, 27, 45, 48):
        wrap(tw.zeros(length).partition(16))
    with pytest.raises(tw.RaceError, match=r"(?s)threads 0 and 7 may touch y\[32\].*in block \(2,\)"):
        wrap(tw.zeros(39).partition(16))


def test_a_proof_for_small_integers_does_not_serve_one_whose_product_wraps(cpu):
    @tw.thread_kernel(threads=THREADS)
    def spaced(y: tw.Out, n: int):
        if 0 <= tw.this_block().rank * n < 64:
            y[tw.this_block().rank * n] = 1

    y = tw.zeros(64)
    for n in (1, 2, 3, 4, 2**40, -1):
        spaced(y.partition(64), n)
    for n, other in ((0, 1), (2**62, 4)):
        with pytest.raises(tw.RaceError, match=rf"threads 0 and {other} may touch y\[0\]"):
            spaced(y.partition(64), n)


def test_each_set_of_integers_is_proved_once(cpu):
    rotate = rotation()
    with mock.patch.object(launches, "attempt", wraps=launches.attempt) as attempt:
        rotate(tw.zeros(64).partition(64), 9)
        first = attempt.call_count
        rotate(tw.zeros(60).partition(64), 9)
        rotate.compile(tw.zeros(64).partition(64), 9)
        assert attempt.call_count == first > 0
        rotate(tw.zeros(64).partition(64), 10)
        assert attempt.call_count == first + 1


def test_compile_and_explain_refuse_as_a_launch_does(cpu):
    rotate = rotation()
    for method in (rotate.compile, rotate.explain):
        with pytest.raises(tw.RaceError, match="with n = 7"):
            method(tw.zeros(64).partition(64), 7)


def test_a_collision_that_data_may_cause_names_the_load(cpu):
    @tw.thread_kernel(threads=THREADS)
    def scatter(y: tw.Out, ids: tw.In):
        y[ids[tw.this_block().rank]] = 1

    with pytest.raises(tw.RaceError, match=r"(?s)threads 0 and 1 may.*for some values of `ids\[.*atomic memory"):
        scatter(tw.zeros(8).partition(8), tw.arange(8))


def test_no_collision_is_named_that_cannot_happen(cpu):
    @tw.thread_kernel(threads=THREADS)
    def permute(y: tw.Out, x: tw.In):
        y[tw.this_block().rank ^ x[0]] = 1

    with pytest.raises(tw.RaceError) as caught:
        permute(tw.zeros(256).partition(256), tw.arange(8))
    said = str(caught.value)
    assert said.startswith("cannot rule out that two threads touch one element of `y`") and "may touch" not in said
    assert "any value of `x[0]`" in said and "index by the rank and parameters instead" in said


def test_a_collision_in_a_split_piece_names_the_splits(cpu):
    @tw.thread_kernel(threads=THREADS)
    def halve(y: tw.Out):
        if tw.this_block().rank < y.extent[0]:
            y[tw.this_block().rank // 2] = 1

    with pytest.raises(tw.RaceError, match=r"(?s)threads 0 and 1 may.*for some values of the partition's splits"):
        halve(tw.zeros(40).partition(16, splits=tw.tensor([0, 10, 40])))


def test_the_search_for_a_collision_has_the_integers_that_are_only_stored(cpu):
    @tw.thread_kernel(threads=THREADS)
    def by_way_of_memory(y: tw.Out, n: int):
        block, s = tw.this_block(), tw.shared(THREADS, tw.int64)
        s[block.rank] = block.rank * n
        block.sync()
        y[s[block.rank]] = 1

    for n, begins in ((1, "cannot rule out"), (0, "threads 0 and 1")):
        with pytest.raises(tw.RaceError, match=f"^{begins}"):
            by_way_of_memory(tw.zeros(64).partition(64), n)


def test_a_collision_that_needs_data_to_skip_a_barrier_says_so(cpu):
    @tw.thread_kernel(threads=THREADS)
    def sometimes_ordered(y: tw.Out, x: tw.In):
        block = tw.this_block()
        y[block.rank] = 1
        if x[0] > 0:
            block.sync()
        y[7 - block.rank] = 2

    with pytest.raises(tw.RaceError, match=r"for some values of `x\[0\]`"):
        sometimes_ordered(tw.zeros(8).partition(8), tw.ones(1))


def test_a_check_that_fails_before_any_collision_is_named(cpu):
    @tw.thread_kernel(threads=THREADS)
    def one_too_far(y: tw.Out, n: int):
        if (t := tw.this_block().rank) < n:
            for j in range(n + 1):
                y[t * n + j] += 1

    line = one_too_far.__wrapped__.__code__.co_firstlineno + 4
    with pytest.raises(tw.RaceError, match=f"the check in line {line} failed first"):
        one_too_far(tw.zeros(16).partition(16), 4)


def test_an_assert_still_shows_what_it_reads_from_an_input(cpu):
    @tw.thread_kernel(threads=THREADS)
    def rotate(y: tw.Out, x: tw.In, n: int):
        t = tw.this_block().rank
        y[(t + 3) % n] = 1
        assert x[t] != 2, f"before {x[t + 1]}"

    with pytest.raises(AssertionError, match="before 3"):
        rotate(tw.zeros(16).partition(16), tw.arange(9), 9)
        tw.synchronize()


def test_explain_claims_no_proof_for_a_launch_with_no_blocks(cpu, nvrtc):
    assert "not proved, since this launch has no blocks" in rotation().explain(tw.zeros(0).partition(8), 2)
