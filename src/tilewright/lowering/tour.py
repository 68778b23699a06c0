"""Decides how hardware blocks go over the grid: alone or in clusters, and in which order."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from tilewright.ir.core import Op, Value
from tilewright.ir.program import may_wait, root_of
from tilewright.ir.rewrite import needed
from tilewright.lowering.layouts import log2
from tilewright.lowering.plan import Plan
from tilewright.lowering.streams import Ring, tile_bytes

_DEFAULT_CLUSTER, _MAX_CLUSTER = 2, 4
_UNEVEN_BAND_HEIGHT = 8
_MIN_SHARE_BYTES = 1024  # of a tile, for one block of a cluster to fetch: a whole repeat of the swizzle


@dataclass
class Tour:
    """A `resident` block takes many pieces: every so many, or with `on_demand` whichever is next when it is ready."""

    rank: int
    huge: bool
    resident: bool
    pieces_per_block: int = 1
    band: tuple[int, int] | None = None
    band_height: int = 16
    on_demand: bool = False
    backward: frozenset[int] = frozenset()  # the axes that are walked from their end
    cluster: list[int] = field(default_factory=list)  # the grid axis of each bit of a block's rank in its cluster
    multicast: dict[Op, int] = field(default_factory=dict)  # for each shared load, a mask of the bits that share it
    notes: list[str] = field(default_factory=list)

    @property
    def cluster_size(self) -> int:
        return 1 << len(self.cluster)

    def is_shared(self, ring: Ring) -> bool:
        return any(load in self.multicast for load in ring.loads)


def plan_tour(plan: Plan) -> Tour:
    """With a pipeline, blocks stay resident, so that the next piece's loads overlap this one's end."""
    huge, loads = plan.setting.huge_grid, plan.streams.batch_of
    tour = Tour(plan.program.rank, huge, bool(loads) or huge, plan.pieces_per_block)
    if not loads:
        return tour
    moves = {load: _axes_of(plan, [load]) for load in loads}
    pairs = [(max(a - b), max(b - a)) for a in moves.values() for b in moves.values() if a - b and b - a]
    tour.band = min(pairs, default=None)
    if tour.band:
        tour.notes.append(f"blocks stay resident, and walk grid axes {tour.band[0]} and {tour.band[1]} in bands")
    around = [op for op in plan.ops if op.regions and any(inner in loads for inner in op.walk())]
    tour.on_demand = bool(_axes_of(plan, around)) and not huge
    if tour.on_demand:
        # A loop that ends later in later pieces makes them the longest, and those should start first.
        loops = [op.args[:2] if op.attrs["step"] > 0 else op.args[1::-1] for op in around if op.kind == "for"]
        tour.backward = frozenset().union(*(_axes_of(plan, [high]) - _axes_of(plan, [low]) for low, high in loops))
        if not tour.band and (axis := max(tour.backward, default=0)):
            tour.band, tour.band_height = (
                (axis - 1, axis),
                _UNEVEN_BAND_HEIGHT,
            )  # so the last pieces of all are short ones
        order = f", from the end of grid axis {' and '.join(map(str, sorted(tour.backward)))}" * bool(tour.backward)
        tour.notes.append(f"pieces differ in length, so blocks take them on demand{order}")
    tour.notes.append(_form_clusters(plan, tour, moves))
    return tour


def _axes_of(plan: Plan, items: Iterable[Op | Value]) -> frozenset[int]:
    """The grid axes on which it depends whether these run, and with what."""
    wanted = {item.op if isinstance(item, Value) else item for item in items}
    ops, _ = needed(plan.program.body, wanted.__contains__)
    return frozenset(op.attrs["axis"] for op in ops if op.kind == "block_index")


def _form_clusters(plan: Plan, tour: Tour, moves: dict[Op, frozenset[int]]) -> str:
    """Double the cluster along whichever axis spares the most bytes. Its blocks must pass through a ring in step."""
    wanted, factors = min(plan.setting.hints.cluster or _DEFAULT_CLUSTER, _MAX_CLUSTER), list(plan.setting.grid_factors)
    if wanted == 1 or tour.on_demand or tour.huge or any(map(may_wait, plan.ops)):
        return f"no clusters: {'the hint is 1' if wanted == 1 else 'blocks may not keep in step'}"

    def sharing(axes: list[int]) -> dict[Op, int]:
        found: dict[Op, int] = {}
        for ring in plan.streams.rings:
            masks = {load: sum(1 << i for i, a in enumerate(axes) if a not in moves[load]) for load in ring.loads}
            in_step = all(any(a not in moves[load] for load in batch.loads) for batch in ring.batches for a in axes)
            for load, mask in masks.items() if ring.deep and in_step else ():
                found |= (
                    {load: mask} if mask and tile_bytes(load.result) >> mask.bit_count() >= _MIN_SHARE_BYTES else {}
                )
        return found

    def spared(axes: list[int]) -> int:
        return sum(
            tile_bytes(op.result) - (tile_bytes(op.result) >> mask.bit_count()) for op, mask in sharing(axes).items()
        )

    for _ in range(log2(wanted)):
        choices = [[*tour.cluster, axis] for axis, factor in enumerate(factors) if factor > 1]
        best = max(choices, key=spared, default=tour.cluster)
        if spared(best) > spared(tour.cluster):
            tour.cluster, factors[best[-1]] = best, factors[best[-1]] // 2
    tour.multicast = sharing(tour.cluster)
    if not tour.cluster:
        return "no clusters: no grid axis has an even number of pieces that load the same tiles"
    names = " and ".join(sorted({f"`{root_of(load).name}`" for load in tour.multicast}))
    axes = " and ".join(map(str, sorted(set(tour.cluster))))
    return f"clusters of {tour.cluster_size} blocks along grid axis {axes} share {names} by multicast"
