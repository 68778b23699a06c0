"""`sample`."""

from __future__ import annotations

from tilewright.ops.arrays import Array
from tilewright.ops.declaration import declare, public
from tilewright.ops.kernels import sample as kernels
from tilewright.ops.operators.results import int64
from tilewright.ops.options import number_or_item

_SAMPLE = declare(
    "sample(Tensor logits, Tensor? seeds, SymInt seed, float temperature, SymInt? top_k, float? top_p) -> Tensor",
    kernels.sample,
    lambda logits, *unused: logits.new_empty(logits.shape[:-1], dtype=int64()),
    kernels.check_sample,
    is_constant=True,
)


@public
def sample(
    logits: Array, seed: int | Array, *, temperature: float = 1.0, top_k: int | None = None, top_p: float | None = None
) -> Array:
    """Draws an int64 class for each row of `logits`, which is (..., classes), from softmax(logits / temperature).

    `top_k` first drops the classes below the k-th greatest. Of the rest, `top_p` keeps the fewest likeliest ones whose
    probabilities reach it. A `temperature` of 0 gives the `argmax`.

    `seed` is an integer, or a tensor of one. The same seed gives the same draws, so pass another at each step. It may
    also be a tensor with a seed for each row, which then draws what it would alone.
    """
    temperature = number_or_item("temperature", temperature, is_constant=True)
    top_k = None if top_k is None else number_or_item("top_k", top_k, int, is_constant=True)
    top_p = None if top_p is None else number_or_item("top_p", top_p, is_constant=True)
    if not isinstance(seed, int) and hasattr(seed, "__dlpack__"):  # Dynamo cannot ask the second of a symbol
        return _SAMPLE.call(logits, seed, 0, temperature, top_k, top_p)
    if isinstance(seed, int) and 2**63 <= seed < 2**64:  # as `torch.seed` may give, but an operator cannot take
        seed -= 2**64
    return _SAMPLE.call(logits, None, seed, temperature, top_k, top_p)
