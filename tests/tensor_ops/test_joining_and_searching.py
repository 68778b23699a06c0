"""`concatenate`, `stack`, `nonzero` and `searchsorted` on tensors, against NumPy."""

import numpy as np
import pytest
from element_types import NESTED, Nested
from support import assert_same

import tilewright as tw
from tilewright.tensor_ops.indexing import compaction


@pytest.mark.parametrize("axis", [0, 1, -1, None])
def test_concatenate(real_device, axis):
    rng, arrays = np.random.default_rng(0), []
    for length in (3, 0, 1, 4):
        shape = [2, 3, 4]
        shape[axis or 0] = length
        arrays.append(rng.random(shape[::-1], np.float32))
    joined = tw.concatenate([tw.tensor(array).T[::-1] for array in arrays], axis)
    assert_same(joined, np.concatenate([array.T[::-1] for array in arrays], axis))


@pytest.mark.parametrize(("shape", "axis"), [((), 0), ((2, 3), 0), ((2, 3), 1), ((2, 3), -1), ((0, 3), 1)])
def test_stack(real_device, shape, axis):
    arrays = list(np.random.default_rng(0).random((3, *shape), np.float32))
    assert_same(tw.stack(tuple(map(tw.tensor, arrays)), axis), np.stack(arrays, axis))


def test_parts_promote_and_may_be_host_data(real_device):
    t = tw.tensor([1, -2], tw.int8)
    assert_same(tw.concatenate([t, np.array([200], np.uint8), t > 0]), np.array([1, -2, 200, 1, 0], np.int16))
    assert_same(tw.stack([[0.1, 0.2], t.astype(tw.float64)]), np.array([[0.1, 0.2], [1, -2]]))
    assert_same(tw.stack([t[0], 5]), np.array([1, 5], np.int8))
    assert_same(tw.concatenate([t[:0], tw.tensor([1j])]), np.array([1j], np.complex64))


def test_parts_may_be_another_library_s(real_device):
    torch = pytest.importorskip("torch")
    assert tw.concatenate([torch.arange(2, device=real_device), tw.arange(3)]).tolist() == [0, 1, 0, 1, 2]


def test_structs_join(cpu):
    t = tw.tensor([NESTED], Nested)
    assert tw.concatenate([t, [NESTED]]).tolist() == tw.stack([t[0], t[0]]).tolist() == t.tolist() * 2


def test_a_graph_joins_afresh(any_device):
    t = tw.arange(2)
    with tw.capture() as graph:
        joined = tw.concatenate([t, t])
    assert joined.tolist() == [0] * 4
    t += 1
    graph.replay()
    assert joined.tolist() == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda t: tw.concatenate([t, t.T]), ValueError, r"part 1, of shape \(3, 2\), does not join"),
        (lambda t: tw.concatenate([t, t[0]], 1), ValueError, "does not join"),
        (lambda t: tw.concatenate([t[0, 0]]), ValueError, "no axes"),
        (lambda t: tw.concatenate([t], 2), ValueError, "axis 2"),
        (lambda t: tw.concatenate([t, "text"]), TypeError, "not str"),
        (lambda t: tw.concatenate([t, tw.zeros((1, 3), tw.char)]), TypeError, "no common type"),
        (lambda t: tw.stack([t, t[:1]]), ValueError, "one shape"),
        (lambda t: tw.nonzero(t[0, 0]), ValueError, "at least one axis"),
        (lambda t: tw.where(t > 0), TypeError, "tw.nonzero"),
        (lambda t: tw.searchsorted(t, 1), ValueError, "one axis"),
        (lambda t: tw.searchsorted(t[0], 1, "middle"), ValueError, "side"),
        (lambda t: tw.searchsorted(t[0], 1j), TypeError, "no order"),
        (lambda t: tw.searchsorted(t[0], 1, sorter=[0, 1]), ValueError, "sorter"),
        (lambda t: tw.searchsorted(t[0], 1, sorter=[0, 1, 3]), tw.BoundsError, "index 3"),
    ],
)
def test_mistakes_are_named(cpu, call, error, words):
    with pytest.raises(error, match=words):
        call(tw.zeros((2, 3)))


@pytest.mark.parametrize(
    ("shape", "density"), [((0, 2), 1), ((5,), 0), ((1024,), 1), ((9001,), 0.5), ((20_000,), 1e-4), ((7, 11, 30), 0.3)]
)
def test_nonzero(real_device, shape, density):
    mask = np.random.default_rng(0).random(shape) < density
    for ours, expected in zip(tw.nonzero(tw.tensor(mask).T), np.nonzero(mask.T), strict=True):
        assert_same(ours, expected)


def test_nan_and_an_imaginary_part_are_not_zero(real_device):
    assert tw.nonzero(tw.tensor([0.0, np.nan, -0.0, 1e-45]))[0].tolist() == [1, 3]
    assert tw.nonzero(tw.tensor([0, 1j, 2]))[0].tolist() == [1, 2]


def test_more_runs_than_are_summed_at_once(real_device, monkeypatch):
    monkeypatch.setattr(compaction, "_COUNTS_AT_ONCE", 4)
    mask = np.random.default_rng(0).random(10_000) < 0.5
    assert_same(tw.nonzero(tw.tensor(mask))[0], np.flatnonzero(mask))


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(real_device, side):
    rng = np.random.default_rng(0)
    choices = np.array([*range(-20, 20), -0.0, np.nan, np.inf, -np.inf], np.float32)
    sought = rng.choice(choices, (30, 20))
    for length in (0, 1, 2, 77, 128):
        array = rng.choice(choices, length)
        expected = np.searchsorted(np.sort(array), sought.T, side)
        assert_same(tw.searchsorted(tw.tensor(np.sort(array)), tw.tensor(sought).T, side), expected)
    assert_same(tw.searchsorted(tw.tensor(array), sought.T, side, tw.tensor(np.argsort(array))), expected)


def test_lowered_search(device):
    assert tw.searchsorted(tw.tensor([1, 3, 3, 5]), tw.tensor([3, 9, 0]), "right").tolist() == [3, 4, 0]


@pytest.mark.parametrize(
    ("a", "v", "left", "right"),
    [
        (np.array([1, 2, 3], np.int8), 300, 3, 3),
        (np.array([1, 2, 3], np.uint8), [-1, 2.5], [0, 2], [0, 2]),
        (np.array([2**24, 2**24 + 1]), np.float32(2**24), 0, 1),
        (np.array([0.1], np.float32), 0.1, 0, 0),
        (np.array([0, 2**63 + 1], np.uint64), [-1, 2**63 - 1], [0, 1], [0, 1]),
        (np.array([-1, 2**63 - 1]), np.array([0, 2**63], np.uint64), [1, 2], [1, 2]),
        (np.array([False, True]), True, 1, 2),
    ],
)
def test_searchsorted_compares_mixed_types_by_value(cpu, a, v, left, right):
    assert [tw.searchsorted(tw.tensor(a), v, side).tolist() for side in ("left", "right")] == [left, right]
