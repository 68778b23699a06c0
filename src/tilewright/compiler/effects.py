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
    replaced = {op.root.name for op in _surely_run(program.body) if isinstance(op, Store) and _fills_piece(op)}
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


def _fills_piece(store: Store) -> bool:
    """Whether a store that surely runs writes every element of its block's piece."""
    window, root = store.window, store.root
    if root.piece is None or root.splits or not window.is_piece:
        return False
    is_unconditional = store.mask.constant is True and window.enabled.constant is True
    # An element of several words is stored a word at a time, each under the same conditions.
    covers = store.tile.shape == root.piece[: root.visible_ndim]
    return is_unconditional and covers and all(offset.constant == 0 for offset in store.offsets)
