"""Each operation on hard inputs, against float64: it must be as accurate as the better of PyTorch and NumPy.

The same formula gives NumPy's result in the data's type, and the exact one in the widest type that NumPy has.
"""

import math

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional
TYPES = [tw.float16, tw.bfloat16, tw.float32, tw.float64]
KINDS = ["ordinary", "far", "constant", "huge constant", "huge", "tiny", "infinite", "steps"]


def hard(kind, shape, dtype, seed=0, root=1):
    """With `root`, products of so many such numbers are what is huge or tiny."""
    noise, limits = np.random.default_rng([seed, *shape]).normal(size=shape), ml_dtypes.finfo(dtype.numpy)
    greatest, least, eps = float(limits.max), float(limits.tiny), float(limits.eps)
    data = {
        "ordinary": noise,
        "far": noise + min(2**-3 / eps, 1e8) ** (1 / root),
        "constant": np.full(shape, min(greatest / 3, 1e8) ** (1 / root) * 1.1),
        "huge constant": np.full(shape, (greatest / 3) ** (1 / root) / root**6),
        "huge": noise * (greatest ** (1 / root) / 8**root),
        "tiny": noise * least ** (1 / root) * 64,
        "infinite": np.where(np.arange(shape[-1]) < shape[-1] * 0.8, -np.inf, noise),
        "steps": np.round(noise * 2) * 16,
    }[kind]
    return data.astype(dtype.numpy)


def to_pytorch(array):
    if not isinstance(array, np.ndarray):
        return array
    is_bfloat = array.dtype == ml_dtypes.bfloat16
    return torch.tensor(array.astype(np.float32)).bfloat16() if is_bfloat else torch.tensor(array)


def widest(result):
    result = result.detach().double() if isinstance(result, torch.Tensor) else result
    array = np.asarray(result)
    return (array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array).astype(np.longdouble)


def error(result, exact, limits):
    """The greatest one, where the type can hold the exact result. A NaN or an infinity there is an infinite error."""
    held = abs(exact) <= float(limits.max)
    return np.nan_to_num(abs(widest(result) - exact)[held], nan=np.inf, posinf=np.inf).max(initial=0)


def check(ours, pytorchs, formula, *arrays, scale=None):
    """Errors are luck within a factor of two, and within a few roundings of the results' size, or of `scale`."""
    with np.errstate(all="ignore"):
        exact = formula(*(widest(x) if x.dtype.kind not in "iu" else x for x in arrays))
        results = [ours(*map(tw.tensor, arrays)), pytorchs(*map(to_pytorch, arrays)), formula(*arrays), exact]
        limits = ml_dtypes.finfo(arrays[0].dtype)
        for own, *peers, exact in zip(*(x if isinstance(x, tuple) else (x,) for x in results), strict=True):
            size = abs(exact[abs(exact) <= float(limits.max)]).max(initial=0) if scale is None else scale
            roundings = (1 if limits.bits == 16 else 4) * float(limits.eps) * size + 2 * float(limits.tiny)
            best = min(error(peer, exact, limits) for peer in peers)
            both_fail = size > 0.1 and best > size / 2  # as where the squares of a norm overflow
            assert both_fail or error(own, exact, limits) <= 2 * best + roundings
            if all(np.isnan(widest(peer)[np.isnan(exact)]).all() for peer in peers):
                assert np.isnan(widest(own)[np.isnan(exact)]).all(), "a NaN was lost"


def gradients(function):
    def of_inputs(grad, *inputs):
        inputs = [x.requires_grad_() if x.is_floating_point() else x for x in inputs]
        return torch.autograd.grad(function(*inputs), [x for x in inputs if x.requires_grad], grad)

    return of_inputs


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def every_case(kinds=KINDS):
    return lambda test: pytest.mark.parametrize("dtype", TYPES, ids=str)(pytest.mark.parametrize("kind", kinds)(test))


@every_case()
@pytest.mark.parametrize("width", [1000, 17001])
def test_softmax(real_device, kind, dtype, width):
    x, grad = hard(kind, (3, width), dtype), hard("ordinary", (3, width), dtype, 1)
    check(ops.softmax, lambda x: x.softmax(-1), softmax, x)
    y = softmax(widest(x)).astype(np.float64).astype(dtype.numpy)
    check(
        ops.softmax_backward,
        lambda g, y: torch._softmax_backward_data(g, y, -1, y.dtype),
        lambda g, y: y * (g - (g * y).sum(-1, keepdims=True)),
        grad,
        y,
    )


