"""Applies many atomic operations at once, with the results of running them one after another."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.dtypes import DType

_COMBINERS: dict[str, np.ufunc] = {
    "add": np.add, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
_MAX_ROUNDS = 32  # an element that gets more operations than this is scanned by itself


def update(
    memory: np.ndarray,
    index: Sequence[np.ndarray],
    operation: str,
    dtype: DType,
    values: np.ndarray,
    expected: np.ndarray,
) -> np.ndarray:
    """Update `memory`, and return the old values. All hold raw bits, and `index` has an array for each axis."""
    if operation == "load":
        return memory[tuple(index)]
    old = np.zeros(len(values), memory.dtype)
    if operation == "store" or not len(values):
        memory[tuple(index)] = values
        return old

    # Sort the operations into one run for each element.
    places = np.ravel_multi_index(index, memory.shape)
    order = np.argsort(places, kind="stable")
    starts = np.flatnonzero(np.append(True, np.diff(places[order]) != 0))
    lengths = np.diff(np.append(starts, len(order)))
    is_short = lengths <= _MAX_ROUNDS

    # Each round applies the next operation of every short run.
    for round_ in range(lengths[is_short].max(initial=0)):
        chosen = order[starts[is_short & (round_ < lengths)] + round_]
        at = tuple(axis[chosen] for axis in index)
        old[chosen] = memory[at]
        memory[at] = _combine(operation, dtype, old[chosen], values[chosen], expected[chosen])
    for start, length in zip(starts[~is_short], lengths[~is_short], strict=True):
        chosen = order[start : start + length]
        at = tuple(axis[chosen[0]] for axis in index)
        history = _scan(operation, dtype, np.append(memory[at], values[chosen]), expected[chosen])
        old[chosen] = history[:-1]
        memory[at] = history[-1]
    return old


def _combine(operation: str, dtype: DType, old: np.ndarray, values: np.ndarray, expected: np.ndarray) -> np.ndarray:
    if operation == "exchange":
        return values
    if operation == "compare_exchange":
        return np.where(old == expected, values, old)
    return _COMBINERS[operation](old.view(dtype.numpy), values.view(dtype.numpy)).view(old.dtype)


def _scan(operation: str, dtype: DType, values: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each value that one element holds in turn. `values` has its first one, and then the operands."""
    if operation == "exchange":
        return values
    if operation == "compare_exchange":
        for i, wanted in enumerate(expected):
            if values[i] != wanted:
                values[i + 1] = values[i]
        return values
    return _COMBINERS[operation].accumulate(values.view(dtype.numpy), dtype=dtype.numpy).view(values.dtype)
