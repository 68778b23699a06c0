"""The derivative of each operation on tiles."""

import math

import numpy as np
import pytest
from differences import Cut, check_gradients, floats

import tilewright as tw
from tilewright.ir.elementwise import ELEMENTWISE
from tilewright.language.functions import elementwise


@tw.kernel
def applied(y: tw.Out, a: tw.In, b: tw.In, function: tw.Const):
    result = function(a.load((0, 0), (4, 6)), b.load((0, 0), (4, 6)))
    y.store(result.reshape(-1), offset=0)


def check(function, a=None, b=None):
    a, b = floats(4, 6) if a is None else a, floats(4, 6, seed=1) if b is None else b
    return check_gradients(applied, Cut(np.zeros(96), (None,)), a, b, function)


@pytest.mark.parametrize("row", [name for name, row in ELEMENTWISE.items() if row.derivative and name != "ldexp"])
def test_a_row_of_the_table(cpu, row):
    arity, a = ELEMENTWISE[row].arity, floats(4, 6)
    if row in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow", "acosh"):
        a = abs(a) + 1.1
    elif row in ("asin", "acos", "atanh"):
        a = np.tanh(a)
    assert check(lambda a, b: elementwise(row, *(a, b, a * b)[:arity]), a)["a"].any()


def test_only_steps_and_the_compiler_s_own_rows_lack_a_derivative():
    of_floats = (row for row in ELEMENTWISE.values() if row.accepts(tw.float64) and not row.predicate)
    assert {row.name for row in of_floats if not row.derivative} == {
        "floordiv", "floor", "ceil", "trunc", "rint", "exponent", "where", "detach",
    }  # fmt: skip


def linear_recurrence(first, second):
    return first[0] * second[0], first[1] * second[0] + second[1]


