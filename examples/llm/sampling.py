"""Draws each token at random, with seeds that advance on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import ops

from .model import Chooser


def sampler(prompts: Sequence[Sequence[int]], seed: int, **options: Any) -> Chooser:
    """`options` are those of `ops.sample`.

    A sequence's seed comes from its prompt and not from its place, so its text is the same in any batch. Only a prompt
    that is repeated gets another seed each time.
    """
    entropies = [[seed % 2**64, prompts[:place].count(prompt), *prompt] for place, prompt in enumerate(prompts)]
    states = [np.random.SeedSequence(entropy).generate_state(1, np.uint64) for entropy in entropies]
    seeds = tw.tensor(np.concatenate(states).view(np.int64))
    return lambda logits, lengths: ops.sample(logits, seeds + lengths, **options)
