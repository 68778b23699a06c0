"""A whole kernel: its tensor parameters, its body, and the places where it can fail or print."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tilewright.diagnostics import Message, Site
from tilewright.errors import Location
from tilewright.ir.core import Op, Region, Shape, Value
from tilewright.ir.ops.control import Loop
from tilewright.ir.ops.faults import Fallible
from tilewright.ir.ops.memory import Atomic, Load, Read
from tilewright.ir.ops.threads import LoadGlobal, Update
from tilewright.ir.roots import Root
from tilewright.ir.tables import Table

_POLLING = (Atomic, Update, Load, Read, LoadGlobal)  # the reads that can see another thread's atomic writes


def may_wait(op: Op) -> bool:
    """Whether this is a loop that may spin until another thread or block does something."""
    return isinstance(op, Loop) and any(isinstance(inner, _POLLING) and inner.root.scope for inner in op.walk())


@dataclass
class Program:
    """A kernel for one set of argument types and constants."""

    name: str
    roots: dict[str, Root]
    rank: int  # of the grid
    body: Region = field(default_factory=Region)
    sites: list[Site] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    location: Location | None = None
    threads: tuple[int, ...] = ()  # a thread kernel's block; its body then describes one thread, and has no tiles
    ordered: bool = False  # whether a block may wait for a lower-numbered one
    unpadded: dict[Shape, Shape] = field(default_factory=dict)  # for each padded shape, the largest real sizes

    def real_shape(self, tile: Value) -> Shape:
        """An upper bound, since a size may be that of another tile with the same padded shape."""
        return self.unpadded.get(tile.shape, tile.shape)

    def real_size(self, tile: Value) -> int:
        return math.prod(self.real_shape(tile))

    @property
    def checks(self) -> frozenset[int]:
        """The sites that the body still has."""
        return frozenset(op.site for op in self.body.find(Fallible))

    @property
    def skips_empty_pieces(self) -> bool:
        """Whether a block runs nothing if all its pieces are empty: it is a spare one, or has nothing to write."""
        written = [root for root in self.roots.values() if root.writable]
        outputs = [root for root in written if root.piece is not None]
        return bool(outputs) and (all(root.splits for root in written) or all(x.has_spare_blocks for x in outputs))

    @property
    def tables(self) -> dict[str, Table]:
        """The constant tables that the body reads, by their roots' names."""
        roots = (getattr(op, "root", None) for op in self.body.walk())
        return {root.name: root.table for root in roots if isinstance(root, Root) and root.table is not None}

    @property
    def block_size(self) -> int:
        """How many times the body runs in each block. Faults and prints are numbered by these runs."""
        return math.prod(self.threads)
