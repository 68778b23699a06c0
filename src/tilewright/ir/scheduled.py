"""A scheduled kernel: its tiles' layouts, its buffers, and how hardware blocks go over the grid."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.ir.core import Op, Value
from tilewright.ir.layout import Layout, log2
from tilewright.ir.ops.memory import MemoryAccess
from tilewright.ir.program import Program
from tilewright.ir.resources import Buffer, Ring
from tilewright.ir.threads import WARP

SWIZZLE_REPEAT = 1024  # bytes after which the widest swizzle repeats; TMA and wgmma need tiles aligned to it
STORE_BOX_BYTES = 2048  # the most that a warp hands to TMA at once
_COPY_REGISTERS, _FEWEST_COPY_REGISTERS, _PRODUCER_OVERHEAD = 64, 8, 40


class RegisterSplit(NamedTuple):
    """The registers that each thread of a role keeps, after `setmaxnreg`."""

    producer: int
    consumer: int


@dataclass(frozen=True)
class TileScheduler:
    """How hardware blocks take the grid's pieces."""

    rank: int
    huge: bool  # there are more pieces than a hardware grid holds
    persistent: bool  # a block takes many pieces
    pieces_per_block: int = 1  # at one time, with a warp or less for each
    band: tuple[int, int] | None = None  # two grid axes that are walked in bands of rows, for L2's sake
    band_height: int = 16
    backward: frozenset[int] = frozenset()  # the axes that are walked from their end
    cluster: tuple[int, ...] = ()  # the grid axis of each bit of a block's rank in its cluster
    queue: Ring | None = None  # if blocks draw their pieces on demand, it carries the numbers to the consumer
    spread: int = 1  # the blocks of a cluster that share one piece, in which case `cluster` is empty
    splits: bool = False  # whether the last pieces may each go to several blocks

    @property
    def cluster_size(self) -> int:
        return self.spread << len(self.cluster)


@dataclass
class Allocation:
    """Where everything lies in shared memory. A `per_warp` buffer's start is that of warp 0's copy."""

    nbytes: int = 0
    starts: dict[Buffer | Ring, int] = field(default_factory=dict)
    warp_stride: int = 0
    stages: dict[Ring, int] = field(default_factory=dict)
    barriers: dict[Ring, int] = field(default_factory=dict)  # the start of the `full` ones, which `empty` ones follow
    counters: dict[Buffer, int] = field(default_factory=dict)  # the mbarrier of each buffer that is counted
    store_boxes: int = 0  # how many each warp has for stores by TMA, at the start of shared memory

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        return self.starts[a] < self.starts[b] + b.nbytes and self.starts[b] < self.starts[a] + a.nbytes


@dataclass
class ScheduledProgram:
    """The passes fill this in as they go. `threads` compute one piece in each block; a producer's are extra."""

    program: Program
    threads: int
    scheduler: TileScheduler
    rings: list[Ring] = field(default_factory=list)
    block_number: Buffer | None = None  # in an ordered kernel, where a block's first thread tells the others its number
    has_producer: bool = False  # if not, the computing threads fill the rings themselves
    copying_threads: int = 1  # how many fill the rings
    register_split: RegisterSplit | None = None
    has_async_proxy: bool = True  # it came with TMA, as did early launches and waits that suspend a thread
    layouts: dict[Value, Layout] = field(default_factory=dict)
    scratch: dict[Op, Buffer] = field(default_factory=dict)  # for each operation that exchanges elements through memory
    idle_threads: int = 0  # the last of `threads`, which would hold only padding, and so do not exist
    staged: set[Op] = field(default_factory=set)  # the loads and stores that shift their rows in shared memory
    realigned: set[Op] = field(default_factory=set)  # the loads that shift theirs in registers
    early_reads: list[MemoryAccess] = field(default_factory=list)  # which may come before the launch's wait
    allocation: Allocation = field(default_factory=Allocation)

    @property
    def computing_threads(self) -> int:
        return self.threads - self.idle_threads

    @property
    def piece_threads(self) -> int:
        return self.threads * self.scheduler.spread

    @property
    def thread_bits(self) -> int:
        """Of a layout. Those above `block_bits` are the block's rank in its cluster."""
        return log2(self.piece_threads)

    @property
    def block_bits(self) -> int:
        return log2(self.threads)

    def sharers(self, buffer: Buffer) -> int:
        """How many threads use a buffer together."""
        return WARP if buffer.per_warp else self.piece_threads if buffer.in_cluster else self.threads

    @property
    def copy_registers(self) -> int:
        """How many a copying thread may fill with loads in flight."""
        split = self.register_split
        return max(split.producer - _PRODUCER_OVERHEAD, _FEWEST_COPY_REGISTERS) if split else _COPY_REGISTERS

    @property
    def scalar_layout(self) -> Layout:
        """Every thread has a copy of a scalar."""
        return Layout((), (0,) * self.thread_bits)

    def layout_of(self, value: Value) -> Layout:
        return self.layouts[value] if value.shape else self.scalar_layout
