"""Two kernels that are right, and two that are not."""

import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import ops


@tw.kernel
def add(z: tw.Out, x: tw.In, y: tw.In) -> None:
    z.store(x.load_like(z) + y.load_like(z))


@tw.thread_kernel(threads=64)
def reverse(out: tw.Out, x: tw.In) -> None:
    t = tw.this_block().rank
    staged = tw.shared(64, x.dtype)
    staged[t] = x[t]
    out[t] = staged[63 - t]


def _matches(title: str, result: tw.Tensor, expected: Any, tolerance: float) -> bool:
    error = np.linalg.norm(result.numpy().astype(np.float64) - expected) / np.linalg.norm(expected)
    print(f"{title}: {'matches NumPy' if error < tolerance else 'IS WRONG'}, with a relative error of {error:.1e}")
    return bool(error < tolerance)


def _is_stopped(title: str, mistake: Callable[[], Any], kind: type[Exception]) -> bool:
    try:
        mistake()
    except kind as error:
        print(f"{title} is a {kind.__name__}:\n{textwrap.indent(str(error), '    ')}")
        return True
    print(f"{title} WAS NOT STOPPED")
    return False


def run() -> bool:
    """Return whether each kernel behaved. The right ones come last, to show that the device is still usable."""
    x, y, z = tw.randn(100_000, seed=1), tw.randn(100_000, seed=2), tw.zeros(100_000)
    a, b = tw.randn((500, 200), tw.bfloat16, seed=3), tw.randn((200, 600), tw.bfloat16, seed=4)
    print("Running on", "the simulator" if z.device == "cpu" else z.device)
    outcomes = [
        _is_stopped("A missing barrier", lambda: reverse(z[:64].partition(64), x), tw.RaceError),
        _is_stopped("Row 500 of 500", lambda: ops.embedding(tw.tensor([500]), a).numpy(), tw.BoundsError),
    ]
    add(z.partition(256), x, y)
    outcomes.append(_matches("add, 100,000 float32", z, x.numpy() + y.numpy(), 1e-7))
    exact = a.numpy().astype(np.float64) @ b.numpy().astype(np.float64)
    outcomes.append(_matches("matmul, 500 x 600 x 200 bfloat16", ops.matmul(a, b), exact, 4e-3))
    return all(outcomes)
