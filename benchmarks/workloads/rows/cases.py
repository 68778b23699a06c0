"""The kernels on rows, beside Triton and beside a copy of as many bytes."""

from typing import Any

import torch
from torch.nn import functional

import tilewright as tw
from workloads.case import Case, blank, configured, random, workload
from workloads.rows import kernels, triton_peers

_EPS = 1e-6


def add_rmsnorm(width: int, height: int = 16384) -> Case:
    x, before, weight = random(height, width), random(height, width), random(width)
    y, residual, rstd = blank(height, width), blank(height, width), blank(height, dtype=torch.float32)
    padded = tw.next_power_of_2(width)

    def ours(warps: int | None) -> Any:
        outputs = tw.partition(y, (1, padded)), tw.partition(residual, (1, padded)), tw.partition(rstd, 1)
        kernels.add_rmsnorm.using(warps=warps)(*outputs, x, weight, _EPS)
        return y, residual

    def triton() -> Any:
        triton_peers.add_rmsnorm[(height,)](y, residual, rstd, x, weight, width, padded, num_warps=8)
        return y, residual

    total = x.float() + before
    return Case(
        configured(ours, (None,), (4,), (16,)),
        {"Triton": [triton]},
        expected=(functional.rms_norm(total, (width,), weight.float(), _EPS), total),
        reset=lambda: residual.copy_(before),
        bytes_moved=4 * x.nbytes,
    )


def rmsnorm_backward(width: int, height: int = 16384) -> Case:
    x, dy, weight, dx = random(height, width), random(height, width), random(width), blank(height, width)
    rstd, padded = (x.float().square().mean(1) + _EPS).rsqrt(), tw.next_power_of_2(width)

    def ours(rows: int, warps: int | None) -> Any:
        dw = rstd.new_empty(tw.cdiv(height, rows), width)
        outputs = tw.partition(dx, (rows, padded)), tw.partition(dw, (1, padded))
        kernels.rmsnorm_backward.using(warps=warps)(*outputs, dy, x, weight, rstd)
        return dx, dw.sum(0)

    def triton(rows: int, warps: int) -> Any:
        dw = rstd.new_empty(tw.cdiv(height, rows), width)
        triton_peers.rmsnorm_backward[(len(dw),)](dx, dw, dy, x, weight, rstd, *x.shape, rows, padded, num_warps=warps)
        return dx, dw.sum(0)

    leaves = x.float().requires_grad_(), weight.float().requires_grad_()
    return Case(
        configured(ours, (128, None), (128, 16), (64, 8)),
        {"Triton": configured(triton, (128, 16), (64, 8))},
        expected=torch.autograd.grad(functional.rms_norm(leaves[0], (width,), leaves[1], _EPS), leaves, dy.float()),
    )


def cross_entropy_in_place(width: int, height: int = 4096) -> Case:
    before, logits, loss = random(height, width, scale=2), blank(height, width), blank(height, dtype=torch.float32)
    targets = torch.randint(width, (height,))
    targets[1] = kernels.IGNORED

    def ours(bv: int, warps: int | None) -> Any:
        outputs = tw.partition(logits, (1, None)), tw.partition(loss, 1)
        kernels.cross_entropy_in_place.using(warps=warps)(*outputs, targets, 1.0, bv)
        return logits, loss

    def triton(bv: int, warps: int) -> Any:
        triton_peers.cross_entropy_in_place[(height,)](logits, loss, targets, width, bv, num_warps=warps)
        return logits, loss

    leaf = before.float().requires_grad_()
    losses = functional.cross_entropy(leaf, targets, reduction="none")
    return Case(
        configured(ours, (8192, None), (16384, 16), (32768, 32)),
        {"Triton": configured(triton, (32768, 32), (8192, 16))},
        expected=(torch.autograd.grad(losses.sum(), leaf)[0], losses.detach()),
        reset=lambda: logits.copy_(before),
    )


def quantise(width: int = 7168, height: int = 16384) -> Case:
    x, y = random(height, width), blank(height, width, dtype=torch.float8_e4m3fn)
    scales = blank(width // 128, height, dtype=torch.float32).T  # column-major, as DeepGEMM wants

    def ours(rows: int, groups: int) -> Any:
        kernels.quantise(tw.partition(y, (rows, 128 * groups)), tw.partition(scales, (rows, groups)), x)
        return y, scales

    def triton() -> Any:
        triton_peers.quantise[(width // 128, tw.cdiv(height, 32))](y, scales, x, height, width)
        return y, scales

    grouped = x.float().view(height, -1, 128)
    exact_scales = grouped.abs().amax(2) / 448
    return Case(
        configured(ours, (32, 1), (8, 4), (1, 8)),
        {"Triton": [triton]},
        expected=((grouped / exact_scales[..., None]).view(y.shape).to(y.dtype), exact_scales),
        bytes_moved=x.nbytes + y.nbytes,
    )


def adamw(count: int = 1 << 26) -> Case:
    """The first step, whose corrections cancel the averaging."""
    before, grads, narrowed = random(count, dtype=torch.float32), random(count), blank(count)
    weights, means, squares = (blank(count, dtype=torch.float32) for _ in range(3))
    rate, beta1, beta2, eps, decay = 0.1, 0.9, 0.99, 1e-8, 0.1

    def ours(piece: int) -> Any:
        outputs = (tw.partition(output, piece) for output in (weights, means, squares, narrowed))
        kernels.adamw(*outputs, grads, rate, beta1, beta2, eps, decay, 1 - beta1, 1 - beta2)
        return weights, means, narrowed

    new = before * (1 - rate * decay) - rate * grads.float() / (grads.float().abs() + eps)
    return Case(
        configured(ours, (1024,), (2048,)),
        {},
        expected=(new, (1 - beta1) * grads.float(), new),
        reset=lambda: (weights.copy_(before), means.zero_(), squares.zero_()),
        bytes_moved=6 * weights.nbytes + grads.nbytes + narrowed.nbytes,
    )


BENCHMARKS = [
    *(workload(f"add_rmsnorm_{width}", add_rmsnorm, width=width) for width in (2560, 5120, 7168)),
    workload("rmsnorm_bwd_5120", rmsnorm_backward, width=5120),
    *(workload(f"ce_inplace_{width}", cross_entropy_in_place, width=width) for width in (50257, 128256)),
    workload("quant_fp8_group128", quantise),
    workload("adamw", adamw),
]
