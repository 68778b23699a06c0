"""A copy between tensors of one shape and any strides."""

from __future__ import annotations

import tilewright as tw
from tilewright.ops.arrays import Array
from tilewright.tile_sizes import piece_to_copy


@tw.kernel
def _copy(y: tw.Out, x: tw.In) -> None:
    y.store(x.load_like(y))


def copy(y: Array, x: Array) -> Array:
    _copy(tw.partition(y, piece_to_copy(y.shape)), x)
    return y
