"""`@` on tensors."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.tensor_ops.arrays import empty
from tilewright.tensor_ops.mapping import as_operand, common_device
from tilewright.tensor_ops.products.factors import Factor, Label, Space
from tilewright.tensor_ops.products.pairwise import Pair, Step, plan_pair, product_type
from tilewright.tensors.geometry import Geometry, Shape, row_major_strides
from tilewright.tensors.tensor import Tensor, allocate


class Product(NamedTuple):
    shape: Shape  # of the result, which is row-major
    dtype: DType
    step: Step | None  # None if there is nothing to multiply


def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, with NumPy's rules for vectors and batches. Floats keep their type, and narrow integers give int32."""
    own = (a if isinstance(a, Tensor) else b)._geometry
    a, b = as_operand(a, own.device, own.dtype), as_operand(b, own.device, own.dtype)
    if a is NotImplemented or b is NotImplemented:
        return NotImplemented
    if not getattr(a, "ndim", 0) or not getattr(b, "ndim", 0):
        raise ValueError("`@` needs tensors with at least one axis; use `*` to scale")
    device = common_device([a, b])
    shape, dtype, step = _cached_plan(a._geometry, b._geometry)
    if step is None:
        return allocate(shape, dtype, device)
    return step.run(empty, a, b)._view(shape, row_major_strides(shape))


def plan_matmul(a: Geometry, b: Geometry, parts: int | None = None) -> Product:
    """See `prepare_gemm` for `parts`."""
    dtype = dtypes.require_numeric(dtypes.promote(a.dtype, b.dtype))
    batch = _batch_of(a.shape, b.shape)
    of_a: list[Label] = [*range(2 - len(a.shape), 0), *"mk"[-len(a.shape) :]]
    of_b: list[Label] = [*range(2 - len(b.shape), 0), *"kn"[: len(b.shape)]]
    lengths: dict[Label, int] = dict(enumerate(batch, -len(batch)))
    for labels, x in ((of_a, a), (of_b, b)):
        lengths = dict(zip(labels, x.shape, strict=True)) | lengths
    kept = [*range(-len(batch), 0), *(label for label in "mn" if label in lengths)]
    shape = tuple(lengths[label] for label in kept)
    if 0 in lengths.values():
        return Product(shape, product_type(dtype), None)

    def may_copy(x: Geometry) -> bool:
        return dtype.kind == "complex" and (x.dtype is not dtype or 1 not in x.strides[-2:])

    pair = Pair(
        Factor.of(a, of_a),
        Factor.of(b, of_b),
        Space(lengths, a.device),
        tuple(label for label in kept if lengths[label] > 1),
        ("k",) if lengths["k"] > 1 else (),
        dtype,
        is_row_major=True,
        may_copy=(may_copy(a), may_copy(b)),
    )
    return Product(shape, product_type(dtype), plan_pair(pair, parts))


_cached_plan = functools.lru_cache(1024)(plan_matmul)


def _batch_of(a: Shape, b: Shape) -> Shape:
    if a[-1] == b[0 if len(b) == 1 else -2]:
        with contextlib.suppress(ValueError):
            return np.broadcast_shapes(a[:-2], b[:-2])
    raise ValueError(f"tensors of shapes {a} and {b} do not multiply")


def matmul_in_place(target: Tensor, other: Any) -> Any:
    product = matmul(target, other)
    if product is NotImplemented:
        return NotImplemented
    if product.shape != target.shape:
        raise ValueError(f"`@=` cannot change the shape {target.shape} to {product.shape}")
    target[...] = product
    return target
