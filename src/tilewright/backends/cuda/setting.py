"""What the back end knows besides the program: the GPU, the arguments' memory, and the user's hints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilewright.backends.cuda.target import TMA_MAX_LENGTH, VECTOR_BYTES, Target


def largest_power_dividing(numbers: Sequence[int], most: int) -> int:
    """The greatest common divisor of these and the power of two `most`, in operations that a launch's symbols have."""
    while any(number % most for number in numbers):
        most //= 2
    return most


class Memory(NamedTuple):
    """How a tensor lies in memory, coarsely, so that one compiled kernel serves many tensors."""

    order: tuple[int, ...]  # axes, fastest first
    contiguous: bool  # the fastest axis has stride 1
    alignment: int  # in elements, of the pointer and all other strides, up to 16 bytes' worth
    whole: bool  # the fastest axis's length is a multiple of `alignment`
    describable: bool  # by a TMA descriptor
    compact: bool  # every element's offset fits in 32 bits
    dense: bool = False  # its elements leave no gaps; noted only if its rows are not whole vectors, where that matters
    words: int = 0  # in each composite element, if the elements are adjacent along the last axis

    @staticmethod
    def of(shape: tuple[int, ...], strides: tuple[int, ...], pointer: int, itemsize: int) -> Memory:
        def slowness(axis: int) -> tuple[bool, int, int]:
            return shape[axis] == 1 or strides[axis] == 0, abs(strides[axis]) if shape[axis] > 1 else 0, -axis

        order = tuple(sorted(range(len(shape)), key=slowness))
        compact = sum(length * abs(stride) for length, stride in zip(shape, strides, strict=True)) < 2**31
        if not order or (strides[order[0]] != 1 and shape[order[0]] != 1):
            return Memory(order, False, 1, False, False, compact)
        others = [strides[axis] for axis in order[1:] if shape[axis] > 1]
        alignment = largest_power_dividing([pointer // itemsize, *others], VECTOR_BYTES // itemsize)
        describable = (
            alignment * itemsize == VECTOR_BYTES
            and len(shape) <= 5
            and all(0 < length < TMA_MAX_LENGTH for length in shape)
            and all(0 < stride * itemsize < 1 << 40 for stride in others)
        )
        whole = shape[order[0]] % alignment == 0
        packed = (
            strides[axis] == math.prod(shape[i] for i in order[:at]) or shape[axis] == 1
            for at, axis in enumerate(order)
        )
        dense = not (describable and whole) and all(packed)
        return Memory(order, True, alignment, whole, describable, compact, dense)


class Hints(NamedTuple):
    warps: int | None = None
    stages: int | None = None
    cluster: int | None = None
    split: int | None = None  # a `Setting` leaves it out, since the number of parts is an argument of the launch


@dataclass(frozen=True)
class Setting:
    """Everything that selects one compiled form of a program."""

    target: Target
    memory: tuple[tuple[str, Memory], ...]
    multiples: frozenset[str] = frozenset()  # the integer parameters that are multiples of 16
    hints: Hints = Hints()
    huge_grid: bool = False  # more pieces than a hardware grid holds
    grid_factors: tuple[int, ...] = ()  # where blocks may multicast, how many of 1, 2 and 4 divide each axis
    architecture: str | None = None  # of the cubin, by default the target's; no pass may depend on it
    split: Literal["chosen", "forced"] | None = None  # whether a loop is split among blocks, and if a hint said so
    blocks_per_sm: int | None = None  # None unless they are so few that their loops must hide latency

    def memory_of(self, name: str) -> Memory:
        return dict(self.memory)[name]
