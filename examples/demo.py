"""Runs the kernels of kernels.py, on the GPU if there is one, and checks each against NumPy."""

import sys

import numpy as np
from kernels import add, attention, matmul, softmax

import tilewright as tw


def exact(tensor: tw.Tensor) -> np.ndarray:
    return tensor.numpy().astype(np.float64)


def numpy_softmax(x: np.ndarray) -> np.ndarray:
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def check(title: str, result: tw.Tensor, expected: np.ndarray, tolerance: float) -> bool:
    error = np.linalg.norm(exact(result) - expected) / np.linalg.norm(expected)
    print(f"{title:46}{'matches NumPy' if error < tolerance else 'IS WRONG'} (relative error {error:.1e})")
    return bool(error < tolerance)


def main() -> bool:
    x, y, z = tw.randn(1_000_003, seed=1), tw.randn(1_000_003, seed=2), tw.zeros(1_000_003)
    print("Running on", "the simulator" if z.device == "cpu" else z.device)
    add(z.partition(256), x, y)
    right = check("add, 1,000,003 float32", z, exact(x) + exact(y), 1e-7)

    x, y = tw.randn((300, 5000), seed=3), tw.zeros((300, 5000))
    softmax(y.partition((1, x.shape[1])), x)
    right &= check("softmax, 300 x 5000 float32", y, numpy_softmax(exact(x)), 1e-6)

    a, b = tw.randn((1000, 520), tw.bfloat16, seed=4), tw.randn((520, 776), tw.bfloat16, seed=5)
    c = tw.zeros((1000, 776), tw.bfloat16)
    matmul(c.partition((128, 256)), a, b)
    right &= check("matmul, 1000 x 776 x 520 bfloat16", c, exact(a) @ exact(b), 4e-3)

    q, k, v = (tw.randn((2, 3, 500, 128), tw.bfloat16, seed=seed) for seed in (6, 7, 8))
    o = tw.zeros(q.shape, tw.bfloat16)
    attention(o.partition((1, 1, 128, 128)), q, k, v, 128**-0.5, CAUSAL=True)
    scores = np.where(np.tri(500, dtype=bool), exact(q) @ exact(k).swapaxes(2, 3) * 128**-0.5, -np.inf)
    return right & check("causal attention, 2 x 3 x 500 x 128 bfloat16", o, numpy_softmax(scores) @ exact(v), 8e-3)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
