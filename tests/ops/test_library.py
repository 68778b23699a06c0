"""Each operation beside PyTorch in float64. `device` runs small cases through the lowering too."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional
TOLERANCE = {tw.float64: 1e-12, tw.float32: 2e-5, tw.float16: 3e-3, tw.bfloat16: 2e-2}
WIDTHS = [(tw.float32, 1), (tw.bfloat16, 100), (tw.float64, 33), (tw.float16, 9000), (tw.float32, 17000)]


def given(*shape, dtype=tw.float32, seed=0, scale=1):
    """A tensor of ours, and the same values for PyTorch to differentiate."""
    ours = tw.tensor(scale * np.random.default_rng([seed, *shape]).normal(size=shape), dtype)
    return ours, torch.tensor(ours.numpy().astype(np.float64), requires_grad=True)


def check(results, expected, dtype):
    pairs = zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]
    for result, exact in pairs:
        exact = exact.detach().numpy()
        assert result.shape == exact.shape
        limit = TOLERANCE[dtype] * max(abs(exact).max(initial=0), 1e-1)
        np.testing.assert_allclose(result.numpy().astype(np.float64), exact, rtol=0, atol=limit)


@pytest.mark.parametrize(("dtype", "width"), WIDTHS, ids=str)
def test_softmax(device, dtype, width):
    (x, xs), (g, gs) = given(2, width, dtype=dtype, scale=4), given(2, width, dtype=dtype, seed=1)
    y, exact = ops.softmax(x), xs.softmax(-1)
    check((y, ops.softmax_backward(g, y)), (exact, *torch.autograd.grad(exact, xs, gs)), dtype)


def test_softmax_along_another_axis_and_with_masked_entries(real_device):
    x = np.random.default_rng(0).normal(size=(20000, 2, 3)).astype(np.float32)
    x[:10000] = -np.inf
    check(ops.softmax(tw.tensor(x), 0), torch.tensor(x).double().softmax(0), tw.float32)


@pytest.mark.parametrize(("dtype", "width"), WIDTHS[1:], ids=str)
def test_the_norms(device, dtype, width):
    (x, xs), (g, gs) = (given(3, 1, width, dtype=dtype, seed=seed) for seed in (0, 1))
    (w, ws), (b, bs) = (given(width, dtype=dtype, seed=seed) for seed in (2, 3))
    exact = F.layer_norm(xs, (width,), ws, bs)
    check(
        (ops.layer_norm(x, w, b), *ops.layer_norm_backward(g, x, w)),
        (exact, *torch.autograd.grad(exact, (xs, ws, bs), gs)),
        dtype,
    )
    exact = F.rms_norm(xs, (width,), None, 1e-6)
    check((ops.rms_norm(x), ops.rms_norm_backward(g, x)[0]), (exact, *torch.autograd.grad(exact, xs, gs)), dtype)


def test_a_norm_sums_its_weight_s_gradient_over_many_rows(real_device):
    (x, xs), (g, gs), (w, ws) = given(2500, 600), given(2500, 600, seed=1), given(600)
    check(
        ops.rms_norm_backward(g, x, w), torch.autograd.grad(F.rms_norm(xs, (600,), ws, 1e-6), (xs, ws), gs), tw.float32
    )


@pytest.mark.parametrize(
    ("dtype", "width", "reduction"),
    [(tw.bfloat16, 100, "mean"), (tw.float64, 7, "none"), (tw.float32, 17000, "sum")],
    ids=str,
)
def test_cross_entropy(device, dtype, width, reduction):
    (x, xs), targets = given(3, width, dtype=dtype, scale=3), np.array([width - 1, -100, 0])
    exact = F.cross_entropy(xs, torch.tensor(targets), reduction=reduction)
    (g, gs), ours = given(*exact.shape, dtype=dtype), tw.tensor(targets)
    results = (
        ops.cross_entropy(x, ours, reduction=reduction),
        ops.cross_entropy_backward(g, x, ours, reduction=reduction),
    )
    check(results, (exact, *torch.autograd.grad(exact, xs, gs)), dtype)


@pytest.mark.parametrize(
    ("left", "right", "dtype", "split_k"),
    [
        ((70, 40), (40, 136), tw.bfloat16, None), ((2, 1, 9, 24), (3, 24, 8), tw.float32, None),
        ((16, 200), (200, 24), tw.float16, 3), ((9, 1100), (1100, 16), tw.float16, None),
        ((37, 700), (700,), tw.bfloat16, None),
        ((24,), (24, 40), tw.float64, None), ((5,), (5,), tw.float32, None), ((3, 0), (0, 4), tw.float32, None),
    ],
    ids=str,
)  # fmt: skip
def test_matmul(device, left, right, dtype, split_k):
    (a, x), (b, y) = given(*left, dtype=dtype), given(*right, dtype=dtype, seed=1)
    check(ops.matmul(a, b, split_k=split_k), x @ y, dtype)


def test_grouped_matmul(device):
    offsets, (a, x), (b, y) = (
        [0, 0, 150, 151, 260],
        given(260, 72, dtype=tw.bfloat16),
        given(4, 72, 40, dtype=tw.bfloat16),
    )
    exact = torch.cat([x[low:high] @ w for low, high, w in zip(offsets, offsets[1:], y, strict=False)])
    check(ops.grouped_matmul(a, b, tw.tensor(offsets, tw.int32)), exact, tw.bfloat16)


def exact_attention(q, k, v, causal):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "size", "causal"),
    [(tw.bfloat16, 140, 140, 32, True), (tw.float16, 20, 150, 24, False), (tw.float32, 40, 35, 8, True)],
    ids=str,
)
def test_attention_with_shared_heads(device, dtype, queries, keys, size, causal):
    (q, qs), (g, gs) = (given(1, 2, queries, size, dtype=dtype, seed=seed) for seed in (0, 1))
    (k, ks), (v, vs) = (given(1, 1, keys, size, dtype=dtype, seed=seed) for seed in (2, 3))
    exact, results = exact_attention(qs, ks, vs, causal), ops.attention_backward(g, q, k, v, causal=causal)
    check(
        (ops.attention(q, k, v, causal=causal), *results), (exact, *torch.autograd.grad(exact, (qs, ks, vs), gs)), dtype
    )


@pytest.mark.parametrize(
    ("dtype", "size", "causal"), [(tw.bfloat16, 128, True), (tw.float16, 256, False), (tw.float64, 64, False)], ids=str
)
def test_attention_over_packed_sequences(real_device, dtype, size, causal):
    edges = [0, 3, 3, 260, 400]
    (q, qs), (g, gs), (k, ks), (v, vs) = (
        given(400, heads, size, dtype=dtype, seed=i) for i, heads in enumerate((4, 4, 2, 2))
    )
    parts = [
        [x[low:high].transpose(0, 1) for x in (qs, ks, vs)]
        for low, high in zip(edges, edges[1:], strict=False)
        if low < high
    ]
    exact, options = (
        torch.cat([exact_attention(*part, causal).transpose(0, 1) for part in parts]),
        {"causal": causal, "offsets": tw.tensor(edges)},
    )
    results = ops.attention(q, k, v, **options), *ops.attention_backward(g, q, k, v, **options)
    check(results, (exact, *torch.autograd.grad(exact, (qs, ks, vs), gs)), dtype)


@pytest.mark.parametrize(("dtype", "page"), [(tw.bfloat16, 16), (tw.float32, 70)], ids=str)
def test_decoding_reads_only_a_sequence_s_own_tokens(device, dtype, page):
    (q, qs), (k, ks), (v, vs) = (
        given(3, 3, 24, dtype=dtype),
        *(given(4, page, 1, 24, dtype=dtype, seed=seed) for seed in (1, 2)),
    )
    pages, lengths = np.array([[3, 0], [-1, -1], [2, -1]]), [page + 5, 0, 1]
    k[0, 5:] = v[0, 5:] = np.nan
    exact = [
        exact_attention(qs[b, :, None], *(x[pages[b]].flatten(0, 1)[:n].transpose(0, 1) for x in (ks, vs)), False)[:, 0]
        if n
        else 0 * qs[b]
        for b, n in enumerate(lengths)
    ]
    check(ops.paged_attention(q, k, v, tw.tensor(pages), tw.tensor(lengths)), torch.stack(exact), dtype)


def test_rope_swiglu_and_embedding(device):
    (x, xs), (angles, exact), ids = given(2, 5, 24, dtype=tw.bfloat16), given(5, 12), np.array([[4, 0], [4, 2]])
    (low, high), cos, sin = xs.chunk(2, -1), exact.cos(), exact.sin()
    results = (
        ops.rope(x, tw.cos(angles), tw.sin(angles)),
        ops.swiglu(x[..., :12], x[..., 12:]),
        ops.embedding(tw.tensor(ids), x[1]),
    )
    check(
        results,
        (torch.cat([low * cos - high * sin, high * cos + low * sin], -1), F.silu(low) * high, xs[1][ids]),
        tw.bfloat16,
    )


def test_dropout_depends_only_on_its_seed(real_device):
    x = tw.ones((300, 333))
    y = ops.dropout(x, 0.25, 7).numpy()
    assert set(y.ravel()) == {0, np.float32(4 / 3)} and abs((y == 0).mean() - 0.25) < 0.005
    assert abs(((y.ravel()[::2] == 0) & (y.ravel()[1::2] == 0)).mean() - 0.25**2) < 0.005
    assert np.array_equal(y, ops.dropout(x, 0.25, 7).numpy()) and not np.array_equal(y, ops.dropout(x, 0.25, 8).numpy())
    assert ops.dropout(x, 0, 1).numpy().all() and not ops.dropout(x, 1, 1).numpy().any()


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "simulated"),
    [
        ((3, 50, 2), 1, np.float32, (False, True)),
        ((2, 5000), -1, np.int32, (True,)),
        ((40000,), 0, np.float16, (False,)),
    ],
    ids=str,
)
def test_sorting_and_selecting(real_device, shape, axis, dtype, simulated):
    """A radix sort is slow to simulate, so there each long row is sorted in one direction."""
    x = np.random.default_rng(0).integers(-40, 40, shape).astype(dtype)
    if dtype is not np.int32:
        x.reshape(-1)[7::90] = np.nan
    ours, exact = tw.tensor(x), torch.tensor(x).double()
    np.testing.assert_array_equal(ops.argmax(ours, axis).numpy(), exact.argmax(axis))
    for descending in simulated if real_device == "cpu" else (False, True):
        expected = exact.sort(dim=axis, descending=descending, stable=True)
        for results in (ops.sort(ours, axis, descending=descending), ops.topk(ours, 5, axis, largest=descending)):
            for result, whole in zip(results, expected, strict=True):
                np.testing.assert_array_equal(result.numpy(), whole.narrow(axis, 0, result.shape[axis]))


@pytest.mark.parametrize(("width", "k"), [(6, 6), (40, 20), (4098, 3)])
@pytest.mark.parametrize("largest", [False, True])
def test_topk_among_infinities_and_nans(real_device, width, k, largest):
    x = np.random.default_rng(0).choice(np.float32([np.nan, np.inf, -np.inf, 1]), (3, width))
    expected = torch.tensor(x).sort(descending=largest, stable=True)
    for result, whole in zip(ops.topk(tw.tensor(x), k, largest=largest), expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), whole[:, :k])


@pytest.mark.parametrize("shape", [(3, 70), (2, 9000)], ids=str)
def test_cumsum_and_histogram(device, shape):
    (x, xs), whole = given(*shape), np.random.default_rng(0).integers(0, 9000, shape, np.int16)
    check((ops.cumsum(x), ops.histogram(x, 16, -2, 2)), (xs.cumsum(-1), xs.detach().histc(16, -2, 2)), tw.float32)
    np.testing.assert_array_equal(ops.cumsum(tw.tensor(whole[:, :9]), 0).numpy(), whole[:, :9].cumsum(0))
    np.testing.assert_array_equal(
        ops.histogram(tw.tensor(whole), 9000, 0, 9000).numpy(), np.bincount(whole.ravel(), minlength=9000)
    )


def test_empty_inputs_give_empty_results(real_device):
    x = tw.zeros((0, 8))
    assert ops.softmax(x).shape == ops.cumsum(x).shape == ops.sort(x)[1].shape == ops.rms_norm(x).shape == (0, 8)
    assert not ops.layer_norm_backward(x, x)[1].numpy().any() and ops.argmax(x).shape == (0,)


@pytest.mark.parametrize("compiled", [False, True])
def test_pytorch_differentiates_through_them(real_device, compiled):
    def loss(lib, x, w):
        normed = lib.rms_norm(lib.layer_norm(x, w, 2 * w), w)
        mixed = lib.attention(normed, x[:, :1], x[:, 1:], causal=True)
        return lib.cross_entropy(lib.softmax(mixed, 2) * 9, torch.arange(12, device=x.device).reshape(1, 2, 6))

    class Plain:
        layer_norm = staticmethod(lambda x, w, b: F.layer_norm(x, (16,), w, b))
        rms_norm = staticmethod(lambda x, w: F.rms_norm(x, (16,), w, 1e-6))
        attention, softmax = staticmethod(lambda *qkv, causal: exact_attention(*qkv, causal)), torch.softmax
        cross_entropy = staticmethod(lambda x, t: F.cross_entropy(x.flatten(0, 2), t.flatten()))

    inputs = [given(*shape)[1].detach().to(real_device).requires_grad_() for shape in ((1, 2, 6, 16), (16,))]
    ours = (torch.compile(loss, backend="aot_eager", fullgraph=True) if compiled else loss)(ops, *inputs)
    plain = loss(Plain, *inputs)
    torch.testing.assert_close((ours, *torch.autograd.grad(ours, inputs)), (plain, *torch.autograd.grad(plain, inputs)))


def test_pytorch_tensors_give_pytorch_tensors(real_device):
    a, b = torch.randn(9, 8, device=real_device), torch.randn(2, 8, 4, device=real_device)
    results = (
        ops.grouped_matmul(a, b, torch.tensor([0, 2, 9], device=real_device)),
        ops.matmul(a, b),
        *ops.topk(a, 2),
        ops.argmax(a, 0),
    )
    torch.testing.assert_close(results, (torch.cat([a[:2] @ b[0], a[2:] @ b[1]]), a @ b, *a.topk(2), a.argmax(0)))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: ops.matmul(x, x), ValueError, "do not multiply"),
        (lambda x: ops.softmax(x.astype(tw.int32)), TypeError, "needs floats"),
        (lambda x: ops.softmax([1.0]), TypeError, "expected a tensor"),
        (lambda x: ops.layer_norm(x, x), ValueError, r"`weight` must have the shape \(4,\)"),
        (lambda x: ops.attention(x, x, x), ValueError, "batch, heads, length, size"),
        (lambda x: ops.topk(x, 5), ValueError, "from 0 to 4"),
        (lambda x: ops.cross_entropy(x, tw.tensor([0, 4, 0])).item(), tw.BoundsError, "index 4"),
        (lambda x: ops.embedding(tw.tensor([-1]), x).numpy(), tw.BoundsError, "index -1"),
    ],
)
def test_bad_input_is_explained(real_device, call, error, words):
    with pytest.raises(error, match=words):
        call(tw.zeros((3, 4)))


def test_an_operation_pickles_by_its_public_name():
    for name in ops.__all__:
        assert pickle.dumps(getattr(ops, name), 0).startswith(f"ctilewright.ops\n{name}\n".encode())


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("attending", "attention"), ("counting", "cumsum"), ("decoding", "paged_attention"), ("norms", "rms_norm"),
        ("ordering", "topk"), ("pointwise", "rope"), ("probabilities", "softmax"), ("products", "matmul"),
    ],
)  # fmt: skip
def test_an_older_pickle_of_an_operation_loads(module, name):
    assert pickle.loads(f"ctilewright.ops.{module}\n{name}\n.".encode()) is getattr(ops, name)
