"""`@` on tensors."""

from __future__ import annotations

import contextlib
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.runtime.device import Device
from tilewright.tensor_ops import complex_matmul, gemm
from tilewright.tensor_ops.gemm import Problem
from tilewright.tensor_ops.mapping import as_operand, common_device
from tilewright.tensors.geometry import row_major_strides
from tilewright.tensors.tensor import Tensor, allocate


def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, with NumPy's rules for vectors and batches. Floats keep their type, and narrow integers give int32."""
    own = (a if isinstance(a, Tensor) else b)._geometry
    a, b = as_operand(a, own.device, own.dtype), as_operand(b, own.device, own.dtype)
    if a is NotImplemented or b is NotImplemented:
        return NotImplemented
    if not getattr(a, "ndim", 0) or not getattr(b, "ndim", 0):
        raise ValueError("`@` needs tensors with at least one axis; use `*` to scale")
    dtype = dtypes.require_numeric(dtypes.promote(a.dtype, b.dtype))
    problem, device = _problem(a, b), common_device([a, b])
    if dtype.kind == "complex" and complex_matmul.pays(problem):
        real = complex_matmul.as_real_problem(problem, dtype)
        return _multiply(real, real.a.dtype, device).reinterpret(dtype)
    return _multiply(problem, dtype, device)


def _multiply(problem: Problem, dtype: DType, device: Device) -> Tensor:
    result_type = dtype if dtype.is_float else dtypes.accumulator(dtype)
    c = allocate((*problem.batch, problem.m, problem.n), result_type, device)
    gemm.prepare_gemm(problem, dtype).launch(
        c, problem.a, problem.b, lambda like, shape: allocate(shape, like.dtype, device)
    )
    return c._view(problem.result_shape, row_major_strides(problem.result_shape))


def _problem(a: Tensor, b: Tensor) -> Problem:
    if a.shape[-1] == b.shape[0 if b.ndim == 1 else -2]:
        with contextlib.suppress(ValueError):  # from batches that do not broadcast
            return Problem.of(a, b)
    raise ValueError(f"tensors of shapes {a.shape} and {b.shape} do not multiply")


def matmul_in_place(target: Tensor, other: Any) -> Any:
    product = matmul(target, other)
    if product is NotImplemented:
        return NotImplemented
    if product.shape != target.shape:
        raise ValueError(f"`@=` cannot change the shape {target.shape} to {product.shape}")
    target[...] = product
    return target
