"""Matrices whose weights stay packed on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

import tilewright as tw
from tilewright import ops

from .gptq import Packed
from .matrices import Matrix


@dataclass
class Quantized(Matrix):
    """The fields are those of `Packed`."""

    qweight: tw.Tensor
    scales: tw.Tensor
    qzeros: tw.Tensor
    bits: int
    group_size: int
    order: tw.Tensor | None = None

    @classmethod
    def upload(cls, packed: Packed) -> Self:
        qweight, scales, qzeros = (tw.tensor(np.ascontiguousarray(each)) for each in packed[:3])
        order = None if packed.order is None else tw.tensor(packed.order, tw.int32)
        return cls(qweight, scales, qzeros, packed.bits, packed.group_size, order)

    def multiply(self, x: tw.Tensor) -> tw.Tensor:
        x = x if self.order is None else x[:, self.order]
        weights = self.qweight, self.scales, self.qzeros
        return ops.quantized_matmul(x, *weights, bits=self.bits, group_size=self.group_size, format="gptq_v2")


@dataclass
class Stack(Matrix):
    """Modules that are stored in different ways, and so cannot share a product."""

    parts: Sequence[Matrix]

    def multiply(self, x: tw.Tensor) -> tw.Tensor:
        return tw.concatenate([part.multiply(x) for part in self.parts], axis=1)
