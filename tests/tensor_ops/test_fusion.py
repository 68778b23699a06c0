import math
import operator
import pickle
from unittest import mock

import numpy as np
import pytest
from stand_in_gpu import stand_in_gpu
from support import integers

import tilewright as tw
from tilewright.compiler.driver import Analysis
from tilewright.tensor_ops import mapping

SCALE = 2.0
LEVELS = tw.constant([-1.0, 0.5, 4.0])
REDUCTIONS = ["sum", "prod", "mean", "min", "max", "any", "all", "argmin", "argmax"]


@tw.fuse
def step(x, v, dt):
    v = v - dt * tw.sin(x)
    return x + dt * v, v


@tw.fuse
def descend(x, r, p, a):
    r = r - a * p
    return x + a * p, r, (r * r).sum()


def tensors(*shapes, dtype=tw.float32):
    return [tw.tensor(integers(*shape, seed=i), dtype) for i, shape in enumerate(shapes)]


def assert_same(found, expected, rtol=1e-5):
    assert isinstance(found, tuple) == isinstance(expected, tuple)
    for a, b in zip(*(x if isinstance(x, tuple) else (x,) for x in (found, expected)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a.numpy() + 0.0, b.numpy() + 0.0, rtol=rtol, atol=rtol)


def check(function, *operands, rtol=1e-5):
    assert_same(tw.fuse(function)(*operands), function(*operands), rtol)


def launches(action):
    """How many launches, copies and fills it makes."""
    with tw.capture() as graph:
        action()
    return len(graph._nodes)


def test_several_results_take_one_launch(device):
    x, v = tensors((3, 500), (3, 500))
    expected = step.__wrapped__(x, v, 0.25)
    assert_same(step(x, v, 0.25), expected)
    assert launches(lambda: step(x, v, 0.25)) == launches(lambda: step(x, v, 0.25, out=(x, v))) == 1
    new_v, new_x = step(x, dt=0.25, v=v, out=(v, x))
    assert new_v is v and new_x is x
    assert_same((v, x), expected)


def test_operands_broadcast_and_each_result_has_its_own_shape(real_device):
    a, b, c, d = tensors((5, 1), (7,), (7, 3, 5), ())
    check(lambda a, b, c, d: a * b + c - d, a, b[::-1], c.permute(1, 2, 0), d)
    check(lambda a, b, d: (a + b, a * 2, b > 0, d, (b.astype(tw.int8) * 0 + 1).sum()), a, b, d)
    check(lambda *xs: sum(xs), *tensors(*[(9,)] * 12))
    check(lambda x, y: (x + y, (x * y).sum(0), (x * y).sum(1), y + 1), *tensors((0, 3), (3,)))
    assert tw.fuse(operator.add)(a, [1, 2]).tolist() == (a + np.float32([1, 2])).tolist()
    assert tw.fuse(lambda s: s * 2)(1.5).item() == 3


@pytest.mark.parametrize(
    ("dtype", "number"),
    [
        (tw.float64, 0.1), (tw.float16, 0.1), (tw.int8, 3), (tw.int64, 2**60 + 1), (tw.uint64, 2**63 + 1),
        (tw.float64, 2**40 + 1), (tw.int32, 0.5), (tw.complex128, 0.1 + 0.2j), (tw.float32, 0.1j), (tw.uint8, True),
        (tw.float32, np.float64(0.1)), (tw.float64, [0.1, 0.2, 0.3]),
    ],
    ids=str,
)  # fmt: skip
def test_a_scalar_acts_as_it_does_beside_a_tensor(real_device, dtype, number):
    x = tw.tensor([1, 0, 1], dtype)
    found, expected = tw.fuse(lambda x, s: x * s)(x, number), x * number
    assert found.dtype is expected.dtype and found.tolist() == expected.tolist()


def test_arithmetic_among_scalars_is_python_s(real_device):
    def scaled(bits, half, x, n, decay):
        return (bits << n) | (bits >> (32 - n)), half * (1 / n) / math.sqrt(n), x / (1 - decay**n)

    bits, half, x = tw.tensor([2**31 + 5], tw.uint32), tw.ones(1, tw.float16), tw.ones(1)
    check(scaled, bits, half, x, 3, 0.9999, rtol=1e-6)


def test_an_integer_must_fit(cpu):
    below, x = tw.fuse(lambda x, n: (x < n + 1) | (x == n)), tw.zeros(2, tw.uint8)
    assert below(x, 254).tolist() == [True, True]
    for n, wrong in ((255, 256), (-1, -1)):
        with pytest.raises(ValueError, match=f"{wrong} does not fit in uint8"):
            below(x, n)


def test_new_scalars_and_lengths_compile_nothing(nvrtc, monkeypatch):
    with stand_in_gpu() as fired:
        descend(*(tw.zeros(1 << 16) for _ in range(3)), 0.5)
        monkeypatch.setattr(Analysis, "trace", None)
        for length, a in ((5 << 16, 0.25), (1 << 23, 2.0)):
            descend(*(tw.zeros(length) for _ in range(3)), a)
        assert len(fired) == 6 and len({function for function, _ in fired}) == 2


def test_keywords_defaults_and_constants(real_device):
    @tw.fuse
    def norm(x, axis: tw.Const = None, *, shift=None, finish=tw.sqrt, times=1):
        for _ in range(times):
            x = x if shift is None else x + shift
        return finish((x * x).sum(axis))

    (x,) = tensors((4, 5))
    assert_same(norm(x), norm.__wrapped__(x))
    assert_same(norm(x, 1, times=3, shift=x[0], finish=abs), norm.__wrapped__(x, 1, times=3, shift=x[0], finish=abs))
    assert_same(norm(axis=0, x=x, shift=None), norm.__wrapped__(x, 0))
    with pytest.raises(TypeError, match="fused norm.*missing a required argument: 'x'"):
        norm(axis=0)
    with pytest.raises(TypeError, match="not dict"):
        norm({})


def test_a_global_that_changes_is_seen(real_device, monkeypatch):
    scaled, x = tw.fuse(lambda x: x * SCALE), tw.tensor([1, 2], tw.int32)
    for scale, dtype in ((2.0, tw.float32), (3.0, tw.float32), (4, tw.int32)):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert scaled(x).dtype is dtype and scaled(x).tolist() == [scale, 2 * scale]


def test_it_is_a_helper_in_a_kernel_and_in_another_fused_function(real_device):
    @tw.kernel
    def moved(y: tw.Out, x: tw.In):
        y.store(step(x.load_like(y), 1.0, 0.5)[0])

    x, y = tensors((9,), (9,))
    moved(y.partition(16), x)
    assert_same(y, step(x, 1.0, 0.5)[0])
    check(lambda x, y: descend(*step(x, y, 0.5), y, 2.0)[2] + 1, x, y)
    assert pickle.loads(pickle.dumps(step)) is step


def test_a_saved_pickle_of_a_fused_function_without_a_name_of_its_own_opens(cpu):
    # `tw.fuse(math.sin)`. It names the module that defines `fuse`, so every later release must answer to that path.
    saved = b"ctilewright.tensor_ops.fusion\nfuse\np0\n(cmath\nsin\np1\ntp2\nRp3\n."
    (x,) = tensors((9,))
    for stored in saved, pickle.dumps(tw.fuse(math.sin)):
        assert_same(pickle.loads(stored)(x), tw.sin(x))
    assert b"tensor_ops" not in stored


@pytest.mark.parametrize("name", REDUCTIONS)
def test_each_reduction_is_that_of_the_unfused_expression(real_device, name):
    x, y = tensors((6, 5, 40), (5, 1), dtype=tw.int8)
    axis, keepdims = [(None, False), (0, True), (-1, False)][REDUCTIONS.index(name) % 3]
    check(lambda x, y: (x - y, getattr(tw, name)((x - y) | 1, axis, keepdims=keepdims)), x, y)
    check(lambda x, y: getattr(x * 0.125 + y + 9, name)(), x[:2, :, ::-17].permute(2, 1, 0), y)


@pytest.mark.parametrize(("shape", "axis"), [((40_001,), None), ((3, 9000), 1), ((700, 70), 0), ((40, 3, 300), (0, 2))])
def test_long_reductions_beside_results(real_device, shape, axis):
    x, y = tensors(shape, shape[-1:])
    found = tw.fuse(lambda x, y: (x + y, (x * y).sum(axis), (x - y).max(axis), (x + y).argmin()))(x, y)
    a, b = x.numpy(), y.numpy()
    for ours, theirs in zip(found, (a + b, (a * b).sum(axis), (a - b).max(axis), (a + b).argmin()), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)


def test_a_reduction_shares_the_pass_that_updates_in_place(device):
    x, r, p, total = tensors((5000,), (5000,), (5000,), ())
    total[...] = 2
    expected = descend.__wrapped__(x, r, p, total)
    assert launches(lambda: descend(x, r, p, 2.0, out=(x, r, total))) == 2
    descend(x, r, p, total, out=(x, r, total))
    assert_same((x, r, total), expected)


def test_a_reduced_value_may_be_used_again(real_device):
    def softmax(x):
        e = tw.exp(x - x.max(1, keepdims=True))
        return e / e.sum(1, keepdims=True)

    (x,) = tensors((3, 5000))
    check(softmax, x)
    check(lambda x: (x - x.mean(), x.sum(0).max(), x.sum(), x.sum()), x)
    norm = tw.fuse(lambda x, s: tw.sqrt((x * x).sum(1)) * s + x.argmax(1))
    check(norm.__wrapped__, x, 0.5)
    assert launches(lambda: norm(x, 0.5)) == 1
    expected = softmax(x)
    assert_same(tw.fuse(softmax)(x, out=x), expected)


def test_an_operand_is_read_as_it_was(real_device):
    (x,) = tensors((3001,))
    expected = x[:-1] + x[1:] * x[5]
    assert_same(tw.fuse(lambda a, b, c: a + b * c)(x[:-1], x[1:], x[5], out=x[1:]), expected)
    row, matrix = tensors((4,), (4, 4))
    both = tw.fuse(lambda row, matrix: (row + 1, matrix * row, (matrix + row).sum(0)))
    expected = both.__wrapped__(row, matrix)
    assert_same(both(row, matrix, out=(row, matrix.T, tw.zeros(8)[::-2])), expected)


@pytest.mark.parametrize(
    ("second", "error", "words"),
    [
        (lambda y: (), ValueError, "each of 2 results"),
        (lambda y: [tw.zeros(4)], ValueError, "shape"),
        (lambda y: [tw.zeros((), tw.float64)], TypeError, "float64"),
        (lambda y: [0.0], TypeError, "not float"),
        (lambda y: [y[1]], tw.OwnershipError, "overlap"),
        (lambda y: [tw.zeros(()).share()], tw.OwnershipError, "shared"),
    ],
)
def test_a_wrong_out_changes_nothing(real_device, quick_collections, second, error, words):
    x = tw.ones(3)
    with pytest.raises(error, match=words):
        tw.fuse(lambda x: (x + 1, tw.sqrt(x.sum())))(x, out=(x, *second(x)))
    assert x.tolist() == [1, 1, 1]


def test_an_out_that_has_since_been_shared_changes_nothing(real_device, quick_collections):
    both, x, total = tw.fuse(lambda x: (x + 1, -x.sum())), tw.ones(3), tw.zeros(())
    both(x, out=(x, total))
    kept = total.share()
    with pytest.raises(tw.OwnershipError, match="shared"):
        both(x, out=(x, total))
    assert x.tolist() == [2, 2, 2] and kept.item() == -3


def branching(x):
    if x > 0:
        return x
    return -x


def looping(x, n):
    for _ in range(n):
        x = x / x.sum()
    return x


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, n: branching(x), "tw.where"),
        (lambda x, n: x.sum() / x.size, "tensor's `size`"),
        (lambda x, n: x / len(x), "`len`"),
        (lambda x, n: x[:, None] * x, "subscript"),
        (lambda x, n: x + x.T, "`T`"),
        (lambda x, n: tw.reshape(x, -1), "`reshape`"),
        (lambda x, n: x + tw.arange(2), "`arange`"),
        (lambda x, n: tw.cumsum(x), "element-wise"),
        (lambda x, n: tw.sort(x), "element-wise"),
        (lambda x, n: x @ x, "element-wise"),
        (lambda x, n: tw.reduce(max, x), "element-wise"),
        (lambda x, n: sum(x), "tw.sum"),
        (lambda x, n: [v for v in x], "element-wise"),  # noqa: C416
        (lambda x, n: x.sum(n), "tw.Const"),
        (lambda x, n: x.sum() if n else x.max(), "condition"),
        (looping, "loop"),
        (lambda x, n: None, "must return"),
    ],
)
def test_what_would_depend_on_the_tile_is_refused(cpu, function, words):
    with pytest.raises(tw.CompileError, match=words):
        tw.fuse(function)(tw.ones(2), 0)


