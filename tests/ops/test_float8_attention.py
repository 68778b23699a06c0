"""`ops.attention` on float8 queries, keys and values, beside float64."""

import functools

import numpy as np
import pytest
from attention_cases import exact, exact_packed, given, torch

import tilewright as tw
from tilewright import ops

E4M3, E5M2 = tw.float8_e4m3fn, tw.float8_e5m2
attention = functools.partial(ops.attention, dtype=tw.bfloat16)


def inputs(heads, queries, keys, size, value_size=None, dtype=E4M3, batch=1):
    """Our three tensors, and the same in float64."""
    shapes = (heads[0], queries, size), (heads[1], keys, size), (heads[1], keys, value_size or size)
    return zip(*(given(batch, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)), strict=True)


def require_near(result, expected):
    """A weight in float8 is off by up to 2⁻⁴, and by 2.6% in the mean square, and so is a sum of random values."""
    found, expected = result.numpy().astype(np.float64), expected.numpy()
    assert result.dtype == tw.bfloat16
    assert np.linalg.norm(found - expected) <= 0.03 * np.linalg.norm(expected)
    np.testing.assert_allclose(found, expected, rtol=0.02, atol=0.12)


@pytest.mark.parametrize(
    ("shape", "options"),
    [(((2, 1), 70, 150, 32), {"causal": True, "align": "end"}), (((2, 1), 3, 260, 32), {})],
    ids=["many rows", "few rows"],
)
def test_every_target_gives_bfloat16(every_target, shape, options):
    ours, theirs = inputs(*shape)
    require_near(attention(*ours, **options), exact(*theirs, **options)[0])


OPTIONS = [{"causal": True}, {"window": 40, "scale": 0.3}, {"softcap": 2.0, "align": "end", "causal": True}]


def check_options(ours, theirs, options):
    (result, logsums), (expected, expected_logsums) = (
        attention(*ours, **options, return_logsums=True),
        exact(*theirs, **options),
    )
    require_near(result, expected)
    np.testing.assert_allclose(logsums.numpy(), expected_logsums, rtol=2**-10, atol=5e-3)  # of sums in 14 bits


@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [((24, 40), E5M2, OPTIONS[0]), ((80, 8), E4M3, OPTIONS[1]), ((144, 32), E4M3, OPTIONS[2])],
    ids=str,
)
def test_options_and_sizes(real_device, sizes, dtype, options):
    check_options(*inputs((4, 2), 150, 130, *sizes, dtype), options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("size", "dtype"), [(64, E4M3), (128, E4M3), (128, E5M2)], ids=str)
def test_long_sequences(gpu, size, dtype, options):
    check_options(*inputs((4, 2), 700, 2100, size, dtype=dtype, batch=2), options)


@pytest.mark.parametrize(("keys", "options"), [(200, {"causal": True}), (2100, {})], ids=str)
def test_rows_in_multiples_of_192_have_their_weights_added_up_by_the_product(real_device, keys, options):
    """The second case splits its keys too. The rounded weights' own sum gives a constant value exactly."""
    (q, k, v), theirs = inputs((2, 1), 190, keys, 32, 64)
    require_near(attention(q, k, v, **options), exact(*theirs, **options)[0])
    assert (attention(q, k, tw.full(v.shape, 240, E4M3), **options) == 240).all()


@pytest.mark.parametrize("is_mask", [False, True])
def test_a_bias(real_device, is_mask):
    (ours, theirs), (bias, exact_bias) = inputs((1, 1), 70, 140, 32), given(70, 140, dtype=tw.float32, seed=3)
    if is_mask:
        bias, exact_bias = bias > 0, exact_bias > 0
    require_near(attention(*ours, bias=bias), exact(*theirs, bias=exact_bias)[0])


def test_a_packed_sequence_never_sees_its_neighbour_s_nan(device):
    offsets = [0, 5, 5, 140, 150]
    ours, theirs = zip(*(given(150, 1, 32, dtype=E4M3, seed=seed) for seed in range(3)), strict=True)
    for x in ours:
        x[:5], x[140:] = np.nan, np.nan
    result = attention(*ours, causal=True, offsets=tw.tensor(offsets))
    require_near(result[5:140], exact_packed(*theirs, offsets, causal=True)[0][5:140])


def test_packed_keys_with_offsets_of_their_own(real_device):
    offsets, key_offsets = [0, 70, 71, 71, 200, 400], [0, 128, 385, 390, 390, 511]
    ours, theirs = zip(*(given(n, 2, 16, dtype=E4M3, seed=n + i) for i, n in enumerate((400, 511, 511))), strict=True)
    result = attention(*ours, offsets=tw.tensor(offsets), key_offsets=tw.tensor(key_offsets))
    require_near(result, exact_packed(*theirs, offsets, key_offsets)[0])


