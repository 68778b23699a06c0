"""An error speaks of what the user wrote, and its advice can be followed."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops

TABLE = np.ones(4)


@tw.kernel
def checked(y: tw.Out, x: tw.In, n: int, dt: float, message: tw.Const):
    tile = x.load_like(y)
    assert (tile < 40).all(), message(tile, n, dt)
    y.store(tile)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (lambda x, n, dt: f"max is {x.max()}", "max is 63.0 (block 1)"),
        (lambda x, n, dt: f"{{{n}}} {dt} {x.min():.2f} {x.argmax()} {(x > 0).all()}", "{-7} 0.1 32.00 31 True"),
        (lambda x, n, dt: x.sum().astype(tw.bfloat16), "1520"),
        (lambda x, n, dt: ("ends", x[:2], tw.uint64(n)), f"('ends', [32. 33.], {2**64 - 7})"),
        (lambda x, n, dt: f"row {x}", "row [32.0 33.0 34.0 ...]"),
    ],
)
def test_an_assert_shows_values(device, message, expected):
    with pytest.raises(AssertionError) as caught:
        checked(tw.zeros(64).partition(32), tw.arange(64.0), -7, 0.1, message)
        tw.synchronize()
    assert str(caught.value).startswith(expected)


def test_an_assert_that_fails_at_the_launch_shows_its_parameters(device):
    @tw.kernel
    def positive(y: tw.Out, n: int, dt: float):
        assert n > 0, f"n is {n}, dt is {dt}, and y[0] is {y[0]}"
        y.store(1)

    with pytest.raises(AssertionError, match=r"n is -2, dt is 0.5, and y\[0\] is \?"):
        positive((y := tw.zeros(4)).partition(4), -2, 0.5)
    assert y.tolist() == [0] * 4


def test_a_message_is_computed_only_where_the_assert_fails(device):
    @tw.thread_kernel(threads=32)
    def bounded(y: tw.Out, x: tw.In):
        t = tw.this_block().rank
        assert x[t] < 31, f"{x[t - 31]} comes 31 before"
        assert x[t] >= 0, f"the least is {tw.coop.reduce(tw.this_block(), x[t], 'min')}"
        y[t] = 1

    y = tw.zeros(32)
    bounded(y.partition(32), tw.zeros(32, tw.int32))
    assert y.sum().item() == 32
    with pytest.raises(AssertionError, match=r"0 comes 31 before \(block 0, thread 31\)"):
        bounded(y.partition(32), tw.arange(32))
        tw.synchronize()


@tw.kernel
def run(c: tw.Atomic, x: tw.In, fn: tw.Const):
    fn(c, x, tw.arange(4), tw.ones((4, 8)))


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda c, x, ids, tile: c.add(ids, tile), r"all of axis 1(.|\n)*rows\[:, None\], tw.arange"),
        (lambda c, x, ids, tile: x[ids], "all of axis 1"),
        (lambda c, x, ids, tile: tw.tensor(TABLE), r"`tensor`, which works only on the host(.|\n)*tw.In"),
        (lambda c, x, ids, tile: tw.linspace(0, 1, 4), "`linspace`, which works only on the host"),
        (lambda c, x, ids, tile: ops.softmax(tile), "`softmax`, which works only on the host"),
        (lambda c, x, ids, tile: np.sinc(x[0, 0]), "no function of that name"),
        (lambda c, x, ids, tile: round(x[0, 0], 2), "takes no digits"),
        (lambda c, x, ids, tile: np.sum(tile), "Use tw.sum"),
        (lambda c, x, ids, tile: tw.where(tile > 0), r"tw.where\(condition, a, b\) takes 3 arguments, not 1"),
    ],
)
def test_a_mistake_in_a_kernel_is_named(cpu, fn, words):
    with pytest.raises(tw.CompileError, match=words):
        run.using(grid=1)(tw.zeros((4, 8)), tw.zeros((4, 8)), fn)


@pytest.mark.parametrize(
    "fn",
    [
        lambda c, x, ids, tile: c.add((ids[:, None], tw.arange(8)), tile),
        lambda c, x, ids, tile: c.add((ids, slice(8)), tile),
    ],
)
def test_the_advice_on_rows_works(device, fn):
    run.using(grid=1)(c := tw.zeros((4, 8)), None, fn)
    assert c.sum().item() == 32


def test_numpys_reductions_take_tensors(real_device):
    values = np.arange(6.0).reshape(2, 3)
    for function in (np.sum, np.mean, np.prod, np.min, np.max, np.any, np.all, np.argmax, np.std):
        for options in ({}, {"axis": 1, "keepdims": True}):
            result, expected = function(tw.tensor(values), **options), function(values, **options)
            assert type(result) is type(expected)
            np.testing.assert_allclose(result, expected)
    with pytest.raises(TypeError, match="not `dtype`; convert with astype"):
        tw.ones(3).sum(dtype=np.float64)
    with pytest.raises(TypeError, match=r"tw.where\(condition, a, b\)"):
        tw.where(tw.ones(3) > 0)


def test_a_message_that_would_race_reads_nothing(device):
    @tw.thread_kernel(threads=32)
    def copy(y: tw.Out, x: tw.In, other: tw.Const):
        t = tw.this_block().rank
        y[t] = x[t]
        assert x[t] >= 0, f"it is {y[0 if other else t]}"

    for other, shown in ((False, "-1.0"), (True, r"\?")):
        with pytest.raises(AssertionError, match=f"it is {shown}"):
            copy(tw.zeros(32).partition(32), -tw.ones(32), other)
            tw.synchronize()
