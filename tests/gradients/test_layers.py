"""The derived backward passes of common layers, against PyTorch's autograd in float64."""

import math
from typing import Any, NamedTuple

import kernels
import layers
import pytest
from layers import widened

import tilewright as tw

torch = pytest.importorskip("torch")
F = torch.nn.functional


@tw.kernel
def layer_norm(y: tw.Out, x: tw.In, weight: tw.In, bias: tw.In):
    row, width = widened(x.load_like(y)), x.shape[1]
    centred = tw.where(y.valid, row - row.sum(axis=1, keepdims=True) / width, 0)
    scale = tw.rsqrt((centred * centred).sum(axis=1, keepdims=True) / width + 1e-6)
    y.store(centred * scale * weight.load_like(y) + bias.load_like(y))


@tw.kernel
def chunked_norm(y: tw.Out, x: tw.In, weight: tw.In, bias: tw.In, CHUNK: tw.Const):
    """With no bias it is an RMS norm."""
    shape, i = (y.shape[0], CHUNK), y.index[0]
    chunks, results = x.tiles(shape), y.tiles(shape)
    sums = squares = widened(tw.zeros(shape, x.dtype))
    for j in range(chunks.count[1]):
        chunk = widened(chunks[i, j])
        sums, squares = sums + chunk, squares + chunk * chunk
    mean = 0 if bias is None else sums.sum(axis=1, keepdims=True) / x.shape[1]
    scale = tw.rsqrt(squares.sum(axis=1, keepdims=True) / x.shape[1] - mean * mean + 1e-6)
    for j in range(chunks.count[1]):
        normed = (widened(chunks[i, j]) - mean) * scale * weight.tiles(CHUNK)[j]
        results[0, j] = normed if bias is None else normed + bias.tiles(CHUNK)[j]


@tw.kernel
def online_softmax(y: tw.Out, x: tw.In, CHUNK: tw.Const):
    shape, i = (y.shape[0], CHUNK), y.index[0]
    chunks, results = x.tiles(shape, fill=-math.inf), y.tiles(shape)
    total = widened(tw.zeros((shape[0], 1), x.dtype))
    top = total - math.inf
    for j in range(chunks.count[1]):
        chunk = widened(chunks[i, j])
        high = tw.maximum(top, chunk.max(axis=1, keepdims=True))
        top, total = high, total * tw.exp(top - high) + tw.exp(chunk - high).sum(axis=1, keepdims=True)
    for j in range(chunks.count[1]):
        results[0, j] = tw.exp(widened(chunks[i, j]) - top) / total


@tw.kernel
def gated_matmul(y: tw.Out, x: tw.In, gate: tw.In, up: tw.In, BK: tw.Const):
    """The weights have a row for each column of the result, as PyTorch's do."""
    (BM, BN), (i, j) = y.shape, y.index
    rows = x.tiles((BM, BK))
    g = u = widened(tw.zeros((BM, BN), x.dtype))
    for k in range(rows.count[1]):
        g += rows[i, k] @ gate.tiles((BN, BK))[j, k].T
        u += rows[i, k] @ up.tiles((BN, BK))[j, k].T
    y.store(g * tw.sigmoid(g) * u)


@tw.kernel
def causal_convolution(y: tw.Out, x: tw.In, taps: tw.In, WIDTH: tw.Const):
    batch, time, channel = y.offset
    total = 0
    for k in range(WIDTH):
        earlier = widened(x.load((batch, time + k - (WIDTH - 1), channel), y.shape))
        total = total + earlier * taps[k].load((channel,), (y.shape[2],))
    y.store(total * tw.sigmoid(total))


@tw.kernel
def looped_recurrence(y: tw.Out, gate: tw.In, x: tw.In):
    shape, (b, _, c) = (1, 1, y.shape[2]), y.index
    state = widened(tw.zeros(shape, x.dtype))
    for t in range(x.shape[1]):
        state = tw.sigmoid(widened(gate.tiles(shape)[b, t, c])) * state + x.tiles(shape)[b, t, c]
        y.tiles(shape)[0, t, 0] = state


@tw.kernel
def scanned_recurrence(y: tw.Out, gate: tw.In, x: tw.In):
    steps = tw.sigmoid(widened(gate.load_like(y))), widened(x.load_like(y))
    y.store(tw.scan(lambda first, then: (first[0] * then[0], first[1] * then[0] + then[1]), steps, 1)[1])


def rms_norm_in_torch(x, weight):
    return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6) * weight


def layer_norm_in_torch(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, 1e-6)


def convolution_in_torch(x, taps):
    return F.silu(F.conv1d(F.pad(x.mT, (len(taps) - 1, 0)), taps.T[:, None], groups=x.shape[2])).mT


def recurrence_in_torch(gate, x):
    states = [0]
    for decay, term in zip(gate.sigmoid().unbind(1), x.unbind(1), strict=True):
        states.append(decay * states[-1] + term)
    return torch.stack(states[1:], 1)


def attention_in_torch(q, k, v, scale, is_causal):
    scores = q @ k.mT * scale
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1) @ v


class Layer(NamedTuple):
    kernel: Any
    reference: Any
    piece: tuple
    shapes: dict  # of the inputs
    others: dict = {}
    spread: float = 1  # of the elements of every input but the first
    roundings: int = 1  # to the tensors' type, one after another, on the way to a gradient


