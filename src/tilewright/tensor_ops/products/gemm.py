"""The batched GEMM behind both `@` and `ops.matmul`.

The host code only indexes its operands, so they may be our tensors or PyTorch's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import DType, accumulator
from tilewright.language.functions import cdiv
from tilewright.language.views import In, Out
from tilewright.launch.decorators import kernel
from tilewright.launch.kernel import Kernel
from tilewright.launch.signature import Const
from tilewright.launch.targets import target_info
from tilewright.tensor_ops.arrays import dtype_of
from tilewright.tensor_ops.creation import zeros
from tilewright.tensor_ops.products.gemm_costs import LINE_BYTES, Operand, Workload
from tilewright.tensor_ops.products.gemm_tiles import Choice, Gpu, choose
from tilewright.tensors.foreign import partition
from tilewright.tensors.geometry import Geometry, Shape
from tilewright.tensors.tensor import Tensor

Array = Any
Allocate = Callable[[Array, Shape], Array]  # gives a new array of the first one's library, device and type

_COPIED_PIECE = (16, 256)
_ROUNDED_FROM = 256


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
        (*own, m, k), (*other, _, n) = left.shape, right.shape
        batch = tuple(own) if own == other or not other else np.broadcast_shapes(tuple(own), tuple(other))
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


def mainloop(
    product: Callable[[Any], Any], steps: Any, shape: Shape, dtype: DType, chunk: int | None, onto: Any = None
) -> Any:
    """In a kernel, add up `product(step)` for `steps` steps along K, in a tile of `shape` and `dtype`.

    With `chunk`, each so many steps are summed on their own, which rounds less than one long chain of additions.
    The sum starts as the tile `onto`, if there is one.
    """

    def partial_sum(start: Any, count: Any, total: Any) -> Any:
        for step in range(count):
            total += product(start + step)
        return total

    total = zeros(shape, dtype) if onto is None else onto
    if chunk is None:
        return partial_sum(0, steps, total)
    for done in range(0, steps, chunk):
        total += partial_sum(done, min(steps - done, chunk), zeros(shape, dtype))
    return total


@kernel
def _gemm(c: Out, a: In, b: In, BK: Const, ACCUMULATOR: Const, CHUNK: Const) -> None:
    (BM, BN), (*batch, i, j) = c.shape[-2:], c.index

    def matrix_of(x: In) -> Any:
        return x[tuple(min(place, length - 1) for place, length in zip(batch, x.shape, strict=False))]

    rows, columns = matrix_of(a).tiles((BM, BK)), matrix_of(b).tiles((BK, BN))

    def product(step: Any) -> Any:
        return rows[i, step] @ columns[step, j]

    c.store(mainloop(product, rows.count[1], (BM, BN), ACCUMULATOR, CHUNK))


@kernel
def _copy(out: Out, x: In) -> None:
    out.store(x.load(out.offset, out.shape))


class Gemm(NamedTuple):
    """How to launch the products of operands with some shapes and strides."""

    kernel: Kernel
    piece: Shape
    constants: tuple[Any, ...]
    copies: tuple[bool | None, bool | None]  # for an operand that is copied first, whether it is then transposed

    def launch(self, c: Array, a: Array, b: Array, allocate: Allocate) -> None:
        """Write to `c`, of shape (*batch, m, n), the product of a `Problem`'s operands."""
        kernel, piece, constants, (for_a, for_b) = self
        if for_a is not None:
            a = _realigned(a, allocate, transposed=for_a)
        if for_b is not None:
            b = _realigned(b, allocate, transposed=for_b)
        kernel(partition(c, piece), a, b, *constants)


def prepare_gemm(
    problem: Problem, dtype: DType, *, chunk: int | None = None, parts: int | None = None, realigns: bool = True
) -> Gemm:
    """The product is computed in `dtype`. See `mainloop` for `chunk`.

    `parts` blocks share each sum of the last wave; by default, as many as pay. Unless it `realigns` them, an operand
    is copied only if it is contiguous along neither axis. The problem may hold geometries in place of arrays.
    """
    choice, copies = choose_for(problem, dtype, 2 if chunk else 1, parts, realigns)
    kernel, piece = _hinted(choice.parts, choice.stages, choice.cluster), (1,) * len(problem.batch) + choice.tile[:2]
    return Gemm(kernel, piece, (choice.tile.k, accumulator(dtype), chunk), copies)


def choose_for(
    problem: Problem, dtype: DType, sums: int, parts: int | None, realigns: bool, k_axes: Shape = (-1, -2)
) -> tuple[Choice, tuple[bool | None, bool | None]]:
    """Choose the tiles, and the `copies` of a `Gemm`. `k_axes` says which axis of each operand is K."""
    a, b, _, m, n, k, _ = problem
    info = target_info(a.device if isinstance(a, Geometry) else str(a.device))
    # Choosing takes long, so lengths that no tile tells apart share a choice.
    m, k = (length if length < _ROUNDED_FROM else -(-length // step) * step for length, step in ((m, 16), (k, 64)))
    operands = _operand(a, k_axes[0], m * k, realigns), _operand(b, k_axes[1], k * n, realigns)
    work = Workload(problem.batches, m, n, k, dtype.size, *operands)
    choice = choose(work, dtype, Gpu(info["multiprocessors"], info["shared_bytes"], info["wgmma"]), sums, parts)
    return choice, (not work.a.along_k if choice.copies[0] else None, work.b.along_k if choice.copies[1] else None)


@functools.lru_cache(256)
def _hinted(parts: int | None, stages: int | None, cluster: int | None) -> Kernel:
    return _gemm.using(split=parts, stages=stages, cluster=cluster)


def _operand(x: Array, k_axis: int, matrix_elements: int, realigns: bool) -> Operand:
    """The start of `x` is taken to be aligned. If it is not, the product is only slower."""
    is_ours = isinstance(x, Tensor | Geometry)
    strides, itemsize = (x.strides, x.dtype.size) if is_ours else (x.stride(), x.element_size())
    *batch, rows, columns = shape = x.shape
    inner = -2 if (rows == 1, abs(strides[-2])) < (columns == 1, abs(strides[-1])) else -1
    others = [strides[axis] * itemsize for axis in range(-len(shape), 0) if axis != inner and shape[axis] > 1]
    alignment = math.gcd(LINE_BYTES, *others) if strides[inner] == 1 else 0
    return Operand(inner == k_axis, alignment, math.prod(batch) * matrix_elements * itemsize, realigns or not alignment)


def aligned_copy(x: Array, allocate: Allocate, piece: Shape) -> Array:
    """A copy of `x` whose rows start at whole cache lines, so that TMA can read it, about twice as fast as threads."""
    *outer, length = x.shape
    unit = LINE_BYTES // dtype_of(x).size
    padded = allocate(x, (*outer, cdiv(length, unit) * unit))
    _copy(partition(padded, (1,) * (x.ndim - 2) + piece), x)
    return padded[..., :length]


def _realigned(x: Array, allocate: Allocate, *, transposed: bool) -> Array:
    return aligned_copy(x.mT, allocate, _COPIED_PIECE).mT if transposed else aligned_copy(x, allocate, _COPIED_PIECE)
