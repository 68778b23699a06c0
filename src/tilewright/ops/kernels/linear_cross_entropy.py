"""The last projection and its loss, a chunk of tokens at a time. A chunk's logits become their gradient in place."""

from __future__ import annotations

import math
from typing import Any

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, require_shape, reshaped, wide
from tilewright.ops.fallback import depths_from, launch_first_that_fits
from tilewright.ops.kernels.cross_entropy import Criterion, total_and_share, write_gradient, write_losses
from tilewright.ops.kernels.grouped_matmul import choose_tile
from tilewright.ops.kernels.matmul import choose_chunk
from tilewright.ops.kernels.rows import widened
from tilewright.tensor_ops.products.gemm import Problem, mainloop, prepare_gemm

_CHUNKS = 8
_LEAST_TOKENS, _MOST_TOKENS = 1024, 4096  # of a chunk. With fewer, adding to the head's gradient waits for memory.
_LEAST_LOGITS = 1 << 24  # of a chunk, which keep the GPU busy for longer than their launches take
_ROW_ALIGNMENT = 64  # elements
_SCALED = 4096  # elements at a time


def _chunk_length(tokens: int, classes: int) -> int:
    wanted = max(min(tw.cdiv(tokens, _CHUNKS), _MOST_TOKENS), _LEAST_TOKENS, _LEAST_LOGITS // max(classes, 1))
    return min(tw.cdiv(wanted, 256) * 256, max(tokens, 1))


def _multiply_into(c: Array, a: Array, b: Array) -> None:
    prepare_gemm(Problem.of(a, b), dtype_of(a), chunk=choose_chunk(dtype_of(a))).launch(c, a, b, empty)


def _store_24_bits(high: tw.Out, low: tw.Out, total: Any) -> None:
    """Round a float32 tile to its upper three bytes. Adding to its bits instead could carry out of a NaN."""
    power_of_two = (total.reinterpret(tw.uint32) & 0xFF800000).reinterpret(tw.float32)
    bits = (total + power_of_two * 2**-16).reinterpret(tw.uint32)
    high.store((bits >> 16).astype(tw.uint16).reinterpret(high.dtype))
    low.store((bits >> 8).astype(tw.uint8))


def _load_24_bits(high: tw.Out, low: tw.Out) -> Any:
    upper = high.load().reinterpret(tw.uint16).astype(tw.uint32)
    return (upper << 16 | low.load().astype(tw.uint32) << 8).reinterpret(tw.float32)


@tw.kernel
def _add_to_head(
    dhead: tw.Out, rest: tw.Out, dlogits: tw.In, x: tw.In, IS_FIRST: tw.Const, IS_LAST: tw.Const, BK: tw.Const
) -> None:
    """Between chunks, a 16-bit `dhead` and `rest` hold three bytes of a float32, so that roundings do not add up."""
    (BM, BN), (top, left) = dhead.shape, dhead.offset

    def product(step: Any) -> Any:
        return dlogits.load((step * BK, top), (BK, BM)).T @ x.load((step * BK, left), (BK, BN))

    so_far = None
    if not IS_FIRST:  # before the loop, while there are registers to load it all at once
        so_far = dhead.load() if rest is None else _load_24_bits(dhead, rest)
    total = mainloop(product, tw.cdiv(x.shape[0], BK), dhead.shape, wide(x.dtype), choose_chunk(x.dtype), so_far)
    if rest is None or IS_LAST:
        dhead.store(total)
    else:
        _store_24_bits(dhead, rest, total)


def _accumulate(dhead: Array, rest: Array, dlogits: Array, x: Array, is_first: bool, is_last: bool) -> None:
    if is_first and is_last:
        return _multiply_into(dhead, dlogits.mT, x)
    tile = choose_tile(dtype_of(x), 1, *dhead.shape)
    pieces = [each if each is None else tw.partition(each, (tile.m, tile.n)) for each in (dhead, rest)]

    def launch(depth: int) -> None:
        _add_to_head(*pieces, dlogits, x, is_first, is_last, depth)

    return launch_first_that_fits(launch, depths_from(tile.k), _add_to_head, x.device, x.dtype, tile)


def check_linear_cross_entropy(x: Array, head: Array, targets: Array, criterion: Criterion) -> None:
    arrays.require_floats(x=x, head=head)
    arrays.require_16_bits("x", x)
    if not x.ndim or head.ndim != 2 or x.shape[-1] != head.shape[1]:
        shapes = f"{tuple(x.shape)} and {tuple(head.shape)}"
        raise ValueError(f"`x` must be (..., width) and `head` (classes, width), not {shapes}")
    criterion.check(targets, (*x.shape[:-1], head.shape[0]))


def loss_and_gradients(
    grad: Array, x: Array, head: Array, targets: Array, criterion: Criterion, of_x: bool, of_head: bool
) -> tuple[Array, Array, Array]:
    """A gradient that is not wanted is None. `grad` is that of the loss, or None for ones."""
    check_linear_cross_entropy(x, head, targets, criterion)
    require_shape("grad", grad, criterion.shape_of_loss(targets))
    rows, dtype = as_rows(x), wide(dtype_of(x))
    tokens, classes = rows.shape[0], head.shape[0]
    flat, each, length = reshaped(targets, tokens), empty(targets, dtype=dtype), _chunk_length(tokens, classes)
    losses, grads = each.reshape(tokens), None if grad is None else reshaped(grad.broadcast_to(targets.shape), tokens)
    share = total_and_share(None, flat, dtype, criterion)[1] if of_x or of_head else None
    dx, dhead = empty(x) if of_x else None, empty(head, zeroed=not tokens) if of_head else None
    rest = empty(head, dtype=tw.uint8) if of_head and tokens > length and dtype_of(x).size == 2 else None
    room = empty(x, (length, tw.cdiv(classes, _ROW_ALIGNMENT) * _ROW_ALIGNMENT))

    for start in range(0, tokens, length):
        stop = min(start + length, tokens)
        own, logits = slice(start, stop), room[: stop - start, :classes]
        _multiply_into(logits, rows[own], head.mT)
        summary = write_losses(losses[own], logits, flat[own], criterion)
        if of_x or of_head:
            write_gradient(logits, None if grads is None else grads[own], None, flat[own], summary, share, criterion)
        if of_x:
            _multiply_into(as_rows(dx)[own], logits, head)
        if of_head:
            _accumulate(dhead, rest, logits, rows[own], start == 0, stop == tokens)
    return each if criterion.reduction == "none" else total_and_share(losses, flat, dtype, criterion)[0], dx, dhead


@tw.kernel
def _scale(y: tw.Out, x: tw.In, factor: tw.In) -> None:
    if x is not None:
        y.store(widened(x.load_like(y)) * factor[()])
    elif factor[()] != 1:
        y.store(widened(y.load()) * factor[()])


def scaled(x: Array, factor: Array, *, in_place: bool = False) -> Array:
    """A contiguous tensor times one with no axes."""
    y, size = x if in_place else empty(x), math.prod(x.shape)
    _scale(tw.partition(y.reshape(size), _SCALED), None if in_place else reshaped(x, size), factor)
    return y
