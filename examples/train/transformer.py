"""A small causal transformer, which learns to continue arithmetic sequences."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilewright import ops

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS, BATCH = 32, 24, 64, 2, 2, 4


class Operators(NamedTuple):
    layer_norm: Callable[..., Tensor]
    rms_norm: Callable[..., Tensor]
    attention: Callable[..., Tensor]
    cross_entropy: Callable[..., Tensor]


OURS = Operators(ops.layer_norm, ops.rms_norm, functools.partial(ops.attention, causal=True), ops.cross_entropy)
PLAIN = Operators(
    lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
    lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
    functools.partial(functional.scaled_dot_product_attention, is_causal=True),
    functional.cross_entropy,
)


class Block(nn.Module):
    def __init__(self, operators: Operators) -> None:
        super().__init__()
        self.operators, self.gains = operators, nn.Parameter(torch.ones(2, WIDTH))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.operators.rms_norm(x, self.gains[0])).unflatten(-1, (3, HEADS, -1))
        x = x + self.out(self.operators.attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2))
        return x + self.feed(self.operators.rms_norm(x, self.gains[1]))


class Transformer(nn.Module):
    def __init__(self, operators: Operators) -> None:
        super().__init__()
        self.operators, self.table, self.places = (
            operators,
            nn.Embedding(VOCABULARY, WIDTH),
            nn.Embedding(LENGTH, WIDTH),
        )
        self.blocks, self.head = nn.Sequential(*(Block(operators) for _ in range(LAYERS))), nn.Linear(WIDTH, VOCABULARY)
        self.gain, self.bias = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of guessing each token from those before it."""
        x = self.blocks(self.table(tokens[:, :-1]) + self.places.weight)
        logits = self.head(self.operators.layer_norm(x, self.gain, self.bias))
        return self.operators.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def losses(operators: Operators, steps: int, device: str) -> Iterator[float]:
    """Each run starts from the same weights and sees the same data."""
    torch.manual_seed(0)
    model, data = Transformer(operators).to(device), torch.Generator().manual_seed(1)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        first, stride = (torch.randint(1, limit, (BATCH, 1), generator=data) for limit in (VOCABULARY, 4))
        loss = model(((first + stride * torch.arange(LENGTH + 1)) % VOCABULARY).to(device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()
