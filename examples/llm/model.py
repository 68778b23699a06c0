"""A Llama or Qwen3 model on tilewright alone: one pass over the prompt, then one graph replay for each token."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

import tilewright as tw
from tilewright import ops

from . import fused
from .config import Config
from .weights import Reader

PAGE = 64  # tokens


class Layer(NamedTuple):
    attention_gain: tw.Tensor
    qkv: tw.Tensor
    head_gains: tw.Tensor | None
    out: tw.Tensor
    feed_gain: tw.Tensor
    gate: tw.Tensor
    up: tw.Tensor
    down: tw.Tensor
    cache: tw.Tensor  # (tokens, the heads of keys and then of values, size)


class Model:
    """Holds one sequence of up to `capacity` tokens. `token` is the last one chosen, from `logits`."""

    def __init__(
        self, config: Config, read: Reader, dtype: tw.DType, capacity: int, progress: Callable[..., Iterable] = iter
    ) -> None:
        c, pages = config, tw.cdiv(capacity, PAGE)
        self.config, self.capacity = config, capacity

        def weight(shape: tuple[int, ...], name: str) -> tw.Tensor:
            return tw.tensor(read(f"{name}.weight", shape), dtype)

        def joined(prefix: str, **shapes: tuple[int, ...]) -> tw.Tensor:
            parts = [read(f"{prefix}.{name}.weight", shape) for name, shape in shapes.items()]
            return tw.tensor(np.concatenate(parts, dtype=np.float32), dtype)  # their types may differ

        def layer(at: str) -> Layer:
            wide, narrow, head = (c.heads * c.head_size, c.width), (c.kv_heads * c.head_size, c.width), (c.head_size,)
            return Layer(
                weight((c.width,), f"{at}.input_layernorm"),
                joined(f"{at}.self_attn", q_proj=wide, k_proj=narrow, v_proj=narrow),
                joined(f"{at}.self_attn", q_norm=head, k_norm=head).reshape(2, 2, -1) if c.normalises_heads else None,
                weight(wide[::-1], f"{at}.self_attn.o_proj"),
                weight((c.width,), f"{at}.post_attention_layernorm"),
                weight((c.inner, c.width), f"{at}.mlp.gate_proj"),
                weight((c.inner, c.width), f"{at}.mlp.up_proj"),
                weight((c.width, c.inner), f"{at}.mlp.down_proj"),
                tw.zeros((pages * PAGE, 2 * c.kv_heads, c.head_size), dtype),
            )

        self.table = weight((c.vocabulary, c.width), "model.embed_tokens")
        self.layers = [layer(f"model.layers.{number}") for number in progress(range(c.layers))]
        self.gain = weight((c.width,), "model.norm")
        self.head = self.table if c.tied else weight((c.vocabulary, c.width), "lm_head")
        turns = np.outer(np.arange(capacity), c.frequencies)
        self.angles = tw.tensor(np.stack([np.cos(turns), np.sin(turns)], axis=1), tw.float32)
        self.pages, self.logits = tw.tensor(np.arange(pages)[None]), tw.zeros(c.vocabulary)
        # The last token chosen, and the sequence's length with it, stay on the device, where the graph advances them.
        self.token, self.length = tw.zeros(1, tw.int64), tw.zeros(1, tw.int64)
        with tw.capture() as self.step:
            self._decode()

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """The `count` likeliest tokens in turn."""
        if not 0 < len(prompt) <= self.capacity - count:
            raise ValueError(f"a prompt must have from 1 to {self.capacity - count} tokens, not {len(prompt)}")
        self.prefill(prompt)
        reading = tw.Stream()
        for remaining in reversed(range(count)):
            with reading:
                chosen = self.token.copy()
            if remaining:
                self.step.replay()  # queued before the host waits, so that the GPU is never idle
            with reading:
                token = chosen.item()
            yield token

    def prefill(self, prompt: Sequence[int]) -> None:
        c, count = self.config, len(prompt)
        self.length[...] = count
        x = ops.embedding(tw.tensor(prompt, tw.int64), self.table)
        for layer in self.layers:
            q = self._place(layer, ops.matmul(ops.rms_norm(x, layer.attention_gain, c.eps), layer.qkv.T))
            q, kv = (t.permute(1, 0, 2)[None] for t in (q, layer.cache[:count]))
            seen = ops.attention(q, kv[:, : c.kv_heads], kv[:, c.kv_heads :], causal=True)
            x = x + ops.matmul(seen[0].permute(1, 0, 2).reshape(count, -1), layer.out.T)
            h = ops.rms_norm(x, layer.feed_gain, c.eps)
            x = x + ops.matmul(ops.swiglu(ops.matmul(h, layer.gate.T), ops.matmul(h, layer.up.T)), layer.down.T)
        self._choose(x[-1])

    def _decode(self) -> None:
        c, x = self.config, ops.embedding(self.token, self.table)[0]
        for layer in self.layers:
            q = self._place(layer, self._project(x, layer.qkv, gain=layer.attention_gain)[None])
            kv = layer.cache.reshape(-1, PAGE, 2, c.kv_heads, c.head_size)
            seen = ops.paged_attention(q, kv[:, :, 0], kv[:, :, 1], self.pages, self.length)
            x = self._project(seen.reshape(-1), layer.out, residual=x)
            x = self._project(self._project(x, layer.up, gain=layer.feed_gain, gate=layer.gate), layer.down, residual=x)
        self._choose(x)

    def _choose(self, x: tw.Tensor) -> None:
        self._project(x, self.head, self.logits, gain=self.gain)
        fused.advance(self.token.partition(1), self.length.partition(1), ops.argmax(self.logits[None]))

    def _project(self, x: tw.Tensor, w: tw.Tensor, y: tw.Tensor | None = None, **extras: tw.Tensor) -> tw.Tensor:
        y = tw.empty(w.shape[0], w.dtype) if y is None else y
        # Every block normalises x for itself, which pays only if it has many rows. Without that, longer reads are best.
        rows, depth = (8, 512) if "gain" in extras else (4, 1024)
        given = map(extras.get, ("gain", "gate", "residual"))
        fused.project.using(warps=4)(y.partition(rows), x, w, *given, self.config.eps, depth)
        return y

    def _place(self, layer: Layer, qkv: tw.Tensor) -> tw.Tensor:
        """Gives the queries."""
        c, count, half = self.config, qkv.shape[0], self.config.head_size // 2
        pieces = qkv.reshape(count, -1, 2, half).partition((1, 1, 2, half))
        fused.place(pieces, layer.cache, layer.head_gains, self.angles, self.length, c.eps, half)
        return qkv.reshape(count, -1, c.head_size)[:, : c.heads]
