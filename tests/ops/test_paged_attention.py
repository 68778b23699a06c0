"""Attention over a paged cache, whose unused slots and pages hold NaN."""

import itertools

import numpy as np
import pytest
from attention_cases import exact_packed, given, require_near, torch

import tilewright as tw
from tilewright import ops


class Cache:
    def __init__(self, lengths, page, dtype, heads=2, sizes=(32, 32)):
        counts = [tw.cdiv(length, page) for length in lengths]
        free = iter(np.random.default_rng(0).permutation(sum(counts) + 1))
        self.lengths, self.pages = lengths, np.full((len(lengths), max(counts) + 1), -1, np.int32)
        for own, count in zip(self.pages, counts, strict=True):
            own[:count] = list(itertools.islice(free, count))
        slots = np.concatenate([own[np.arange(n) // page] * page + np.arange(n) % page for own, n in self._each()])
        self.exact = [given(sum(lengths), heads, size, dtype=dtype, seed=1 + i)[1] for i, size in enumerate(sizes)]
        self.tensors = []
        for x in self.exact:
            stored = np.full(((sum(counts) + 1) * page, *x.shape[1:]), np.nan)
            stored[slots] = x
            self.tensors.append(tw.tensor(stored.reshape(-1, page, *x.shape[1:]), dtype))

    def _each(self):
        return zip(self.pages, self.lengths, strict=True)

    def attend(self, q, offsets=None, **options):
        offsets = offsets and tw.tensor(offsets)
        lengths = tw.tensor(self.lengths)
        return ops.paged_attention(q, *self.tensors, tw.tensor(self.pages), lengths, offsets=offsets, **options)

    def expected(self, q, offsets=None, scales=(1, 1), **options):
        packing = offsets or range(len(q) + 1), [0, *itertools.accumulate(self.lengths)]
        keys, values = (x * scale for x, scale in zip(self.exact, scales, strict=True))
        return exact_packed(q, keys, values, *packing, causal=True, align="end", **options)[0]

    def check(self, heads, dtype, offsets=None, **options):
        q, qs = given(offsets[-1] if offsets else len(self.lengths), heads, self.exact[0].shape[2], dtype=dtype)
        require_near(self.attend(q, offsets, **options), self.expected(qs, offsets, **options), dtype)


@pytest.mark.parametrize(("page", "heads"), [(16, 8), (128, 6), (5, 2)])
def test_long_sequences_beside_short_ones(real_device, page, heads):
    Cache([1100, 0, 1, 128], page, tw.bfloat16).check(heads, tw.bfloat16)


@pytest.mark.parametrize(("page", "heads"), [(16, 4), (128, 3)])
def test_packed_queries_are_causal_from_the_end(device, page, heads):
    Cache([150, 7, 5, 40], page, tw.float16, 1, (32, 16)).check(heads, tw.float16, [0, 90, 90, 95, 96])


def test_a_few_packed_queries_split_their_keys(real_device):
    Cache([900, 300], 16, tw.float32).check(4, tw.float32, [0, 3, 5])


@pytest.mark.gpu
@pytest.mark.parametrize("page", [16, 256])
@pytest.mark.parametrize("offsets", [None, [0, 1, 600, 604]])
def test_a_model_s_heads(gpu, page, offsets):
    Cache([5000, 777, 2048], page, tw.bfloat16, 8, (128, 128)).check(32, tw.bfloat16, offsets)


@pytest.mark.parametrize("page", [8, 64])
def test_pages_before_a_window_may_be_gone(real_device, page):
    cache = Cache([200, 9], page, tw.float32)
    cache.pages[0, : 170 // page] = -1
    cache.check(4, tw.float32, window=30, softcap=2.0)


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_any_scale(real_device, scale):
    Cache([20], 8, tw.float32).check(2, tw.float32, scale=scale)


def test_a_head_wider_than_a_batch_s_may_be(real_device):
    Cache([70], 16, tw.bfloat16, 1, (576, 512)).check(16, tw.bfloat16)


@pytest.mark.parametrize("by_head", [False, True])
def test_a_float8_cache_is_scaled(device, by_head):
    cache, (q, qs) = Cache([140, 3], 16, tw.float8_e4m3fn), given(2, 4, 32, dtype=tw.bfloat16)
    scales = ([0.5, 1.5], [2.0]) if by_head else (0.5, 2.0)
    key_scale, value_scale = map(tw.tensor, scales) if by_head else scales
    expected = cache.expected(qs, scales=[torch.tensor(x).reshape(-1, 1) for x in scales])
    require_near(cache.attend(q, key_scale=key_scale, value_scale=value_scale), expected, tw.bfloat16)


@pytest.mark.parametrize("page", [16, 128])
@pytest.mark.parametrize(("first_page", "length"), [(-1, 5), (3, 5), (2**31 - 1, 5), (0, -1), (0, 999), (0, 2**62)])
def test_a_bad_page_or_length_is_a_fault(real_device, page, first_page, length):
    cache, q = Cache([5, 5], page, tw.float16), tw.ones((2, 2, 32), tw.float16)
    good = cache.pages[1, 0]
    cache.pages[1, 0], cache.lengths = first_page, [5, length]
    with pytest.raises(tw.BoundsError):
        cache.attend(q).numpy()
    cache.pages[1, 0], cache.lengths = good, [5, 5]
    cache.check(2, tw.float16)


def test_a_length_that_leaves_out_the_new_tokens_is_a_fault(real_device):
    with pytest.raises(tw.BoundsError):
        Cache([2, 3], 16, tw.float16).attend(tw.ones((5, 2, 32), tw.float16), [0, 4, 5]).numpy()
