"""Attention in float64, with every option, and inputs for it."""

import itertools
import math

import numpy as np
import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
TOLERANCES = {tw.bfloat16: 2e-2, tw.float16: 3e-3, tw.float32: 2e-5, tw.float64: 1e-12}


def given(*shape, dtype, seed=0):
    """A random tensor, and the same numbers in PyTorch's float64."""
    x = tw.tensor(np.random.default_rng(seed).standard_normal(shape), dtype)
    return x, torch.tensor(x.numpy().astype(np.float64))


def exact(q, k, v, causal=False, scale=None, align="start", window=None, softcap=None, bias=None):
    """The result and the logsums, for (…, heads, length, size). Both have gradients."""
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    s = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        s = softcap * torch.tanh(s / softcap)
    queries, keys = s.shape[-2:]
    behind = torch.arange(queries)[:, None] + (keys - queries if align == "end" else 0) - torch.arange(keys)
    seen = (behind.abs() < (window or math.inf)) & ((behind >= 0) | (not causal))
    if bias is not None and bias.dtype == torch.bool:
        seen = seen & bias
    elif bias is not None:
        s, seen = s + bias, seen & (bias != -math.inf)
    is_empty = ~seen.expand(s.shape).any(-1, keepdim=True)
    s = s.masked_fill(~seen, -math.inf).masked_fill(is_empty, 0)
    return (s.softmax(-1) * ~is_empty) @ v, s.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)


def exact_packed(q, k, v, offsets, key_offsets=None, bias=None, **options):
    """The same for (tokens, heads, size)."""
    spans = ([slice(*ends) for ends in itertools.pairwise(at)] for at in (offsets, key_offsets or offsets))
    bias = bias if bias is None else bias.expand(q.shape[1], q.shape[0], k.shape[0])
    results = [
        exact(
            *(x.transpose(0, 1) for x in (q[own], k[keys], v[keys])),
            bias=bias if bias is None else bias[:, own, keys],
            **options,
        )
        for own, keys in zip(*spans, strict=True)
    ]
    return tuple(torch.cat([x.transpose(0, 1) for x in parts]) for parts in zip(*results, strict=True))


def require_near(result, expected, dtype):
    tolerance = TOLERANCES[dtype]
    np.testing.assert_allclose(result.numpy().astype(np.float64), expected.detach(), rtol=tolerance, atol=tolerance)
