"""Kernels that pass over rows once or twice."""

import math

import tilewright as tw

IGNORED = -100  # a target that adds nothing to the loss


@tw.kernel
def add_rmsnorm(y: tw.Out, residual: tw.Out, rstd: tw.Out, x: tw.In, weight: tw.In, eps: float):
    total = x.load_like(y).astype(tw.float32) + residual.load().astype(tw.float32)
    residual.store(total)
    scale = tw.rsqrt((total * total).sum(axis=1) / x.shape[1] + eps)
    rstd.store(scale)
    y.store(total * scale[:, None] * weight.load_like(y))


@tw.kernel
def rmsnorm_backward(dx: tw.Out, dw: tw.Out, dy: tw.In, x: tw.In, w: tw.In, rstd: tw.In):
    """Liger's scheme: a block walks its rows, and writes one partial sum of dw."""
    N = dx.shape[1]
    weight, acc = w.load(0, N).astype(tw.float32), tw.zeros(N)
    for i in range(dx.extent[0]):
        row = dx.offset[0] + i
        scale = rstd[row]
        grad, normed = dy[row].load(0, N).astype(tw.float32), x[row].load(0, N).astype(tw.float32) * scale
        weighted = grad * weight
        dx[i].store(scale * (weighted - normed * ((weighted * normed).sum() / x.shape[1])))
        acc += grad * normed
    dw.store(acc)


@tw.kernel
def cross_entropy_in_place(logits: tw.Out, loss: tw.Out, targets: tw.In, grad_scale: float, BV: tw.Const = 8192):
    """The loss, and its gradient written over the logits."""
    target = targets[logits.index[0]]
    row = logits[0].tiles(BV, fill=-math.inf)
    if target == IGNORED:
        for j in range(row.count[0]):
            row[j] = tw.zeros(BV)
        loss[0] = 0.0
        return
    picked, top, total = tw.float32(logits[0, target]), -math.inf, 0.0
    for j in range(row.count[0]):
        z = row[j].astype(tw.float32)
        high = tw.maximum(top, z.max())
        top, total = high, total * tw.exp(top - high) + tw.exp(z - high).sum()
    lse = top + tw.log(total)
    for j in range(row.count[0]):
        p = tw.exp(row[j].astype(tw.float32) - lse)
        row[j] = tw.where(j * BV + tw.arange(BV) == target, p - 1, p) * grad_scale
    loss[0] = lse - picked


@tw.kernel
def quantise(y: tw.Out, scales: tw.Out, x: tw.In):
    """To float8, whose largest value is 448, with a scale for each group of a row."""
    (BM, BN), GROUPS = y.shape, scales.shape[1]
    groups = x.load_like(y).astype(tw.float32).reshape(BM, GROUPS, BN // GROUPS)
    scale = tw.maximum(tw.abs(groups).max(axis=2), 1e-10) / 448
    scales.store(scale)
    y.store((groups / scale[:, :, None]).reshape(BM, BN))


@tw.kernel
def adamw(
    weights: tw.Out,
    means: tw.Out,
    squares: tw.Out,
    narrowed: tw.Out,
    grads: tw.In,
    rate: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    correction1: float,
    correction2: float,
):
    grad = grads.load_like(weights).astype(tw.float32)
    mean = beta1 * means.load() + (1 - beta1) * grad
    square = beta2 * squares.load() + (1 - beta2) * grad * grad
    new = weights.load() * (1 - rate * decay) - rate / correction1 * mean / (tw.sqrt(square / correction2) + eps)
    means.store(mean)
    squares.store(square)
    weights.store(new)
    narrowed.store(new)
