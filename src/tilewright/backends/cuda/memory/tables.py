"""A constant table is read as a tensor is, but lies in the kernel's own module, so a launch passes nothing for it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilewright.backends.cuda.setting import Memory, Setting
from tilewright.ir.ops.values import Const, LaunchArgument
from tilewright.ir.program import Program
from tilewright.ir.tables import Table, stored_as, strides_of

_OF_TENSORS = ("pointer", "shape", "stride")


def with_tables(setting: Setting, program: Program) -> Setting:
    """Add how the program's tables lie in memory."""
    added = tuple((name, _memory_of(table)) for name, table in program.tables.items())
    return replace(setting, memory=setting.memory + added)


def _memory_of(table: Table) -> Memory:
    word, shape = stored_as(table)
    # The host builds TMA's descriptors, and never learns a table's address.
    return Memory.of(shape, strides_of(table), 0, word.size)._replace(describable=False)


def fold_table_arguments(lowered: Program, tables: dict[str, Table]) -> None:
    """Make constants, in place, of what thread IR would ask a launch about these tables."""
    if not tables:
        return
    for region in [lowered.body, *(region for op in lowered.body.walk() for region in op.regions)]:
        for at, op in enumerate(region.ops):
            if isinstance(op, LaunchArgument) and op.which.kind in _OF_TENSORS and op.which.name in tables:
                folded = Const(np.array(_number(op, tables[op.which.name]), op.result.dtype.numpy))
                folded.results, folded.location = op.results, op.location
                op.result.op = region.ops[at] = folded


def _number(op: LaunchArgument, table: Table) -> int:
    if op.which.kind == "pointer":
        return 0  # an access names its root, so thread IR reads a pointer only for its alignment
    _, shape = stored_as(table)
    return {"shape": shape, "stride": strides_of(table)}[op.which.kind][op.which.axis]
