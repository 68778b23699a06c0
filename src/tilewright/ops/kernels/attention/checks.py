"""Says what is wrong with attention's arguments. These also take a tracer's tensors."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, dtype_of, require, require_shape
from tilewright.ops.kernels.attention.scores import Options
from tilewright.ops.kernels.float8 import FLOAT8

MAX_SIZE = 256  # of a head, except in a paged cache


def check_attention(q: Array, k: Array, v: Array, bias: Array, offsets: Array, key_offsets: Array, *given: Any) -> None:
    options = Options(*given)
    arrays.require_floats(q=q, k=k, v=v)
    fits = q.ndim == k.ndim == (4 if offsets is None else 3) and q.shape[-1] == k.shape[-1]
    if not fits or (key_offsets is None and q.shape[0] != k.shape[0]):
        form = "(batch, heads, length, size)" if offsets is None else "(tokens, heads, size), with `offsets`"
        raise ValueError(f"`q` and `k` must both be {form}, not {tuple(q.shape)} and {tuple(k.shape)}")
    require_shape("v", v, (*k.shape[:-1], *v.shape[-1:]))
    if not k.shape[1] or q.shape[1] % k.shape[1] != 0:
        raise ValueError(f"{q.shape[1]} heads of queries cannot share {k.shape[1]} of keys")
    for size in (q.shape[-1], v.shape[-1]):
        if not 0 < size <= MAX_SIZE:
            raise ValueError(f"a head's size must be from 1 to {MAX_SIZE}, not {size}")
    if options.scale is not None and not options.scale > 0:
        raise ValueError(f"`scale` must be positive, not {options.scale}")
    if key_offsets is not None:
        require(offsets is not None, "`key_offsets` needs `offsets`, which pack the queries")
        arrays.require_integers("key_offsets", key_offsets)
        require_shape("key_offsets", key_offsets, offsets.shape)
    if bias is not None:
        _check_bias(bias, (*q.shape[:3], k.shape[2]) if offsets is None else (q.shape[1], q.shape[0], k.shape[0]))
    _check_options(options)


def result_type(q: Array, name: str | None) -> tw.DType:
    if name is None or name == dtype_of(q).name:
        return dtype_of(q)
    if dtype_of(q) not in FLOAT8 or name not in ("bfloat16", "float16", "float32"):
        raise TypeError(f"`dtype` widens a float8 result to bfloat16, float16 or float32, not {dtype_of(q)} to {name}")
    return getattr(tw, name)


def _check_bias(bias: Array, scores: tuple[int, ...]) -> None:
    if not dtype_of(bias).is_float and dtype_of(bias) != tw.bool:
        raise TypeError(f"`bias` must hold floats or bools, not {dtype_of(bias)}")
    pairs = zip(reversed(bias.shape), reversed(scores), strict=False)
    if bias.ndim > len(scores) or any(own not in (1, whole) for own, whole in pairs):
        raise ValueError(f"`bias` of shape {tuple(bias.shape)} does not broadcast to the scores' {scores}")


def _check_options(options: Options) -> None:
    window, softcap = options.window, options.softcap
    if isinstance(window, bool | float | tuple | list | str):
        raise TypeError(f"`window` must be an integer, not {window!r}")
    if window is not None and window < 1:
        raise ValueError(f"`window` counts a query's own key, so it must be at least 1, not {window}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"`softcap` must be positive and finite, not {softcap}")


def check_paged_attention(
    q: Array, keys: Array, values: Array, pages: Array, lengths: Array, offsets: Array, key_scales: Array,
    value_scales: Array, scale: float | None, window: int | None, softcap: float | None, *unused: float,
) -> None:  # fmt: skip
    if dtype_of(keys) in FLOAT8 and dtype_of(q) not in FLOAT8:
        arrays.require_floats(q=q)
        arrays.require_floats(keys=keys, values=values)
    else:
        arrays.require_floats(q=q, keys=keys, values=values)
    fits = (q.ndim, keys.ndim) == (3, 4) and all(keys.shape[1:]) and q.shape[2] == keys.shape[3]
    if not fits or q.shape[1] % keys.shape[2] != 0:
        raise ValueError(f"queries of shape {tuple(q.shape)} do not fit a cache of shape {tuple(keys.shape)}")
    require_shape("values", values, (*keys.shape[:-1], *values.shape[-1:]))
    require(values.shape[-1], "a value's size must be at least 1")
    if offsets is not None:
        arrays.require_integers("offsets", offsets)
        require(offsets.ndim == 1 and offsets.shape[0], "`offsets` must be a vector that starts with 0")
    batch = q.shape[0] if offsets is None else offsets.shape[0] - 1
    arrays.require_integers("pages", pages)
    if offsets is None and pages.ndim == 2 and pages.shape[0] < batch:
        rows = f"`q` has {batch} rows, and `pages` {pages.shape[0]}"
        raise ValueError(f"{rows}; for several new tokens in a sequence, pass `offsets`")
    require_shape("pages", pages, (batch, *pages.shape[-1:]))
    arrays.require_integers("lengths", lengths)
    require_shape("lengths", lengths, (batch,))
    for name, scales in (("key_scale", key_scales), ("value_scale", value_scales)):
        if scales is not None:
            arrays.require_floats(**{name: scales})
            if tuple(scales.shape) not in ((), (1,), (keys.shape[2],)):
                raise ValueError(f"`{name}` must be one number or one for each of the {keys.shape[2]} heads of a cache")
    _check_options(Options(window=window, softcap=softcap))
