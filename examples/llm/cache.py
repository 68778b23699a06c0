"""The keys and values of a batch of sequences, in pages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import tilewright as tw
from tilewright import ops

from . import fused
from .config import Config

PAGE = 64  # tokens


class Places(NamedTuple):
    """Where some tokens stand. It is found once for all the layers."""

    slots: tw.Tensor  # (tokens,): their rows in the cache
    angles: tw.Tensor  # (tokens, 2, size / 2): the cosines and sines of their rotations


class Cache:
    def __init__(self, config: Config, dtype: tw.DType, capacities: Sequence[int]) -> None:
        c = self.config = config
        counts = np.array([tw.cdiv(capacity, PAGE) for capacity in capacities])
        # Sequences take their pages in turns, as they would if each got one when it needed it. -1 is no page.
        is_held = np.arange(counts.max())[:, None] < counts
        self.pages = tw.tensor(np.where(is_held, is_held.cumsum().reshape(is_held.shape) - 1, -1).T.copy(), tw.int32)
        # Each is (slots, the heads of keys and then of values, size).
        self.layers = [tw.zeros((counts.sum() * PAGE, 2 * c.kv_heads, c.head_size), dtype) for _ in range(c.layers)]
        turns = np.outer(np.arange(max(capacities)), c.frequencies)
        self._angles = tw.tensor(np.stack([np.cos(turns), np.sin(turns)], axis=1), tw.float32)

    def locate(self, sequences: tw.Tensor, lengths: tw.Tensor) -> Places:
        """The places of tokens that each bring one of `sequences` to one of `lengths`."""
        count, half = len(lengths), self.config.head_size // 2
        places = Places(tw.empty(count, tw.int64), tw.empty((count, 2, half)))
        pieces = places.slots.partition(1), places.angles.partition((1, 2, half))
        fused.locate(*pieces, sequences, lengths, self.pages, self._angles, PAGE)
        return places

    def store(self, layer: int, qkv: tw.Tensor, gains: tw.Tensor | None, places: Places) -> list[tw.Tensor]:
        """Rotates `qkv` in place, and keeps its keys and values. Gives its three parts, as (tokens, heads, size)."""
        c, count, half = self.config, len(qkv), self.config.head_size // 2
        pieces = qkv.reshape(count, -1, 2, half).partition((1, 1, 2, half))
        fused.place(pieces, self.layers[layer], gains, *places, c.eps, half)
        heads, values = qkv.reshape(count, -1, c.head_size), c.heads + c.kv_heads
        return [heads[:, : c.heads], heads[:, c.heads : values], heads[:, values:]]

    def attend(self, layer: int, q: tw.Tensor, lengths: tw.Tensor) -> tw.Tensor:
        """With one query for each sequence."""
        kv = self.layers[layer].reshape(-1, PAGE, 2, self.config.kv_heads, self.config.head_size)
        return ops.paged_attention(q, kv[:, :, 0], kv[:, :, 1], self.pages, lengths)