@pytest.mark.parametrize("key_offsets", [[0, 90, 80], [0, -3, 100], [0, 50, 2**40]], ids=str)
def test_bad_offsets_are_a_fault(real_device, key_offsets):
    x = tw.ones((100, 1, 16), E4M3)
    with pytest.raises(tw.BoundsError):
        attention(x, x, x, offsets=tw.tensor([0, 50, 100]), key_offsets=tw.tensor(key_offsets)).numpy()


@pytest.mark.parametrize(
    ("score", "dtype"), [(0, E4M3), (448, E4M3), (-448, E4M3), (4096, E5M2), (57344, E5M2)], ids=str
)
@pytest.mark.parametrize("queries", [70, 190])
def test_equal_scores_of_any_size_give_the_mean_of_the_values(real_device, queries, score, dtype):
    q, k = tw.full((1, 1, queries, 32), abs(score), dtype), tw.full((1, 1, 200, 32), score, dtype)
    v, values = given(1, 1, 200, 64, dtype=dtype)
    mean = values.mean(2, keepdim=True).expand(1, 1, queries, 64)
    np.testing.assert_allclose(attention(q, k, v).numpy().astype(np.float64), mean, rtol=2**-4, atol=1e-3)


@pytest.mark.parametrize("scale", [np.log(2), 1e4])
def test_rows_that_see_no_key_beside_sharp_ones(real_device, scale):
    ours, theirs = inputs((1, 1), 190, 140, 32, 64)
    options = {"causal": True, "align": "end", "scale": scale}
    found, expected = attention(*ours, **options).numpy().astype(np.float64), exact(*theirs, **options)[0].numpy()
    assert not found[:, :, :50].any()
    assert np.isclose(found, expected, atol=0.12).all(-1).mean() > 0.97  # 14 bits may reorder scores that nearly tie


def test_a_long_sum_far_from_zero_keeps_its_terms(real_device):
    """Tensor cores that held the sum would drop the later values, which are under 2⁻¹⁴ of it."""
    keys = 1024 if real_device == "cpu" else 32768
    q, k = tw.zeros((1, 1, 128, 32), E4M3), tw.zeros((1, 1, keys, 32), E4M3)
    assert (attention(q, k, tw.full(k.shape, 240, E4M3)) == 240).all()


def test_many_small_weights_still_count(real_device):
    """Each is 2⁻¹² of the greatest, and so under float8's least number unless it is lifted."""
    k, v = np.zeros((1, 1, 1025, 32)), np.ones((1, 1, 1025, 32))
    k[0, 0, 0, 0], v[0, 0, 0] = 12, 0
    result = attention(tw.ones((1, 1, 70, 32), E4M3), tw.tensor(k, E4M3), tw.tensor(v, E4M3), scale=np.log(2))
    np.testing.assert_allclose(result.numpy().astype(np.float64), 0.2, rtol=0.01)


def test_strides_and_empty_tensors(real_device):
    ours, theirs = inputs((2, 2), 70, 70, 32)
    views = (x.permute(3, 1, 0, 2).copy().permute(2, 1, 3, 0)[:, :, 1:, 1:] for x in ours)
    require_near(attention(*views), exact(*(x[:, :, 1:, 1:] for x in theirs))[0])
    q, k, v = ours
    assert attention(q[:, :, :0], k, v).shape == (1, 2, 0, 32)
    assert not attention(q, k[:, :, :0], v[:, :, :0]).any()


def test_the_result_and_the_gradients_have_the_inputs_type_by_default(real_device):
    q, k, v, grad = (torch.randn(1, 2, 70, 32, device=real_device).to(torch.float8_e4m3fn) for _ in range(4))
    ours, theirs = ([x.detach().to(dtype).requires_grad_() for x in (q, k, v)] for dtype in (q.dtype, torch.float64))
    result, expected = ops.attention(*ours), torch.nn.functional.scaled_dot_product_attention(*theirs)
    found = result, *torch.autograd.grad(result, ours, grad), *ops.attention_backward(grad, q, k, v)
    for x, wanted in zip(found, (expected, *torch.autograd.grad(expected, theirs, grad.double()) * 2), strict=True):
        assert x.dtype == q.dtype
        assert (x.double() - wanted).norm() < 0.06 * wanted.norm()
    with torch.autocast(real_device, torch.float16):
        assert ops.attention(q, k, v).dtype == torch.float16


def test_pytorch_traces_a_wider_result(real_device):
    q = torch.randn(1, 2, 70, 32, device=real_device).to(torch.float8_e4m3fn)
    eager = ops.attention(q, q, q, dtype=torch.bfloat16)
    assert eager.dtype == torch.bfloat16
    compiled = torch.compile(ops.attention, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(q, q, q, dtype=torch.bfloat16), eager)
    grad = eager.to(q.dtype)
    for wide, narrow in zip(*(ops.attention_backward(each, q, q, q) for each in (grad.bfloat16(), grad)), strict=True):
        assert torch.equal(wide.float(), narrow.float())
    with pytest.raises(TypeError, match="floats of one type"):
        ops.attention(q, q, eager)
    with pytest.raises(TypeError, match="widens a float8 result"):
        ops.attention(eager, eager, eager, dtype=torch.float32)
