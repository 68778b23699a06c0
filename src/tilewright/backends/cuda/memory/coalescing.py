"""Finds a thread kernel's accesses in which a warp's threads surely touch different rows of a tensor."""

from __future__ import annotations

from tilewright.backends.cuda.setting import Setting
from tilewright.ir.core import Value
from tilewright.ir.ops.control import For
from tilewright.ir.ops.groups import ThreadRank
from tilewright.ir.ops.memory import Read, Write
from tilewright.ir.program import Program


def uncoalesced(program: Program, setting: Setting) -> list[Read | Write]:
    """Those whose index along the contiguous axis is the same in every thread, while another follows the thread."""
    varying: set[Value] = set()  # computed from the thread's rank
    unknown: set[Value] = set()  # computed from what a loop carries, or a branch gives
    found: list[Read | Write] = []
    for op in program.body.walk():
        made = [*op.results, *(param for region in op.regions for param in region.params)]
        if isinstance(op, ThreadRank) or not varying.isdisjoint(op.operands):
            varying.update(made)
        elif not unknown.isdisjoint(op.operands):
            unknown.update(made)
        elif op.regions:
            unknown.update([*op.results, *op.carried] if isinstance(op, For) else made)
        if isinstance(op, Read | Write) and op.root.array is None and not varying.isdisjoint(op.coordinates):
            inner = op.coordinates[setting.memory_of(op.root.name).order[0]]
            if inner not in varying and inner not in unknown and op.axis is None:
                found.append(op)
    return found
