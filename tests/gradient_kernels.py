"""Differentiable kernels, and programs that launch them, each beside the same program in plain PyTorch."""

import torch

import tilewright as tw

PIECE = (2, 8)
POWER = 2


@tw.kernel(differentiable=True)
def product(y: tw.Out, x: tw.In, w: tw.In, bias: tw.In = None, *, by: float = 1.0):
    result = x.load_like(y) * w.load_like(y) * by
    y.store(result if bias is None else result + bias.load_like(y))


@tw.kernel(differentiable=True)
def three(sine: tw.Out, sign: tw.Out, root: tw.Out, x: tw.In):
    v = x.load_like(sine)
    sine.store(tw.sin(v))
    sign.store((v > 1).astype(tw.int32))
    root.store(tw.sqrt(v))


@tw.kernel(differentiable=True)
def multiply(y: tw.Out, w: tw.In):
    y.store(y.load() * w.load_like(y))


@tw.kernel(differentiable=True)
def first_piece(y: tw.Out, x: tw.In):
    if y.index[0] == 0:
        y.store(x.load_like(y) * 3)


@tw.kernel(differentiable=True)
def by_segment(y: tw.Out, w: tw.In):
    y.store(y.load() * w[y.segment, 0])


@tw.kernel(differentiable=True)
def powers(y: tw.Out, z: tw.Out, x: tw.In):
    y.store(x.load_like(y) ** POWER)
    z.store(x.load_like(z))


@tw.kernel(differentiable=True)
def halved(y: tw.Out, x: tw.In):
    v = x.load_like(y)
    while v.max() > 1:
        v = v / 2
    y.store(v)


tuned_product = tw.autotune(y=[PIECE, (4, 8)])(product)


def cut(y, **listing):
    return tw.partition(y, PIECE, **listing)


def launched(kernel, x, *args, **options):
    y = torch.empty_like(x)
    kernel(cut(y), x, *args, **options)
    return y


def inputs(device, rows=5):
    """The arguments of every program below."""
    generator = torch.Generator().manual_seed(rows)
    return [(torch.rand(rows, 8, generator=generator) + 0.5).to(device).requires_grad_() for _ in range(2)]


def check(program, reference, x, w):
    results = []
    for function in (program, reference):
        y = function(x, w)
        weights = torch.arange(y.numel(), device=y.device).reshape(y.shape).cos()
        results.append((y, torch.autograd.grad((y * weights).sum(), (x, w), materialize_grads=True)))
    torch.testing.assert_close(*results)


def several_outputs(x, w):
    sine, sign, root = torch.empty_like(x), torch.empty_like(x, dtype=torch.int32), torch.empty_like(x)
    three(cut(sine), cut(sign), cut(root), x)
    return sine * sign + root * w


def unused_output(x, w):
    """The unused root has no finite derivative, so a gradient of zeros would give NaN."""
    sine, sign, root = torch.empty_like(x), torch.empty_like(x, dtype=torch.int32), torch.empty_like(x)
    three(cut(sine), cut(sign), cut(root), x - x.detach())
    return sine


def views_of_one_base(x, w):
    base = torch.cat([w, w, w], 1)
    three(cut(base[:, :8]), cut(torch.empty_like(x, dtype=torch.int32)), cut(base[:, 16:]), x)
    return base


def two_launches(x, w):
    y = x.new_empty(len(x), 16)
    product(cut(y[:, :8]), x, w)
    product(cut(y[:, 8:]), x, x)
    return y


def reshaped(x, w):
    y = x.new_empty(x.numel())
    product(cut(y.view(-1, 8)), x, w[:1].expand_as(x))
    return y


def in_place(x, w):
    y = x * 2
    multiply(cut(y), w)
    multiply(cut(y[1:]), x[1:])
    return y


def partial_store(x, w):
    y = w * w
    first_piece(cut(y), x)
    return y


def overwritten(x, w):
    y = x * w
    product(cut(y[:2]), x[:2].detach(), w[:2].detach())
    return y


def recurrence(x, w):
    states = torch.stack([x, x, x])
    for step in range(2):
        product(cut(states[step + 1]), states[step], w)
    return states


def with_rows(x, w):
    y = x * 1
    multiply(cut(y, rows=torch.tensor([3, -1, 0], device=x.device)), w[:1])
    return y


def with_splits(x, w):
    y = x * 1
    by_segment(cut(y, splits=torch.tensor([0, 3, 5], device=x.device)), w)
    return y


def with_options(x, w):
    y = torch.empty_like(x)
    product.using(warps=2, grid=(tw.cdiv(len(x), 2), 1))(w=w, y=cut(y), x=x, bias=w, by=0.5)
    return y


def tuned(x, w):
    y = torch.empty_like(x)
    tuned_product(y, x, w)
    return y


PROGRAMS = {
    several_outputs: lambda x, w: x.sin() * (x > 1) + x.sqrt() * w,
    unused_output: lambda x, w: (x - x.detach()).sin(),
    views_of_one_base: lambda x, w: torch.cat([x.sin(), w, x.sqrt()], 1),
    two_launches: lambda x, w: torch.cat([x * w, x * x], 1),
    reshaped: lambda x, w: (x * w[:1]).flatten(),
    in_place: lambda x, w: 2 * x * w * torch.cat([torch.ones_like(x[:1]), x[1:]]),
    partial_store: lambda x, w: torch.cat([x[:2] * 3, w[2:] ** 2]),
    overwritten: lambda x, w: torch.cat([(x * w)[:2].detach(), (x * w)[2:]]),
    recurrence: lambda x, w: torch.stack([x, x * w, x * w * w]),
    with_rows: lambda x, w: torch.stack([row * w[0] if i in (0, 3) else row for i, row in enumerate(x)]),
    with_splits: lambda x, w: x * w[[0, 0, 0, 1, 1], :1],
    with_options: lambda x, w: x * w * 0.5 + w,
    tuned: torch.mul,
}


def plain_square(y: tw.Out, x: tw.In):
    """The function of the kernel in `gradients/differentiable.pickle`."""
    y.store(x.load_like(y) ** 2)
