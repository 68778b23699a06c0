"""An operation's caller cannot choose its tiles, so they must fit the GPU with the least shared memory."""

import numpy as np
import pytest
from support import integers, normal

import tilewright as tw
from tilewright import ops
from tilewright.launch import simulated
from tilewright.runtime import devices
from tilewright.runtime.host import HostDevice

FLOATS = [tw.float8_e4m3fn, tw.bfloat16, tw.float32, tw.float64]


@pytest.fixture(params=["sm_89", "sm_90a"])
def lowered_only(request, monkeypatch):
    """Each launch is lowered for the target, which is where shared memory runs out, and runs nothing."""
    monkeypatch.setitem(devices.OPEN, "cpu", HostDevice(emulates=request.param))
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "cpu")
    spare_bytes = []

    def lower(variant, call):
        spare_bytes.append(variant.setting.target.shared_bytes - variant.lowered.shared_bytes)
        return lambda *sent: None

    monkeypatch.setattr(simulated, "on_emulator", lower)
    yield
    assert min(spare_bytes) >= 0


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_products_fit(lowered_only, dtype):
    a = tw.zeros((2048, 2048), dtype)
    ops.matmul(a, a), ops.matmul(a, a.T), a @ a, ops.grouped_matmul(a, a[None], tw.zeros(2, tw.int64))


@pytest.mark.parametrize("size", [128, 256])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_attention_fits(lowered_only, dtype, size):
    q, pages = tw.zeros((1, 64, 512, size), dtype), tw.zeros((1, 8), tw.int32)
    ops.attention_backward(q, q, q, q)
    ops.attention_backward(*[q[0]] * 4, offsets=tw.zeros(2, tw.int64))
    ops.paged_attention(q[:, :, 0], *[q.reshape(512, 64, 1, size)] * 2, pages, pages[0, :1])


@pytest.fixture
def sm_89(monkeypatch):
    monkeypatch.setitem(devices.OPEN, "cpu", HostDevice(emulates="sm_89"))
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "cpu")


def test_the_smaller_tiles_are_right(sm_89, monkeypatch):
    monkeypatch.setattr("tilewright.launch.targets.H100_MULTIPROCESSORS", 1)  # the tiles of a large product
    a, b = integers(128, 256, low=-1, high=2), integers(256, 256, low=0, high=2) * np.eye(256, dtype=np.int32)
    product = ops.matmul(*(tw.tensor(x, tw.float8_e4m3fn) for x in (a, b)))
    np.testing.assert_array_equal(product.numpy().astype(np.int32), a @ b)
    q, k, v = (np.random.default_rng(seed).normal(size=(1, 1, 20, 256)) for seed in range(3))
    e = np.exp(q @ k.mT / 16)
    np.testing.assert_allclose(ops.attention(*map(tw.tensor, (q, k, v))).numpy(), e / e.sum(-1, keepdims=True) @ v)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_attention_and_its_gradients_are_right_in_each_target_s_tiles(every_target, size):
    if every_target in ("cpu", "sm_90a") or (every_target == "sm_80" and size != 128):
        pytest.skip("other tests cover these, and simulating threads is slow")
    length = 300 if "cuda" in every_target else 70
    tensors, (g, q, k, v) = zip(*(normal(1, 1, length, size, dtype=tw.bfloat16, seed=i) for i in range(4)), strict=True)
    weights = np.exp(q @ k.mT / size**0.5) * np.tri(length)
    p = weights / weights.sum(-1, keepdims=True)
    ds = p * (g @ v.mT - (g * (p @ v)).sum(-1, keepdims=True)) / size**0.5
    results = ops.attention(*tensors[1:], causal=True), *ops.attention_backward(*tensors, causal=True)
    for result, exact in zip(results, (p @ v, ds @ k, ds.mT @ q, p.mT @ g), strict=True):
        assert np.linalg.norm(result.numpy().astype(np.float64) - exact) < 1e-2 * np.linalg.norm(exact)


def test_long_rows_fit_with_a_transposed_gradient_or_a_wider_weight(lowered_only):
    ops.softmax_backward(tw.zeros((4096, 64), tw.bfloat16).T, tw.zeros((64, 4096), tw.bfloat16))
    ops.softmax_backward(tw.zeros((64, 4096), tw.bfloat16), tw.zeros((4096, 64), tw.bfloat16).T)
    ops.rms_norm(tw.zeros((1, 140000)), tw.zeros(140000, tw.float64))