@every_case()
@pytest.mark.parametrize("width", [4, 9001])
def test_cross_entropy(real_device, kind, dtype, width):
    x, targets, grad = hard(kind, (3, width), dtype), np.full(3, width - 1), hard("ordinary", (3,), dtype, 1)

    def losses(x, _):
        shifted = x - x.max(-1, keepdims=True)
        return np.log(np.exp(shifted).sum(-1)) - shifted[:, -1]

    def pytorchs(x, targets):
        return F.cross_entropy(x, targets, reduction="none")

    check(lambda *a: ops.cross_entropy(*a, reduction="none"), pytorchs, losses, x, targets)
    check(ops.cross_entropy, F.cross_entropy, lambda *a: losses(*a).mean(), x, targets)
    check(
        lambda *a: ops.cross_entropy_backward(*a, reduction="none"),
        gradients(pytorchs),
        lambda g, x, _: (softmax(x) - (np.arange(width) == width - 1).astype(x.dtype)) * g[:, None],
        grad,
        x,
        targets,
    )


def test_the_gradient_of_four_equal_logits(device):
    gradient = ops.cross_entropy_backward(tw.ones(()), tw.full((1, 4), 1e8), tw.zeros(1, tw.int64))
    assert gradient.tolist() == [[-0.75, 0.25, 0.25, 0.25]]


def normalised(x, centre):
    if centre:
        x = x - x[:, :1]  # so that the exact result is exact
        x = x - x.mean(-1, keepdims=True)
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + x.dtype.type(2**-16))
    return x * scale, scale


@every_case()
@pytest.mark.parametrize("width", [1000, 17001])
@pytest.mark.parametrize("centre", [True, False], ids=["layer", "rms"])
def test_the_norms(real_device, kind, dtype, width, centre):
    x, grad, weight = hard(kind, (3, width), dtype), hard("ordinary", (3, width), dtype, 1), np.ones(width, dtype.numpy)
    forward, backward = (ops.layer_norm, ops.layer_norm_backward) if centre else (ops.rms_norm, ops.rms_norm_backward)

    def pytorchs(x, weight):
        return (F.layer_norm if centre else F.rms_norm)(x, (width,), weight, eps=2**-16)

    def formula(g, x, _):
        y, scale = normalised(x, centre)
        centred = g - g.mean(-1, keepdims=True) if centre else g
        return (centred - y * (g * y).mean(-1, keepdims=True)) * scale, (g * y).sum(0)

    check(lambda *a: forward(*a, eps=2**-16), pytorchs, lambda x, _: normalised(x, centre)[0], x, weight)
    check(lambda *a: backward(*a, eps=2**-16)[:2], gradients(pytorchs), formula, grad, x, weight)


def weights(q, k):
    return softmax(q @ k.swapaxes(-1, -2) * q.dtype.type(0.25))


def attention_gradients(g, q, k, v):
    p, dp = weights(q, k), g @ v.swapaxes(-1, -2)
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * q.dtype.type(0.25)
    return ds @ k, ds.swapaxes(-1, -2) @ q, p.swapaxes(-1, -2) @ g


@every_case([kind for kind in KINDS if kind != "infinite"])
def test_attention(real_device, kind, dtype):
    q, k = (hard(kind, (1, 1, 40, 16), dtype, seed, root=2) for seed in (0, 1))
    v, grad = (hard("ordinary", (1, 1, 40, 16), dtype, seed) for seed in (2, 3))
    check(ops.attention, F.scaled_dot_product_attention, lambda q, k, v: weights(q, k) @ v, q, k, v)
    for which, factor in enumerate((k, q, grad)):  # the first two are sums that cancel, of terms as large as `factor`
        check(
            lambda *a, i=which: ops.attention_backward(*a)[i],
            lambda *a, i=which: gradients(F.scaled_dot_product_attention)(*a)[i],
            lambda *a, i=which: attention_gradients(*a)[i],
            *(grad, q, k, v),
            scale=4 * abs(widest(factor)).max(),
        )

    def paged(q, k, v):
        pages, lengths = tw.arange(5).reshape(1, 5), tw.full(1, 40, tw.int32)
        return ops.paged_attention(q[0], k.reshape(5, 8, 1, 16), v.reshape(5, 8, 1, 16), pages, lengths)[None]

    check(paged, F.scaled_dot_product_attention, lambda q, k, v: weights(q, k) @ v, q[:, :, :1], k, v)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_attention_on_equal_scores_far_from_zero_is_the_mean(every_target, dtype):
    q, v = tw.full((1, 1, 40, 32), 50_000, dtype), hard("ordinary", (1, 1, 40, 32), dtype)
    mean = np.broadcast_to(v.astype(np.float64).mean(2, keepdims=True), v.shape)
    np.testing.assert_allclose(ops.attention(q, q, tw.tensor(v)).numpy().astype(np.float64), mean, atol=3e-3)


