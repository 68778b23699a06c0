"""Launches attention's backward pass.

The blocks that own the keys compute the scores' gradient, and dK and dV from it, in four products. Where it pays, they
also store it, and a fifth product gives dQ. Otherwise the blocks that own the queries compute it again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, dtype_of, empty, require_shape, unstacked, wide
from tilewright.ops.fallback import Choices
from tilewright.ops.kernels.attention import body, chunks, float8, gradient_tiles, gradients, scores
from tilewright.ops.kernels.attention.checks import check_attention
from tilewright.ops.kernels.attention.chunks import Chunk
from tilewright.ops.kernels.attention.forward import attention_forward
from tilewright.ops.kernels.attention.scores import Form, Options, Scaling
from tilewright.ops.kernels.attention.sequences import pieces
from tilewright.ops.kernels.attention.tiles import Tile, tile_width
from tilewright.ops.kernels.copy import copy
from tilewright.ops.kernels.float8 import FLOAT8
from tilewright.ops.memo import remembered
from tilewright.tensors.listings import NamedOffsets

_DELTA_TILE = 4096  # elements
_ROW_UNIT = 64  # to which the workspace's rows are padded, so that they start at whole cache lines


class _Inputs(NamedTuple):
    """The tensors that the kernels read, in their order."""

    q: Array
    k: Array
    v: Array
    grad: Array
    shifts: Array
    logsums: Array
    deltas: Array
    bias: Array
    any_far: Array
    offsets: Array
    key_offsets: Array


class _Setup(NamedTuple):
    """The launch parameters that do not depend on the sequences' lengths."""

    form: Form
    scaling: Scaling
    window: int
    widths: tuple[int, int]  # of a key's tile and a value's
    allowance: float  # how much longer the keys' blocks may take before it is better not to store ds
    multiprocessors: int
    for_keys: Choices[Tile]
    for_queries: Choices[Tile]
    for_bias: Choices[Tile]


def _setup_key(q: Array, v: Array, form: Form, options: Options) -> Any:
    return q.shape[-1], v.shape[-1], q.dtype, q.device, form, options


@remembered(_setup_key)
def _setup(q: Array, v: Array, form: Form, options: Options) -> _Setup:
    widths = tile_width(q), tile_width(v)
    allowance = _allowance(dtype_of(q), sum(widths), form)
    lists = gradient_tiles.for_keys(q, v, form), gradient_tiles.for_queries(q, v, form), gradient_tiles.for_bias(q, v)
    numbers = scores.scaling_of(q, options, form), min(options.window or 0, 2**62)
    return _Setup(form, *numbers, widths, allowance, tw.target_info(q.device)["multiprocessors"], *map(Choices, lists))


def _allowance(dtype: tw.DType, widths: int, form: Form) -> float:
    """Return 0 for small, plain heads, for which recomputing ds is faster than storing and loading it."""
    if dtype.size > 2 or widths > 256 or form.scaled:
        return 1.4
    return 1.1 if widths > 192 else 0


