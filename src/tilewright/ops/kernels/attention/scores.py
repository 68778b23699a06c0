"""What attention's options make of the products of queries and keys: which are seen, and their scores."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops.arrays import Array, dtype_of, reshaped
from tilewright.ops.kernels.attention.sequences import Place, Sequence

LOG2_E = math.log2(math.e)


class Options(NamedTuple):
    """Attention's options, in the order in which the operators take them after their tensors."""

    causal: bool = False
    scale: float | None = None
    at_end: bool = False
    window: int | None = None
    softcap: float | None = None


class Form(NamedTuple):
    """The part of the options that is compiled into a kernel."""

    causal: bool
    at_end: bool
    windowed: bool
    capped: bool
    scaled: bool  # whether products are multiplied by a `gain`. If not, the scale is left to the exponential.
    bias_by_head: bool
    bias_by_query: bool


class Scaling(NamedTuple):
    """A product times `gain` is capped and biased, which gives its score. Its weight is `exp2(score * base_2)`."""

    scale: float  # the user's
    gain: float
    cap: float
    base_2: float


def form_of(bias: Array, options: Options, scaled: bool = False) -> Form:
    capped = options.softcap is not None
    by_head, by_query = (False, False) if bias is None else (n != 1 for n in (1, 1, 1, *bias.shape)[-3:-1])
    scaled = scaled or capped or bias is not None
    return Form(options.causal, options.at_end, options.window is not None, capped, scaled, by_head, by_query)


def scaling_of(q: Array, options: Options, form: Form) -> Scaling:
    scale = q.shape[-1] ** -0.5 if options.scale is None else float(options.scale)
    cap = float(options.softcap or 1)
    return Scaling(scale, scale / cap, cap, LOG2_E if form.scaled else scale * LOG2_E)


def least_finite(dtype: tw.DType) -> float:
    return -sys.float_info.max if dtype == tw.float64 else -(2 - 2**-23) * 2**127


class Band(NamedTuple):
    """Query i sees the keys from `i + low` to `i + high`, of those that exist. None is no limit."""

    low: Any
    high: Any
    keys: Any


def band_of(queries: Any, keys: Any, window: Any, form: Form) -> Band:
    diagonal = keys - queries if form.at_end else 0
    if not form.windowed:
        return Band(None, diagonal if form.causal else None, keys)
    reach = min(window, queries + keys) - 1  # so that positions keep within 32 bits
    return Band(diagonal - reach, diagonal if form.causal else diagonal + reach, keys)


def transposed(band: Band, queries: Any) -> Band:
    """The queries that see each key, for scores in which the two have changed places."""
    low, high = (None if edge is None else -edge for edge in (band.high, band.low))
    return Band(low, high, queries)


def keys_seen(band: Band, first_query: Any, queries: Any) -> tuple[Any, Any]:
    """Where the keys that any of these queries sees start and stop."""
    start = 0 if band.low is None else max(first_query + band.low, 0)
    return start, band.keys if band.high is None else min(band.keys, first_query + queries + band.high)


def hides_any(band: Band, first_query: Any, queries: int, first_key: Any, keys: int) -> Any:
    """Whether a tile of scores needs a mask."""
    hides = first_key + keys > band.keys
    if band.high is not None:
        hides = hides or first_key + keys > first_query + band.high + 1
    if band.low is not None:
        hides = hides or first_key < first_query + queries - 1 + band.low
    return hides


def is_seen(band: Band, query: Any, first_key: Any, key: Any) -> Any:
    """`query` and `key` are int32 tiles. The keys count from `first_key`, so that they are constants in a loop."""
    limit = tw.int32(band.keys)
    if band.high is not None:
        limit = tw.minimum(query + tw.int32(band.high + 1), limit)
    seen = key < limit - tw.int32(first_key)
    return seen if band.low is None else seen & (key >= query + tw.int32(band.low - first_key))


def laid_out(bias: Array, q: Array, keys: int) -> Array:
    """View a bias with the axes of `q`, but keys for its last. The others keep a length of 1 where they have it."""
    if bias is None:
        return None
    bias = reshaped(bias, *(1,) * (q.ndim - bias.ndim), *bias.shape)
    if dtype_of(bias) == tw.bool:  # bytes can be fetched ahead
        bias = bias.reinterpret(tw.uint8) if isinstance(bias, tw.Tensor) else bias.view(sys.modules["torch"].uint8)
    bias = bias.broadcast_to((*bias.shape[:-1], keys))
    return bias if q.ndim == 4 else bias.permute(1, 0, 2)


def bias_at(bias: Any, queries: Sequence, keys: Sequence, at: Place, first_key: Any, count: int, form: Form) -> Any:
    """Load a bias for the rows of `rows_at`. It may overrun, so what does not exist must be masked."""
    head, heads = (at.head, at.heads) if form.bias_by_head else (0, 1)
    first, tokens = (at.first, at.tokens) if form.bias_by_query else (0, 1)
    if at.is_packed:
        first = queries.start + first if form.bias_by_query else 0
        tile = bias.load((first, head, keys.start + first_key), (tokens, heads, count))
        whole = at.tokens, at.heads, count
    else:
        tile = bias[min(queries.batch, bias.shape[0] - 1)].load((head, first, first_key), (heads, tokens, count))
        whole = at.heads, at.tokens, count
    return tile.reshape(1, count) if heads * tokens == 1 else tw.broadcast_to(tile, whole).reshape(-1, count)


def capped(products: Any, gain: Any, cap: Any, form: Form) -> Any:
    s = products * gain if form.scaled else products
    return tw.tanh(s) * cap if form.capped else s


def biased(s: Any, bias: Any) -> Any:
    """Models hide keys with their type's least float, which would overflow on its way to base 2. It stays finite."""
    if not bias.dtype.is_float:
        return tw.where(bias != 0, s, -math.inf)
    bias = bias.astype(s.dtype)
    return tw.where(bias == -math.inf, bias, s + tw.maximum(bias, least_finite(s.dtype) / 4))
