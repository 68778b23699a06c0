import itertools

import numpy as np
import pytest

import tilewright as tw


@tw.kernel
def with_sums(y: tw.Out, sums: tw.Out | None, total: tw.Atomic | None, x: tw.In):
    tile = x.load_like(y)
    y.store(tile + y.whole_shape[-1])
    if sums is not None:
        sums.store(tile.sum())
    if total is not None:
        total.add(0, tile.sum())


@pytest.mark.parametrize("shape", [(2, 3), (1, 2, 1, 3), (2, 3, 1)])
def test_grids_agree_without_their_axes_of_length_1(device, shape):
    x = np.arange(2 * 4 * 10).reshape(2, 4, 10)
    y, sums = tw.zeros(x.shape, tw.int64), tw.zeros(shape, tw.int64)
    with_sums(y.partition((1, 4, 4)), sums.partition((1,) * len(shape)), None, tw.tensor(x))
    assert np.array_equal(y.numpy(), x + 10)
    assert np.array_equal(sums.numpy().reshape(2, 3), np.add.reduceat(x.sum(axis=1), [0, 4, 8], axis=1))


def test_each_output_finds_its_piece_whichever_axes_have_length_1(cpu):
    @tw.thread_kernel(threads=1)
    def number(a: tw.Out, b: tw.Out):
        a[0, 0, 0] = b.index[0] * 10 + b.index[1]
        for i in range(2):
            if i < b.extent[1]:
                b[0, i] = a.index[0] * 10 + a.index[2]

    for rows, columns in itertools.product((3, 1, 2), (5, 1, 4, 2)):
        a, b = tw.zeros((rows, 1, tw.cdiv(columns, 2)), tw.int64), tw.zeros((rows, columns), tw.int64)
        number(a.partition((1, 1, 1)), b.partition((1, 2)))
        expected = np.arange(rows)[:, None] * 10 + np.arange(columns) // 2
        assert np.array_equal(b.numpy(), expected) and np.array_equal(a.numpy()[:, 0], expected[:, ::2])
    with pytest.raises(ValueError, match=r"`a` gives \(2, 1, 3\) and `b` gives \(3, 2\)"):
        number(tw.zeros((2, 1, 3)).partition((1, 1, 1)), tw.zeros((3, 4)).partition((1, 2)))


def test_a_check_is_not_proved_by_the_wrong_axis_of_the_grid(cpu):
    @tw.kernel
    def reach(a: tw.Out, b: tw.Out):
        b[0, tw.block_index()[0]] = 1

    with pytest.raises(tw.BoundsError):
        reach(tw.zeros(3).partition(1), tw.zeros((1, 3)).partition((1, 1)))


@pytest.mark.parametrize("tuned", [False, True])
def test_an_output_or_an_atomic_may_be_none(real_device, tuned, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    kernel = tw.autotune(y=[4], sums=[1])(with_sums) if tuned else with_sums
    for has_sums, has_total in [*itertools.product((False, True), repeat=2)] * 2:
        y, sums, total = (tw.zeros(size, tw.int64) for size in (8, 2, 1))
        outputs = (y, sums) if tuned else (y.partition(4), sums.partition(1))
        kernel(outputs[0], outputs[1] if has_sums else None, total if has_total else None, tw.arange(8))
        assert y.tolist() == list(range(8, 16))
        assert (sums.tolist(), total.item()) == ([6 * has_sums, 22 * has_sums], 28 * has_total)


def test_an_absent_output_goes_with_splits(cpu):
    y = np.zeros(8, np.int64)
    with_sums(tw.partition(y, 4, splits=np.array([0, 3, 8])), None, None, np.arange(8))
    assert y.tolist() == list(range(8, 16))


def test_mistakes_with_absent_outputs_are_explained(cpu):
    with pytest.raises(TypeError, match="is None, so nothing gives its grid"):
        with_sums(None, None, None, tw.arange(8))
    with pytest.raises(tw.CompileError, match="load_like needs a tw.Out parameter, not None"):
        with_sums(None, tw.zeros(2).partition(1), None, tw.arange(8))
