"""`ops.quantized_matmul` against float64 on the weights that the codes stand for."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops


def pack(fields, bits):
    """Along the last axis."""
    count = 32 // bits
    padded = np.pad(fields, [(0, 0), (0, -fields.shape[1] % count)]).astype(np.uint32)
    return sum(padded[:, i::count] << np.uint32(i * bits) for i in range(count)).view(np.int32)


def quantized(k, n, size, bits=4, format="gptq", g_idx=None, scales=tw.float16):
    """Random weights, with every zero point: the operation's three tensors, and what they stand for."""
    generator, groups = np.random.default_rng([k, n, size]), -(-k // size)
    codes, zeros = generator.integers(2**bits, size=(k, n)), generator.integers(2**bits, size=(groups, n))
    scale = (generator.uniform(-1, 1, (groups, n)) / 2**bits).astype(scales.numpy)
    qzeros = pack(zeros, bits) - pack(np.full_like(zeros, format == "gptq"), bits)
    group = np.arange(k) // size if g_idx is None else g_idx
    tensors = [tw.tensor(np.ascontiguousarray(each)) for each in (pack(codes.T, bits).T, scale, qzeros)]
    return tensors, (codes - zeros[group]) * scale.astype(np.float64)[group]


def normal(shape, dtype):
    return tw.tensor(np.random.default_rng(0).normal(size=shape), dtype)


def wide(x):
    return x.numpy().astype(np.float64)


def check(x, tensors, exact, **options):
    """The error may be twice that of a product with the weights rounded to the type of `x`."""
    y = ops.quantized_matmul(x, *tensors, **options)
    expected, rounded = (wide(x) @ w.astype(np.float64) for w in (exact, exact.astype(x.dtype.numpy)))
    assert (y.shape, y.dtype) == (expected.shape, x.dtype)
    peer = np.linalg.norm(rounded.astype(x.dtype.numpy).astype(np.float64) - expected)
    assert np.linalg.norm(wide(y) - expected) <= max(2 * peer, 1e-6 * np.linalg.norm(expected))
    return y


@pytest.mark.parametrize(("m", "bits", "size"), [(3, 4, 128), (17, 8, 32), (40, 4, 128)])
def test_every_target(every_target, m, bits, size):
    x = normal((m, 320), tw.bfloat16)
    check(x, *quantized(320, 64, size, bits), bits=bits)


@pytest.mark.parametrize("m", [1, 33])
@pytest.mark.parametrize(("k", "size"), [(64, 16), (96, 32), (1280, 256), (200, 200), (480, 96), (32, 8)])
def test_the_size_of_a_group_follows_from_the_shapes(real_device, m, k, size):
    check(normal((m, k), tw.float16), *quantized(k, 20, size))


@pytest.mark.parametrize("size", [120, 128])
def test_a_size_that_is_in_doubt_must_be_given(real_device, size):
    x, (tensors, exact) = normal((2, 960), tw.float16), quantized(960, 8, size)
    with pytest.raises(ValueError, match="may have 120 or 128 each, so give `group_size`"):
        ops.quantized_matmul(x, *tensors)
    check(x, tensors, exact, group_size=size)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("format", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16, tw.float32], ids=str)
def test_each_code_less_each_zero_point_is_exact(real_device, bits, format, dtype):
    count = 2**bits
    codes, zeros = np.tile(np.arange(count), (count, 1)), np.arange(count)[None]
    qzeros = pack(zeros, bits) - pack(np.full_like(zeros, format == "gptq"), bits)
    tensors = tw.tensor(pack(codes, bits)).T, tw.ones((1, count), dtype), tw.tensor(qzeros)
    y = ops.quantized_matmul(tw.tensor(np.eye(count), dtype), *tensors, bits=bits, format=format, group_size=-1)
    np.testing.assert_array_equal(wide(y), codes.T - zeros)


def test_a_symmetric_checkpoint_s_sevens_mean_eight(real_device):
    qweight, qzeros = tw.full((1, 8), 0x0000_F980, tw.int32), tw.full((1, 1), 0x7777_7777, tw.int32)
    y = ops.quantized_matmul(tw.tensor(np.eye(4, 8), tw.float16), qweight, tw.ones((1, 8), tw.float16), qzeros)
    assert y[:, 0].tolist() == [-8, 0, 1, 7]


def test_groups_by_g_idx(real_device):
    g_idx = np.random.default_rng(0).permutation(96) // 32
    x, (tensors, exact) = normal((3, 96), tw.bfloat16), quantized(96, 24, 32, g_idx=g_idx)
    check(x, tensors, exact, g_idx=tw.tensor(g_idx, tw.int32))
    for wrong in (3, -1):
        with pytest.raises(tw.BoundsError, match=f"in `g_idx`, index {wrong} is out of range"):
            ops.quantized_matmul(x, *tensors, g_idx=tw.tensor([wrong, *g_idx[1:].tolist()])).numpy()


