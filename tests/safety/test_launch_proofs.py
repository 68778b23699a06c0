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
