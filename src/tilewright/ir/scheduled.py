"""A scheduled kernel: its tiles' layouts, its buffers, and how hardware blocks go over the grid."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tilewright.dtypes import DType
from tilewright.ir.core import Op, Value
from tilewright.ir.layout import Layout, log2
from tilewright.ir.program import Program

SWIZZLE_REPEAT = 1024  # bytes after which the widest swizzle repeats; TMA and wgmma need tiles aligned to it
STORE_BOX_BYTES = 2048  # the most that a warp hands to TMA at once


@dataclass(eq=False)
class Buffer:
    """Shared memory that one operation writes. It has no address until the allocator gives it one."""

    nbytes: int
    per_warp: bool = False  # each warp has its own copy, so using it needs no barrier of the whole block
    alignment: int = 128

    def __str__(self) -> str:
        return f"{self.nbytes} bytes{' a warp' if self.per_warp else ''}"


@dataclass(eq=False)
class Ring:
    """Stages that the producer fills and the consumer empties, in order. The allocator decides how many.

    Each has a `full` barrier, which the copy engine completes, and an `empty` one, on which every consumer warp
    arrives. Both roles run the same control flow, so they count the same laps.
    """

    name: str
    stage_bytes: int
    deep: bool  # whether running far ahead pays, which it does not for a tile that a whole loop reuses
    multicast: bool = False  # whether the cluster's other blocks fill it too, so that all must release a stage

    def __str__(self) -> str:
        return f"@{self.name}"


class MmaChoice(NamedTuple):
    """How one product is computed."""

    engine: Literal["wgmma", "mma.sync", "fma"]
    dtype: DType  # of the operands, as the engine takes them
    swapped: bool = False  # it computes the transpose, so the engine's left operand is the product's right one
    promoted: bool = False  # float8, whose short partial sums are added up in float32
    chained: bool = False  # a warp keeps whole rows, so that a result can be a later left operand where it lies

    @property
    def is_asynchronous(self) -> bool:
        return self.engine == "wgmma" and not self.promoted

    def __str__(self) -> str:
        return " ".join([self.engine, *(name for name in ("swapped", "promoted") if getattr(self, name))])


@dataclass(frozen=True)
class TileScheduler:
    """How hardware blocks take the grid's pieces."""

    rank: int
    huge: bool  # there are more pieces than a hardware grid holds
    persistent: bool  # a block takes many pieces
    pieces_per_block: int = 1  # at one time, with a warp for each
    band: tuple[int, int] | None = None  # two grid axes that are walked in bands of rows, for L2's sake
    band_height: int = 16
    backward: frozenset[int] = frozenset()  # the axes that are walked from their end
    cluster: tuple[int, ...] = ()  # the grid axis of each bit of a block's rank in its cluster
    queue: Ring | None = None  # if blocks draw their pieces on demand, it carries the numbers to the consumer

    @property
    def cluster_size(self) -> int:
        return 1 << len(self.cluster)


@dataclass
class Allocation:
    """Where everything lies in shared memory. A `per_warp` buffer's start is that of warp 0's copy."""

    nbytes: int = 0
    starts: dict[Buffer | Ring, int] = field(default_factory=dict)
    warp_stride: int = 0
    stages: dict[Ring, int] = field(default_factory=dict)
    barriers: dict[Ring, int] = field(default_factory=dict)  # the start of the `full` ones, which `empty` ones follow
    store_boxes: int = 0  # how many each warp has for stores by TMA, at the start of shared memory

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        return self.starts[a] < self.starts[b] + b.nbytes and self.starts[b] < self.starts[a] + a.nbytes


@dataclass
class ScheduledProgram:
    """The passes fill this in as they go. `threads` compute one piece; a producer's are extra."""

    program: Program
    threads: int
    scheduler: TileScheduler
    rings: list[Ring] = field(default_factory=list)
    block_number: Buffer | None = None  # in an ordered kernel, where a block's first thread tells the others its number
    layouts: dict[Value, Layout] = field(default_factory=dict)
    scratch: dict[Op, Buffer] = field(default_factory=dict)  # for each operation that exchanges elements through memory
    allocation: Allocation = field(default_factory=Allocation)

    @property
    def thread_bits(self) -> int:
        return log2(self.threads)

    @property
    def scalar_layout(self) -> Layout:
        """Every thread has a copy of a scalar."""
        return Layout((), (0,) * self.thread_bits)

    def layout_of(self, value: Value) -> Layout:
        return self.layouts[value] if value.shape else self.scalar_layout
