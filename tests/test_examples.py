import importlib

import numpy as np
import pytest
from kernels import add, attention, matmul, softmax
from support import ROOT, normal, output_of

import tilewright as tw
from tilewright.launch.targets import destination_of
from tilewright.runtime.devices import get_device


@pytest.mark.parametrize(("length", "piece"), [(1000, 256), (1, 256), (1023, 1024), (5000, 2048), (77, 1), (64, 8)])
def test_add(device, length, piece):
    (x, a), (y, b), z = normal(length), normal(length, seed=1), tw.zeros(length)
    add(z.partition(piece), x, y)
    np.testing.assert_array_equal(z.numpy(), (a + b).astype(np.float32))


@pytest.mark.parametrize("dtype", [tw.float32, tw.bfloat16])
@pytest.mark.parametrize("width", [1, 7, 200, 1001, 5000])
def test_softmax(device, dtype, width):
    (x, values), y = normal(3, width, dtype=dtype), tw.zeros((3, width), dtype)
    softmax(y.partition((1, tw.next_power_of_2(width))), x)
    expected = np.exp(values) / np.exp(values).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(y.numpy().astype(float), expected, rtol=2e-6 if dtype is tw.float32 else 4e-3)


def test_matmul(every_target):
    (a, x), (b, y) = normal(200, 328, dtype=tw.bfloat16), normal(328, 520, dtype=tw.bfloat16)
    c = tw.zeros((200, 520), tw.bfloat16)
    matmul(c.partition((128, 256)), a, b)
    np.testing.assert_allclose(c.numpy().astype(float), x @ y, rtol=4e-3, atol=1e-3)


def reference_attention(q, k, v, causal):
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[-1])
    weights = np.exp(scores) * (np.tri(*scores.shape[2:]) if causal else 1)
    return weights / weights.sum(axis=-1, keepdims=True) @ v


@pytest.mark.parametrize(
    ("dtype", "length", "width", "rows", "causal"),
    [
        (tw.bfloat16, 300, 128, 128, True),
        (tw.bfloat16, 200, 128, 128, False),
        (tw.float16, 130, 64, 64, True),
        (tw.float16, 40, 32, 16, False),
        (tw.float32, 70, 32, 32, True),
        (tw.float32, 60, 128, 128, False),
    ],
)
def test_attention(every_target, dtype, length, width, rows, causal):
    tensors, values = zip(*(normal(1, 2, length, width, dtype=dtype, seed=seed) for seed in range(3)), strict=True)
    o = tw.zeros(tensors[0].shape, dtype)
    is_tight = dtype is tw.float32 and destination_of(get_device()).target.shared_kib < 128
    attention(o.partition((1, 1, rows, width)), *tensors, width**-0.5, CAUSAL=causal, BN=32 if is_tight else 128)
    tolerance = {tw.bfloat16: 2e-2, tw.float16: 3e-3, tw.float32: 1e-5}[dtype]
    np.testing.assert_allclose(o.numpy().astype(float), reference_attention(*values, causal), atol=tolerance)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_reads_and_writes_nothing_around_its_tensors(every_target, causal):
    def surrounded(value):
        whole = tw.full((1, 3, 64, 128), np.nan, tw.bfloat16)
        whole[:, 1:2, 2:62] = value
        return whole, whole[:, 1:2, 2:62]

    whole, o = surrounded(0)
    attention(o.partition((1, 1, 128, 128)), *(surrounded(1)[1] for _ in range(3)), 0.1, CAUSAL=causal)
    assert (o.numpy() == 1).all()
    assert np.isnan(whole.numpy().astype(float)).sum() == whole.size - o.size


def test_the_demo_checks_itself(real_device):
    assert output_of(ROOT / "examples" / "demo.py").count("matches NumPy") == 4


@pytest.mark.parametrize("name", ["conjugate_gradients", "matrix_product_state"])
def test_an_example_on_tensors_checks_itself(real_device, name, capsys):
    assert importlib.import_module(name).main() and "matches NumPy" in capsys.readouterr().out
