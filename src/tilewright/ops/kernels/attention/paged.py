"""Launches attention over a paged cache."""

from __future__ import annotations

from typing import Any

import tilewright as tw
from tilewright.ops.arrays import Array, empty, reshaped
from tilewright.ops.kernels.attention import caches, forward, scores, tiles
from tilewright.ops.kernels.attention.checks import check_paged_attention
from tilewright.ops.kernels.attention.scores import Options
from tilewright.ops.memo import remembered


@remembered(lambda q, k, v, *rest: (q.shape[1:], k.shape[1:], v.shape[3], q.dtype, k.dtype, q.device, rest))
def _setup(q: Array, k: Array, v: Array, few_rows: int, has_scales: bool, options: Options) -> forward.Setup:
    is_plain = options.scale is None or options.scale > 0  # so that the greatest product has the greatest score
    form = scores.form_of(None, options, scaled=has_scales or not is_plain)
    choices = tiles.for_few_rows(q, v, few_rows) if few_rows else tiles.for_forward(q, v)
    return forward.set_up(q, v, form, options, choices, q.shape[1] // k.shape[2])


def paged_attention(*args: Any) -> Array:
    check_paged_attention(*args)
    q, keys, values, pages, lengths, offsets, *scales, scale, window, softcap, key_scale, value_scale = args
    if key_scale != 1:
        scale = key_scale * (q.shape[-1] ** -0.5 if scale is None else scale)
    few_rows = tiles.rows_for_a_cache(q, values, pages.shape[0])
    setup = _setup(q, keys, values, few_rows, scales[0] is not None, Options(True, scale, True, window, softcap))
    o = empty(q, (*q.shape[:2], values.shape[3]), zeroed=offsets is not None)  # with bad offsets, nothing is written
    scales = [x if x is None else reshaped(x, -1) for x in scales]
    result, queries = (o[:, :, None], q[:, :, None]) if offsets is None else (o, q)
    most = pages.shape[1] * keys.shape[1]
    if offsets is not None:
        given, lengths = lengths, empty(lengths, dtype=tw.int64)
        caches.copy_lengths(tw.partition(lengths, 1), given, most)
    inputs = forward.Inputs(queries, keys, values, None, offsets, None, pages, lengths, *scales)
    forward.launch(result, None, inputs, setup, most, window, value_scale)
    return o
