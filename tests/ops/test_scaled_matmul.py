"""`ops.scaled_matmul` beside float64, with every kind of scale."""

import itertools

import numpy as np
import pytest
from support import integers

import tilewright as tw
from tilewright import ops

E4M3, E5M2 = tw.float8_e4m3fn, tw.float8_e5m2
KINDS = ["number", "tensor", "row", "run", "block"]


def scales_of(kind, rows, depth, seed):
    """Powers of two for a matrix of this shape, and the one that each element gets."""
    down, across = {"row": (1, depth), "run": (1, 128), "block": (128, 128)}.get(kind, (rows, depth))
    scales = 2.0 ** integers(tw.cdiv(rows, down), tw.cdiv(depth, across), low=-2, high=2, seed=seed)
    each = scales.repeat(down, 0).repeat(across, 1)[:rows, :depth]
    return scales.item() if kind == "number" else tw.tensor(scales, tw.float32), each


def check_exactly(m, k, n, kinds, types=(E4M3, E4M3), lay_out=lambda x: x):
    """Small whole numbers leave nothing to round, even in 14 bits."""
    a, b = integers(m, k, low=-4, high=5), integers(n, k, low=-4, high=5, seed=1)
    (a_scale, a_each), (b_scale, b_each) = scales_of(kinds[0], m, k, 2), scales_of(kinds[1], n, k, 3)
    left, right = (lay_out(tw.tensor(x, dtype)) for x, dtype in zip((a, b), types, strict=True))
    c = ops.scaled_matmul(left, right.T, a_scale, b_scale if kinds[1] == "number" else b_scale.T, dtype=tw.float32)
    np.testing.assert_array_equal(c.numpy(), (a * a_each) @ (b * b_each).T)


@pytest.mark.parametrize("kinds", list(itertools.product(KINDS, KINDS)), ids="-".join)
def test_every_pair_of_scales(real_device, kinds):
    check_exactly(130, 272, 200, kinds)


@pytest.mark.parametrize(("m", "types"), [(3, (E4M3, E4M3)), (70, (E5M2, E4M3))], ids=str)
def test_block_scales_on_every_target(every_target, m, types):
    check_exactly(m, 144, 64, ("run", "block"), types)


@pytest.mark.parametrize("kinds", [("run", "block"), ("block", "run"), ("run", "run"), ("row", "row")], ids="-".join)
@pytest.mark.parametrize("shape", [(1, 4096, 2000), (40, 8192, 512), (300, 1040, 4100), (4000, 640, 4090)], ids=str)
def test_each_size_of_tile(gpu, shape, kinds):
    check_exactly(*shape, kinds)


def off_by_one(x):
    wider = tw.zeros((x.shape[0], x.shape[1] + 16), x.dtype)
    wider[:, 1:-15] = x
    return wider[:, 1:-15]


LAYOUTS = {
    "transposed": lambda x: x.T.copy().T,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "misaligned": off_by_one,
}


@pytest.mark.parametrize("depth", [131, 256])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(real_device, layout, depth):
    check_exactly(67, depth, 129, ("run", "block"), (E4M3, E5M2), LAYOUTS[layout])


@pytest.mark.parametrize(("m", "k", "n"), [(0, 256, 8), (8, 256, 0), (8, 0, 8)])
def test_empty_matrices(real_device, m, k, n):
    scales = tw.ones((m, k // 128)), tw.ones((k // 128, tw.cdiv(n, 128)))
    c = ops.scaled_matmul(tw.ones((m, k), E4M3), tw.ones((k, n), E4M3), *scales)
    assert (c.shape, c.dtype, bool(c.any())) == ((m, n), tw.bfloat16, False)


@pytest.mark.parametrize("kind", ["number", "run"])
@pytest.mark.parametrize("mean", [0, 100])
def test_long_random_sums(real_device, kind, mean):
    """Tensor cores add 128 terms in about 14 bits. More would show far from zero."""
    rng, k = np.random.default_rng(0), 16384
    a, b = (tw.tensor(rng.standard_normal((rows, k)) * 8 + mean, E4M3) for rows in (5, 64))
    scale, each = scales_of(kind, 5, k, 1)
    left, right = a.numpy().astype(np.float64) * each, b.numpy().astype(np.float64).T * 0.3
    error = ops.scaled_matmul(a, b.T, scale, 0.3, dtype=tw.float32).numpy() - left @ right
    assert np.linalg.norm(error) < 2**-10 * np.linalg.norm(left @ right)


def test_nan_and_infinity_keep_to_their_rows_and_columns(real_device):
    a, b, a_scale, b_scale = np.ones((70, 200)), np.ones((200, 130)), np.ones((70, 2)), np.ones((2, 2))
    a[3, 199], a_scale[5, 0], b[0, 7], b_scale[1, 1] = np.nan, np.inf, -np.inf, np.nan
    c = ops.scaled_matmul(tw.tensor(a, E4M3), tw.tensor(b, E5M2), tw.tensor(a_scale), tw.tensor(b_scale))
    expected = np.full((70, 130), 200.0)
    expected[5], expected[:, 7], expected[3], expected[:, 128:] = np.inf, -np.inf, np.nan, np.nan
    expected[5, 7] = -np.inf
    np.testing.assert_array_equal(c.numpy().astype(np.float64), expected)


def test_bad_arguments(cpu):
    a, b = tw.ones((4, 256), E4M3), tw.ones((256, 384), E4M3)
    with pytest.raises(TypeError, match="`b` must be float8"):
        ops.scaled_matmul(a, b.astype(tw.bfloat16), 1, 1)
    with pytest.raises(ValueError, match=r"must be \(M, K\)"):
        ops.scaled_matmul(a, b.T, 1, 1)
    with pytest.raises(ValueError, match=r"`b_scale` must be .*\(1, 384\).*\(2, 384\).*\(2, 3\).*not \(3, 2\)"):
        ops.scaled_matmul(a, b, 1, tw.ones((3, 2)))
    with pytest.raises(ValueError, match=r"`a_scale` must be .*not \(4,\)"):
        ops.scaled_matmul(a, b, tw.ones(4), 1)
    with pytest.raises(TypeError, match="`a_scale` is int32"):
        ops.scaled_matmul(a, b, tw.ones((4, 1), tw.int32), 1)
    with pytest.raises(TypeError, match="a number or a tensor, not None"):
        ops.scaled_matmul(a, b, None, 1)
    with pytest.raises(TypeError, match="`dtype` must be one of"):
        ops.scaled_matmul(a, b, 1, 1, dtype=tw.int8)


def test_pytorch_s_tensors(real_device):
    torch = pytest.importorskip("torch")
    a, b = (torch.randint(-4, 5, (rows, 256), device=real_device).float() for rows in (5, 200))
    operands = a.to(torch.float8_e4m3fn), b.to(torch.float8_e5m2).T.contiguous()
    scales = torch.tensor(0.5, device=real_device), b[None, :, 0].bfloat16()
    for _ in range(5):  # the later calls replay a recording
        c = ops.scaled_matmul(*operands, *scales, dtype=torch.float16)
        assert torch.equal(c, (a @ b.T * scales[0] * scales[1]).half())
    with pytest.raises(TypeError, match="no backward pass"):
        ops.scaled_matmul(*operands, scales[0].requires_grad_(), 1)
