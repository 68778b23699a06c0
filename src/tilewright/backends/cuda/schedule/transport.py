"""Chooses how a tile that is fetched ahead gets to shared memory: by TMA, or by threads with `cp.async`."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.backends.cuda.memory.access import LINE_BYTES, Access
from tilewright.backends.cuda.remarks import Refusal
from tilewright.backends.cuda.setting import Setting
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.layout import Layout, axis_bits, dealt, log2, without
from tilewright.ir.ops.memory import Gather, Load, View
from tilewright.ir.ops.values import Const, LaunchArgument
from tilewright.ir.roots import Argument

_MIN_COPY_BYTES = 4
_MAX_COPIES = 4096  # of one tile; with more, the copying threads' addresses spill
_SMALL_TILE = 256  # elements
_MIN_ROW_BYTES, _MIN_ROWS = 32, 8  # of the narrowest swizzle

TileRead = Load | Gather


class Transport(NamedTuple):
    """If both TMA and threads copy, TMA fetches the tiles that lie inside a slice, and threads those at its edge."""

    access: Access
    by_tma: bool
    why_not_only_tma: Refusal | None

    @property
    def by_threads(self) -> bool:
        return self.why_not_only_tma is not None

    @property
    def inner(self) -> int:
        assert self.access.inner is not None
        return self.access.inner


def choose_transport(read: TileRead, access: Access, setting: Setting, has_producer: bool) -> Transport | Refusal:
    fill, dtype = read.fill.op, read.result.dtype
    if read.root.writable:
        return Refusal("it reads an output, which may have just been written")
    if not isinstance(fill, Const) or any(fill.value.tobytes()):
        return Refusal("asynchronous copies fill only with zero")
    if dtype.kind == "bool":
        return Refusal("a bool is converted on the way")
    if access.inner is None:
        if not is_small(read):
            return Refusal("none of the tile's axes is contiguous in memory")
        if isinstance(read, Load) and not access.shape:
            return Refusal("it is a `load` with no axes, unlike a subscript")
        if dtype.size < _MIN_COPY_BYTES:
            return Refusal(f"its elements lie apart, and a copy takes {_MIN_COPY_BYTES} bytes or more")
        shape = access.shape or (1,)
        return Transport(
            access._replace(shape=shape, inner=shape.index(max(shape))), False, Refusal("TMA needs a contiguous axis")
        )

    no_tma = _why_not_tma(read, access, setting, has_producer)
    if no_tma is None and not sliced_axes(read.window):
        return Transport(access, True, None)
    if not access.whole and setting.memory_of(read.root.name).ends_early:  # `cp.async` reads all of a cut vector
        if dtype.size < _MIN_COPY_BYTES:
            return Refusal("the tensor is one row, whose length is not a multiple of 16 bytes")
        access = access._replace(width=1, whole=True)
    if access.width * dtype.size < _MIN_COPY_BYTES:
        return Refusal(f"its rows are not known to be contiguous and start at multiples of {_MIN_COPY_BYTES} bytes")
    if read.result.size > _MAX_COPIES * access.width:
        return Refusal(f"a tile this large takes too many copies of {access.width * dtype.size} bytes")
    return Transport(access, no_tma is None, no_tma or Refusal("TMA clips to a whole tensor, not to a slice"))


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


def sliced_axes(window: View) -> list[int]:
    """The view's axes that may not span the tensor's."""

    def is_whole(axis: int | None, extent: object) -> bool:
        if axis is None or window.starts[axis].constant != 0:
            return False
        return isinstance(extent, LaunchArgument) and extent.which == Argument("shape", window.root.name, axis)

    return [i for i, axis in enumerate(window.axes) if not is_whole(axis, window.extents[i].op)]


def _why_not_tma(read: TileRead, access: Access, setting: Setting, has_producer: bool) -> Refusal | None:
    target, window = setting.target, read.window
    if not target.tma:
        return Refusal(f"{target.name} has no TMA")
    if not has_producer:
        return Refusal("TMA needs producer warps")
    if isinstance(read, Gather):
        return Refusal("TMA cannot gather")
    if not setting.memory_of(read.root.name).describable:
        return Refusal("TMA needs a non-empty tensor with one contiguous axis, and the rest aligned to 16 bytes")
    if None in window.axes or any(step != 1 for step in window.steps):
        return Refusal("TMA cannot follow a step or an added axis")
    if access.width * read.result.dtype.size < VECTOR_BYTES:
        return Refusal("its offset is not known to be a multiple of 16 bytes")
    if not fills_swizzle(access):
        return Refusal(f"TMA needs {_MIN_ROWS} rows of {_MIN_ROW_BYTES} bytes")
    row_major = [bit for axis in reversed(axis_bits(access.shape)) for bit in axis]
    if without(access.order, access.inner_bits) != without(row_major, access.inner_bits):
        return Refusal("the tile's outer axes lie in another order in memory")
    return None
