"""Launches attention's forward pass."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops.arrays import Array, dtype_of, empty, reshaped, unstacked, wide
from tilewright.ops.fallback import Choices
from tilewright.ops.kernels.attention import body, float8, scores, tiles
from tilewright.ops.kernels.attention.checks import check_attention, result_type
from tilewright.ops.kernels.attention.scores import Form, Options, Scaling
from tilewright.ops.kernels.attention.sequences import pieces
from tilewright.ops.kernels.attention.splitting import parts_for
from tilewright.ops.kernels.attention.tiles import Tile, tile_width
from tilewright.ops.kernels.float8 import FLOAT8
from tilewright.ops.kernels.sizes import tile_size
from tilewright.ops.memo import remembered
from tilewright.tensor_ops.splits import offsets_or_zeros
from tilewright.tensors.listings import NamedOffsets


class Inputs(NamedTuple):
    """The tensors that the kernel reads, in its order."""

    q: Array
    k: Array
    v: Array
    bias: Array = None
    offsets: Array = None
    key_offsets: Array = None
    pages: Array = None
    lengths: Array = None
    key_scales: Array = None
    value_scales: Array = None


class Setup(NamedTuple):
    """The launch parameters that do not depend on the sequences' lengths."""

    form: Form
    scaling: Scaling
    exact_scaling: tuple[float, float]
    tiles: Choices[Tile]
    group: int  # the heads of queries that a piece may hold
    widths: tuple[int, int]  # of a key's tile and a value's
    working: tw.DType
    multiprocessors: int
    route: float8.Route | None  # for float8 queries
    ones: int = 0  # columns of ones appended to float8 values, so that the product also sums the weights


def set_up(
    q: Array, v: Array, form: Form, options: Options, choices: list[Tile], group: int, route: float8.Route | None = None
) -> Setup:
    scaling, working = scores.scaling_of(q, options, form), wide(dtype_of(q))
    exact = body.exact_scaling(scaling.base_2, working, route == "native")
    widths = tile_width(q), tile_width(v)
    if route == "native":  # a step of a product takes 32 of float8
        widths = tw.cdiv(widths[0], 32) * 32, widths[1]
    multiprocessors = tw.target_info(q.device)["multiprocessors"]
    return Setup(form, scaling, exact, Choices(choices), group, widths, working, multiprocessors, route)


