"""The batched GEMM behind both `@` and `ops.matmul`. Each of those chooses its own tiles.

The host code only indexes its operands, so they may be our tensors or PyTorch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import DType
from tilewright.language.functions import cdiv, next_power_of_2
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel
from tilewright.launch.signature import Const
from tilewright.tensor_ops.creation import zeros
from tilewright.tensors.foreign import partition
from tilewright.tensors.geometry import Shape

Array = Any

MIN_SIDE = 16  # of a tile, along M, N or K
DEPTH_BYTES = 128  # of a tile along K: the widest swizzle
ENOUGH_PIECES = 96  # to keep most of a large GPU busy


class TileShape(NamedTuple):
    m: int
    n: int
    k: int


class Problem(NamedTuple):
    """`a @ b` as a batch of (m, k) by (k, n) products, under NumPy's rules for vectors and batches."""

    a: Array  # with an axis for each of `batch`, where a length of 1 serves the whole batch
    b: Array
    batch: Shape
    m: int
    n: int
    k: int
    result_shape: Shape  # which lacks the axis that a vector was given

    @staticmethod
    def of(a: Array, b: Array) -> Problem:
        """Raises ValueError if the batches do not broadcast. The caller checks that K agrees."""
        left = a[None] if a.ndim == 1 else a
        right = b[:, None] if b.ndim == 1 else b
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        m, k = left.shape[-2:]
        n = right.shape[-1]
        result_shape = list(batch)
        if a.ndim > 1:
            result_shape.append(m)
        if b.ndim > 1:
            result_shape.append(n)
        rank = len(batch) + 2
        return Problem(_with_rank(left, rank), _with_rank(right, rank), batch, m, n, k, tuple(result_shape))

    @property
    def batches(self) -> int:
        return math.prod(self.batch)


def _with_rank(x: Array, rank: int) -> Array:
    return x if x.ndim == rank else x[(None,) * (rank - x.ndim)]


def choose_tile(candidates: Sequence[tuple[int, int]], depth: int, batches: int, m: int, n: int) -> TileShape:
    """Take the first candidate that makes enough pieces, or else the last, and shrink it to fit a small result."""
    for bm, bn in candidates:
        if batches * cdiv(m, bm) * cdiv(n, bn) >= ENOUGH_PIECES:
            break
    return TileShape(
        m=min(bm, max(next_power_of_2(m), MIN_SIDE)),
        n=min(bn, max(next_power_of_2(n), MIN_SIDE)),
        k=depth,
    )


def mainloop(
    product: Callable[[Any], Any], first: Any, steps: Any, shape: Shape, dtype: DType, chunk: int | None
) -> Any:
    """In a kernel, add up `product(step)` for `steps` steps along K from the `first`, in a tile of `shape` and `dtype`.

    With `chunk`, each so many steps are summed on their own, which rounds less than one long chain of additions.
    """

    def partial_sum(start: Any, count: Any) -> Any:
        total = zeros(shape, dtype)
        for step in range(count):
            total += product(start + step)
        return total

    if chunk is None:
        return partial_sum(first, steps)
    total = zeros(shape, dtype)
    for done in range(0, steps, chunk):
        total += partial_sum(first + done, min(steps - done, chunk))
    return total


@kernel
def _gemm(c: Out, a: In, b: In, part_steps: int, BK: Const, ACCUMULATOR: Const, CHUNK: Const, SPLIT_K: Const) -> None:
    BM, BN = c.shape[-2:]
    if SPLIT_K:
        part, *batch, i, j = c.index
        first = part * part_steps
    else:
        *batch, i, j = c.index
        first = 0

    def matrix_of(x: In) -> Any:
        return x[tuple(min(place, length - 1) for place, length in zip(batch, x.shape, strict=False))]

    left, right = matrix_of(a), matrix_of(b)

    def product(step: Any) -> Any:
        if SPLIT_K:  # the last part may run past the end of K, which `load` allows, for a few more instructions
            k = step * BK
            return left.load((c.offset[-2], k), (BM, BK)) @ right.load((k, c.offset[-1]), (BK, BN))
        return left.tiles((BM, BK))[i, step] @ right.tiles((BK, BN))[step, j]

    steps = part_steps if SPLIT_K else left.tiles((BM, BK)).count[1]
    c.store(mainloop(product, first, steps, (BM, BN), ACCUMULATOR, CHUNK))


def launch_gemm(
    c: Array,
    problem: Problem,
    tile: TileShape,
    accumulator: DType,
    *,
    chunk: int | None = None,
    k_per_part: int | None = None,
) -> None:
    """Write the product to `c`, of shape (*batch, m, n). See `mainloop` for `chunk`.

    With `k_per_part`, a multiple of the tile's depth, K is split: `c` has a leading axis, with a sum for each part.
    """
    pieces = partition(c, (1,) * (c.ndim - 2) + (tile.m, tile.n))
    part_steps = 0 if k_per_part is None else k_per_part // tile.k
    _gemm(pieces, problem.a, problem.b, part_steps, tile.k, accumulator, chunk, k_per_part is not None)
