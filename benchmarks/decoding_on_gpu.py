"""The language model's decoding, beside the limit that memory sets."""

import functools
import itertools
import math
import time
from collections.abc import Iterator

import numpy as np
import torch
from harness import Figure, device_seconds, rehearsed, require_close
from kernels_on_gpu import random
from llm.config import Config
from llm.model import Model
from llm.weights import Reader

import tilewright as tw

QWEN3_4B = Config.parse({
    "architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 36, "hidden_size": 2560, "intermediate_size": 9728,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936,
    "tie_word_embeddings": True, "rope_theta": 1e6,
})  # fmt: skip


def random_reader() -> Reader:
    """Makes each weight on the device."""
    seeds = itertools.count()

    def read(name: str, shape: tuple[int, ...]) -> tw.Tensor:
        return tw.randn(shape, tw.bfloat16, seed=next(seeds)) * 0.02 if shape[1:] else tw.ones(shape, tw.bfloat16)

    return read


def rate(model: Model, length: int, count: int) -> float:
    """Steps a second after random prompts, by the wall clock, with each step's tokens read by the host.

    The check is a pass over the same tokens as prompts.
    """
    prompts = np.random.default_rng(0).integers(model.config.vocabulary, size=(len(model.tokens), length))
    steps = ((tokens, time.perf_counter()) for tokens in model.generate_batch(prompts.tolist(), count))
    generated, times = zip(*steps, strict=True)
    logits = model.logits.numpy().copy()
    model.prefill(*np.hstack([prompts, np.transpose(generated[:-1])]).tolist())
    require_close("decoding", logits, model.logits.numpy(), 0.1)
    return (count - 2) / (times[-1] - times[1])


def bandwidth() -> float:
    """The bytes a second that a copy reads and writes."""
    source = random(1 << 29)
    [seconds] = device_seconds([functools.partial(torch.empty_like(source).copy_, source)], rounds=3)
    return 2 * source.nbytes / seconds


def weight_bytes(c: Config) -> int:
    """Of the matrices that a step reads, in bfloat16."""
    rows = 2 * (c.heads + c.kv_heads) * c.head_size + 3 * c.inner
    return 2 * c.width * (c.layers * rows + c.vocabulary)


def cache_bytes(c: Config, tokens: int) -> int:
    return 2 * math.prod((c.layers, tokens, 2, c.kv_heads, c.head_size))


@rehearsed()
def one_sequence() -> Iterator[Figure]:
    length, count, weights = 128, 128, weight_bytes(QWEN3_4B)
    tw.empty_cache()
    before = tw.memory_stats()["reserved"]
    model = Model(QWEN3_4B, random_reader(), tw.bfloat16, length + count)
    tw.empty_cache()  # of what made the weights
    ours, held = rate(model, length, count), tw.memory_stats()["reserved"] - before
    yield Figure("decoding, the shape of Qwen3-4B", "token/s", ours, "the limit", bandwidth() / weights, 0.87)
    needed = weights + cache_bytes(QWEN3_4B, length + count)
    yield Figure("memory held, beside the weights and cache", "GB", held / 1e9, "those", needed / 1e9, 1 / 1.1)


def batch() -> Iterator[Figure]:
    """Each sequence has 1,024 tokens cached in the mean. It is not rehearsed, since it takes 16 GB."""
    sequences, length, count = 32, 1008, 32
    model = Model(QWEN3_4B, random_reader(), tw.bfloat16, [length + count] * sequences)
    ours, read = rate(model, length, count), weight_bytes(QWEN3_4B) + cache_bytes(QWEN3_4B, sequences * 1024)
    name = "decoding, 32 sequences of 1024"
    yield Figure(name, "token/s", sequences * ours, "the limit", sequences * bandwidth() / read, 0.75)


BENCHMARKS = [one_sequence, batch]
