"""Gives each tile its room in a stage. A padded one gets none for its padding if only `wgmma`s read it."""

from __future__ import annotations

from tilewright.backends.cuda.mma.wgmma import reads_only_real
from tilewright.backends.cuda.schedule.prefetch import Prefetch
from tilewright.backends.cuda.schedule.transport import TileRead
from tilewright.ir.ops.memory import Load
from tilewright.ir.ops.tiles import Dot
from tilewright.ir.resources import MmaChoice


def compact_stages(prefetch: Prefetch, mma: dict[Dot, MmaChoice], threads: int) -> None:
    padded: set[TileRead] = {read for read in prefetch.batch_of if isinstance(read, Load) and read.sizes}
    prefetch.compact = padded - prefetch.converted
    for dot, choice in mma.items():
        for is_left, factor in ((True, dot.left), (False, dot.right)):
            if factor in prefetch.factors and not reads_only_real(dot, choice, threads, is_left=is_left):
                prefetch.compact.discard(prefetch.factors[factor])
    for batch in prefetch.ring_of:
        batch.place({read: prefetch.stored_bytes(read) for read in batch.loads})
    for ring in prefetch.rings:
        ring.stage_bytes = max(batch.nbytes for batch in prefetch.batches_of(ring))