@pytest.mark.parametrize("dtype", [tw.bfloat16, tw.float32], ids=str)
@pytest.mark.parametrize("hidden", [32, 40])
def test_attention_passes_over_scores_of_minus_infinity(device, dtype, hidden):
    q, k, v = np.ones((1, 1, 3, 16)), *(hard("ordinary", (1, 1, 40, 16), dtype, seed) for seed in (0, 1))
    k[:, :, :hidden, 0] = -np.inf
    seen = k[:, :, hidden:].astype(np.float64), v[:, :, hidden:].astype(np.float64)
    expected = weights(q, seen[0]) @ seen[1] if hidden < 40 else 0 * q
    q, k, v = (tw.tensor(x, dtype) for x in (q, k, v))
    np.testing.assert_allclose(ops.attention(q, k, v).numpy().astype(np.float64), expected, atol=2e-2)
    pages, lengths = tw.arange(2).reshape(1, 2), tw.full(1, 40, tw.int32)
    one = ops.paged_attention(q[:, :, 0], k.reshape(2, 20, 1, 16), v.reshape(2, 20, 1, 16), pages, lengths)
    np.testing.assert_allclose(one.numpy().astype(np.float64), expected[:, :, 0], atol=2e-2)
    assert np.isfinite(ops.attention_backward(q, q, k, v)[2].numpy().astype(np.float64)).all()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [tw.bfloat16, tw.float32], ids=str)
def test_a_packed_sequence_is_untouched_by_its_neighbours(device, dtype, causal):
    arrays = [hard("ordinary", (10, 1, 32), dtype, seed) for seed in range(4)]
    for array in arrays:
        array[:2], array[7:] = np.inf, np.nan

    def results(rows, offsets):
        given, options = [tw.tensor(x[rows]) for x in arrays], {"offsets": tw.tensor(offsets), "causal": causal}
        return [x.numpy() for x in (ops.attention(*given[1:], **options), *ops.attention_backward(*given, **options))]

    for packed, alone in zip(results(slice(10), [0, 2, 7, 10]), results(slice(2, 7), [0, 5]), strict=True):
        np.testing.assert_array_equal(packed[2:7].astype(np.float64), alone.astype(np.float64))
        assert np.isfinite(alone.astype(np.float64)).all()


@every_case()
@pytest.mark.parametrize("rows", [1, 16])
def test_matmul(real_device, kind, dtype, rows):
    a, b = hard(kind, (rows, 3000), dtype, root=2), hard(kind, (16, 3000), dtype, 1, root=2).T
    check(lambda a, b: ops.matmul(a, b, split_k=None if rows == 1 else 1), torch.matmul, np.matmul, a, b)
    check(lambda a, b: ops.grouped_matmul(a, b[None], tw.tensor([0, rows])), torch.matmul, np.matmul, a, b)


@every_case()
def test_the_pointwise_operations(real_device, kind, dtype):
    x, other = hard(kind, (50, 16), dtype), hard("ordinary", (50, 16), dtype, 1)
    check(ops.swiglu, lambda g, u: F.silu(g) * u, lambda g, u: g / (1 + np.exp(-g)) * u, x, other)
    cos, sin = (turn(np.arange(400.0).reshape(50, 8)).astype(dtype.numpy) for turn in (np.cos, np.sin))

    def rope(join):
        return lambda x, c, s: join([x[:, :8] * c - x[:, 8:] * s, x[:, 8:] * c + x[:, :8] * s], -1)

    check(ops.rope, rope(torch.cat), rope(np.concatenate), x, cos, sin)
    kept = ops.dropout(tw.ones(x.shape), 0.25, 7).numpy() != 0
    check(
        lambda x: ops.dropout(x, 0.25, 7),
        lambda x: torch.where(torch.tensor(kept), x / 0.75, 0),
        lambda x: np.where(kept, x / x.dtype.type(0.75), x.dtype.type(0)),
        x,
    )
    ids = np.array([0, 49, 7])
    assert ops.embedding(tw.tensor(ids), tw.tensor(x)).numpy().tobytes() == x[ids].tobytes()


@every_case()
@pytest.mark.parametrize("width", [1000, 17001])
def test_cumsum(real_device, kind, dtype, width):
    check(ops.cumsum, lambda x: x.cumsum(-1), lambda x: x.cumsum(-1), hard(kind, (2, width), dtype))


def test_a_running_sum_survives_what_cancels(device):
    assert ops.cumsum(tw.tensor([1e8, 1, -1e8, 1])).tolist() == [1e8, 1e8, 1, 2]


