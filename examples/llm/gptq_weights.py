"""Reads a module that GPTQ quantised, and puts it in one form, whichever tool saved it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .files import ModelError
from .gptq_settings import BITS, Quantization
from .weights import Weights

_WORDS, _INTEGERS = ("I32",), ("I32", "I64")
_FIRST_TO_BORROW, _LAST_TO_BORROW = (0, 9, 0), (7, 7, 0)  # GPTQModel's releases that are known to


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """The fields of each word, lowest first, along the last axis."""
    octets = np.ascontiguousarray(words, "<i4").view(np.uint8)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], axis=-1).reshape(len(words), -1)


def pack(fields: np.ndarray, bits: int) -> np.ndarray:
    return np.ascontiguousarray(fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4, np.uint8).view("<i4")


class Packed(NamedTuple):
    """In the format gptq_v2, with each group's rows together. Row k of the weights is for the input `order[k]`."""

    qweight: np.ndarray
    scales: np.ndarray
    qzeros: np.ndarray
    bits: int
    group_size: int
    order: np.ndarray | None

    @classmethod
    def read(cls, weights: Weights, settings: Quantization | None, module: str, outputs: int, depth: int) -> Packed:
        if settings is None:
            where = "neither a `quantization_config` in config.json nor a quantize_config.json"
            raise ModelError(f"{module} is quantised, but there is {where} to say how")
        qweight, scales = weights.load(f"{module}.qweight", _WORDS), weights.load(f"{module}.scales")
        bits = _bits(module, qweight.shape, outputs, depth)
        size, order = _groups(weights, settings, module, depth)
        groups = -(-depth // size)
        if scales.shape != (groups, outputs):
            raise ModelError(
                f"{module}.scales has the shape {scales.shape}, but groups of {size} imply {groups, outputs}"
            )
        qzeros = weights.read(f"{module}.qzeros", (groups, outputs * bits // 32), _WORDS)
        # AutoGPTQ once gave every module a bias.
        if f"{module}.bias" in weights and weights.load(f"{module}.bias").any():
            raise ModelError(f"{module} has a bias that is not zero, which is not supported")
        if order is not None:
            qweight = pack(unpack(qweight.T, bits)[:, order], bits).T
        return cls(qweight, scales, _zero_points(qzeros, settings, module, bits), bits, size, order)

    @classmethod
    def stack(cls, parts: Sequence[Packed]) -> Packed | None:
        """Side by side, if they differ only in their outputs."""
        first = parts[0]
        for part in parts:
            is_alike = (part.bits, part.group_size, part.scales.dtype) == (
                first.bits,
                first.group_size,
                first.scales.dtype,
            )
            if not is_alike or not np.array_equal(part.order, first.order):
                return None
        names = "qweight", "scales", "qzeros"
        return first._replace(**{name: np.hstack([getattr(part, name) for part in parts]) for name in names})

    def dense(self) -> np.ndarray:
        """(outputs, depth), in float32."""
        fields = unpack(self.qweight.T, self.bits).astype(np.float32)
        groups = np.arange(fields.shape[1]) // self.group_size
        weight = (fields - unpack(self.qzeros, self.bits)[groups].T) * self.scales.astype(np.float32)[groups].T
        return weight if self.order is None else weight[:, np.argsort(self.order)]


def _bits(module: str, shape: tuple[int, ...], outputs: int, depth: int) -> int:
    if len(shape) != 2 or shape[1] != outputs or shape[0] * 32 % depth:
        expected = f"({depth} * bits / 32, {outputs})"
        raise ModelError(f"{module}.qweight has the shape {shape}, not GPTQ's {expected}; AWQ and Marlin are not read")
    if (bits := shape[0] * 32 // depth) not in BITS:
        raise ModelError(f"{module} has {bits} bits for each weight; only 4 and 8 are supported")
    if outputs * bits % 32:
        raise ModelError(f"the {outputs} zero points of each group of {module} do not fill whole words")
    return bits


def _groups(weights: Weights, settings: Quantization, module: str, depth: int) -> tuple[int, np.ndarray | None]:
    """Their size, and the order that brings each one's rows together, unless they are."""
    if f"{module}.g_idx" not in weights and (not settings.reordered or settings.group_size == -1):
        return depth if settings.group_size == -1 else settings.group_size, None
    groups = weights.read(f"{module}.g_idx", (depth,), _INTEGERS)
    order, size = np.argsort(groups, kind="stable"), int(np.count_nonzero(groups == 0))
    if not size or not np.array_equal(groups[order], np.arange(depth) // size):
        raise ModelError(f"{module}.g_idx does not number groups of one size from 0")
    return size, None if np.array_equal(groups[order], groups) else order


def _zero_points(qzeros: np.ndarray, settings: Quantization, module: str, bits: int) -> np.ndarray:
    """The format gptq stores each less one, and tools differ in what a 0 then does to the later fields of its word.

    AutoGPTQ sets all their bits. GPTQModel's releases borrow from the next, and its later source leaves them alone.
    """
    stored, middle, most = unpack(qzeros, bits), 2 ** (bits - 1), 2**bits - 1
    if settings.symmetric and ((stored == middle).all() or (stored == middle - 1).all()):
        return pack(np.full_like(stored, middle), bits)  # as it must be, though some files name the wrong format
    if settings.format == "gptq_v2":
        return qzeros
    borrows = _FIRST_TO_BORROW <= settings.gptqmodel_version <= _LAST_TO_BORROW
    if not borrows and (stored.reshape(-1, 32 // bits)[:, :-1] == most).any():
        version = ".".join(map(str, settings.gptqmodel_version))
        harm = f"leaves its neighbour in doubt with GPTQModel {version}"
        raise ModelError(
            f"{module} has a zero point of 0 in the format gptq, which "
            f"{harm if version else 'makes AutoGPTQ overwrite its neighbours'}; "
            "quantise it symmetrically, or in the format gptq_v2"
        )
    return qzeros + pack(np.ones_like(stored), bits)