def launch(
    o: Array, summary: Array, inputs: Inputs, setup: Setup, most_keys: int, window: int | None, value_scale: float = 1
) -> None:
    """Write `o`, and the `shifts` and `logsums` in `summary` if there is one.

    `most_keys` is about the most that a piece reads. It only decides among how many blocks they are split.
    """
    offsets, (depth, width), scaling = inputs.offsets, setup.widths, setup.scaling
    segments = None if offsets is None else NamedOffsets(offsets, "offsets")
    page = None if inputs.pages is None else inputs.k.shape[1]
    numbers = *scaling[1:], *setup.exact_scaling, value_scale, min(window or 0, 2**62)

    def with_tile(tile: Tile) -> None:
        heads, tokens = tiles.folded(tile.rows, setup.group)
        if offsets is None:
            count = o.shape[0] * tw.cdiv(o.shape[2], tokens)
        else:
            count = max(offsets.shape[0] - 1, tw.cdiv(o.shape[0], tokens))
        reach = most_keys if window is None else min(most_keys, 2 * window + tokens)
        parts = parts_for(count * o.shape[1] // heads, tw.cdiv(reach, tile.step), setup.multiprocessors)
        means, statistics = (o, summary) if parts == 1 else _for_parts(o, parts, setup.working, offsets is not None)
        outputs = [pieces(means, tokens, width, segments, heads), None, None]
        if statistics is not None:
            outputs[1:] = (pieces(x, tokens, None, segments, heads) for x in unstacked(statistics))
        kernel = body.attend.using(warps=tile.warps)
        kernel(*outputs, *inputs, *numbers, setup.form, depth, tile.step, page, parts > 1, setup.ones)
        if parts > 1:
            _combine(o, summary, means, statistics, parts, setup)

    setup.tiles.launch(with_tile)


def _for_parts(o: Array, parts: int, dtype: tw.DType, zeroed: bool) -> tuple[Array, Array]:
    shape = o.shape[0], parts * o.shape[1], *o.shape[2:]
    return empty(o, shape, dtype, zeroed=zeroed), empty(o, (2, *shape[:-1]), dtype, zeroed=zeroed)


def _combine(o: Array, summary: Array, means: Array, statistics: Array, parts: int, setup: Setup) -> None:
    outer, inner, size = o.shape[0], math.prod(o.shape[1:-1]), o.shape[-1]
    outputs = [tw.partition(o.reshape(outer, inner, size), (1, 1, setup.widths[1])), None, None]
    if summary is not None:
        outputs[1:] = (tw.partition(x, (1, 1)) for x in unstacked(summary.reshape(2, outer, inner)))
    given = means.reshape(outer, parts, inner, size), *unstacked(statistics.reshape(2, outer, parts, inner))
    body.combine(*outputs, *given, setup.scaling.base_2, tile_size(parts))


def _setup_key(
    q: Array, k: Array, v: Array, bias: Array, offsets: Array, key_offsets: Array, with_logsums: bool, *options: Any
) -> Any:
    own, keys, values = q.shape, k.shape, v.shape
    fit = own[0] == keys[0], values[:-1] == keys[:-1], tiles.kind_of(q, k, offsets, options[0])
    sizes = len(own), len(keys), own[1], keys[1], own[-1], keys[-1], values[-1]
    rest = bias is None or (bias.shape, bias.dtype, own, keys), offsets is None, with_logsums
    packing = key_offsets is None or (key_offsets.shape, key_offsets.dtype, offsets.shape)
    return fit, sizes, rest, packing, q.dtype, k.dtype, v.dtype, q.device, options, *map(type, options)


@remembered(_setup_key)
def _setup(
    q: Array, k: Array, v: Array, bias: Array, offsets: Array, key_offsets: Array, with_logsums: bool, *given: Any
) -> Setup:
    check_attention(q, k, v, bias, offsets, key_offsets, *given)
    options = Options(*given)
    form, kind = scores.form_of(bias, options), tiles.kind_of(q, k, offsets, options.causal)
    route = _route_of(q, v, kind)
    if kind.few_rows:
        return set_up(q, v, form, options, tiles.for_few_rows(q, v, kind.few_rows), q.shape[1] // k.shape[1], route)
    if route == "native":
        # Three warpgroups lack the registers to sum the weights, so the product does, too roughly for a logsum.
        in_three = kind.fills_192 and v.shape[-1] in (64, 128) and not (with_logsums or form.scaled or form.windowed)
        setup = set_up(q, v, form, options, tiles.for_float8(in_three, form.bias_by_query), 1, route)
        return setup._replace(ones=float8.ONES if in_three else 0)
    return set_up(q, v, form, options, tiles.for_forward(q, v, kind.prefers_192, form.bias_by_query), 1, route)


def _route_of(q: Array, v: Array, kind: tiles.Kind) -> float8.Route | None:
    """Choose how float8 is multiplied. A few rows are memory-bound, so copying keys or values would not pay."""
    if dtype_of(q) not in FLOAT8:
        return None
    if kind.few_rows:
        return "converted"
    return "native" if tw.target_info(q.device)["wgmma"] and tile_width(q, v) <= float8.MAX_SIZE else "copied"


def attention_forward(
    q: Array, k: Array, v: Array, bias: Array, offsets: Array, key_offsets: Array, causal: bool, scale: float | None,
    at_end: bool, window: int | None, softcap: float | None, with_logsums: bool, dtype: str | None = None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Return the result, the natural logsums if wanted, and for the backward pass `shifts` and `logsums` stacked."""
    setup = _setup(q, k, v, bias, offsets, key_offsets, with_logsums, causal, scale, at_end, window, softcap)
    rows, is_packed = q.shape[:-1], offsets is not None
    wider = None if dtype is None else result_type(q, dtype)
    o = empty(q, (*rows, v.shape[-1]), wider, zeroed=is_packed)  # bad offsets write nothing
    summary = empty(q, (2, *rows), setup.working, zeroed=is_packed and with_logsums)
    keys = k.shape[0 if is_packed else 2]
    key_offsets = offsets if key_offsets is None else offsets_or_zeros(key_offsets, keys, "key_offsets")
    if setup.route:
        q, k, v = float8.prepared(q, k, v, key_offsets, setup.route, setup.ones)
    inputs = Inputs(q, k, v, scores.laid_out(bias, q, keys), offsets, key_offsets)
    if is_packed:  # a guess, since the host never reads the offsets
        keys = tw.cdiv(keys, max(offsets.shape[0] - 1, 1))
    elif causal and not at_end:
        keys = min(keys, q.shape[2])
    launch(o, summary, inputs, setup, keys, window)
    if not with_logsums:
        return o, None, summary
    logsums = empty(q, rows, setup.working)
    flat = tw.partition(reshaped(logsums, -1), 1024), *unstacked(summary.reshape(2, math.prod(rows)))
    body.natural_logsums(*flat, setup.scaling.base_2, setup.exact_scaling[0])
    return o, logsums, summary