def test_a_table_is_looked_up_only_at_real_elements(real_device):
    codes = tw.tensor([[3, 1, 2]])
    decoded = tw.fuse(lambda codes, w: (LEVELS[codes - 1], LEVELS[codes - 1].sum(), w + 1))(codes, tw.zeros(2))
    assert [x.tolist() for x in decoded] == [[[4, -1, 0.5]], 3.5, [1, 1]]


def test_other_libraries_arrays(real_device):
    torch = pytest.importorskip("torch")
    x, v = (torch.arange(5.0, device=real_device) + i for i in range(2))
    expected = step(tw.tensor(x), tw.tensor(v), 0.5)
    assert_same(step(x.clone().requires_grad_(), v.cpu().numpy(), 0.5), expected)
    assert step(x, v, 0.5, out=(x, v))[1] is v
    assert_same((tw.tensor(x), tw.tensor(v)), expected)


def test_more_elements_than_32_bits_count(gpu):
    x = tw.zeros(2**31 + 100, tw.int8)
    x[2**31 + 7] = 3
    _, place, total = tw.fuse(lambda x: (x + 1, (x + 1).argmax(), (x.astype(tw.int64) + 1).sum()))(
        x, out=(x, *tensors((), (), dtype=tw.int64))
    )
    assert (place.item(), total.item(), x[-1].item()) == (2**31 + 7, 2**31 + 103, 1)


