"""The product of one token with packed weights, with the same steps fused into it as in `fused.project_one`."""

from typing import Any

import tilewright as tw

SLICES = 8  # of x in a product, as the fewest columns that tensor cores take
STEP = 2.0**-9  # integers convert fastest when they are scaled down this far


@tw.kernel
def project_one(
    y: tw.Out, x: tw.In, gain: tw.In, residual: tw.In, eps: float,
    qweight: tw.In, scales: tw.In, zeros: tw.In, gate_qweight: tw.In, gate_scales: tw.In, gate_zeros: tw.In,
    BITS: tw.Const, SHAPE: tw.Const, TAKEN: tw.Const,
) -> None:  # fmt: skip
    """`x` and `gain` are cut into slices, with the `SHAPE` (slices, size). A trip takes `TAKEN` of them.

    Warps share those out. Each slice's weights meet all the `SLICES`, and only the sum with its own is kept in the end.
    """
    (BN,), (left,), SIZE, FIELDS, MASK = y.shape, y.offset, SHAPE[1], 32 // BITS, 2**BITS - 1
    WORDS = TAKEN * SIZE // FIELDS

    def product(trip: Any, h: Any, qweight: Any, scales: Any, zeros: Any) -> Any:
        words = qweight.load((trip * WORDS, left), (WORDS, BN)).reshape(TAKEN, -1, BN).permute(0, 2, 1)
        codes = ((words[..., None] >> tw.arange(FIELDS, dtype=tw.int32) * BITS) & MASK).reshape(-1, SIZE)
        scale, zero = (each.load((trip * TAKEN, left), (TAKEN, BN)).reshape(-1, 1) for each in (scales, zeros))
        return (((codes - zero) * STEP).astype(h.dtype) @ h.T) * scale.astype(tw.float32)

    def summed(total: Any) -> Any:
        is_own = tw.arange(TAKEN)[:, None, None] == tw.arange(SLICES)
        return tw.where(is_own, total.reshape(TAKEN, BN, SLICES), 0).sum(axis=(0, 2)) * (1 / STEP)

    added = 0 if residual is None else residual.load_like(y)
    if gain is not None:
        whole = x.load((0, 0), SHAPE).astype(tw.float32)
        factor = tw.rsqrt((whole * whole).mean() + eps)
    total = gating = tw.zeros((TAKEN * BN, SLICES))
    for trip in range(tw.cdiv(x.shape[0], TAKEN)):
        h = x.load((trip * TAKEN, 0), (SLICES, SIZE))
        if gain is not None:
            h = (h.astype(tw.float32) * factor * gain.load((trip * TAKEN, 0), (SLICES, SIZE))).astype(x.dtype)
        total += product(trip, h, qweight, scales, zeros)
        if gate_qweight is not None:
            gating += product(trip, h, gate_qweight, gate_scales, gate_zeros)
    result = summed(total)
    if gate_qweight is not None:
        level = summed(gating)
        result *= level * tw.sigmoid(level)
    y.store(result + added)
