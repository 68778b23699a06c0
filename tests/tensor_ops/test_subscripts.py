"""Integer and mask subscripts, against NumPy."""

import numpy as np
import pytest

import tilewright as tw

KINDS = {"array": 0.35, "mask": 0.15, "slice": 0.15, "int": 0.1, "none": 0.1, "dots": 0.1, "bool": 0.05}


def on_device(key):
    if isinstance(key, tuple):
        return tuple(map(on_device, key))
    return tw.tensor(key) if isinstance(key, np.ndarray) else key


def assert_same(tensor, array):
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


def assert_as_numpy(array, key, ours=None, view=lambda x: x):
    """Read, assign distinct values, and assign a number. `view` applies to both the array and the tensor."""
    array, tensor, ours = array.copy(), tw.tensor(array), on_device(key) if ours is None else ours
    expected = view(array)[key]
    assert_same(view(tensor)[ours], expected)
    for value in (-1 - np.arange(expected.size).reshape(expected.shape).astype(array.dtype), 7):
        view(array)[key] = value
        view(tensor)[ours] = on_device(value)
        assert_same(tensor, array)


def numbered(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def random_key(rng, shape):
    common = rng.integers(1, 4, rng.integers(0, 3))
    entries, axis, has_dots = [], 0, False
    while axis < len(shape) and rng.random() < 0.9:
        size, taken = shape[axis], 1
        kind = rng.choice(list(KINDS), p=list(KINDS.values()))
        if kind == "array":
            sizes = [n if rng.random() < 0.7 else 1 for n in common[rng.integers(0, len(common) + 1) :]]
            entries.append(np.asarray(rng.integers(-size, size, sizes)))
        elif kind == "mask":
            taken = min(rng.integers(1, 3), len(shape) - axis)
            entries.append(rng.random(shape[axis : axis + taken]) < 0.6)
        elif kind == "slice":
            entries.append(slice(rng.choice([None, 1, -2]), None, rng.choice([1, 2, -1])))
        elif kind == "int":
            entries.append(int(rng.integers(-size, size)))
        elif kind == "dots" and not has_dots:
            taken, has_dots = rng.integers(0, len(shape) - axis), True
            entries.append(...)
        else:
            taken = 0
            entries.append(bool(rng.random() < 0.8) if kind == "bool" else None)
        axis += taken
    return (*entries, *[slice(None)] * (len(shape) - axis if has_dots else 0))


def check_generated(seed):
    rng = np.random.default_rng(seed)
    array = numbered(*rng.integers(1, 5, rng.integers(1, 5)))
    view = [lambda x: x, lambda x: x.T, lambda x: x[::-1]][seed % 3]
    key = random_key(rng, view(array).shape)
    forms = [tw.tensor, tw.tensor, np.asarray]
    ours = tuple(forms[rng.integers(3)](entry) if isinstance(entry, np.ndarray) else entry for entry in key)
    try:
        view(array)[key]
    except IndexError:
        with pytest.raises(IndexError, match="broadcast"):
            view(tw.tensor(array))[ours]
    else:
        assert_as_numpy(array, key, ours, view)


@pytest.mark.parametrize("seed", range(60))
def test_generated_subscripts(cpu, seed):
    check_generated(seed)
