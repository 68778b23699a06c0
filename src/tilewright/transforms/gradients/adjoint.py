"""Makes the adjoint of a kernel: one program with the same grid, which adds every input's gradient atomically."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tilewright.dtypes import DType
from tilewright.ir.program import Program
from tilewright.transforms.gradients.activity import Activity
from tilewright.transforms.gradients.memory import Memory
from tilewright.transforms.gradients.scratch import Scratch
from tilewright.transforms.gradients.sweep import Sweep
from tilewright.transforms.gradients.writing import empty_like, finish, writing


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
