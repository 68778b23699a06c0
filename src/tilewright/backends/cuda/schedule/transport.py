"""Chooses how a tile that is fetched ahead gets to shared memory: by TMA, by `cp.async`, or through registers."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.abi import LINE_BYTES
from tilewright.backends.cuda.memory.access import Access, Accesses
from tilewright.backends.cuda.memory.allocate import aligned
from tilewright.backends.cuda.memory.shared import BANK_ROW_BYTES, swizzle_bytes
from tilewright.backends.cuda.memory.staging import Staging, has_misaligned_rows, plan_staging
from tilewright.backends.cuda.remarks import Refusal
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.core import Shape
from tilewright.ir.layout import Layout, axis_bits, dealt, log2, without
from tilewright.ir.ops.memory import Gather, Load, partial_axes
from tilewright.ir.ops.values import Const
from tilewright.ir.scheduled import SWIZZLE_REPEAT

_MIN_COPY_BYTES = 4
_MAX_COPIES = 4096  # of one tile; with more, the copying threads' addresses spill
_SMALL_TILE = 256  # elements
_MOST_SMALL_BOXES = 4
_MIN_ROW_BYTES, _MIN_ROWS = 32, 8  # of the narrowest swizzle

TileRead = Load | Gather


class Transport(NamedTuple):
    """If both TMA and threads copy, TMA fetches the tiles that lie inside a slice, and threads those at its edge."""

    access: Access
    by_tma: bool
    why_not_only_tma: Refusal | None
    why_not_cp_async: Refusal | None = None  # threads then copy through their registers
    stores_fill: bool = False  # beside `cp.async`, which fills only with zeros
    staging: Staging | None = None  # if misaligned rows stay so in the stage, which only threads can then read

    @property
    def by_registers(self) -> bool:
        return self.why_not_cp_async is not None

    @property
    def by_threads(self) -> bool:
        return self.why_not_only_tma is not None

    @property
    def inner(self) -> int:
        assert self.access.inner is not None
        return self.access.inner


def choose_transport(read: TileRead, accesses: Accesses, setting: Setting, has_producer: bool) -> Transport | Refusal:
    access, size = accesses.of(read) if isinstance(read, Load) else accesses.of_indexed(read), read.result.dtype.size
    if read.root.writable:
        return Refusal("it reads an output, which may have just been written")
    if read.result.dtype.kind == "bool":
        return Refusal("a bool is converted on the way")
    if isinstance(read, Load) and not access.shape:
        return Refusal("it is a `load` with no axes, unlike a subscript")

    no_tma = _why_not_tma(read, access, setting, has_producer)
    if no_tma is None and not partial_axes(read.window):
        return Transport(access, True, None)
    by_threads = no_tma or Refusal("TMA clips to a whole tensor, not to a slice")
    no_vectors = _why_not_in_vectors(read, access, setting)
    if no_vectors is None:
        return Transport(access, no_tma is None, by_threads, stores_fill=not _fills_with_zero(read))

    is_many = read.result.size > _MAX_COPIES
    unaligned = accesses.unaligned(read)
    if unaligned and (size < _MIN_COPY_BYTES or is_many or (isinstance(read, Gather) and not is_small(read))):
        return Transport(unaligned, False, by_threads, no_vectors)
    if isinstance(read, Gather) and not is_small(read):
        return Refusal(accesses.why_not_in_vectors(read))
    if is_many:
        return Refusal("its elements lie apart, and a tile this large takes too many copies")
    if size < _MIN_COPY_BYTES:
        too_narrow = Refusal(f"its elements lie apart, and cp.async takes {_MIN_COPY_BYTES} bytes or more")
        return Transport(_singly(access), False, by_threads, too_narrow)
    return Transport(_singly(access), False, by_threads, stores_fill=not _fills_with_zero(read))


def small_tile_by_tma(read: TileRead, instead_of: Transport, accesses: Accesses, setting: Setting) -> Transport | None:
    """For a few short rows, as of scales. Each box is an instruction, so that pays only if no thread then copies."""
    if not isinstance(read, Load) or read.sizes or partial_axes(read.window):
        return None
    access = accesses.of(read)  # a transport's own may stand for aligned vectors round misaligned rows
    if access.inner != instead_of.inner or fills_swizzle(access):
        return None
    row_bytes = access.root.dtype.size << len(access.inner_bits)
    if not VECTOR_BYTES <= row_bytes <= _MOST_SMALL_BOXES * BANK_ROW_BYTES:
        return None
    return None if _why_not_tma(read, access, setting, True, may_be_small=True) else Transport(access, True, None)


def shifted_transport(read: TileRead, accesses: Accesses) -> Transport | None:
    """For a kernel with no product. `cp.async` copies whole vectors, and threads read at the rows' own offsets."""
    if not isinstance(read, Load) or read.root.writable or is_small(read):
        return None
    access = accesses.of(read)
    staging = plan_staging(read, access) if has_misaligned_rows(read, access) else None
    reason = Refusal("its rows start between multiples of 16 bytes")
    return Transport(access, False, reason, reason, staging=staging) if staging else None


