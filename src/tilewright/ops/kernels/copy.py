"""A copy between tensors of one shape and any strides."""

from __future__ import annotations

import tilewright as tw
from tilewright.ops.arrays import Array
from tilewright.ops.kernels.sizes import rows_within

_BLOCK = 2048


@tw.kernel
def _copy(y: tw.Out, x: tw.In) -> None:
    y.store(x.load_like(y))


def copy(y: Array, x: Array) -> Array:
    """Pieces take their elements from the last axes first."""
    piece: list[int] = []
    room = _BLOCK
    for length in reversed(y.shape):
        piece.insert(0, min(rows_within(2 * length - 1, 1), room))
        room //= piece[0]
    _copy(tw.partition(y, tuple(piece)), x)
    return y