def norms(rows, width, height, tile, chunk):
    x = {"x": (rows, width)}
    scaled = x | {"weight": (width,)}
    shifted = scaled | {"bias": (width,)}
    whole, chunked, size = (height, tile), (height, None), {"CHUNK": chunk}
    return {
        "rms_norm": Layer(layers.rms_norm, rms_norm_in_torch, whole, scaled),
        "chunked rms_norm": Layer(chunked_norm, rms_norm_in_torch, chunked, scaled, size | {"bias": None}),
        "layer_norm": Layer(layer_norm, layer_norm_in_torch, whole, shifted),
        "chunked layer_norm": Layer(chunked_norm, layer_norm_in_torch, chunked, shifted, size),
        "softmax": Layer(layers.softmax, lambda x: x.softmax(1), whole, x),
        "online softmax": Layer(online_softmax, lambda x: x.softmax(1), chunked, x, size),
    }


def linear_gelu(m, n, k, piece, depth):
    shapes = {"x": (m, k), "w": (k, n), "bias": (n,)}
    return Layer(layers.linear_gelu, lambda x, w, bias: F.gelu(x @ w + bias), piece, shapes, {"BK": depth}, k**-0.5, 2)


def gated(m, n, k, piece, depth):
    def reference(x, gate, up):
        return F.silu(x @ gate.T) * (x @ up.T)

    return Layer(gated_matmul, reference, piece, {"x": (m, k), "gate": (n, k), "up": (n, k)}, {"BK": depth}, k**-0.5, 2)


def sequences(shape, times, channels, longest):
    taps, both = {"x": shape, "taps": (4, shape[2])}, {"gate": shape, "x": shape}
    return {
        "convolution": Layer(causal_convolution, convolution_in_torch, (1, times, channels), taps, {"WIDTH": 4}),
        "looped recurrence": Layer(looped_recurrence, recurrence_in_torch, (1, None, channels), both),
        "scanned recurrence": Layer(scanned_recurrence, recurrence_in_torch, (1, longest, min(channels, 16)), both),
    }


def attention(shape, rows, keys, is_causal):
    scale = shape[3] ** -0.5
    others = {"scale": scale, "CAUSAL": is_causal, "BN": keys}

    def reference(q, k, v):
        return attention_in_torch(q, k, v, scale, is_causal)

    return Layer(kernels.attention, reference, (1, 1, rows, shape[3]), dict.fromkeys("qkv", shape), others, roundings=4)


SMALL = norms(5, 27, 2, 32, 8) | sequences((2, 7, 6), 4, 4, 8)
SMALL_PRODUCTS = {
    "linear_gelu": linear_gelu(72, 40, 24, (64, 32), 16),
    "gated matmul": gated(72, 40, 24, (64, 32), 16),
    "attention": attention((1, 1, 72, 16), 64, 32, False),
    "causal attention": attention((1, 1, 72, 16), 64, 32, True),
}
LARGE = {
    **norms(2051, 4000, 1, 4096, 1024),
    **{f"{name} of short rows": layer for name, layer in norms(9001, 200, 8, 256, 64).items()},
    **sequences((5, 250, 2000), 32, 128, 256),
    "linear_gelu": linear_gelu(1000, 1528, 776, (128, 256), 64),
    "linear_gelu of 561 blocks": linear_gelu(4200, 4104, 264, (128, 256), 64),
    "linear_gelu of odd sizes": linear_gelu(515, 301, 203, (128, 128), 32),
    "gated matmul": gated(4200, 2056, 520, (128, 128), 64),
    "attention": attention((2, 3, 1000, 64), 128, 128, False),
    "causal attention": attention((2, 17, 1000, 128), 64, 64, True),
}


def check(layer, dtype, device):
    place, random = "cuda" if device.startswith("cuda") else "cpu", torch.Generator().manual_seed(0)

    def normal(shape, spread=1):
        return (spread * torch.randn(shape, generator=random, dtype=torch.float64)).to(place, dtype)

    inputs = {name: normal(shape, layer.spread if i else 1) for i, (name, shape) in enumerate(layer.shapes.items())}
    exact = [x.double().clone().requires_grad_() for x in inputs.values()]
    result = layer.reference(*exact)
    grad = normal(result.shape)
    output = tw.partition(torch.empty_like(grad), layer.piece)
    grads = {"o" if layer.kernel is kernels.attention else "y": grad}
    found = layer.kernel.vjp(output, **inputs, **layer.others, grads=grads)
    if dtype is torch.bfloat16:
        # The last rounding errs by up to 2**-8 of an element. An earlier one errs by as much of each term of a sum.
        relative, absolute = 2**-8, 1e-4 + (layer.roundings - 1) * 2**-8
    else:  # attention keeps its sums in float32
        relative, absolute = 0, 1e-5 if layer.kernel is kernels.attention else 1e-12
    for name, expected in zip(inputs, torch.autograd.grad(result, exact, grad.double()), strict=True):
        assert found[name].dtype is dtype
        most = absolute * expected.abs().max().item()
        torch.testing.assert_close(found[name].double(), expected, rtol=relative, atol=most, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SMALL)
def test_a_layer(device, name, dtype):
    check(SMALL[name], dtype, device)


@pytest.mark.parametrize("name", SMALL_PRODUCTS)
def test_a_layer_of_products_in_float64(real_device, name):
    check(SMALL_PRODUCTS[name], torch.float64, real_device)


@pytest.mark.parametrize("name", SMALL_PRODUCTS)
def test_a_layer_of_products_on_tensor_cores(every_target, name):
    check(SMALL_PRODUCTS[name], torch.bfloat16, every_target)


@pytest.mark.parametrize("name", LARGE)
def test_a_large_layer(gpu, name):
    check(LARGE[name], torch.bfloat16, gpu)
