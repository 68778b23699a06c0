"""The gradients of a layer of gated experts."""

from __future__ import annotations

import tilewright as tw
from tilewright.ops import arrays
from tilewright.ops.arrays import Array, as_rows, empty, require_shape, reshaped, strides_of, wide
from tilewright.ops.kernels.grouped_matmul import grouped_outer
from tilewright.ops.kernels.moe import BLOCK, check_moe, combined, multiply, project, route, sorted_rows
from tilewright.ops.kernels.moe_routing import Routing
from tilewright.ops.kernels.pointwise import swiglu_slopes
from tilewright.ops.kernels.rows import widened
from tilewright.ops.kernels.sizes import rows_within, tile_size


@tw.kernel
def _activation_backward(
    g: tw.Out, u: tw.Out, dh: tw.Out, dweights: tw.Atomic, choices: tw.In, weights: tw.In, SIZE: tw.Const
) -> None:
    """`dh` is the gradient of the activation but for its weight, and is replaced by the weighted activation.

    `g` and `u` are replaced by their gradients. A row with no choice becomes zeros.
    """
    count, dtype = g.shape[0], wide(g.dtype)
    choice = choices.load(g.offset[0], count) - 1
    exists, weight = choice[:, None] >= 0, weights.gather(choice, mask=choice >= 0).astype(dtype)[:, None]
    gates, ups, slopes = (x.tiles((count, SIZE)) for x in (g, u, dh))
    dots = tw.zeros((count, SIZE), dtype)
    for i in range(gates.count[1]):
        gate, up, slope = (tw.where(exists, widened(tiles[0, i]), 0) for tiles in (gates, ups, slopes))
        of_gate, of_up = swiglu_slopes(slope * weight, gate, up)
        h = gate / (1 + tw.exp(-gate)) * up
        gates[0, i], ups[0, i], slopes[0, i] = of_gate, of_up, h * weight
        dots += slope * h
    dweights.store(choice, dots.sum(axis=1).astype(dweights.dtype), mask=choice >= 0)


def _matrix_gradient(matrices: Array, inputs: Array, grad: Array, routing: Routing) -> Array:
    """It is laid out as the matrices are, which spares PyTorch a copy."""
    if arrays.is_transposed(strides_of(matrices)):
        return grouped_outer(grad, inputs, routing.offsets).mT
    return grouped_outer(inputs, grad, routing.offsets)


def moe_gradients(
    grad: Array, x: Array, gate: Array, up: Array, down: Array, experts: Array, weights: Array, *wanted: bool
) -> tuple[Array, ...]:
    """Those of the weights, and if they are `wanted`, of `x`, `gate`, `up` and `down`.

    The first two products are made again, so the forward pass keeps nothing but its inputs.
    """
    check_moe(x, gate, up, down, experts, weights)
    require_shape("grad", grad, x.shape)
    of_x, of_gate, of_up, of_down = wanted
    routing, chosen = route(x, gate, experts, needs_offsets=True), experts.shape[-1]
    sorted_x, sorted_grad = (sorted_rows(as_rows(each), routing, chosen) for each in (x, grad))
    g, u = (multiply(project, routing, sorted_x, matrices) for matrices in (gate, up))
    h = multiply(project, routing, sorted_grad, down.mT)

    dweights, size = empty(weights, zeroed=True), min(tile_size(g.shape[1]), BLOCK // 2)
    pieces = (tw.partition(each, (rows_within(BLOCK, size), None)) for each in (g, u, h))
    length = routing.rows.shape[0]
    _activation_backward(*pieces, dweights.reshape(length), routing.choices, reshaped(weights, length), size)

    dgate = _matrix_gradient(gate, sorted_x, g, routing) if of_gate else None
    dup = _matrix_gradient(up, sorted_x, u, routing) if of_up else None
    ddown = _matrix_gradient(down, h, sorted_grad, routing) if of_down else None
    del sorted_x, sorted_grad, h  # the next products can use their memory
    dx = None
    if of_x:
        terms = multiply(project, routing, g, gate.mT), multiply(project, routing, u, up.mT)
        dx = combined(x, routing, chosen, *terms, None)
    return dweights, dx, dgate, dup, ddown
