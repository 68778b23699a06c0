"""Rules for `torch.vmap`. A batched argument arrives with its batch first, and so must every result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.ops.arrays import Array
from tilewright.ops.declaration import Operator


def each_result(function: Callable[..., Array], *results: Any) -> Any:
    """Apply `function` to an operator's result, or to each of them. A gradient that was not wanted stays None."""
    if not isinstance(results[0], tuple):
        return function(*results)
    return tuple(None if alike[0] is None else function(*alike) for alike in zip(*results, strict=True))


def with_batch(x: Array, size: int, is_batched: bool) -> Array:
    return x if is_batched else x.expand(size, *x.shape)


def leading(count: int) -> Callable[..., Any]:
    """The first `count` tensors take any leading axes, and the others must be the same for every sample."""

    def batch(operator: Operator, size: int, is_batched: Sequence[bool], *args: Any) -> Any:
        if any(is_batched[count:]):
            return None
        tensors = (with_batch(x, size, has) for x, has in zip(args[:count], is_batched, strict=False))
        named = zip(operator.parameters[count:], args[count:], strict=True)
        return operator.call(*tensors, *(x + 1 if name == "axis" and x >= 0 else x for name, x in named))

    return batch
