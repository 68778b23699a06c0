"""Summarises a program's side effects for the runtime."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.compiler.artifact import SideEffects
from tilewright.ir.core import Op, Region
from tilewright.ir.ops.control import Scope, escapes
from tilewright.ir.ops.faults import Print
from tilewright.ir.ops.memory import MemoryAccess, Store, Write
from tilewright.ir.program import Program
from tilewright.runtime.faults import Access


def side_effects(program: Program, *, can_fail: bool) -> SideEffects:
    ops = list(program.body.walk())
    read = {op.root.name for op in ops if isinstance(op, MemoryAccess) and not isinstance(op, Store | Write)}
    stores = (op for op in _surely_run(program.body) if isinstance(op, Store))
    replaced = {store.root.name for store in stores if store.covers_piece and store.mask.constant is True}
    accesses = tuple(
        Access(reads=name in read or bool(root.scope), writes=root.writable, replaces=name in replaced)
        for name, root in program.roots.items()
    )
    return SideEffects(
        accesses,
        can_fail=can_fail,
        prints=any(isinstance(op, Print) for op in ops),
        sites=tuple(program.sites),
        messages=tuple(program.messages),
        block_threads=program.block_size if program.threads else None,
    )


def _surely_run(region: Region) -> Iterator[Op]:
    """Yield the operations that control always reaches once it has entered `region`."""
    for op in region.ops:
        yield from _surely_run(op.body) if isinstance(op, Scope) else [op]
        if escapes(op):
            return