def test_no_temporary_is_as_large_as_an_operand(nvrtc):
    with stand_in_gpu():
        x = tw.zeros((1 << 12, 1 << 12))
        for reduce in (tw.var, lambda x: tw.var(x.reshape(-1, 64), 1), tw.fuse(lambda x: (x * x).sum(0))):
            reduce(x)
        assert tw.memory_stats()["reserved"] < 1.1 * 4 * x.size


def test_explain_shows_each_kernel(nvrtc):
    text = descend.explain(*tensors((1 << 16,), (1 << 16,), (1 << 16,)), 0.5, target="sm_90a")
    assert "descend" in text and "combine" in text
    assert "launch 1 of 2 reads `x`, `r`, `p`, and writes result 0" in text and "load of `r`" in text
    assert "`x0`" not in text and "line " not in text.replace("pipeline", "")


def test_a_reduction_names_a_keyword_that_it_lacks(cpu):
    with pytest.raises(tw.CompileError, match="`sum` takes only `axis` and `keepdims`, not `dim`"):
        tw.fuse(lambda x: x.sum(dim=0))(tw.ones(3))


@pytest.mark.parametrize(
    ("dtype", "centre", "result"),
    [(tw.float32, 1e6, tw.float32), (tw.complex128, 1e12j, tw.float64), (tw.int32, 10**9, tw.float32)],
    ids=str,
)
def test_variances_are_accurate_far_from_zero(real_device, dtype, centre, result):
    noise = integers(7, 5000).astype(float)
    x = tw.tensor((noise + centre).astype(dtype.numpy))
    for found, expected in (
        (tw.var(x), noise.var()),
        (x.T.std(0, ddof=1, keepdims=True), noise.T.std(0, ddof=1, keepdims=True)),
    ):
        assert (found.dtype, found.shape) == (result, np.shape(expected))
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-5)