def _why_not_in_vectors(read: TileRead, access: Access, setting: Setting) -> Refusal | None:
    """Why `cp.async` cannot copy it in vectors of the access's width."""
    nbytes, memory = access.width * read.result.dtype.size, setting.memory_of(read.root.name)
    if access.inner is None or nbytes < _MIN_COPY_BYTES:
        return Refusal(f"its rows are not known to start at multiples of {_MIN_COPY_BYTES} bytes")
    if read.result.size > _MAX_COPIES * access.width:
        return Refusal(f"a tile this large takes too many copies of {nbytes} bytes")
    if not access.whole and not _fills_with_zero(read):
        return Refusal("a row may end inside a vector, whose rest cp.async fills with zeros")
    if not access.whole and memory.dense and not memory.whole:  # `cp.async` reads all of a cut vector
        return Refusal("the tensor ends inside a vector")
    return None


def _fills_with_zero(read: TileRead) -> bool:
    return isinstance(fill := read.fill.op, Const) and not any(fill.value.tobytes())


def _singly(access: Access) -> Access:
    """An element at a time, into a stage whose rows lie along the axis on which elements are nearest."""
    shape = access.shape or (1,)
    axes = axis_bits(shape)
    inner = next((axis for axis, bits in enumerate(axes) if bits and bits[0] == access.order[0]), 0)
    return access._replace(shape=shape, inner=inner, width=1, whole=True)


def copied_shape(read: TileRead, inner: int) -> Shape:
    """What of a tile reaches its stage. Two blocks can each fetch half of its outermost axis."""
    shape, size = read.result.shape, read.result.dtype.size
    if not isinstance(read, Load) or not read.sizes:
        return shape
    copied, width = list(shape), swizzle_bytes(shape, inner, read.result.dtype)
    copied[inner] = aligned(read.sizes[inner], width // size)
    if outer := [axis for axis, length in enumerate(shape) if axis != inner and length > 1]:
        unit = width * math.prod(shape[axis] for axis in outer[1:])
        copied[outer[0]] = min(aligned(read.sizes[outer[0]], max(2 * SWIZZLE_REPEAT // unit, 2)), shape[outer[0]])
    return tuple(copied)


def can_multicast(read: TileRead, sharers: int) -> bool:
    is_padded = isinstance(read, Load) and bool(read.sizes)
    return read.result.nbytes >> sharers.bit_count() >= SWIZZLE_REPEAT and not (is_padded and sharers.bit_count() > 1)


def is_small(read: TileRead) -> bool:
    """Whether it is like a row of scales or a scalar, which can be copied an element at a time."""
    return read.result.size <= _SMALL_TILE


def copy_layout(access: Access, copying: int, threads: int) -> Layout:
    """Share a tile's vectors among the first `copying` of so many `threads`.

    Neighbours take one cache line of a row, and not all of it, so that each thread has few rows to keep addresses for.
    """
    line = access.inner_bits[: log2(LINE_BYTES // access.root.dtype.size)]
    order = [*line, *without(access.order, access.inner_bits), *without(access.inner_bits, line)]
    vectors = dealt(order[log2(access.width) :], 1, log2(copying))
    return Layout(vectors.registers, vectors.threads + (0,) * log2(threads // copying))


def fills_swizzle(access: Access) -> bool:
    """Whether a tile is large enough for TMA to write it swizzled, and for tensor cores to read it so."""
    return has_long_rows(access) and 1 << len(access.order) >= _MIN_ROWS << len(access.inner_bits)


def has_long_rows(access: Access) -> bool:
    return access.root.dtype.size << len(access.inner_bits) >= _MIN_ROW_BYTES


def _why_not_tma(
    read: TileRead, access: Access, setting: Setting, has_producer: bool, *, may_be_small: bool = False
) -> Refusal | None:
    target, window = setting.target, read.window
    if not target.tma:
        return Refusal(f"{target.name} has no TMA")
    if read.root.table is not None:
        return Refusal("TMA cannot reach a tw.constant")
    if not has_producer:
        return Refusal("TMA needs producer warps")
    if isinstance(read, Gather):
        return Refusal("TMA cannot gather")
    if not _fills_with_zero(read):
        return Refusal("TMA fills only with zero")
    if access.inner is None:
        return Refusal("TMA needs elements that lie side by side")
    if not setting.memory_of(read.root.name).describable:
        return Refusal("TMA needs a tensor that is not empty, with strides that are positive multiples of 16 bytes")
    if None in window.axes or any(step != 1 for step in window.steps):
        return Refusal("TMA cannot follow a step or an added axis")
    if access.width * read.result.dtype.size < VECTOR_BYTES:
        return Refusal("its offset is not known to be a multiple of 16 bytes")
    if not may_be_small and not fills_swizzle(access):
        return Refusal(f"TMA needs {_MIN_ROWS} rows of {_MIN_ROW_BYTES} bytes")
    row_major = [bit for axis in reversed(axis_bits(access.shape)) for bit in axis]
    if without(access.order, access.inner_bits) != without(row_major, access.inner_bits):
        return Refusal("the tile's outer axes lie in another order in memory")
    return None
