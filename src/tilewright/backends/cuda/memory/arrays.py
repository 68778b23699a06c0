"""Where a thread kernel's shared arrays and scratch areas lie."""

from __future__ import annotations

import math

from tilewright.backends.cuda.memory.allocate import aligned
from tilewright.backends.cuda.remarks import counted, dimensions
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.ops.memory import Allocate, MemoryAccess
from tilewright.ir.program import Program
from tilewright.ir.roots import Array, Root


def array_bytes(root: Root) -> int:
    assert root.array is not None
    return aligned(math.prod(root.array.sizes) * root.dtype.size, VECTOR_BYTES)


class SharedArrays:
    """Arrays that are made outside any loop come first, and are cleared together when the block starts."""

    def __init__(self, program: Program) -> None:
        roots = (op.root for op in program.body.find(MemoryAccess))
        touched = {root.array: root for root in roots if root.array and root.space == "shared"}
        looped = program.body.looped()
        self.cleared_in_place = {op for op in program.body.find(Allocate) if op in looped and op.root.array in touched}
        later = {op.root.array for op in self.cleared_in_place}
        areas: dict[object, list[Array]] = {}
        for array in sorted(touched, key=lambda array: bool(array.area) or array in later):
            areas.setdefault(array.area or array, []).append(array)
        self.starts: dict[Array, int] = {}
        self.nbytes = self.cleared_at_start = 0
        for area, arrays in areas.items():
            self.starts |= dict.fromkeys(arrays, self.nbytes)
            self.nbytes += max(array_bytes(touched[array]) for array in arrays)
            if isinstance(area, Array) and area not in later:
                self.cleared_at_start = self.nbytes
        self.notes = [_describe(touched[array], array, start) for array, start in self.starts.items()]


def _describe(root: Root, array: Array, start: int) -> str:
    if array.area:
        groups, words = array.sizes
        what = f"scratch `{root.label}`, {4 * words} bytes for each of {counted(groups, 'group')}"
    else:
        what = f"shared `{root.label}`, {dimensions(*array.sizes[: root.visible_ndim])} {root.element}"
    line = f"line {array.location.line}: " if array.location else ""
    return f"{line}{what}: {array_bytes(root)} bytes at offset {start}"
