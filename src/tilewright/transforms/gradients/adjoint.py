"""Makes the adjoint of a kernel: one program with the same grid, which adds every input's gradient atomically."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tilewright.dtypes import DType
from tilewright.ir.core import Level, Op
from tilewright.ir.ops.memory import MemoryAccess
from tilewright.ir.ops.values import LaunchArgument
from tilewright.ir.program import Program
from tilewright.ir.rewrite import has_effect, needed, prune, relabel
from tilewright.ir.verify import verify
from tilewright.transforms.gradients.activity import Activity
from tilewright.transforms.gradients.memory import Memory
from tilewright.transforms.gradients.scratch import Scratch
from tilewright.transforms.gradients.sweep import Sweep
from tilewright.transforms.gradients.writing import empty_like, writing


class Adjoint(NamedTuple):
    program: Program
    memory: Memory
    scratch: list[Scratch]


def adjoint_of(forward: Program, wrt: Collection[str], given: Mapping[str, DType], *, replays: bool) -> Adjoint:
    """`forward` has no jumps. `given` has the types of its outputs' gradients, and the others' are zero."""
    program, activity = empty_like(forward), Activity(forward, wrt)
    with writing(program):
        memory = Memory(forward, activity, wrt, given)
        memory.fill_logs()
        sweep = Sweep(activity, memory, replays)
        sweep.pull_back(forward.body.ops, {})
    scratch = [*memory.logs.values(), *sweep.scratch]
    working = [*memory.rewritten.values(), *(root for name, root in memory.changing.items() if name not in wrt)]
    finish(program, {root.name for root in (*working, *(each.root for each in scratch))})
    return Adjoint(program, memory, [each for each in scratch if each.root.name in program.roots])


def finish(program: Program, temporaries: Collection[str] = ()) -> Program:
    """Drop, in place, what no result needs: operations, the writes to temporaries that nothing reads, and tensors."""
    relabel(program.body)
    unread = set(temporaries)

    def is_root(op: Op) -> bool:
        return has_effect(op) and not (isinstance(op, MemoryAccess) and op.root.name in unread)

    while read := unread & {op.root.name for op in needed(program.body, is_root)[0] if isinstance(op, MemoryAccess)}:
        unread -= read
    prune(program.body, is_root)
    names = {op.root.name for op in program.body.find(MemoryAccess)}
    names |= {op.which.name for op in program.body.find(LaunchArgument) if op.which.kind == "shape"}
    names |= {table for name, root in program.roots.items() if name in names for table in (root.splits, root.rows)}
    program.roots = {name: root for name, root in program.roots.items() if name in names}
    verify(program, Level.TILE)
    return program
