"""Matrices whose weights stay packed on the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

import tilewright as tw
from tilewright import ops

from . import fused_packed
from .gptq_weights import Packed
from .matrices import Matrix, Norm

_LARGEST_SLICE = 128


class _Tiles(NamedTuple):
    columns: int
    slices: int
    warps: int
    stages: int


# Measured in the model, where a launch shares each SM with the next one, which is already reading its weights.
_TILES = {
    "gated": _Tiles(32, 4, 4, 3),
    "normalised": _Tiles(32, 8, 8, 4),
    "deep": _Tiles(16, 8, 4, 8),
    "plain": _Tiles(32, 8, 8, 6),
}


class Quantized(Matrix):
    """The arguments are the fields of `Packed`, with its three matrices on the device."""

    def __init__(
        self, qweight: tw.Tensor, scales: tw.Tensor, qzeros: tw.Tensor,
        bits: int, group_size: int, order: np.ndarray | None,
    ) -> None:  # fmt: skip
        self.weights, self.bits, self.group_size, self.order = (qweight, scales, qzeros), bits, group_size, order
        self.inputs = None if order is None else tw.tensor(order, tw.int32)
        # For one token, the depth is cut into equal slices. Each has a row of scales, and one of zero points in bytes.
        depth = len(qweight) * 32 // bits
        self.slice = math.gcd(depth, group_size, _LARGEST_SLICE)
        zeros = (qzeros[..., None] >> tw.arange(0, 32, bits, dtype=tw.int32)) & 2**bits - 1
        zeros, groups = zeros.reshape(scales.shape).astype(tw.uint8), tw.arange(0, depth, self.slice) // group_size
        self.sliced = (qweight, scales, zeros) if self.slice == group_size else (qweight, scales[groups], zeros[groups])

    @classmethod
    def upload(cls, packed: Packed) -> Self:
        return cls(*(tw.tensor(np.ascontiguousarray(each)) for each in packed[:3]), *packed[3:])

    def multiply(self, x: tw.Tensor) -> tw.Tensor:
        options = {"bits": self.bits, "group_size": self.group_size, "format": "gptq_v2"}
        return ops.quantized_matmul(self._ordered(x), *self.weights, **options)

    def project(
        self, x: tw.Tensor, *, norm: Norm | None = None, gate: Matrix | None = None, residual: tw.Tensor | None = None
    ) -> tw.Tensor:
        is_fusable = len(x) == 1 and x.dtype.size == 2 and self.slice >= 32 // self.bits
        if not is_fusable or not (gate is None or self._is_like(gate)):
            return super().project(x, norm=norm, gate=gate, residual=residual)
        y, shape = tw.empty((1, self.sliced[0].shape[1]), x.dtype), (x.shape[1] // self.slice, self.slice)
        gain, eps = (None, 0.0) if norm is None else (self._ordered(norm.gain).reshape(shape), norm.eps)
        inputs = self._ordered(x).reshape(shape), gain, None if residual is None else residual[0], eps
        is_deep = x.shape[1] > 2 * y.shape[1]
        tiles = _TILES["gated" if gate else "normalised" if norm else "deep" if is_deep else "plain"]
        kernel = fused_packed.project_one.using(warps=tiles.warps, stages=tiles.stages, split=1, cluster=1)
        gating = (None, None, None) if gate is None else gate.sliced
        kernel(y[0].partition(tiles.columns), *inputs, *self.sliced, *gating, self.bits, shape, tiles.slices)
        return y

    def _ordered(self, x: tw.Tensor) -> tw.Tensor:
        return x if self.inputs is None else x[..., self.inputs]

    def _is_like(self, other: Matrix) -> bool:
        is_cut_alike = isinstance(other, Quantized) and (other.bits, other.slice) == (self.bits, self.slice)
        return is_cut_alike and np.array_equal(other.order, self.order)


@dataclass
class Stack(Matrix):
    """Modules that are stored in different ways, and so cannot share a product."""

    parts: Sequence[Matrix]

    def multiply(self, x: tw.Tensor) -> tw.Tensor:
        return tw.concatenate([part.multiply(x) for part in self.parts], axis=1)
