"""Vectors compute as their components do."""

import math
import operator

import numpy as np
import pytest
from support import integers

import tilewright as tw
from tilewright.types import vector

float3, int3, half2 = vector(tw.float32, 3), vector(tw.int32, 3), vector(tw.float16, 2)
UP = float3(0, 1, 0)
COUNT = 8


@tw.kernel
def on_tiles(y: tw.Out, a: tw.In, b: tw.In, functions: tw.Const):
    u, v = a.load(0, COUNT), b.load(0, COUNT)
    for i, function in enumerate(functions):
        y[i] = function(u, v)


@tw.thread_kernel(threads=COUNT)
def on_threads(y: tw.Out, a: tw.In, b: tw.In, functions: tw.Const):
    t = tw.this_block().rank
    for i, function in enumerate(functions):
        y[i, t] = function(a[t], b[t])


def results(kernel, functions, a, b, dtype):
    y = tw.zeros((len(functions), COUNT), dtype)
    kernel(y.partition(y.shape), *(tw.tensor(x, vector(x.dtype, x.shape[1])) for x in (a, b)), tuple(functions))
    return y.numpy()


BOTH_KINDS = pytest.mark.parametrize("kernel", [on_tiles, on_threads], ids=["tiles", "threads"])
A, B = (integers(COUNT, 3, seed=seed) for seed in (1, 2))
B[B == 0] = 5


@BOTH_KINDS
def test_float_vectors(device, kernel):
    a, b = A.astype(np.float32) / 4, B.astype(np.float32)
    cases = {
        **{f: f(a, b) for f in (operator.add, operator.sub, operator.mul, operator.truediv, operator.mod)},
        lambda u, v: 2 - u * 0.5 + 1 / v: 2 - a * 0.5 + 1 / b,
        lambda u, v: -abs(u) + (+v) ** 2 + UP: -abs(a) + b**2 + UP,
        lambda u, v: u * v.y - u.z: a * b[:, 1:2] - a[:, 2:],
        lambda u, v: tw.minimum(u, v) - tw.maximum(u, 0) + min(u, 1): (
            np.minimum(a, b) - np.maximum(a, 0) + np.minimum(a, 1)
        ),
        lambda u, v: tw.where(u < v, u, 7): np.where(a < b, a, 7),
        lambda u, v: tw.where(u.x < 0, 1.5, v): np.where(a[:, :1] < 0, 1.5, b),
        lambda u, v: tw.sqrt(abs(v)) * tw.sign(u): np.sqrt(abs(b)) * np.sign(a),
        lambda u, v: tw.fma(u, v, 1) + tw.clip(v, -1, u) + tw.floor(u): a * b + 1 + np.clip(b, -1, a) + np.floor(a),
        lambda u, v: tw.where(tw.isinf(v / u) | tw.isnan(u), 1, u): np.where(a == 0, 1, a),
        lambda u, v: v * tw.rsqrt(sum(v * v)): b / np.linalg.norm(b, axis=1, keepdims=True),
        lambda u, v: float3(min(u), max(u), any(u > v) + 2 * all(u > v)): np.stack(
            [a.min(1), a.max(1), (a > b).any(1) + 2 * (a > b).all(1)], 1
        ),
        lambda u, v: u.astype(int3) + math.floor(u): np.trunc(a) + np.floor(a),
    }
    np.testing.assert_allclose(results(kernel, cases, a, b, float3), [*cases.values()], rtol=1e-6, atol=1e-6)


@BOTH_KINDS
def test_integer_vectors(device, kernel):
    cases = {
        **{f: f(A, B) for f in (operator.floordiv, operator.mod, operator.and_, operator.or_, operator.xor)},
        lambda u, v: (~u << 2) + (64 >> abs(v)): (~A << 2) + (64 >> abs(B)),
        lambda u, v: tw.cdiv(u, v): -(-A // B),
        lambda u, v: (u >= v) & (u != 1): (A >= B) & (A != 1),
    }
    np.testing.assert_array_equal(results(kernel, cases, A, B, int3), [*cases.values()])


def test_components_promote_as_numbers_do(cpu):
    @tw.thread_kernel(threads=1)
    def types(y: tw.Out, i: int3, h: half2, dt: float):
        assert (i + 1).dtype == int3
        assert (i * dt).dtype == (i / i).dtype == (i + UP).dtype == tw.sqrt(i).dtype == float3
        assert (h * dt).dtype == half2
        assert (h + UP.x).dtype == vector(tw.float32, 2)
        assert (i < UP).dtype == vector(tw.bool, 3)
        assert (UP * tw.float64(2)).dtype == y.dtype
        y[0] = i * dt  # untyped, so it is computed in float64

    y = tw.zeros(1, vector(tw.float64, 3))
    types(y.partition(1), int3(1, 2, 3), half2(1, 2), 0.1)
    assert y.tolist() == [[0.1, 2 * 0.1, 3 * 0.1]]


def test_updates_in_place_and_carried_vectors(device):
    @tw.thread_kernel(threads=COUNT)
    def accumulate(y: tw.Out, x: tw.In, n: int):
        t, total = tw.this_block().rank, 0.0
        for i in range(n):
            total += x[i]
        total *= 2
        total.y -= 1
        y[t] += total if t % 2 else -x[t]

    y = tw.tensor(B, float3)
    accumulate(y.partition(COUNT), tw.tensor(A, float3), 5)
    odd = np.arange(COUNT)[:, None] % 2
    np.testing.assert_array_equal(y.numpy(), B + np.where(odd, 2 * A[:5].sum(0) - [0, 1, 0], -A))


def test_vectors_are_reduced_and_scanned(device):
    @tw.thread_kernel(threads=COUNT)
    def in_a_group(y: tw.Out, x: tw.In):
        block = tw.this_block()
        y[0, block.rank] = tw.coop.reduce(block, x[block.rank])
        y[1, block.rank] = tw.coop.scan(block, x[block.rank], "max", exclusive=True)

    a, y = A[:, :2].astype(np.float16), tw.zeros((2, COUNT), half2)
    in_a_group(y.partition(y.shape), tw.tensor(a, half2))
    assert y[0].tolist() == [a.sum(0).tolist()] * COUNT
    assert y[1].tolist() == [[-math.inf] * 2, *np.maximum.accumulate(a)[:-1].tolist()]
    (total,) = results(on_tiles, [lambda u, v: tw.reduce(operator.add, u)], A, B, int3)
    assert total.tolist() == [A.sum(0).tolist()] * COUNT


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda u, v: u + half2(1, 2), "different lengths"),
        (lambda u, v: u if u == v else v, r"neither true nor false(.|\n)*all\(...\)"),
        (lambda u, v: u * 0.5, "does not convert to vector.int32, 3. by itself"),
        (lambda u, v: u.x, "does not convert to vector.int32, 3. by itself"),
        (lambda u, v: u.astype(tw.float32), "name a vector type"),
        (lambda u, v: (u * v).sum(), "Python's sum"),
        (lambda u, v: u * 1j, "real numbers"),
        (lambda u, v: u + (1, 2, 3), "expected a tile or a number"),  # noqa: RUF005
    ],
)
def test_mistakes_with_vectors(cpu, function, words):
    with pytest.raises(tw.CompileError, match=words):
        results(on_threads, [function], A, B, int3)
