"""What lowering knows besides the program: the GPU, the arguments' memory, and the user's hints."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.dtypes import DType, bfloat16, float16, float32

VECTOR_BYTES = 16
TMA_MAX_LENGTH = 1 << 30
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}


@dataclass(frozen=True)
class Target:
    name: str
    shared_bytes: int

    @property
    def hopper(self) -> bool:
        return self.name == "sm_90a"

    @property
    def generation(self) -> int:
        return int(self.name.removeprefix("sm_").removesuffix("a"))

    def widest_add(self, dtype: DType) -> int:
        """How many neighbouring elements one instruction can add to, each atomically."""
        if self.generation >= 90 and dtype in (float16, bfloat16, float32):
            return VECTOR_BYTES // dtype.size
        return 2 if dtype is float16 else 1

    @staticmethod
    def named(name: str) -> Target:
        match = re.fullmatch(r"sm_(\d{2,3})a?", name) if isinstance(name, str) else None
        if match is None or int(match[1]) < 80:
            raise ValueError(f"{name!r} is not a target; choose sm_80, sm_86, sm_89, sm_90, sm_90a or a later one")
        return Target(name, 1024 * _SHARED_KIB.get(int(match[1]), 99))


class Memory(NamedTuple):
    """How a tensor lies in memory, coarsely, so that one compiled kernel serves many tensors."""

    order: tuple[int, ...]  # axes, fastest first
    contiguous: bool  # the fastest axis has stride 1
    alignment: int  # in elements, of the pointer and all other strides, up to 16 bytes' worth
    whole: bool  # the fastest axis's length is a multiple of `alignment`
    describable: bool  # by a TMA descriptor
    compact: bool  # every element's offset fits in 32 bits

    @staticmethod
    def of(shape: tuple[int, ...], strides: tuple[int, ...], pointer: int, itemsize: int) -> Memory:
        def slowness(axis: int) -> tuple[bool, int, int]:
            return shape[axis] == 1 or strides[axis] == 0, abs(strides[axis]) if shape[axis] > 1 else 0, -axis

        order = tuple(sorted(range(len(shape)), key=slowness))
        compact = sum(length * abs(stride) for length, stride in zip(shape, strides, strict=True)) < 2**31
        if not order or (strides[order[0]] != 1 and shape[order[0]] != 1):
            return Memory(order, False, 1, False, False, compact)
        others = [strides[axis] for axis in order[1:] if shape[axis] > 1]
        alignment = math.gcd(VECTOR_BYTES // itemsize, pointer // itemsize, *others)
        describable = (
            alignment * itemsize == VECTOR_BYTES
            and len(shape) <= 5
            and all(0 < length < TMA_MAX_LENGTH for length in shape)
            and all(0 < stride * itemsize < 1 << 40 for stride in others)
        )
        return Memory(order, True, alignment, shape[order[0]] % alignment == 0, describable, compact)


class Hints(NamedTuple):
    warps: int | None = None
    stages: int | None = None
    cluster: int | None = None


@dataclass(frozen=True)
class Setting:
    """Everything that selects one compiled form of a program."""

    target: Target
    memory: tuple[tuple[str, Memory], ...]
    multiples: frozenset[str] = frozenset()  # the integer parameters that are multiples of 16
    hints: Hints = Hints()
    huge_grid: bool = False  # more pieces than a hardware grid holds
    grid_factors: tuple[int, ...] = ()  # for a kernel with products, how many of 1, 2 and 4 blocks divide each axis

    def memory_of(self, name: str) -> Memory:
        return dict(self.memory)[name]
