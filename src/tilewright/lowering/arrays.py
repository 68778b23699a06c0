"""Where a thread kernel's shared arrays and scratch areas lie."""

from __future__ import annotations

import math

from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.core import Op
from tilewright.ir.program import Program
from tilewright.ir.roots import Array, Root


def array_bytes(root: Root) -> int:
    assert root.array is not None
    return -(-math.prod(root.array.sizes) * root.dtype.size // VECTOR_BYTES) * VECTOR_BYTES


class SharedArrays:
    """Arrays that are made outside any loop come first, and are cleared together when the block starts."""

    def __init__(self, program: Program) -> None:
        ops = list(program.body.walk())
        looped = program.body.looped()
        touched = {op.attrs["root"].array: op.attrs["root"] for op in ops if _is_shared(op) and op.kind != "allocate"}
        self.cleared_in_place = {
            op for op in looped if _is_shared(op) and op.kind == "allocate" and op.attrs["root"].array in touched
        }
        later = {op.attrs["root"].array for op in self.cleared_in_place}
        areas: dict[object, list[Root]] = {}
        for array in sorted(touched, key=lambda array: bool(array.area) or array in later):
            areas.setdefault(array.area or array, []).append(touched[array])
        self.starts: dict[Array | None, int] = {}
        self.notes: list[str] = []
        self.nbytes = self.cleared_at_start = 0
        for area, roots in areas.items():
            self.starts |= {root.array: self.nbytes for root in roots}
            self.notes += [_describe(root, self.nbytes) for root in roots]
            self.nbytes += max(map(array_bytes, roots))
            if isinstance(area, Array) and area not in later:
                self.cleared_at_start = self.nbytes


def _is_shared(op: Op) -> bool:
    return "root" in op.attrs and op.attrs["root"].space == "shared"


def _describe(root: Root, start: int) -> str:
    array = root.array
    assert array is not None
    line = f"line {array.location.line}: " if array.location else ""
    place = f"{array_bytes(root)} bytes at offset {start}"
    if array.area:
        groups, words = array.sizes
        return (
            f"{line}scratch `{root.label}`, {4 * words} bytes for each of {groups} group{'s' * (groups > 1)}: {place}"
        )
    return (
        f"{line}shared `{root.label}`, {'x'.join(map(str, array.sizes[: root.visible_ndim]))} {root.element}: {place}"
    )
