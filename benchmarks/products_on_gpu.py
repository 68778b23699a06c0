"""Matrix products and attention, plain and fused, beside the vendor's libraries, Triton and FlexAttention."""

import contextlib
import functools
import itertools
import statistics
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import first_drafts
import fused
import kernels
import numpy as np
import torch
import triton_peers
from harness import Figure, Run, device_seconds, rehearsed, require_close
from kernels_on_gpu import checked, launcher, random
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel
from torch.nn.functional import gelu, scaled_dot_product_attention, silu
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw
from tilewright.abi import TensorMap
from tilewright.runtime.devices import get_device

TUNED_SHAPES = [
    (2048, 2048, 2048), (5000, 5000, 5000), (4096, 14336, 4096), (4096, 4096, 14336), (8192, 8192, 512),
    (1024, 1024, 8192), (16, 14336, 4096),
]  # fmt: skip


def versus(
    name: str, flops: float, ours: Run, peers: dict[str, list[Run]], target: float | None, rounds: int = 9
) -> list[Figure]:
    """One figure for each peer, at the best of its entrants."""
    speed, *speeds = (flops / t / 1e12 for t in device_seconds([ours, *itertools.chain(*peers.values())], rounds))
    remaining = iter(speeds)
    return [
        Figure(name, "TFLOP/s", speed, peer, max(itertools.islice(remaining, len(runs))), target)
        for peer, runs in peers.items()
    ]


