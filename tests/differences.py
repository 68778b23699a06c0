"""Checks `kernel.vjp` against central differences of the kernel itself, in float64."""

import inspect

import numpy as np

import tilewright as tw

STEP = 1e-6


class Cut:
    """An output's old contents, with the arguments of its partition."""

    def __init__(self, array, piece, **listing):
        self.array, self.piece, self.listing = np.asarray(array), piece, listing


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def arguments(given, device=None, moved=()):
    """Fresh tensors for the arrays among these, and the partitions of the outputs. `moved` has what to add to some."""
    tensors, passed = {}, dict(given)
    for name, value in given.items():
        if isinstance(value, Cut | np.ndarray):
            array = value.array if isinstance(value, Cut) else value
            passed[name] = tensors[name] = tw.tensor(array + moved[name] if name in moved else array, device=device)
        if isinstance(value, Cut):
            listing = {key: tw.tensor(table, device=device) for key, table in value.listing.items()}
            passed[name] = tensors[name].partition(value.piece, **listing)
    return tensors, passed


def check_gradients(kernel, *args, wrt=None, **named):
    """By default it checks every input of floats. The differences always run on the simulator."""
    given = inspect.signature(kernel.__wrapped__).bind(*args, **named).arguments
    outputs = [name for name, x in given.items() if isinstance(x, Cut) and x.array.dtype.kind == "f"]
    grads = {name: floats(*given[name].array.shape, seed=i + 50) for i, name in enumerate(outputs)}
    tensors, passed = arguments(given)
    before = {name: tensor.numpy().copy() for name, tensor in tensors.items()}
    found = kernel.vjp(**passed, grads={name: tw.tensor(grad) for name, grad in grads.items()}, wrt=wrt)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor.numpy(), before[name], f"vjp wrote `{name}`")

    def loss(name, move):
        moved, passed = arguments(given, "cpu", {name: move})
        kernel(**passed)
        return sum((moved[output].numpy() * grad).sum() for output, grad in grads.items())

    assert found
    for name, gradient in found.items():
        assert (gradient.shape, gradient.dtype) == (tensors[name].shape, tensors[name].dtype)
        direction = floats(*gradient.shape, seed=99)
        expected = (loss(name, STEP * direction) - loss(name, -STEP * direction)) / (2 * STEP)
        np.testing.assert_allclose((gradient.numpy() * direction).sum(), expected, 1e-5, 1e-6, err_msg=name)
    return {name: gradient.numpy() for name, gradient in found.items()}
