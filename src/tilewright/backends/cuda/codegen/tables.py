"""Prints constant tables, as arrays in global memory."""

from __future__ import annotations

import textwrap

import numpy as np

from tilewright.ir.tables import ALIGNMENT, Table, bits_of


class TableArrays:
    def __init__(self) -> None:
        self._names: dict[Table, str] = {}

    def address(self, table: Table) -> str:
        """Return the expression for a table's address, adding its array on first use."""
        name = self._names.setdefault(table, f"table{len(self._names)}")
        return f"(u64)__cvta_generic_to_global({name})"

    def definitions(self) -> list[str]:
        return [line for table, name in self._names.items() for line in _definition(table, name)]


def _definition(table: Table, name: str) -> list[str]:
    """It ends in a whole vector, so that a copy of the last elements stays inside it."""
    data = bits_of(table).tobytes()
    words = np.frombuffer(data + bytes(-len(data) % ALIGNMENT), np.uint32).tolist()
    rows = textwrap.wrap(" ".join(f"{word:#x}," for word in words), 116, initial_indent="  ", subsequent_indent="  ")
    return [f"__device__ const __align__({ALIGNMENT}) u32 {name}[] = {{", *rows, "};"]
