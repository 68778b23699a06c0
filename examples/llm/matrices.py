"""The model's matrices, and what decoding fuses into their products."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

import tilewright as tw
from tilewright import ops

from . import fused
from .weights import Reader

_FEW_TOKENS = 64  # up to here, reading the weights is all that a product costs


class Norm(NamedTuple):
    gain: tw.Tensor
    eps: float

    def __call__(self, x: tw.Tensor) -> tw.Tensor:
        return ops.rms_norm(x, self.gain, self.eps)


class Matrix(ABC):
    """Weights W of the shape (outputs, depth), however they are stored. `x` is (tokens, depth)."""

    @abstractmethod
    def multiply(self, x: tw.Tensor) -> tw.Tensor:
        """x @ W.T"""

    def project(
        self, x: tw.Tensor, *, norm: Norm | None = None, gate: Self | None = None, residual: tw.Tensor | None = None
    ) -> tw.Tensor:
        """With h = norm(x), gives silu(h @ gate.T) * (h @ W.T) + residual. A subclass fuses these for few tokens."""
        h = x if norm is None else norm(x)
        y = self.multiply(h) if gate is None else ops.swiglu(gate.multiply(h), self.multiply(h))
        return y if residual is None else y + residual


# Given some modules' names with their numbers of outputs, and their depth, stacks their weights in one matrix.
Loader = Callable[[dict[str, int], int], Matrix]


class Dense(Matrix):
    def __init__(self, weight: tw.Tensor) -> None:
        self.weight = weight

    @classmethod
    def load(cls, read: Reader, dtype: tw.DType, parts: dict[str, int], depth: int) -> Self:
        weight, start = tw.empty((sum(parts.values()), depth), dtype), 0
        for name, outputs in parts.items():
            weight[start : start + outputs] = tw.tensor(read(f"{name}.weight", (outputs, depth)), dtype)
            start += outputs
        return cls(weight)

    def multiply(self, x: tw.Tensor) -> tw.Tensor:
        return ops.matmul(x, self.weight.T)

    def project(
        self, x: tw.Tensor, *, norm: Norm | None = None, gate: Self | None = None, residual: tw.Tensor | None = None
    ) -> tw.Tensor:
        if len(x) > _FEW_TOKENS or not isinstance(gate, Dense | None):
            return super().project(x, norm=norm, gate=gate, residual=residual)
        y = tw.empty((len(x), len(self.weight)), x.dtype)
        self.project_into(y, x, norm, gate, residual)
        return y

    def project_into(
        self, y: tw.Tensor, x: tw.Tensor, norm: Norm | None, gate: Self | None = None, residual: tw.Tensor | None = None
    ) -> None:
        """As `project`, with all fused, and rounded only to the type of `y`."""
        gating = None if gate is None else gate.weight
        if len(x) == 1:
            rows, depth = _tiles_for_one(x.shape[1], norm is not None, gate is not None)
            gain, eps = norm or (None, 0.0)
            inputs = x[0], self.weight, gain, gating, None if residual is None else residual[0]
            fused.project_one(y[0].partition(rows), *inputs, eps, depth)
        else:
            tokens = min(max(tw.next_power_of_2(len(x)), 16), _FEW_TOKENS)
            kernel, outputs, row_bytes = fused.project_few, 64, 256
            if gate is not None:  # wide enough to give each SM one piece
                outputs = min(16 * tw.cdiv(y.shape[1], 16 * tw.target_info(y.device)["multiprocessors"]), 128)
                kernel, row_bytes = kernel.using(stages=8, split=1), 128
            inputs = x if norm is None else norm(x), self.weight, gating, residual
            kernel(y.partition((tokens, outputs)), *inputs, row_bytes // x.dtype.size)


def _tiles_for_one(depth: int, normalises: bool, is_gated: bool) -> tuple[int, int]:
    """The rows and columns of the weights that a trip reads."""
    if normalises:  # each block does that for itself, which pays only if it has many rows
        return (8, 256) if is_gated else (16, 256)
    return (8, 512) if depth > 4096 else (4, 512)
