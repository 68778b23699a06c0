"""Many atomic operations at once, with the results of running them one after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import DType

_COMBINERS = {
    "add": np.add, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
_CROWD = 32  # an element that more operations meet at is worked on by itself


def update(memory: Any, index: Sequence[Any], operation: str, dtype: DType, values: Any, expected: Any) -> Any:
    """The old values. `memory`, `values` and `expected` hold raw bits, and `index` has an array for each axis."""
    if operation == "load":
        return memory[tuple(index)]
    old = np.zeros(len(values), memory.dtype)
    if operation == "store" or not len(values):
        memory[tuple(index)] = values
        return old
    places = np.ravel_multi_index(index, memory.shape)
    order = np.argsort(places, kind="stable")
    firsts = np.flatnonzero(np.append(True, np.diff(places[order]) != 0))
    counts = np.diff(np.append(firsts, len(order)))
    for turn in range(counts[counts <= _CROWD].max(initial=0)):
        chosen = order[firsts[(turn < counts) & (counts <= _CROWD)] + turn]
        at = tuple(axis[chosen] for axis in index)
        old[chosen] = memory[at]
        memory[at] = _combined(operation, dtype, old[chosen], values[chosen], expected[chosen])
    for first, count in zip(firsts[counts > _CROWD], counts[counts > _CROWD], strict=True):
        chosen = order[first : first + count]
        at = tuple(axis[chosen[0]] for axis in index)
        history = _history(operation, dtype, np.append(memory[at], values[chosen]), expected[chosen])
        old[chosen], memory[at] = history[:-1], history[-1]
    return old


def _combined(operation: str, dtype: DType, old: Any, values: Any, expected: Any) -> Any:
    if operation in _COMBINERS:
        return _COMBINERS[operation](old.view(dtype.numpy), values.view(dtype.numpy)).view(old.dtype)
    return values if operation == "exchange" else np.where(old == expected, values, old)


def _history(operation: str, dtype: DType, values: Any, expected: Any) -> Any:
    """What one element holds in turn. `values` starts with what it holds at first."""
    if operation in _COMBINERS:
        return _COMBINERS[operation].accumulate(values.view(dtype.numpy), dtype=dtype.numpy).view(values.dtype)
    if operation == "compare_exchange":
        for i, wanted in enumerate(expected):
            values[i + 1] = values[i + 1] if values[i] == wanted else values[i]
    return values