@every_case()
def test_the_orderings(real_device, kind, dtype):
    x = hard(kind, (2, 300), dtype)
    x[1, 5::50], x[1, 7::50], x[1, 9::50], x[1, 11] = -0.0, 0.0, np.inf, np.nan
    exact = torch.tensor(x.astype(np.float64))
    assert ops.argmax(tw.tensor(x)).tolist() == exact.argmax(-1).tolist()
    for descending in (False, True):
        order = exact.sort(descending=descending, stable=True)[1]
        assert ops.sort(tw.tensor(x), descending=descending)[1].tolist() == order.tolist()
        for k in (9, 290):
            assert ops.topk(tw.tensor(x), k, largest=descending)[1].tolist() == order[:, :k].tolist()


HISTOGRAMS = [
    (256, -4, 4),
    (2**19, -1, 1),
    (12, 3, 39),
    (10, 0, 1),
    (49, -1, 6),
    (7, 0.1, 0.8),
    (30, 1e8, 1e8 + 90),
    (3, -1e300, 1e300),
    (5, 0, 1e-40),
    (10000, -3, 997),
]


# The kernel first converts 16-bit floats to float32, which is exact, so a few ranges are enough for those.
@pytest.mark.parametrize(
    ("dtype", "bins", "low", "high"),
    [(dtype, *case) for dtype in (tw.float32, tw.float64, tw.int32) for case in HISTOGRAMS]
    + [(tw.float16, 256, -4, 4), (tw.float16, 49, -1, 6), (tw.bfloat16, 12, 3, 39), (tw.bfloat16, 5, 0, 1e-40)],
    ids=str,
)
def test_a_histogram_is_exact_on_and_beside_its_edges(real_device, dtype, bins, low, high):
    with np.errstate(all="ignore"):
        edges = np.linspace(low, high, bins + 1).astype(dtype.numpy)
        words = edges.view(f"u{dtype.size}")
        x = np.concatenate([edges, (words + 1).view(edges.dtype), (words - 1).view(edges.dtype)])
        x = np.concatenate([x, np.array([math.inf, -math.inf, math.nan]).astype(x.dtype)])
        expected = np.histogram(x.astype(np.float64), bins, (low, high))[0]
    assert ops.histogram(tw.tensor(x), bins, low, high).tolist() == expected.tolist()


def test_float8_has_no_infinity_to_pad_with(device):
    x = tw.full((1, 3), -448, tw.float8_e4m3fn)
    assert ops.cross_entropy(x, tw.zeros(1, tw.int64)).item() == pytest.approx(math.log(3))
    assert ops.softmax(x).tolist() == [[0.34375] * 3]


@pytest.mark.parametrize("size", [0, 30, 3000, 50_000])
def test_attention_shares_its_gradient_among_equal_scores_far_from_zero(device, size):
    """Only the last head may be far from zero."""
    q, grad = np.zeros((1, 2, 40, 32)), hard("ordinary", (1, 2, 40, 32), tw.float16)
    q[:, 1] = size
    dv = ops.attention_backward(tw.tensor(grad), *[tw.tensor(q, tw.float16)] * 2, tw.tensor(grad))[2]
    np.testing.assert_allclose(dv.numpy(), np.broadcast_to(grad.mean(2, float, keepdims=True), q.shape), atol=1e-3)


def test_attention_to_one_key_alone_gives_its_value(device):
    q, k, v = (hard("ordinary", (1, 1, 40, 32), tw.float16, seed) * size for seed, size in enumerate((100, 100, 1)))
    chosen = (q.astype(float) @ k.astype(float).swapaxes(2, 3)).argmax(3)[0, 0]
    np.testing.assert_array_equal(ops.attention(*map(tw.tensor, (q, k, v))).numpy(), v[:, :, chosen])


def test_a_norm_sees_one_step_in_a_long_constant_row(device):
    x = np.where(np.arange(4096) == 1, 1025, 1024.0)
    expected = (x - x.mean()) / np.sqrt(x.var() + 1e-5)
    np.testing.assert_allclose(ops.layer_norm(tw.tensor(x, tw.float16)).numpy(), expected, rtol=1e-3)


def test_a_histogram_spans_more_than_the_greatest_float(real_device):
    x = tw.tensor([-1e308, -1, 0, 4e307, 6e307, 1e308, 1.5e308], tw.float64)
    assert ops.histogram(x, 4, -1e308, 1e308).tolist() == [1, 1, 2, 2]
    assert ops.histogram(tw.arange(-4, 4), 2, np.int8(-100), np.int8(100)).tolist() == [4, 4]


def test_a_long_row_whose_variance_overflows_is_normalised_like_a_short_one(real_device):
    for width in (1001, 40001):
        x = tw.tensor(np.linspace(-1e30, 1e30, width)[None], tw.bfloat16)
        assert (ops.layer_norm(x, bias=tw.ones(width, tw.bfloat16)) == 1).all()
