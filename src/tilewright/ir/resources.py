"""What a scheduled operation uses: a buffer, a ring of stages, or an engine for products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilewright.dtypes import DType
from tilewright.ir.core import Shape
from tilewright.ir.layout import Layout, axis_bits, log2


@dataclass(eq=False)
class Buffer:
    """Shared memory that one operation writes. It has no address until the allocator gives it one."""

    nbytes: int
    per_warp: bool = False  # each warp has its own copy, so using it needs no barrier of the whole block
    alignment: int = 128
    in_cluster: bool = False  # what any of a piece's blocks writes goes to the copies of all
    local_bytes: int = 0  # at the end of such a buffer, which each block keeps to itself
    is_counted: bool = False  # whether it is used just once, so that an mbarrier can say when it is full

    def __str__(self) -> str:
        return f"{self.nbytes} bytes{' a warp' if self.per_warp else ''}{' in each block' if self.in_cluster else ''}"


@dataclass(eq=False)
class Ring:
    """Stages that the producer fills and the consumer empties, in order. The allocator decides how many.

    Each has a `full` barrier, which the copies complete, and an `empty` one, on which every consumer warp
    arrives. Both roles run the same control flow, so they count the same laps.
    """

    name: str
    stage_bytes: int
    deep: bool  # whether running far ahead pays, which it does not for a tile that a whole loop reuses
    multicast: bool = False  # whether the cluster's other blocks fill it too, so that all must release a stage
    threads_copy: bool = False  # whether threads fill any of it, and not TMA alone
    threads_store: bool = False  # whether they do so with plain stores too, and not with `cp.async` alone

    def __str__(self) -> str:
        return f"@{self.name}"


class Trimming(NamedTuple):
    """How much of a padded tile is copied to its stage: whole boxes along its rows, and whole groups of rows."""

    copied: Shape
    box_rows: int | None  # if the stage has room for no more than that


class CopyPlan(NamedTuple):
    """How threads copy a tile to `offset` bytes into a stage, in vectors of `width` elements along axis `inner`."""

    shape: Shape
    inner: int
    offset: int
    width: int
    starts: Layout  # of the vectors' first elements
    by_registers: bool  # if so the vectors may start anywhere, and if not `cp.async` copies them
    stores_fill: bool  # since `cp.async` fills only with zeros
    trimming: Trimming | None
    is_shifted: bool  # its rows keep their misalignment, and only their ends pass through registers

    @property
    def index_layout(self) -> Layout:
        """That of a gather's indices and mask. The mask may cut through a vector that passes through registers."""
        within = axis_bits(self.shape)[self.inner][: log2(self.width)] if self.by_registers else []
        return Layout((*within, *self.starts.registers), self.starts.threads)

    def __str__(self) -> str:
        means = "registers" if self.by_registers else "cp.async and stores" if self.stores_fill else "cp.async"
        return f"{self.shape} to byte {self.offset}, by {means} in vectors of {self.width}"


class MmaChoice(NamedTuple):
    """How one product is computed."""

    engine: Literal["wgmma", "mma.sync", "fma"]
    dtype: DType  # of the operands, as the engine takes them
    swapped: bool = False  # it computes the transpose, so the engine's left operand is the product's right one
    promoted: bool = False  # float8, whose short partial sums are added up in float32
    chained: bool = False  # a warp keeps whole rows, so that a result can be a later left operand where it lies
    from_threads: bool = False  # a `wgmma` whose operands both pass through registers, with nothing fetched ahead
    instruction: tuple[int, int, int] | None = None  # the M, N and K of one `mma.sync`
    k_order: tuple[int, ...] | None = None  # the numbers of K's bits as `mma.sync` takes them, if not in turn
    parts: int = 1  # of a `wgmma` whose result would not fit in registers beside the sum that threads add it to

    @property
    def is_asynchronous(self) -> bool:
        return self.engine == "wgmma" and not self.promoted

    def __str__(self) -> str:
        return " ".join([self.engine, *(name for name in ("swapped", "promoted") if getattr(self, name))])
