"""Prepares float8 queries, keys and values for attention's body."""

from __future__ import annotations

from typing import Any, Literal

import tilewright as tw
from tilewright.ops.arrays import Array, empty
from tilewright.ops.kernels.attention import sequences
from tilewright.ops.kernels.attention.sequences import Sequence
from tilewright.ops.kernels.copy import copy

# native: tensor cores multiply float8. converted: the kernel widens keys and values. copied: they are widened first.
Route = Literal["native", "converted", "copied"]

WEIGHTS = tw.float8_e4m3fn
LIFT = 8  # the greatest weight is 2 to this power, so that small ones use the rest of their type's range
MAX_SIZE = 128  # of a head on the native route, which holds the values' product beside its sum
ONES = 8  # the fewest columns that a product can gain
LANES = 4  # the lanes that share a row of a product's result
_KEYS = 128  # in each piece of the transposed values. Every sequence starts a new one, and ends in zeros.


def in_fragment_order(x: Any) -> Any:
    """Reorder each 16 keys, along a tile's last axis. Weights and values both take this order, so no sum changes.

    A product leaves a thread keys 2t, 2t + 1, 2t + 8 and 2t + 9, and the next one wants four neighbours from it.
    """
    return x.reshape(x.shape[0], -1, 2, LANES, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)


def sums_by_lane(weights: Any) -> Any:
    """Sum each row's elements within each lane, so that no shuffle is needed until the loop has ended."""
    return weights.reshape(weights.shape[0], -1, LANES, 2).sum(axis=(1, 3))


def spaced(start: Any, segment: Any) -> Any:
    """Where a packed sequence's transposed values start."""
    return (start // _KEYS + segment) * _KEYS


def _packed_sequence_at(place: Any, offsets: Any, tokens: Any) -> tuple[Sequence, Any]:
    """Find the sequence and the key at this place in the transposed values. The main kernel reports bad offsets."""
    low, high = tw.int64(0), offsets.shape[0] - 1
    while low + 1 < high:
        middle = (low + high) // 2
        low, high = (middle, high) if spaced(tw.int64(offsets[middle]), middle) <= place else (low, middle)
    start = tw.clip(tw.int64(offsets[low]), 0, tokens)
    return Sequence(None, start, tw.clip(tw.int64(offsets[high]), start, tokens) - start), place - spaced(start, low)


@tw.kernel
def _transpose(y: tw.Out, v: tw.In, offsets: tw.In, ONES: tw.Const) -> None:
    """`y` is (batch, heads, size, keys), with a batch of one for packed sequences."""
    batch, head, _, first = y.offset
    if offsets is None:
        sequence = Sequence(batch, None, v.shape[2])
    else:
        sequence, first = _packed_sequence_at(first, offsets, v.shape[0])
    size = y.shape[2] - ONES
    y.store(in_fragment_order(sequences.rows(v, sequence, head, first, _KEYS, size).T)[None, None], offset=(0, 0, 0, 0))
    if ONES:
        y.store(tw.ones((1, 1, ONES, _KEYS), y.dtype), offset=(0, 0, size, 0))


def _transposed(v: Array, offsets: Array, ones: int) -> Array:
    """A copy with the axes of `v`, but contiguous along its keys, since tensor cores cannot transpose float8."""
    if offsets is None:
        batch, keys = v.shape[0], tw.cdiv(v.shape[2], _KEYS) * _KEYS
    else:
        batch, keys = 1, spaced(v.shape[0], offsets.shape[0] - 1)
    y = empty(v, (batch, v.shape[1], v.shape[-1] + ones, keys))
    _transpose(tw.partition(y, (1, 1, tw.next_power_of_2(v.shape[-1]) + ones, _KEYS)), v, offsets, ones)
    return y.permute(0, 1, 3, 2) if offsets is None else y[0].permute(2, 0, 1)


def widened(x: Array) -> Array:
    """bfloat16 holds every float8 exactly."""
    return copy(empty(x, dtype=tw.bfloat16), x)


def prepared(q: Array, k: Array, v: Array, key_offsets: Array, route: Route, ones: int) -> tuple[Array, Array, Array]:
    """Copy the inputs as `route` needs. On the native one, `v` has a power-of-two size, and gains `ones` columns."""
    if route == "native":
        return q, k, _transposed(v, key_offsets, ones)
    return (widened(q), k, v) if route == "converted" else (widened(q), widened(k), widened(v))