def reference_gemm(c: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> Run:
    """The unchecked kernel of reference/gemm.cu, which prices safety."""
    folder, device = Path(__file__).with_name("reference"), get_device("cuda")
    registers, outputs = (", ".join(map(form.format, range(128))) for form in ("%{}", '"+f"(d[{}])'))
    product = (
        'DEV void mma_256_transposed(float (&d)[128], u64 a, u64 b, int keep) { asm volatile("{.reg .pred p; '
        f"setp.ne.b32 p, %130, 0; wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {{{registers}}}, "
        f'%128, %129, p, 1, 1, 0, 1;}}" : {outputs} : "l"(a), "l"(b), "r"(keep)); }}\n'
    )
    source = "#define CLUSTER 2\n" + (folder / "hopper.cuh").read_text() + product + (folder / "gemm.cu").read_text()
    maps = []
    for t, rows in ((a, 128), (b, 64), (c, 64)):
        encode = device.map_encoder(2, TensorMap("", (1, 0), (64, rows), 128))
        maps.append(np.void(encode(t.data_ptr(), struct.pack("2Q", *t.shape[::-1]), struct.pack("Q", 2 * t.stride(0)))))
    kernel = tw.unsafe.load_cuda(source, "gemm").using(
        grid=device.multiprocessors, threads=384, shared_bytes=224 * 1024 + 64
    )
    return functools.partial(kernel, *maps, *c.shape, a.shape[1])


@rehearsed()
def matmul() -> Iterator[Figure]:
    for n in (4096, 8192):
        c, a, b = (random(n, n) for _ in range(3))
        ours, reference = (
            checked("matmul", run, c, a.float() @ b.float(), 4e-3)
            for run in (launcher(kernels.matmul, c, (128, 256), a, b), reference_gemm(c, a, b))
        )
        peers = {"cuBLAS": [functools.partial(torch.matmul, a, b, out=c)], "reference": [reference]}
        yield from versus(f"matmul, {n}^3", 2 * n**3, ours, peers, 0.99)
    c, a, b = (random(4096, 4096, dtype=torch.float32) for _ in range(3))
    ours = checked("matmul", launcher(kernels.matmul, c, (128, 128), a, b), c, a @ b, 1e-5)
    yield from versus(
        "matmul, 4096^3 float32", 2 * 4096**3, ours, {"cuBLAS": [lambda: torch.matmul(a, b, out=c)]}, None
    )


@rehearsed()
def departures() -> Iterator[Figure]:
    """The peer computes only the plain product, and only that product's arithmetic is counted."""

    def beside_plain(name: str, ours: Run, target: float | None) -> list[Figure]:
        return versus(name, 2 * n**3, ours, {"cuBLAS": [functools.partial(torch.matmul, a, b, out=spare)]}, target)

    n = 8192
    c, spare, a, b = (random(n, n) for _ in range(4))
    u, v = random(n, 64), random(64, n)
    ours = launcher(first_drafts.with_low_rank_term, c, (128, 256), a, b, u, v)
    checked("second loop", ours, c, a.float() @ b.float() + u.float() @ v.float(), 4e-3)
    yield from beside_plain(f"matmul, {n}^3, then a loop with K = 64", ours, 0.93)

    n = 4096
    c, spare, a, b = (random(n, n) for _ in range(4))
    product = a.float() @ b.float()
    ours = checked("acc -= a @ b", launcher(first_drafts.negated, c, (128, 256), a, b), c, -product, 4e-3)
    yield from beside_plain(f"acc -= a @ b, {n}^3", ours, 0.90)

    c.copy_(64 * random(n, n))
    ours, expected = launcher(first_drafts.added_to_output, c, (128, 256), a, b), product + c
    ours()
    require_close("acc + c.load()", c.float(), expected, 4e-3)
    yield from beside_plain(f"c.store(acc + c.load()), {n}^3", ours, 0.90)

    rows, taller = torch.randperm(n, device="cuda", dtype=torch.int32), random(n + 16, n)
    ours = checked("gathered", launcher(first_drafts.gathered, c, (128, 256), a, b, rows), c, product[rows], 4e-3)
    yield from beside_plain(f"a[rows] @ b, {n}^3", ours, 0.93)

    ours = launcher(first_drafts.sliced, c, (128, 256), taller, b, start=5, stop=n + 5)
    checked("sliced", ours, c, taller[5 : n + 5].float() @ b.float(), 4e-3)
    yield from beside_plain(f"a[start:stop] @ b, {n}^3", ours, 0.97)

    wide, tall = random(n, 2 * n), random(2 * n, n)
    keep = torch.rand(n // 128, 2 * n // 64, device="cuda").argsort() < n // 64
    kept = wide * keep.repeat_interleave(128, 0).repeat_interleave(64, 1)
    ours = launcher(first_drafts.block_sparse, c, (128, 256), wide, tall, keep)
    checked("block-sparse", ours, c, kept.float() @ tall.float(), 4e-3)
    yield from beside_plain(f"{n} x {n} x {2 * n}, skipping half of a's tiles", ours, None)


def compile_for_tuning(c: tuple[int, int], BK: int = 64, **hints: int) -> None:
    """One configuration, for every shape. Tuning itself cannot be rehearsed, since its choices are stored."""
    empty = functools.partial(torch.empty, device="cuda", dtype=torch.bfloat16)
    for (m, n, k), transposed in itertools.product(TUNED_SHAPES, (False, True)):
        out, a, b = map(tw.from_dlpack, (empty(m, n), empty(m, k), empty(n, k).T if transposed else empty(k, n)))
        with contextlib.suppress(tw.CompileError):
            kernels.matmul.using(**hints).compile(out.partition(c), a, b, BK)


@rehearsed(*(functools.partial(compile_for_tuning, **configuration) for configuration in fused.CONFIGURATIONS))
def tuned() -> Iterator[Figure]:
    figures = []
    for (m, n, k), transposed in itertools.product(TUNED_SHAPES, (False, True)):
        c, a, b = random(m, n), random(m, k), random(n, k).T if transposed else random(k, n)
        ours = functools.partial(fused.tuned_matmul, *map(tw.from_dlpack, (c, a, b)))
        checked("matmul", ours, c, a.float() @ b.float(), 4e-3)
        name, peer = (
            f"tuned, {m} x {n} x {k}{', B transposed' * transposed}",
            functools.partial(torch.matmul, a, b, out=c),
        )
        figures += versus(name, 2 * m * n * k, ours, {"cuBLAS": [peer]}, 0.80)
        yield figures[-1]
    ours, peer = (
        statistics.geometric_mean(column) for column in zip(*((f.ours, f.peer) for f in figures), strict=True)
    )
    yield Figure("tuned, geometric mean", "TFLOP/s", ours, "cuBLAS", peer, 0.95)


@rehearsed()
def float8() -> Iterator[Figure]:
    n, one = 8192, torch.ones((), device="cuda")
    c, a, b = random(n, n), random(n, n).to(torch.float8_e4m3fn), random(n, n).to(torch.float8_e4m3fn).T
    ours = checked("float8", launcher(kernels.matmul, c, (128, 256), a, b, BK=128), c, a.float() @ b.float(), 4e-3)
    peer = functools.partial(torch._scaled_mm, a, b, one, one, out_dtype=torch.bfloat16, out=c)
    yield from versus(f"matmul, {n}^3 float8", 2 * n**3, ours, {"_scaled_mm": [peer]}, 0.90)


def exact_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: object) -> torch.Tensor:
    return scaled_dot_product_attention(q.float(), k.float(), v.float(), **options)


@rehearsed()
def attention() -> Iterator[Figure]:
    for (length, size), causal in itertools.product(
        ((4096, 128), (4096, 64), (1000, 128), (16384, 128)), (False, True)
    ):
        o, q, k, v = (random(4, 16, length, size) for _ in range(4))
        ours = launcher(kernels.attention, o, (1, 1, 128, size), q, k, v, scale=size**-0.5, CAUSAL=causal)
        checked("attention", ours, o[-1], exact_attention(q[-1:], k[-1:], v[-1:], is_causal=causal)[0], 8e-3)
        name, flops = (
            f"attention, 4 x 16 x {length} x {size}{', causal' * causal}",
            256 * length**2 * size / (1 + causal),
        )
        peer = functools.partial(scaled_dot_product_attention, q, k, v, is_causal=causal)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            figures = versus(
                name,
                flops,
                ours,
                {"cuDNN": [peer]},
                1.0 if (length, size) == (4096, 128) else 0.9,
                3 if length > 4096 else 9,
            )
        yield from figures


def triton_entrants(
    kind: str, c: torch.Tensor, a: torch.Tensor, b: torch.Tensor, other: torch.Tensor, shapes: list
) -> list[Run]:
    """`shapes` has a tile's M and N, the stages, the warps, and the blocks for each multiprocessor.

    Triton 3.6 fails to compile this kernel with `warp_specialize`.
    """
    runs = []
    for bm, bn, stages, warps, blocks in shapes:
        described = [(c, [bm, bn // 2]), (a, [bm, 64]), (b.T, [bn, 64]) if "int8" in kind else (b, [64, bn])]
        args = [TensorDescriptor.from_tensor(*pair) for pair in described]
        args.append(TensorDescriptor.from_tensor(other, [64, bn]) if kind == "swiglu" else other)
        kernel = triton_peers.fused_product[(blocks * get_device("cuda").multiprocessors,)]
        for flatten in (False, True)[: 3 - blocks]:
            constants, options = (kind, bm, bn, 64, flatten), {"num_warps": warps, "num_stages": stages}
            runs.append(functools.partial(kernel, *args, *c.shape, a.shape[1], *constants, **options))
    return runs


def some_fusions(chosen: slice) -> Iterator[Figure]:
    n = 4096
    c, x, w, other, bias = random(n, n), random(n, n), random(n, n) / 64, random(n, n) / 64, random(n)
    whole, scales = torch.randint(-128, 128, (n, n), dtype=torch.int8, device="cuda").T, random(n) / 4096
    wide = [(128, 256, 4, 8, 1), (128, 128, 3, 4, 2)]
    for name, kernel, piece, weights, extra, meaning, kinds in (
        ("matmul, bias and GELU", fused.linear_gelu, (128, 256), w, bias, lambda x, w, b: gelu(x @ w + b),
         {"gelu": wide}),
        ("silu(x @ w1) * (x @ w2)", fused.swiglu, (128, 128), w, other, lambda x, w, u: silu(x @ w) * (x @ u),
         {"swiglu": [(128, 128, 4, 8, 1), (64, 128, 2, 4, 2)]}),
        ("int8 weights, scaled", fused.dequantised_matmul, (256, 128), whole, scales, lambda x, w, s: x @ (w * s),
         {"int8": wide[:1], "int8 from registers": [(256, 128, 4, 8, 1), (128, 128, 3, 4, 2)]}),
    )[chosen]:  # fmt: skip
        expected = meaning(x.float(), weights.float(), extra.float())
        runs = [run for kind, shapes in kinds.items() for run in triton_entrants(kind, c, x, weights, extra, shapes)]
        ours = checked(name, launcher(kernel, c, piece, x, weights, extra), c, expected, 6e-3)
        for number, run in enumerate(runs):
            try:
                checked(f"Triton's entrant {number} for {name}", run, c, expected, 6e-3)
            except SystemExit as wrong:  # with weights in registers, it sometimes gives NaNs; it is timed all the same
                print(wrong, file=sys.stderr)
        compiled = functools.partial(torch.compile(meaning), x, weights, extra)
        require_close(name, compiled().float(), expected, 1e-2)
        flops = 2 * n**3 * (1 + (extra is other))
        yield from versus(f"{name}, {n}^3", flops, ours, {"Triton": runs, "compile": [compiled]}, 1.05)


@rehearsed(*(functools.partial(some_fusions, slice(i, i + 1)) for i in range(3)))
def fusions() -> Iterator[Figure]:
    return some_fusions(slice(None))


@rehearsed()
def variants() -> Iterator[Figure]:
    length, window, flex = 4096, 1024, torch.compile(flex_attention.flex_attention)
    o, q, k, v = (random(4, 16, length, 128) for _ in range(4))
    slopes, places = 2 ** -torch.arange(0.5, 8.5, 0.5, device="cuda"), torch.arange(length, device="cuda")
    behind = places[:, None] - places
    for name, kernel, extra, reach, score_mod in (
        (f"attention, window of {window}", fused.window_attention, {"window": window}, window, None),
        ("attention, causal, bias by distance", fused.biased_attention, {"slopes": tw.from_dlpack(slopes)}, length,
         lambda s, b, h, i, j: s - slopes[h] * (i - j)),
    ):  # fmt: skip
        seen = (behind >= 0) & (behind < reach)
        bias = torch.where(seen, -slopes[:, None, None] * behind * bool(score_mod), -torch.inf)
        expected = exact_attention(q[-1:], k[-1:], v[-1:], attn_mask=bias)[0]
        ours = checked(
            name, launcher(kernel, o, (1, 1, 128, 128), q, k, v, scale=128**-0.5, **extra), o[-1], expected, 8e-3
        )
        blocks = flex_attention.create_block_mask(
            lambda b, h, i, j, reach=reach: (i >= j) & (i - j < reach), None, None, length, length
        )
        peer = functools.partial(flex, q, k, v, score_mod=score_mod, block_mask=blocks)
        require_close(name, peer()[-1].float(), expected, 8e-3)
        yield from versus(name, 256 * 128 * int(seen.sum()), ours, {"Flex": [peer]}, 1.10)


BENCHMARKS = [matmul, departures, tuned, float8, attention, fusions, variants]