@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (0, 64), (2, 0, 64), (3, 0)], ids=str)
@pytest.mark.parametrize("n", [0, 9])
def test_any_shape(real_device, shape, n):
    check(normal(shape, tw.bfloat16), *quantized(shape[-1], n, 32, scales=tw.float32))


@pytest.mark.parametrize("m", [5, 70])
def test_any_strides(real_device, m):
    def misaligned(x):
        return tw.concatenate([x[:, :1], x], axis=1)[:, 1:]

    x, (tensors, exact) = normal((m, 256), tw.bfloat16), quantized(256, 80, 64)
    for view in (misaligned, lambda x: x.T.copy().T, lambda x: x[::-1, ::-1].copy()[::-1, ::-1]):
        check(view(x), map(view, tensors), exact)


@pytest.mark.parametrize("m", [4, 64])
def test_hard_inputs(real_device, m):
    (tensors, exact), noise = quantized(256, 16, 128), np.random.default_rng(0).normal(size=(m, 256))
    for data in (noise + 100, np.full_like(noise, 3e4), noise * 1e35, noise * 1e-30):
        check(tw.tensor(data, tw.bfloat16), tensors, exact)
    clean = ops.quantized_matmul(tw.tensor(noise, tw.bfloat16), *tensors)
    noise[0, -1], noise[1, 0] = np.nan, np.inf
    y = wide(ops.quantized_matmul(tw.tensor(noise, tw.bfloat16), *tensors))
    assert np.isnan(y[0]).all() and not np.isfinite(y[1]).any()
    np.testing.assert_array_equal(y[2:], wide(clean)[2:])


@pytest.mark.parametrize("m", [1, 16, 32, 48, 100, 600])
@pytest.mark.parametrize(
    ("k", "n", "size", "bits", "dtype"),
    [(1024, 12288, 128, 4, tw.bfloat16), (2560, 1000, 32, 4, tw.float16), (1024, 6144, 1024, 8, tw.bfloat16)],
    ids=str,
)
def test_large_products_give_the_same_bits_each_time(gpu, m, k, n, size, bits, dtype):
    x, (tensors, exact) = normal((m, k), dtype), quantized(k, n, size, bits)
    y = check(x, tensors, exact, bits=bits)
    assert all((ops.quantized_matmul(x, *tensors, bits=bits) == y).all() for _ in range(5))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bits": 3}, ValueError, "`bits` must be 4 or 8, not 3"),
        ({"bits": 8}, ValueError, r"with 8 bits, `x` must be \(..., K\) and `qweight` \(K / 4, N\)"),
        ({"format": "awq"}, ValueError, "`format` must be"),
        ({"group_size": 16}, ValueError, "64 rows are not 2 groups of 16"),
        ({"group_size": 0}, ValueError, "`group_size` must be positive"),
        ({"group_size": 32.0}, TypeError, "`group_size` must be an integer"),
        ({"x": np.zeros((2, 64), np.int32)}, TypeError, "`x` must hold floats"),
        ({"x": np.zeros((), np.float16)}, ValueError, "`x` must be"),
        ({"qweight": np.zeros((8, 16), np.uint8)}, TypeError, "`qweight` must be packed in int32"),
        ({"qweight": np.zeros((64, 2), np.int32)}, ValueError, r"not \(2, 64\) and \(64, 2\)"),
        ({"scales": np.zeros((16, 2), np.float16)}, ValueError, r"`scales` must be \(groups, 16\)"),
        ({"qzeros": np.zeros((2, 16), np.int32)}, ValueError, r"`qzeros` must have the shape \(2, 2\)"),
        ({"qzeros": None}, TypeError, "tensor"),
        ({"g_idx": np.zeros(8, np.int32)}, ValueError, r"`g_idx` must have the shape \(64,\)"),
        ({"g_idx": np.zeros(64)}, TypeError, "`g_idx` must hold integers"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_arguments(cpu, change, error, message):
    given = dict(zip(("qweight", "scales", "qzeros"), quantized(64, 16, 32)[0], strict=True))
    with pytest.raises(error, match=message):
        ops.quantized_matmul(**given | {"x": tw.zeros((2, 64), tw.float16)} | change)


def test_only_x_has_a_gradient(real_device):
    torch = pytest.importorskip("torch")
    tensors, exact = quantized(64, 16, 32)
    qweight, scales, qzeros = map(torch.from_dlpack, tensors)
    x = torch.ones(3, 64, dtype=torch.float16, device=real_device, requires_grad=True)
    ops.quantized_matmul(x, qweight, scales, qzeros).sum().backward()
    np.testing.assert_allclose(x.grad[0].cpu(), exact.sum(axis=1), atol=0.01)
    with pytest.raises(TypeError, match="detach `scales`"):
        ops.quantized_matmul(x, qweight, scales.requires_grad_(), qzeros).sum().backward()