def test_variances_at_the_edges(real_device):
    x = tw.tensor([[1, 3], [np.inf, 0], [3e30, -3e30]])
    np.testing.assert_array_equal(tw.var(x, 1).numpy(), [1, np.nan, np.inf])
    assert np.isnan(tw.var(x[:0]).item()) and np.isnan(tw.std(x[0, :1], ddof=1).item())
    assert tw.std(tw.tensor([0, 1000], tw.float16)).item() == 500
    assert np.var(x[0], dtype=np.float64) == 1 and np.cumsum(x[0]).tolist() == x[0].cumsum().tolist() == [1, 4]


def test_a_call_with_only_scalars_follows_the_default_device(late, monkeypatch):
    double = tw.fuse(lambda x: 2 * x)
    assert double(1.0).device == "late:0"
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "late:1")
    assert double(1.0).device == "late:1"


def test_a_loop_over_more_shapes_than_are_kept_still_finds_most(cpu, monkeypatch):
    monkeypatch.setattr(mapping, "_MAX_PREPARED", 16)
    mapping.PREPARED.clear()
    parts = [tw.zeros(n) for n in range(2, 20)]
    tw.concatenate(parts)
    with mock.patch.object(mapping, "prepare", wraps=mapping.prepare) as prepare:
        tw.concatenate(parts)
    assert 2 <= prepare.call_count <= 4
