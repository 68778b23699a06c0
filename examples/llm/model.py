"""A Llama or Qwen3 model on tilewright alone: one pass over all the prompts, then one graph replay for each step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

import tilewright as tw
from tilewright import ops

from . import fused
from .cache import Cache, Places
from .config import Config
from .matrices import Dense, Loader, Matrix, Norm
from .weights import Reader

# Gives each sequence's next token, from their logits and their lengths. A graph records it, so it reads no tensor.
Chooser = Callable[[tw.Tensor, tw.Tensor], tw.Tensor]


def greedy(logits: tw.Tensor, lengths: tw.Tensor) -> tw.Tensor:
    return ops.argmax(logits)


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Matrix
    head_gains: tw.Tensor | None
    out: Matrix
    feed_norm: Norm
    gate: Matrix
    up: Matrix
    down: Matrix


class Model:
    """Holds one sequence of up to `capacity` tokens, or given a list of capacities, a batch of them.

    `tokens` has the last one chosen for each sequence, from `logits`, which for a batch has a row for each.
    """

    def __init__(
        self,
        config: Config,
        read: Reader,
        dtype: tw.DType,
        capacity: int | Sequence[int],
        progress: Callable[..., Iterable] = iter,
        *,
        choose: Chooser = greedy,
        load: Loader | None = None,
    ) -> None:
        c, matrix = config, load or functools.partial(Dense.load, read, dtype)
        self.config, self.capacity, self.choose = config, capacity, choose
        self._capacities: list[int] = np.ravel(capacity).tolist()
        if min(self._capacities, default=0) < 1:
            raise ValueError(f"the capacity must be positive for each of at least one sequence, not {capacity}")

        def weight(name: str, *shape: int) -> tw.Tensor:
            return tw.tensor(read(f"{name}.weight", shape), dtype)

        def norm(name: str) -> Norm:
            return Norm(weight(name, c.width), c.eps)

        def head_gains(at: str) -> tw.Tensor:
            return tw.stack([weight(f"{at}.{name}", c.head_size) for name in ("q_norm", "k_norm")]).reshape(2, 2, -1)

        def layer(at: str) -> Layer:
            attention, wide, narrow = f"{at}.self_attn", c.heads * c.head_size, c.kv_heads * c.head_size
            qkv = {f"{attention}.q_proj": wide, f"{attention}.k_proj": narrow, f"{attention}.v_proj": narrow}
            return Layer(
                norm(f"{at}.input_layernorm"),
                matrix(qkv, c.width),
                head_gains(attention) if c.normalises_heads else None,
                matrix({f"{attention}.o_proj": c.width}, wide),
                norm(f"{at}.post_attention_layernorm"),
                matrix({f"{at}.mlp.gate_proj": c.inner}, c.width),
                matrix({f"{at}.mlp.up_proj": c.inner}, c.width),
                matrix({f"{at}.mlp.down_proj": c.width}, c.inner),
            )

        self.table = weight("model.embed_tokens", c.vocabulary, c.width)
        self.layers = [layer(f"model.layers.{number}") for number in progress(range(c.layers))]
        self.norm = norm("model.norm")
        self.head = Dense(self.table if c.tied else weight("lm_head", c.vocabulary, c.width))
        self.cache, self.logits = Cache(c, dtype, self._capacities), tw.zeros((*np.shape(capacity), c.vocabulary))
        # The last tokens chosen, and the lengths with them, stay on the device, where the graph advances them.
        self._sequences = tw.arange(len(self._capacities))
        self.tokens, self.lengths = tw.zeros_like(self._sequences), tw.zeros_like(self._sequences)
        with tw.capture() as self.step:
            self._decode()

    @property
    def token(self) -> tw.Tensor:
        """The first sequence's."""
        return self.tokens[:1]

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """The next `count` tokens in turn."""
        return (token for [token] in self.generate_batch([prompt], count))

    def generate_batch(self, prompts: Sequence[Sequence[int]], count: int) -> Iterator[list[int]]:
        """For each of `count` steps, the next token of every sequence."""
        self._check(prompts, count)
        self.prefill(*prompts)
        reading = tw.Stream()
        for remaining in reversed(range(count)):
            with reading:
                chosen = self.tokens.copy()
            if remaining:
                self.step.replay()  # queued before the host waits, so that the GPU is never idle
            with reading:
                tokens = chosen.tolist()
            yield tokens

    def prefill(self, *prompts: Sequence[int]) -> None:
        """Starts each sequence anew from its prompt, and chooses its next token."""
        self._check(prompts, 0)
        lengths = np.array([len(prompt) for prompt in prompts])
        sequences, ends = np.repeat(np.arange(len(prompts)), lengths), lengths.cumsum()
        offsets, so_far = tw.tensor([0, *ends]), np.concatenate([np.arange(length) + 1 for length in lengths])
        self.lengths[...] = tw.tensor(lengths)

        def attend(layer: int, q: tw.Tensor, k: tw.Tensor, v: tw.Tensor) -> tw.Tensor:
            return ops.attention(q, k, v, causal=True, offsets=offsets)

        tokens = tw.tensor([token for prompt in prompts for token in prompt], tw.int64)
        x = self._transform(tokens, self.cache.locate(tw.tensor(sequences), tw.tensor(so_far)), attend)
        self._choose(ops.embedding(tw.tensor(ends - 1), x))

    def _check(self, prompts: Sequence[Sequence[int]], count: int) -> None:
        if len(prompts) != len(self._capacities):
            raise ValueError(f"the model holds {len(self._capacities)} sequences, but got {len(prompts)} prompts")
        for prompt, capacity in zip(prompts, self._capacities, strict=True):
            if not 0 < len(prompt) <= capacity - count:
                raise ValueError(f"a prompt must have from 1 to {capacity - count} tokens, not {len(prompt)}")

    def _decode(self) -> None:
        def attend(layer: int, q: tw.Tensor, k: tw.Tensor, v: tw.Tensor) -> tw.Tensor:
            return self.cache.attend(layer, q, self.lengths)

        self._choose(self._transform(self.tokens, self.cache.locate(self._sequences, self.lengths), attend))

    def _transform(self, tokens: tw.Tensor, places: Places, attend: Callable[..., tw.Tensor]) -> tw.Tensor:
        x = ops.embedding(tokens, self.table)
        for number, layer in enumerate(self.layers):
            qkv = layer.qkv.project(x, norm=layer.attention_norm)
            seen = attend(number, *self.cache.store(number, qkv, layer.head_gains, places))
            x = layer.out.project(seen.reshape(len(x), -1), residual=x)
            x = layer.down.project(layer.up.project(x, norm=layer.feed_norm, gate=layer.gate), residual=x)
        return x

    def _choose(self, x: tw.Tensor) -> None:
        logits = self.logits.reshape(len(x), -1)
        self.head.project_into(logits, x, self.norm)
        fused.advance(self.tokens.partition(128), self.lengths.partition(128), self.choose(logits, self.lengths))
