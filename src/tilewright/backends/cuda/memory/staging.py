"""Plans loads and stores of rows that start misaligned, in aligned vectors all the same, by way of shared memory.

Whole aligned vectors move between the tensor and a buffer, and the first and the last of each row an element at a time.
A row starts `shift` elements into its first vector. Threads that hold single elements reach theirs at that offset, and
those that hold vectors read two neighbours and shift them. Where a cluster's blocks share a row, each block's runs of
it count as rows of their own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.backends.cuda.memory.access import Access
from tilewright.backends.cuda.memory.tiles import Located
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.ir.layout import Layout, is_padding, span, without
from tilewright.ir.ops.memory import Load, Store

MIN_DIRECT_BYTES = 8  # in each thread's access
_MIN_ROW_VECTORS = 4
_MIN_ELEMENTS, _MIN_WORDS = 16, 32  # in each thread, for which finding the rows' ends pays; words coalesce well anyway
_MAX_BUFFER_BYTES = 80 * 1024


class Staging(NamedTuple):
    """A buffer has `rows` rows of `pitch` elements, of which the tile's `length` come after the shift."""

    columns: list[int]  # the index bits along a row
    numbers: list[int]  # those that number a block's rows
    ranks: tuple[int, ...]  # those that choose a block
    length: int
    pitch: int
    rows: int
    width: int  # of a vector, in elements

    @property
    def nbytes(self) -> int:
        return self.rows * self.pitch // self.width * VECTOR_BYTES


def has_misaligned_rows(op: Located, access: Access) -> bool:
    """Plain rows, long enough for their ends not to be most of them."""
    root = op.root
    if access.inner is None or op.window.steps[access.inner] != 1 or root.scope or root.dtype.kind == "bool":
        return False
    is_long = op.shape[access.inner] * root.dtype.size >= _MIN_ROW_VECTORS * VECTOR_BYTES
    return is_long and access.width * root.dtype.size < MIN_DIRECT_BYTES


def can_realign(op: Load | Store, access: Access) -> bool:
    """Whether a thread may instead shift its vectors by itself, as a stencil's few elements of an input suit."""
    is_input = isinstance(op, Load) and not op.root.writable
    return is_input and has_misaligned_rows(op, access) and access.width * op.root.dtype.size < 4


def choose_staging(op: Load | Store, access: Access, thread_bits: int, ranks: Sequence[int] = ()) -> Staging | None:
    fewest = _MIN_ELEMENTS if op.root.dtype.size < 4 else _MIN_WORDS
    if not has_misaligned_rows(op, access) or op.tile.size >> thread_bits < fewest:
        return None
    return None if isinstance(op, Store) and op.mask.shape else plan_staging(op, access, ranks)


def plan_staging(op: Located, access: Access, ranks: Sequence[int] = ()) -> Staging | None:
    width, sizes = VECTOR_BYTES // op.root.dtype.size, op.sizes or op.shape
    columns = Layout.of(without(access.inner_bits, ranks), ()).run(access.inner_bits)
    numbers = without(access.order, columns, ranks)
    if 1 << len(columns) < _MIN_ROW_VECTORS * width or access.inner is None:
        return None
    length = min(sizes[access.inner], 1 << len(columns))
    rows = 1 + max(i for i, index in enumerate(span(numbers)) if not is_padding(index, op.shape, sizes))
    vectors = -(-length // width) + 1
    if rows > 1:  # a warp's rows then start in different banks
        vectors += (2 - vectors) % 4
    staging = Staging(columns, numbers, tuple(ranks), length, vectors * width, rows, width)
    return staging if staging.nbytes <= _MAX_BUFFER_BYTES else None