FUNCTIONS = {
    "where": lambda a, b: tw.where(a > b, a * b, tw.sigmoid(a)),
    "steps": lambda a, b: tw.floor(a) * b + (a // b) * a + a.astype(tw.int32) * b,
    "parts of a float": lambda a, b: tw.ldexp(a, 3) + tw.frexp(b)[0] + tw.modf(a)[0],
    "complex numbers on the way": lambda a, b: abs(tw.exp(tw.complex128(a, b)) + 1),
    "broadcasts": lambda a, b: a[:, :1] * b[:1] + a[2, 3] * b,
    "permutations": lambda a, b: a.reshape(2, 3, 4).permute(2, 0, 1) * b.T.reshape(4, 2, 3),
    "slices": lambda a, b: a[1:3, ::2] * b[::-2, 1:4] + a[2:, 5:0:-2] + b[:2, 3:],
    "joins": lambda a, b: tw.concatenate((a[:, :5], b * a, tw.stack((a[:, 0], b[:, 1]), axis=1)), axis=1),
    "a run-time index": lambda a, b: a[b[0].argmax() % 4] * b,
    "repeated indices": lambda a, b: tw.take_along_axis(a, (abs(b) * 2).astype(tw.int32) % 6, axis=1),
    "sorting": lambda a, b: tw.sort(a) * b + tw.sort(b, descending=True)[:, :1],
    "sums": lambda a, b: a.sum(axis=0) * b.mean(axis=1, keepdims=True) + (a * b).sum(),
    "extremes": lambda a, b: a.max(axis=0) * b.min(axis=1, keepdims=True) + (a * b).max(),
    "products of elements": lambda a, b: a.prod(axis=0) + b.reshape(2, 3, 4).prod(axis=(0, 2))[:, None],
    "running sums and products": lambda a, b: a.cumsum(axis=1) * b.cumprod(axis=0) + a.cumsum().reshape(4, 6),
    "a scan of pairs": lambda a, b: tw.scan(linear_recurrence, (a, b), axis=1)[1],
    "a reduction that reads a scalar": lambda a, b: (lambda c: tw.reduce(lambda x, y: x + y + c * x * y, a, 0))(
        b[0, 0]
    ),
    "a reduction with a branch": lambda a, b: tw.reduce(lambda x, y: x if abs(x) > abs(y) else y, a * b, 1),
    "matrix products": lambda a, b: tw.tanh(a @ b.T) @ b - a[0] @ b.T @ a + (a @ b[1])[:, None],
    "batched products": lambda a, b: a.reshape(2, 2, 6) @ b.T + a.reshape(2, 2, 6) @ b.reshape(2, 6, 2)[:, :, :1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_tiles(device, name):
    assert check(FUNCTIONS[name])["a"].any()


def test_a_product_of_elements_with_zeros(cpu):
    a = floats(4, 6)
    a[0, 0] = a[1, 1] = a[1, 4] = 0
    check(lambda a, b: a.prod(axis=1, keepdims=True) + a.cumprod(axis=1) * b, a)


KINKS = {
    "abs": lambda m, a, b: m.abs(a) + m.copysign(b, a + 5),
    "minimum and maximum": lambda m, a, b: m.maximum(a, b) + 3 * m.minimum(a, b),
    "clip": lambda m, a, b: m.clip(a, -1.0, 1.0) + 3 * m.clip(b, 0.0) + 9 * m.clip(a, None, 0.0),
    "clip between tiles": lambda m, a, b: m.clip(a, b, b + 1),
    "ties in a reduction": lambda m, a, b: (m.max(a, 0) + m.min(b)) if m is tw else a.amax(0) + b.min(),
    "powers of zero": lambda m, a, b: m.abs(a) ** m.abs(b),
}


@pytest.mark.parametrize("name", KINKS)
def test_ties_and_kinks_follow_pytorch(cpu, name):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    a, b = (torch.tensor(rng.integers(-2, 3, (4, 6)) * 1.0, requires_grad=True) for _ in range(2))
    result, function = KINKS[name](torch, a, b).reshape(-1), KINKS[name]
    grad = torch.tensor(floats(96))
    y = tw.partition(torch.zeros_like(grad), (None,))
    found = applied.vjp(y, a, b, lambda a, b: function(tw, a, b), grads={"y": grad})
    torch.testing.assert_close(tuple(found.values()), torch.autograd.grad(result, (a, b), grad[: len(result)]))


@tw.kernel
def spoilt_past_the_edge(y: tw.Out, x: tw.In, w: tw.In):
    """Past the edge of `x`, rows are 0 / 0, logarithms of 0, and roots of 0."""
    row, weights = x.load((y.offset[0], 0), (8, 8)), w.load((0, 0), (8, 8))
    scores = x.load((y.offset[0], 0), (8, 8), fill=-math.inf)
    normal = row / tw.sqrt((row * row).sum(axis=1, keepdims=True))
    roots = tw.sqrt(abs(row * weights[0])).sum(axis=1, keepdims=True)
    y.store(normal @ weights + tw.log(abs(row)) * weights[1] + roots + tw.exp(scores * 2).sum(axis=1, keepdims=True))


def test_what_lies_past_an_edge_adds_nothing(device):
    check_gradients(spoilt_past_the_edge, Cut(np.zeros((11, 5)), (8, 8)), floats(11, 5), floats(5, 5))


@pytest.mark.parametrize("dtype", [tw.bfloat16, tw.float64])
def test_a_detached_tile_keeps_its_values_and_passes_no_gradient(device, dtype):
    def function(a, b):
        return a * a.detach() + (b * 0.1).detach() + tw.complex128(a, b).detach().real

    y, a = tw.zeros(24, dtype), tw.full((4, 6), 3, dtype)
    args = y.partition((None,)), a, tw.full((4, 6), 10, dtype), function
    applied(*args)
    found = applied.vjp(*args, grads={"y": tw.ones(24, dtype)})
    assert (y == 13).all() and (found["a"] == 3).all() and (found["b"] == 0).all()


def test_a_mask_hides_an_input_s_nan(device):
    a = floats(4, 6)
    a[0, :2] = np.nan, -np.inf
    args = tw.zeros(24, tw.float64).partition((None,)), tw.tensor(a), tw.ones((4, 6), tw.float64)
    found = applied.vjp(*args, lambda a, b: tw.where(tw.isfinite(a), a * b[0, 0], 0), grads={"y": tw.ones(24)})
    np.testing.assert_allclose(found["b"][0, 0].item(), a[np.isfinite(a)].sum())
