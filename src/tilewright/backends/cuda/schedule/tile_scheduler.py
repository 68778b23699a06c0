"""Decides how hardware blocks go over the grid: alone or in clusters, and in which order."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tilewright.backends.cuda.remarks import Refusal, Remarks, listed
from tilewright.backends.cuda.schedule.choices import Choices
from tilewright.backends.cuda.schedule.prefetch import Prefetch
from tilewright.backends.cuda.schedule.repeatable import ends_at_fault
from tilewright.backends.cuda.schedule.transport import TileRead, can_multicast
from tilewright.backends.cuda.setting import Setting
from tilewright.ir.core import Op
from tilewright.ir.layout import log2
from tilewright.ir.ops.control import For
from tilewright.ir.ops.tiles import BlockIndex, Dot, is_zeros
from tilewright.ir.program import Program, may_wait
from tilewright.ir.resources import Ring
from tilewright.ir.rewrite import needed
from tilewright.ir.scheduled import TileScheduler
from tilewright.ir.threads import WARPGROUP

_DEFAULT_CLUSTER, _MAX_CLUSTER = 2, 4
_UNEVEN_BAND_HEIGHT = 8
_QUEUE_STAGE_BYTES = 8

Multicast = dict[TileRead, int]  # for each load that blocks share, a mask of the bits of a cluster rank that share it
Moves = dict[TileRead, frozenset[int]]  # the grid axes along which each load's tile changes


def choose_tile_scheduler(
    program: Program, setting: Setting, choices: Choices, remarks: Remarks
) -> tuple[TileScheduler, Multicast]:
    """With a producer, blocks are persistent, so that the next piece's loads overlap this one's end."""
    huge, loads, has_producer = setting.huge_grid, choices.prefetch.batch_of, choices.prefetch.has_producer
    scheduler = TileScheduler(
        program.rank, huge, has_producer or huge, choices.pieces_per_block, splits=bool(setting.split)
    )
    if not loads or not choices.mma:
        return scheduler, {}

    moves = {load: _axes_of(program, [load]) for load in loads}
    pairs = [(max(a - b), max(b - a)) for a in moves.values() for b in moves.values() if a - b and b - a]
    if band := min(pairs, default=None):
        scheduler = replace(scheduler, band=band)
        blocks = "blocks stay resident, and" if has_producer else "blocks"
        remarks.note(None, f"{blocks} walk grid axes {band[0]} and {band[1]} in bands")

    around = _around(program, loads)
    if _axes_of(program, around) and not huge:
        scheduler = _longest_first(scheduler, program, around)
        if has_producer:  # other blocks take one piece each, as the hardware starts them
            scheduler = replace(scheduler, queue=Ring("pieces", _QUEUE_STAGE_BYTES, deep=False))
        order = f", from the end of grid axis {listed(sorted(scheduler.backward))}" if scheduler.backward else ""
        remarks.note(None, f"pieces differ in length, so blocks take them on demand{order}")
    if not has_producer:
        return scheduler, {}

    cluster = _choose_cluster(program, setting, scheduler, choices, moves)
    if isinstance(cluster, Refusal):
        remarks.note(None, f"no clusters: {cluster.reason}")
        return scheduler, {}
    scheduler, multicast = replace(scheduler, cluster=cluster), _multicast(choices.prefetch, moves, cluster)
    names = listed(sorted(f"`{load.root.name}`" for load in multicast))
    blocks = f"clusters of {scheduler.cluster_size} blocks along grid axis {listed(sorted(cluster))}"
    remarks.note(None, f"{blocks} share {names} by multicast")
    return scheduler, multicast


def products_keep_in_step(program: Program) -> bool:
    """Whether some product runs alike in all blocks. If none does, no cluster forms, whatever divides the grid."""
    return any(not _axes_of(program, _around(program, [dot])) for dot in program.body.find(Dot))


def _around(program: Program, inner: Collection[Op]) -> list[Op]:
    """The loops and branches that hold any of these operations."""
    return [op for op in program.body.walk() if op.regions and any(each in inner for each in op.walk())]


def _axes_of(program: Program, wanted: Sequence[Op]) -> frozenset[int]:
    """The grid axes on which it depends whether these operations run, and with what."""
    ops, _ = needed(program.body, set(wanted).__contains__)
    return frozenset(op.axis for op in ops if isinstance(op, BlockIndex))


def _longest_first(scheduler: TileScheduler, program: Program, around: list[Op]) -> TileScheduler:
    """A loop that ends later in later pieces makes them the longest, and those should start first."""
    backward: frozenset[int] = frozenset()
    for loop in around:
        if isinstance(loop, For):
            low, high = (loop.start, loop.stop) if loop.step > 0 else (loop.stop, loop.start)
            backward |= _axes_of(program, [high.op]) - _axes_of(program, [low.op])
    scheduler = replace(scheduler, backward=backward)
    axis = max(backward or _axes_of(program, around))
    if scheduler.band or axis == 0:
        return scheduler
    # In bands, the last pieces of all are short ones.
    return replace(scheduler, band=(axis - 1, axis), band_height=_UNEVEN_BAND_HEIGHT)


def _choose_cluster(
    program: Program, setting: Setting, scheduler: TileScheduler, choices: Choices, moves: Moves
) -> tuple[int, ...] | Refusal:
    """Double the cluster along whichever axis spares the most bytes."""
    wanted, prefetch = min(setting.hints.cluster or _DEFAULT_CLUSTER, _MAX_CLUSTER), choices.prefetch
    if not setting.target.multicast:
        return Refusal(f"{setting.target.name} has no multicast, or only a slow one")
    if wanted == 1:
        return Refusal("the hint is 1")
    may_stop = ends_at_fault(program, prefetch.batch_of)
    if scheduler.queue or scheduler.huge or any(map(may_wait, program.body.walk())) or may_stop:
        return Refusal("blocks may not keep in step")
    has_long_trips = any(choice.parts > 1 for choice in choices.mma.values())
    would_stall = choices.threads > WARPGROUP and _awaits_every_product(program) and not has_long_trips
    if setting.hints.cluster is None and would_stall:
        return Refusal("each trip waits for its products, and would wait for the other block's too")

    def spared_bytes(axes: tuple[int, ...]) -> int:
        shared = _multicast(prefetch, moves, axes)
        return sum(load.result.nbytes - _share_bytes(load, mask) for load, mask in shared.items())

    cluster: tuple[int, ...] = ()
    for _ in range(log2(wanted)):
        even = [axis for axis, factor in enumerate(setting.grid_factors) if factor >> cluster.count(axis) > 1]
        cluster = max([cluster, *((*cluster, axis) for axis in even)], key=spared_bytes)
    return cluster or Refusal("no grid axis has an even number of pieces that fetch the same tiles by TMA")


def _awaits_every_product(program: Program) -> bool:
    dots = [dot for loop in program.body.find(For) for dot in loop.body.find(Dot)]
    return bool(dots) and all(is_zeros(dot.accumulator) for dot in dots)


def _multicast(prefetch: Prefetch, moves: Moves, cluster: tuple[int, ...]) -> Multicast:
    """Blocks must pass through a shared ring in step, so each of its batches needs a shared tile along each axis."""
    found: Multicast = {}
    for ring in prefetch.rings:
        batches = prefetch.batches_of(ring)
        masks = {
            load: mask
            for batch in batches
            for load in batch.loads
            if (mask := sum(1 << i for i, axis in enumerate(cluster) if axis not in moves[load]))
            and prefetch.transports[load].by_tma
            and can_multicast(load, mask)
        }
        bits = range(len(cluster))
        if ring.deep and all(any(masks.get(load, 0) >> i & 1 for load in each.loads) for each in batches for i in bits):
            found |= masks
    return found


def _share_bytes(load: TileRead, sharers: int) -> int:
    """How much of a tile each of the blocks that share it fetches."""
    return load.result.nbytes >> sharers.bit_count()
