"""A layer of gated experts. Between the routing and the combination, rows lie sorted by expert."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, as_rows, dtype_of, empty, require, require_shape, reshaped, wide
from tilewright.ops.fallback import depths_from, launch_first_that_fits
from tilewright.ops.kernels.matmul import choose_chunk
from tilewright.ops.kernels.moe_routing import Routing, sort_by_expert
from tilewright.ops.kernels.pointwise import swiglu
from tilewright.ops.kernels.rows import widened
from tilewright.ops.kernels.sizes import tile_size
from tilewright.tensor_ops.products.gemm import mainloop
from tilewright.tensor_ops.products.gemm_costs import LINE_BYTES, Tile
from tilewright.tensor_ops.products.gemm_tiles import least_side

BLOCK = 2048  # elements, in the kernels with no product
_MOST_UNROLLED = 16  # a token's choices of expert, up to which the loop that combines them is unrolled


def _choose_tile_rows(x: Array, choices: int, experts: int) -> int:
    """Fit twice an expert's mean number of rows, since a second tile would read its matrices again."""
    return least_side(2 * tw.cdiv(choices, max(experts, 1)), 128 if dtype_of(x).size == 2 else 64)


def _choose_tile(dtype: tw.DType, rows: int, columns: int, sums: int) -> Tile:
    """A tile of few rows only streams the matrices, which goes best in many narrow pieces."""
    depth = LINE_BYTES // dtype.size
    if dtype.size > 2:
        return Tile(rows, least_side(columns, 64), depth)
    if rows < 64:
        return Tile(rows, least_side(columns, 64), 2 * depth)
    return Tile(rows, least_side(columns, 256 // sums), depth)


def multiply(kernel: tw.Kernel, routing: Routing, a: Array, b: Array, *others: Any, sums: int = 1) -> Array:
    """Launch a product of each tile and its expert's matrix in `b`, and return the result."""
    c = empty(a, (routing.choices.shape[0], b.shape[2]))
    tile = _choose_tile(dtype_of(a), routing.tile_rows, b.shape[2], sums)
    pieces = tw.partition(c, (tile.m, tile.n))

    def launch(depth: int) -> None:
        kernel(pieces, routing.owners, a, b, *others, depth)

    launch_first_that_fits(launch, depths_from(tile.k), kernel, a.device, a.dtype, tile)
    return c


def _tiles_of(matrix: tw.In, c: tw.Out, depth: int) -> Callable[[Any], Any]:
    """The right factor of the piece `c`, for each step."""
    return lambda step: matrix.load((step * depth, c.offset[1]), (depth, c.shape[1]))


def _expert_and_steps(c: tw.Out, owners: tw.In, a: tw.In, depth: int) -> tuple[Any, Any]:
    """A spare tile takes no steps. It still stores its zeros, so that a fresh result needs no fill."""
    owner = owners[c.index[0]]
    return max(owner - 1, 0), tw.cdiv(a.shape[1], depth) if owner > 0 else 0


@tw.kernel
def _activate(
    h: tw.Out, owners: tw.In, x: tw.In, gate: tw.In, up: tw.In, choices: tw.In, CHOSEN: tw.Const, BK: tw.Const
) -> None:
    expert, steps = _expert_and_steps(h, owners, x, BK)
    choice = choices.load(h.offset[0], h.shape[0])[:, None] - 1
    tokens, gates, ups = choice // CHOSEN, _tiles_of(gate[expert], h, BK), _tiles_of(up[expert], h, BK)
    g, u = tw.zeros(h.shape), tw.zeros(h.shape)
    for step in range(steps):
        columns = step * BK + tw.arange(BK)
        rows = x.gather((tokens, columns), mask=(choice >= 0) & (columns < x.shape[1]))
        g += rows @ gates(step)
        u += rows @ ups(step)
    h.store(g / (1 + tw.exp(-g)) * u)


@tw.kernel
def project(c: tw.Out, owners: tw.In, a: tw.In, b: tw.In, BK: tw.Const) -> None:
    expert, steps = _expert_and_steps(c, owners, a, BK)
    factors = _tiles_of(b[expert], c, BK)

    def product(step: Any) -> Any:
        return a.load((c.offset[0], step * BK), (c.shape[0], BK)) @ factors(step)

    c.store(mainloop(product, steps, c.shape, wide(a.dtype), choose_chunk(a.dtype)))


@tw.kernel
def _spread(sorted_x: tw.Out, x: tw.In, choices: tw.In, chosen: int) -> None:
    """A row with no choice lies before the start of `x`, and so is zeros."""
    row, left = sorted_x.offset
    sorted_x.store(x.load(((choices[row] - 1) // chosen, left), sorted_x.shape))


@tw.kernel
def _combine(y: tw.Out, terms: tw.In, more: tw.In, rows: tw.In, weights: tw.In, CHOSEN: tw.Const) -> None:
    """Add up a token's rows of `terms`, and of `more`. `CHOSEN` is how many it has, if that is a constant."""
    token, left = y.offset
    total = tw.zeros(y.shape, wide(y.dtype))
    for i in range(rows.shape[1] if CHOSEN is None else CHOSEN):
        term = widened(terms.load((rows[token, i], left), y.shape))
        term += 0 if more is None else more.load((rows[token, i], left), y.shape)
        total += term if weights is None else term * weights[token, i].astype(total.dtype)
    y.store(total)


def _along_rows(x: Array) -> Any:
    return tw.partition(x, (1, min(tile_size(x.shape[1]), BLOCK)))


def sorted_rows(x: Array, routing: Routing, chosen: int) -> Array:
    result = empty(x, (routing.choices.shape[0], x.shape[1]))
    _spread(_along_rows(result), x, routing.choices, chosen)
    return result


def combined(x: Array, routing: Routing, chosen: int, terms: Array, more: Array, weights: Array) -> Array:
    y = empty(x)
    rows = routing.rows.reshape(math.prod(x.shape[:-1]), chosen)
    _combine(_along_rows(as_rows(y)), terms, more, rows, weights, chosen if chosen <= _MOST_UNROLLED else None)
    return y


def check_moe(x: Array, gate: Array, up: Array, down: Array, experts: Array, weights: Array) -> None:
    arrays.require_floats(x=x, gate=gate, up=up, down=down)
    arrays.require_floats(weights=weights)
    arrays.require_integers("experts", experts)
    arrays.require_16_bits("x", x)
    if not x.ndim or gate.ndim != 3 or x.shape[-1] != gate.shape[1]:
        shapes = f"{tuple(x.shape)} and {tuple(gate.shape)}"
        raise ValueError(f"`x` must be (..., width) and `gate` (experts, width, inner), not {shapes}")
    count, width, inner = gate.shape
    require_shape("up", up, gate.shape)
    require_shape("down", down, (count, inner, width))
    require(experts.ndim, "`experts` must be (..., chosen), with an axis for a token's choices")
    require_shape("experts", experts, (*x.shape[:-1], experts.shape[-1]))
    require_shape("weights", weights, experts.shape)


def route(x: Array, gate: Array, experts: Array, *, needs_offsets: bool) -> Routing:
    flat = reshaped(experts, math.prod(experts.shape))
    return sort_by_expert(flat, gate, _choose_tile_rows(x, flat.shape[0], gate.shape[0]), needs_offsets=needs_offsets)


def moe(x: Array, gate: Array, up: Array, down: Array, experts: Array, weights: Array) -> Array:
    check_moe(x, gate, up, down, experts, weights)
    routing, chosen = route(x, gate, experts, needs_offsets=False), experts.shape[-1]
    if dtype_of(x).size == 2:
        h = multiply(_activate, routing, as_rows(x), gate, up, routing.choices, chosen, sums=2)
    else:  # these are summed in chunks, which leaves no registers for a second product
        sorted_x = sorted_rows(as_rows(x), routing, chosen)
        h = swiglu(*(multiply(project, routing, sorted_x, matrices) for matrices in (gate, up)))
    return combined(x, routing, chosen, multiply(project, routing, h, down), None, as_rows(weights))
