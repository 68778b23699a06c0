"""Arithmetic on tensors, beside PyTorch and CuPy."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from harness import Figure, device_seconds, host_seconds, require_close

import tilewright as tw

_COUNT, _SIDE = 1 << 28, 1 << 14
_PRODUCT_SIDE = 4096
# Each type, the error that its product may have, and its target.
_EXACT_PRODUCTS = [(torch.float32, 1e-5, 0.90), (torch.float64, 1e-13, 0.85), (torch.complex128, 1e-13, 0.80)]


def _permuted(x: Any) -> Any:
    return x.reshape(512, 512, 1024).permute(2, 0, 1)


def _square(x: Any) -> Any:
    return x.reshape(_SIDE, _SIDE)


def _assign(a: Any, b: Any) -> Any:
    a[...] = b
    return a


def _narrow(a: Any) -> Any:
    return a.astype(tw.bfloat16) if isinstance(a, tw.Tensor) else a.to(torch.bfloat16)


# Each works on our tensors and on PyTorch's: its name, the bytes that it moves for each element, and itself.
_BESIDE_PYTORCH: list[tuple[str, int, Callable[..., Any]]] = [
    ("a += s", 8, lambda a, b, double: operator.iadd(a, 1.5)),
    ("a *= b", 12, lambda a, b, double: operator.imul(a, b)),
    ("float32 *= float64", 16, lambda a, b, double: operator.imul(a, double)),
    ("sum", 4, lambda a, b, double: b.sum()),
    ("astype, float32 to bfloat16", 6, lambda a, b, double: _narrow(a)),
]
_BESIDE_A_COPY: list[tuple[str, int, Callable[..., Any], float]] = [
    ("a *= s, permuted 3-D", 8, lambda a, b, double: operator.imul(_permuted(a), 1.001), 0.90),
    ("a[...] = b.T, 16384^2", 8, lambda a, b, double: _assign(_square(a), _square(b).T), 0.80),
    ("a += b.T, 16384^2", 12, lambda a, b, double: operator.iadd(_square(a), _square(b).T), 0.80),
]


def arithmetic() -> Iterator[Figure]:
    a = torch.randn(_COUNT, device="cuda")
    b, double = (1 + torch.randn(_COUNT, device="cuda", dtype=dtype) / 100 for dtype in (torch.float32, torch.float64))
    ours = [tw.from_dlpack(x) for x in (a, b, double)]

    def checked(name: str, function: Callable[..., Any]) -> Callable[[], Any]:
        expected = function(a.clone(), b, double).double()
        require_close(name, torch.from_dlpack(function(*ours)).double(), expected, 1e-6)
        return functools.partial(function, *ours)

    for name, moved, function in _BESIDE_PYTORCH:
        seconds = device_seconds([checked(name, function), functools.partial(function, a, b, double)])
        speed, peer = (moved * _COUNT / t / 1e9 for t in seconds)
        yield Figure(f"{name}, 2^28", "GB/s", speed, "PyTorch", peer, 0.97)
    for name, moved, function, target in _BESIDE_A_COPY:
        seconds = device_seconds([checked(name, function), lambda: a.copy_(b)])
        yield Figure(name, "GB/s", moved * _COUNT / seconds[0] / 1e9, "a copy", 8 * _COUNT / seconds[1] / 1e9, target)


def _activation(a: Any, b: Any, c: Any) -> Any:
    return (tw.tanh if not isinstance(a, torch.Tensor) else torch.tanh)(a * b + c) * 0.5 + a


def _descent(a: Any, b: Any, c: Any) -> Any:
    r = a - 0.25 * b
    return r, (r * r).sum()


def _scaled_columns(a: Any, b: Any, c: Any) -> Any:
    r = a * b
    return r, r.sum(0)


# Each works on tiles and on PyTorch's tensors: its name, the bytes that it moves for each element, and its target.
_FUSED: list[tuple[str, int, Callable[..., Any], float]] = [
    ("tanh(a * b + c) * 0.5 + a", 16, _activation, 0.95),
    ("r = a - s * b; r, (r * r).sum()", 12, _descent, 0.90),
    ("r = a * b; r, r.sum(0)", 12, _scaled_columns, 0.80),
    ("(a * b).sum()", 8, lambda a, b, c: (a * b).sum(), 0.90),
    ("(a * b).sum(0)", 8, lambda a, b, c: (a * b).sum(0), 0.85),
    ("(a * b).sum(1)", 8, lambda a, b, c: (a * b).sum(1), 0.85),
]


def fusion() -> Iterator[Figure]:
    theirs = [torch.rand(_SIDE // 2, _SIDE, device="cuda") for _ in range(3)]
    ours, spare, count = [tw.from_dlpack(x) for x in theirs], torch.empty_like(theirs[0]), theirs[0].numel()
    for name, moved, function, target in _FUSED:
        fused = functools.partial(tw.fuse(function), *ours)
        results = (x if isinstance(x, tuple) else (x,) for x in (fused(), function(*theirs)))
        for found, expected in zip(*results, strict=True):
            require_close(name, torch.from_dlpack(found), expected, 1e-5)
        seconds = device_seconds([fused, lambda: spare.copy_(theirs[0])])
        speed, peer = moved * count / seconds[0] / 1e9, 8 * count / seconds[1] / 1e9
        yield Figure(f"{name}, fused, 2^27", "GB/s", speed, "a copy", peer, target)
    for axis in (None, 0, 1):
        name = f"var(a, {axis}), 2^27"
        variances = (
            functools.partial(tw.var, ours[0], axis),
            functools.partial(torch.var, theirs[0], axis, correction=0),
        )
        require_close(name, torch.from_dlpack(variances[0]()), variances[1](), 1e-5)
        speed, peer = (4 * count / t / 1e9 for t in device_seconds(variances))
        yield Figure(name, "GB/s", speed, "PyTorch", peer, 0.90)


def exact_products() -> Iterator[Figure]:
    """`@` in the types that cuBLAS, too, multiplies with all their bits."""
    for dtype, tolerance, target in _EXACT_PRODUCTS:
        a, b = (torch.randn(_PRODUCT_SIDE, _PRODUCT_SIDE, device="cuda", dtype=dtype) for _ in range(2))
        name = f"a @ b, {_PRODUCT_SIDE}^3 {str(dtype).removeprefix('torch.')}"
        ours = functools.partial(operator.matmul, tw.from_dlpack(a), tw.from_dlpack(b))
        cublas = functools.partial(operator.matmul, a, b)
        require_close(name, torch.from_dlpack(ours()).view(dtype.to_real()), cublas().view(dtype.to_real()), tolerance)
        flops = (8 if dtype.is_complex else 2) * _PRODUCT_SIDE**3
        speed, peer = (flops / t / 1e12 for t in device_seconds([ours, cublas], rounds=5, calls=4))
        yield Figure(name, "TFLOP/s", speed, "cuBLAS", peer, target)


def small_arithmetic() -> Iterator[Figure]:
    import cupy

    x, y = tw.randn(1024), tw.randn(1024)
    a, b = cupy.asarray(x.numpy()), cupy.asarray(y.numpy())
    require_close("x + y", (x + y).numpy(), (a + b).get(), 0)
    seconds = host_seconds([lambda: x + y, lambda: a + b], 21, 500, torch.cuda.synchronize)
    yield Figure("host time of x + y", "us", seconds[0] * 1e6, "CuPy", seconds[1] * 1e6, 1.0)


BENCHMARKS = [arithmetic, fusion, exact_products, small_arithmetic]
