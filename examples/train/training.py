"""The models, the text and the steps, which are the same for both sides of the comparison."""

from collections.abc import Iterable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig

TEXT = "\n".join(topics.values())  # Python's language reference, which needs no download
TINY = {
    "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4,
    "num_key_value_heads": 2, "vocab_size": 256,
}  # fmt: skip
# Llama 3.2 1B, with half of its layers.
LARGE = {
    "num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True, "max_position_embeddings": 4096,
}  # fmt: skip
_WARM_UP_STEPS = 10


def random_llama(shape: dict[str, Any], dtype: torch.dtype, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=dtype)


def excerpts(tokens: Tensor, lengths: Iterable[int]) -> list[Tensor]:
    """A batch of one sequence for each length."""
    generator = torch.Generator().manual_seed(0)
    return [tokens[int(torch.randint(len(tokens) - n, (), generator=generator)) :][None, :n].clone() for n in lengths]


def losses(model: nn.Module, batches: Iterable[Tensor], rate: float) -> Iterator[Tensor]:
    """Take a step for each batch. The losses stay on the device, so nothing here waits for it."""
    optimiser = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1 / _WARM_UP_STEPS, total_iters=_WARM_UP_STEPS)
    model.train()
    for batch in batches:
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        yield loss.detach()
