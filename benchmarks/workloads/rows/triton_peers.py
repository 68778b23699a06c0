"""The same algorithms in Triton, on contiguous rows."""

import triton
import triton.language as tl


@triton.jit
def add_rmsnorm(y, residual, rstd, x, weight, width, N: tl.constexpr):
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, N)
    start, inside = row * width, cols < width
    total = tl.load(x + start + cols, inside, 0.0).to(tl.float32)
    total += tl.load(residual + start + cols, inside, 0.0).to(tl.float32)
    tl.store(residual + start + cols, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / width + 1e-6)
    tl.store(rstd + row, scale)
    tl.store(y + start + cols, total * scale * tl.load(weight + cols, inside), inside)


@triton.jit
def rmsnorm_backward(dx, dw, dy, x, w, rstd, height, width, ROWS: tl.constexpr, N: tl.constexpr):
    block, cols = tl.program_id(0), tl.arange(0, N)
    inside = cols < width
    weight, acc = tl.load(w + cols, inside, 0.0).to(tl.float32), tl.zeros((N,), tl.float32)
    for row in range(block * ROWS, min(block * ROWS + ROWS, height)):
        scale = tl.load(rstd + row)
        grad = tl.load(dy + row * width + cols, inside, 0.0).to(tl.float32)
        normed = tl.load(x + row * width + cols, inside, 0.0).to(tl.float32) * scale
        weighted = grad * weight
        tl.store(dx + row * width + cols, scale * (weighted - normed * (tl.sum(weighted * normed) / width)), inside)
        acc += grad * normed
    tl.store(dw + block * width + cols, acc, inside)


@triton.jit
def cross_entropy_in_place(logits, loss, targets, width, BV: tl.constexpr):
    """Liger's scheme."""
    i = tl.program_id(0).to(tl.int64)
    row, target = logits + i * width, tl.load(targets + i)
    if target == -100:
        for start in range(0, width, BV):
            cols = start + tl.arange(0, BV)
            tl.store(row + cols, 0.0, cols < width)
        tl.store(loss + i, 0.0)
        return
    picked = tl.load(row + target).to(tl.float32)
    top = float("-inf")
    total = 0.0
    for start in range(0, width, BV):
        cols = start + tl.arange(0, BV)
        z = tl.load(row + cols, cols < width, float("-inf")).to(tl.float32)
        high = tl.maximum(top, tl.max(z))
        total = total * tl.exp(top - high) + tl.sum(tl.exp(z - high))
        top = high
    lse = top + tl.log(total)
    for start in range(0, width, BV):
        cols = start + tl.arange(0, BV)
        p = tl.exp(tl.load(row + cols, cols < width, 0.0).to(tl.float32) - lse)
        tl.store(row + cols, tl.where(cols == target, p - 1, p), cols < width)
    tl.store(loss + i, lse - picked)


@triton.jit
def quantise(y, scales, x, height, width):
    """A block takes one group of 128 from each of 32 rows. The scales are column-major."""
    rows, group = tl.program_id(1) * 32 + tl.arange(0, 32), tl.program_id(0)
    at = rows[:, None] * width + group * 128 + tl.arange(0, 128)[None, :]
    values = tl.load(x + at, rows[:, None] < height).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
    tl.store(scales + group * height + rows, scale, rows < height)
    tl.store(y + at, (values / scale[:, None]).to(y.dtype.element_ty), rows[:, None] < height)
