"""Host time of launches and of small operations, beside Triton and PyTorch. The GPU is never what limits them."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import kernels
import torch
import triton
import triton.language as tl
import triton_peers
from harness import Figure, Run, host_seconds, rehearsed, require_close
from torch.nn import functional

import tilewright as tw
from tilewright import ops

_ROUNDS, _CALLS = 21, 500
_NEW = _ROUNDS * (_CALLS + 1) + 100  # as many calls as one entrant makes


def compared(name: str, ours: Run, peer_name: str, peer: Run, target: float | None, calls: int = _CALLS) -> Figure:
    seconds = host_seconds([ours, peer], _ROUNDS, calls, torch.cuda.synchronize)
    return Figure(name, "us", seconds[0] * 1e6, peer_name, seconds[1] * 1e6, target)


def vectors(length: int) -> list[torch.Tensor]:
    return [torch.randn(length, device="cuda") for _ in range(3)]


def triton_add(c: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    n = c.numel()
    triton_peers.add[((n + 255) // 256,)](c, a, b, n, 256)


def our_add(c: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    kernels.add(tw.partition(c, 256), a, b)


def on_new_lengths(add: Callable[..., None]) -> Run:
    """Each call has a length that no earlier one had. The views are made beforehand."""
    c, a, b = vectors(1000 + _NEW)
    views = iter([(c[:n], a[:n], b[:n]) for n in range(1000, 1000 + _NEW)])
    for _ in range(99):
        add(*next(views))
    c.zero_()
    add(*(last := next(views)))
    require_close("add", last[0], last[1] + last[2], 0)
    return lambda: add(*next(views))


def seen_before() -> Iterator[Figure]:
    c, a, b = vectors(1024)
    z, x, y = tw.zeros(1024), tw.randn(1024), tw.randn(1024)
    ours = z.partition(256)
    for _ in range(3):
        our_add(c, a, b), kernels.add(ours, a, y)
    require_close("add", c, a + b, 0), require_close("add", z.numpy(), a.cpu().numpy() + y.numpy(), 0)

    def peer() -> None:
        triton_peers.add[(4,)](c, a, b, 1024, 256)

    yield compared("a launch seen before", lambda: kernels.add(tw.partition(c, 256), a, b), "Triton", peer, 1.5)
    yield compared("our tensors with PyTorch's", lambda: kernels.add(z.partition(256), a, y), "Triton", peer, 1.0)
    yield compared("our tensors", lambda: kernels.add(z.partition(256), x, y), "Triton", peer, 1.7)
    name = "our tensors, the partition made once"
    yield compared(name, lambda: kernels.add(ours, x, y), "torch.add", lambda: torch.add(a, b, out=c), 1.1)
    require_close("add", z.numpy(), x.numpy() + y.numpy(), 0)


@tw.kernel
def shifted(y: tw.Out, x: tw.In, start: int):
    y.store(x.load(start + y.offset[0], y.shape))


@triton.jit
def triton_shifted(y, x, start, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + start + i, mask=start + i < n, other=0))


def never_seen() -> Iterator[Figure]:
    yield compared("a shape never seen before", on_new_lengths(our_add), "Triton", on_new_lengths(triton_add), 1.0)

    y, x = torch.empty(1024, device="cuda"), torch.randn(1024 + _NEW, device="cuda")
    own, theirs, n = itertools.count(), itertools.count(), x.numel()
    runs = [
        lambda: shifted(tw.partition(y, 256), x, next(own)),
        lambda: triton_shifted[(4,)](y, x, next(theirs), n, 256),
    ]
    for run, start in itertools.product(runs, range(99)):
        run()
        require_close("shifted", y, x[start : start + 1024], 0)
    yield compared("an integer never seen before", runs[0], "Triton", runs[1], 1.0)

    tuned = tw.autotune(z=[256, 1024])(kernels.add)
    peer = triton.autotune([triton.Config({"BLOCK": size}) for size in (256, 1024)], key=[])(triton_peers.add)

    def tuned_peer(c: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
        n = c.numel()
        peer[lambda chosen: ((n + chosen["BLOCK"] - 1) // chosen["BLOCK"],)](c, a, b, n)

    yield compared("the same shapes, both autotuned", on_new_lengths(tuned), "Triton", on_new_lengths(tuned_peer), 1.0)


@tw.kernel
def doubled(y: tw.Out, x: tw.In):
    y.store(2 * x.load_like(y))


def splits() -> Iterator[Figure]:
    """The peer leaves the search for a block's segment to its kernel, so it is a plain launch."""
    c, a, b = vectors(1024)
    offsets = torch.tensor([0, 100, 1024], device="cuda")
    pieces = tw.partition(c, 256, splits=offsets)
    doubled(pieces, a)
    require_close("doubled", c, 2 * a, 0)
    for name, run in (
        ("a launch with splits, the partition made once", lambda: doubled(pieces, a)),
        ("the same, with new splits each time", lambda: doubled(tw.partition(c, 256, splits=offsets), a)),
    ):
        tw.synchronize()
        yield compared(name, run, "Triton", lambda: triton_add(c, a, b), None, 100)
    tw.synchronize()


def with_backward(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Callable[[], Any]:
    leaves = [x.clone().requires_grad_() for x in inputs]
    grad = inputs[0].flip(-1)
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)


@rehearsed()
def small_operations() -> Iterator[Figure]:
    x, w, matrix, q, k, v = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for shape in ((2, 32, 1024), 1024, (256, 256), *[(1, 8, 128, 64)] * 3)
    )
    cases = {
        "rms_norm": (ops.rms_norm, lambda x, w: functional.rms_norm(x, (1024,), w, 1e-6), (x, w)),
        "matmul": (ops.matmul, torch.matmul, (matrix, matrix)),
        "attention": (
            lambda q, k, v: ops.attention(q, k, v, causal=True),
            lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
            (q, k, v),
        ),
    }
    for name, (ours, peer, inputs) in cases.items():
        require_close(name, ours(*inputs).float(), peer(*inputs).float(), 1e-2)
        runs = [lambda function=function, inputs=inputs: function(*inputs) for function in (ours, peer)]
        yield compared(f"ops.{name}, small", runs[0], "PyTorch", runs[1], 0.7, 200)
        runs = [with_backward(function, *inputs) for function in (ours, peer)]
        for found, expected in zip(runs[0](), runs[1](), strict=True):
            require_close(f"{name}'s gradient", found.float(), expected.float(), 2e-2)
        target = None if name == "matmul" else 0.6
        yield compared(f"ops.{name} with its backward pass", runs[0], "PyTorch", runs[1], target, 50)


BENCHMARKS = [seen_before, never_seen, splits, small_operations]
