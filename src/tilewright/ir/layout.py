"""Which thread holds which element of a tile, as a linear map over GF(2).

An element is named by its row-major index, so a reshape changes no layout. Each bit of a register's number and of a
thread's number selects one bit of that index, written as a mask. A thread bit of 0 means that both threads hold a copy.
Every size is a power of two here, since `transforms.padding` has made it one.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir.core import Shape

LANE_BITS = 5
BitMap = Mapping[int, int]


def log2(n: int) -> int:
    return n.bit_length() - 1


def padded_shape(shape: Shape) -> Shape:
    return tuple(1 << (size - 1).bit_length() for size in shape)


def is_padding(index: int, shape: Shape, sizes: Shape) -> bool:
    """Whether an element of a padded tile lies beyond its real `sizes`. So then do all whose index has more bits."""
    return any(
        bits and index // bits[0] % whole >= size
        for bits, whole, size in zip(axis_bits(shape), shape, sizes, strict=True)
    )


def axis_bits(shape: Shape) -> list[list[int]]:
    """For each axis, the index bits of its coordinate, lowest first."""
    bits, shift = [], 0
    for size in reversed(shape):
        bits.append([1 << shift + i for i in range(log2(size))])
        shift += log2(size)
    return bits[::-1]


def span(images: Iterable[int]) -> list[int]:
    """The image of 0, 1, 2, ... under the linear map that takes bit i to `images[i]`."""
    values = [0]
    for image in images:
        values += [value ^ image for value in values]
    return values


def without(bits: Iterable[int], *taken: Iterable[int]) -> list[int]:
    dropped = {0}.union(*taken)
    return [bit for bit in bits if bit not in dropped]


@dataclass(frozen=True, slots=True)
class Layout:
    registers: tuple[int, ...]
    threads: tuple[int, ...]

    @staticmethod
    def of(registers: Iterable[int], threads: Iterable[int]) -> Layout:
        return Layout(tuple(without(registers)), tuple(threads))

    @property
    def lanes(self) -> tuple[int, ...]:
        return self.threads[:LANE_BITS]

    @property
    def warps(self) -> tuple[int, ...]:
        return self.threads[LANE_BITS:]

    @property
    def count(self) -> int:
        """Registers in each thread."""
        return 1 << len(self.registers)

    @property
    def copies(self) -> int:
        """A mask of the thread bits that change nothing."""
        return sum(1 << i for i, bit in enumerate(self.threads) if not bit)

    def through(self, bits: BitMap) -> Layout:
        """The layout of another tile, whose index bits are `bits` of this one's. The others are dropped."""
        return Layout.of((bits.get(b, 0) for b in self.registers), (bits.get(b, 0) for b in self.threads))

    def leading(self, bits: Sequence[int]) -> Layout:
        """The same elements in each thread, with these register bits first."""
        return Layout.of([*bits, *without(self.registers, bits)], self.threads)

    def lacking(self, bits: Iterable[int]) -> Layout:
        dropped = set(bits)
        return self.through({bit: bit for bit in (*self.registers, *self.threads) if bit not in dropped})

    def run(self, bits: Sequence[int]) -> list[int]:
        """As many of the first of `bits` as are register bits."""
        stop = next((i for i, bit in enumerate(bits) if bit not in self.registers), len(bits))
        return list(bits[:stop])

    def find(self, bits: Iterable[int]) -> list[int]:
        """This layout's register for each register of one whose register bits are `bits`; others select nothing."""
        return span(1 << self.registers.index(bit) if bit in self.registers else 0 for bit in bits)

    def describe(self, shape: Shape) -> str:
        parts = {"registers": self.registers, "lanes": self.lanes, "warps": self.warps}
        axes = axis_bits(shape)
        sizes = {name: [1 << len(set(bits) & set(axis)) for axis in axes] for name, bits in parts.items()}
        text = ", ".join(f"{'x'.join(map(str, size))} {name}" for name, size in sizes.items())
        return text + (f", {1 << self.copies.bit_count()} copies" if self.copies else "")


def dealt(order: Sequence[int], vector: int, thread_bits: int) -> Layout:
    """Elements dealt to the threads in turn, `vector` at a time. `order` has the index bits, fastest first."""
    low = max(0, min(log2(vector), len(order) - thread_bits))
    threads = list(order[low : low + thread_bits])
    threads += [0] * (thread_bits - len(threads))  # the threads that are left over hold copies
    return Layout.of([*order[:low], *order[low + thread_bits :]], threads)


def row_major(size: int, thread_bits: int) -> Layout:
    return dealt([1 << i for i in range(log2(size))], 1, thread_bits)


def inverted(bits: BitMap) -> dict[int, int]:
    return {b: a for a, b in bits.items()}