def attention_gradients(
    grad: Array, logsum_grad: Array, q: Array, k: Array, v: Array, bias: Array, o: Array, summary: Array,
    offsets: Array, key_offsets: Array, causal: bool, scale: float | None, at_end: bool, window: int | None,
    softcap: float | None, of_keys: bool, of_bias: bool,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """Return the gradients of `q`, `k`, `v` and `bias`, given that of the result and perhaps of the natural logsums."""
    options, is_packed = Options(causal, scale, at_end, window, softcap), offsets is not None
    if dtype_of(q) in FLOAT8:  # in bfloat16, and from a forward pass in it, since the rounded one would not agree
        grad, *qkv = map(float8.widened, (grad, q, k, v))
        o, _, summary = attention_forward(qkv[0], qkv[1], qkv[2], bias, offsets, key_offsets, *options, False)
        rest = bias, o, summary, offsets, key_offsets, *options, of_keys, of_bias
        *widened, dbias = attention_gradients(grad, logsum_grad, qkv[0], qkv[1], qkv[2], *rest)
        dq, dk, dv = (dx if dx is None else copy(empty(x), dx) for dx, x in zip(widened, (q, k, v), strict=True))
        return dq, dk, dv, dbias
    setup = _setup(q, v, scores.form_of(bias, options), options)
    shifts, logsums = unstacked(summary)
    deltas, any_far = _deltas(grad, logsum_grad, o, shifts, setup)
    laid_out = scores.laid_out(bias, q, k.shape[0 if is_packed else 2])
    packing = offsets, offsets if key_offsets is None else key_offsets
    inputs = _Inputs(q, k, v, grad, shifts, logsums, deltas, laid_out, any_far, *packing)
    segments = None if offsets is None else NamedOffsets(offsets, "offsets")
    key_segments = segments if key_offsets is None else NamedOffsets(key_offsets, "key_offsets")
    dq = empty(q, zeroed=is_packed)  # with bad offsets, nothing is written
    dk, dv = (empty(x, zeroed=is_packed) if of_keys else None for x in (k, v))

    def with_keys(tile: Tile) -> None:
        if not is_packed and (found := _chunks(q, k, tile, setup)):
            _five_products(dq, dk, dv, inputs, found, tile, setup)
        else:
            _key_gradients(dk, dv, None, inputs, key_segments, tile, tile.step, setup)
            _query_gradient(dq, inputs, segments, setup)

    if of_keys:
        setup.for_keys.launch(with_keys)
    else:
        _query_gradient(dq, inputs, segments, setup)
    return dq, dk, dv, _bias_gradient(bias, inputs, setup) if of_bias else None


def _deltas(grad: Array, logsum_grad: Array, o: Array, shifts: Array, setup: _Setup) -> tuple[Array, Array]:
    """Return the rows' deltas, and for narrow floats a flag that says whether any row has a shift to subtract."""
    deltas, width = empty(shifts), setup.widths[1]
    any_far = empty(o, (1,), tw.int32, zeroed=True) if dtype_of(o).size < 4 else None
    count = _DELTA_TILE // tw.next_power_of_2(width)
    round_scale, _ = body.exact_scaling(setup.scaling.base_2, wide(dtype_of(o)), False)
    piece = (1, 1, count) if o.ndim == 4 else (count, 1)
    gradients.row_deltas(tw.partition(deltas, piece), any_far, grad, o, logsum_grad, shifts, round_scale, width)
    return deltas, any_far


def _key_gradients(
    dk: Array, dv: Array, ds: Any, inputs: _Inputs, segments: Any, tile: Tile, run: int, setup: _Setup
) -> None:
    outputs = (pieces(x, tile.rows, width, segments) for x, width in zip((dk, dv), setup.widths, strict=True))
    kernel = gradients.key_gradients.using(warps=tile.warps)
    kernel(*outputs, ds, *inputs, *setup.scaling, setup.window, setup.form, tile.step, run)


def _query_gradient(dq: Array, inputs: _Inputs, segments: Any, setup: _Setup) -> None:
    def with_tile(tile: Tile) -> None:
        kernel, (depth, width) = gradients.query_gradient.using(warps=tile.warps), setup.widths
        numbers = *setup.scaling, setup.window
        kernel(pieces(dq, tile.rows, depth, segments), *inputs, *numbers, setup.form, tile.step, width)

    setup.for_queries.launch(with_tile)


def _chunks(q: Array, k: Array, tile: Tile, setup: _Setup) -> list[Chunk]:
    batch, heads, keys, _ = k.shape
    head_bytes = q.shape[1] // heads * keys * _padded(q.shape[2]) * dtype_of(q).size
    if not (batch and head_bytes and setup.allowance):
        return []
    is_causal = setup.form.causal and not setup.form.windowed
    room = chunks.WORKSPACE_BYTES // head_bytes, tw.cdiv(keys, tile.rows), setup.multiprocessors
    return chunks.chunks_of(batch, heads, *room, is_causal, setup.allowance)


def _padded(queries: int) -> int:
    return tw.cdiv(queries, _ROW_UNIT) * _ROW_UNIT


def _five_products(
    dq: Array, dk: Array, dv: Array, inputs: _Inputs, found: list[Chunk], tile: Tile, setup: _Setup
) -> None:
    q, k = inputs[:2]
    group, (run, step) = q.shape[1] // k.shape[1], gradient_tiles.for_stored(q, tile)
    workspace = empty(q, (found[0].batches.stop, found[0].heads.stop * group, k.shape[2], _padded(q.shape[2])))
    for chunk in found:
        tensors = dq, dk, dv, *inputs[:8]
        own_dq, own_dk, own_dv, *own = tensors if len(found) == 1 else (_part(x, chunk, k) for x in tensors)
        ds = workspace[: own_dq.shape[0], : own_dq.shape[1]]
        stored = tw.partition(ds, (1, group, tile.rows, None))
        _key_gradients(own_dk, own_dv, stored, _Inputs._make([*own, *inputs[8:]]), None, tile, run, setup)
        kernel, piece = gradients.query_gradient_from_stored, (1, 1, run, setup.widths[0])
        kernel(tw.partition(own_dq, piece), ds, own[1], setup.scaling.scale, setup.window, setup.form, step)


def _part(x: Array, chunk: Chunk, k: Array) -> Array:
    """Slice a chunk's batches and heads out of `x`. A bias keeps the axes along which it is broadcast."""
    if x is None:
        return None
    group = x.shape[1] // k.shape[1]
    heads = slice(chunk.heads.start * group, chunk.heads.stop * group) if group else slice(None)
    return x[chunk.batches if x.shape[0] > 1 else slice(None), heads]


def _bias_gradient(bias: Array, inputs: _Inputs, setup: _Setup) -> Array:
    dbias, shape = empty(bias, bias.shape), (1, 1, 1, 1, *bias.shape)[-4:]
    summed = tuple(length == 1 for length in shape)

    def with_tile(tile: Tile) -> None:
        piece = 1, 1, 1 if summed[2] else tile.rows, 1 if summed[3] else tile.step
        numbers = *setup.scaling[1:], setup.window, setup.form, tile.rows, tile.step, *setup.widths, summed
        kernel = gradients.bias_gradient.using(warps=tile.warps)
        kernel(tw.partition(dbias.reshape(shape), piece), *inputs[:8], *inputs[9:], *numbers)

    setup.for_bias.launch(with_tile)
    return dbias


def check_gradients(grad: Array, q: Array, k: Array, v: Array, *rest: Any) -> None:
    arrays.require_floats(grad=grad, **({} if dtype_of(q) in FLOAT8 else {"q": q}))  # float8's result may be wider
    check_attention(q, k, v, *rest)
    require_shape("grad", grad, (*q.shape[:-1], v.shape[-1]))


def gradients_from_inputs(
    grad: Array, q: Array, k: Array, v: Array, bias: Array, offsets: Array, key_offsets: Array, *given: Any
) -> tuple[Array, Array, Array]:
    """Run the forward pass again, for what `attention_gradients` needs of it."""
    options = Options(*given)
    check_gradients(grad, q, k, v, bias, offsets, key_offsets, *options)
    o = summary = None  # float8's gradients come from a forward pass of their own
    if dtype_of(q) not in FLOAT8:
        o, _, summary = attention_forward(q, k, v, bias, offsets, key_offsets, *options, False)
    return attention_gradients(grad, None, q, k, v, bias, o, summary, offsets, key_offsets, *options, True, False)[:3]
