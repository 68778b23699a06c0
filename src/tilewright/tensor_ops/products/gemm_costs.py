"""Estimates how long a GEMM takes in given tiles. Times are in microseconds.

The constants were fitted to bfloat16 products on an H100. Other types and GPUs differ only in their `slowness`.
Limits that overlap are combined by `hypot`, since they overlap less well the nearer they are to each other.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.abi import LINE_BYTES as LINE_BYTES

VECTOR_BYTES = 16
_UNIT_AREA = 128 * 256  # what is said of a piece is said of one of this many elements
_BAND_HEIGHT = 16  # of the pieces that run together

_LAUNCH = 2.39
_MULTIPLY_ADD = 1.01e-7
_FULL_LOAD = 1.06  # how much slower that is when every multiprocessor is busy
_SHARED_LINE = 0.000294  # to read or write a line of shared memory
_REQUEST, _L2_LINE = 0.00029, 0.00105  # to ask for a line, and for L2 to serve one to each multiprocessor
_STRADDLING = {16: 1.09, 32: 0.431, 64: 0.304}  # how many more of both, by the bytes to which rows are aligned
_UNALIGNED = 5  # the same where threads must store
_CLIPPED_LINE = 0.00136  # past the end of `a`, which TMA is slow to fill with zeros
_LAST_ROW = 0.593  # how much the others wait for the blocks that have such lines
_COPIED_LINE, _COPIED_TRIP = 0.005, 0.6  # by threads, where TMA cannot
_MISS_LATENCY = 0.421
_STORE = 1.03
_STRADDLING_STORE, _TRANSPOSED_STORE = 0.813, 0.542  # how much slower those are
_SIGNAL, _WRITE_PARTS, _READ_PART, _NEXT_PART = 1.35, 2.52, 1.31, 0.0253
_MEMORY_BYTES, _COPY_BYTES = 3.22e6, 2.8e6  # in a microsecond
_L2_BYTES, _L2_SPREAD = 12.8e6, 15e6  # at which half of the reads miss, and how gradually that changes
_REREAD = 0.0722  # how much of what is read again comes from memory


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    stages: int = 5  # at most


class Sharing(NamedTuple):
    """The pieces of the last wave are split into `parts`. A `cluster` of 4 is a square, which shares both operands."""

    parts: int
    cluster: int = 2


class Operand(NamedTuple):
    """How a matrix lies in memory."""

    along_k: bool  # whether it is contiguous along K
    alignment: int  # in bytes, of its rows' starts, up to a line; 0 if it is contiguous along neither axis
    nbytes: int
    may_copy: bool = True


class Workload(NamedTuple):
    batches: int
    m: int
    n: int
    k: int
    itemsize: int
    a: Operand
    b: Operand


class Machine(NamedTuple):
    multiprocessors: int
    shared_bytes: int
    slowness: float  # of its products in this type, against 16-bit `wgmma`


def count_pieces(work: Workload, tile: Tile) -> tuple[int, int]:
    return -(-work.m // tile.m), -(-work.n // tile.n)


def copy_time(operand: Operand) -> float:
    return _LAUNCH + 2 * operand.nbytes / _COPY_BYTES


def gemm_time(work: Workload, machine: Machine, tile: Tile, sharing: Sharing) -> float:
    (rows, columns), blocks, parts = count_pieces(work, tile), machine.multiprocessors, sharing.parts
    pieces, trips, area = work.batches * rows * columns, -(-work.k // tile.k), tile.m * tile.n / _UNIT_AREA
    full_waves = (pieces - 1) // blocks
    last_items = (pieces - full_waves * blocks) * parts
    last_waves = -(-last_items // blocks)
    last_load = last_items / last_waves / blocks

    nbytes = work.a.nbytes + work.b.nbytes + work.batches * work.m * work.n * work.itemsize
    misses = 1 / (1 + math.exp((_L2_BYTES - nbytes) / _L2_SPREAD))
    full_trip, last_trip = (_trip_time(work, machine, tile, sharing, load, misses) for load in (1, last_load))
    store = _STORE * area * (1 + _STRADDLING_STORE * _straddling(math.gcd(work.n * work.itemsize, LINE_BYTES)))
    store *= 1 + _TRANSPOSED_STORE * _is_transposed(tile)
    busy = full_waves * (trips * full_trip + store) + last_waves * trips / parts * last_trip + store
    if parts > 1:
        busy += last_waves * (_SIGNAL + _WRITE_PARTS * area * last_load)
        busy += (parts - 1) * (_READ_PART * area + _NEXT_PART)

    # Each band reads all of `b`, and each wave the band's rows of `a`, unless L2 still has them.
    band_bytes = min(_BAND_HEIGHT * tile.m, work.m) * work.k * work.itemsize
    of_a = max(pieces / blocks * band_bytes * min(band_bytes / _L2_BYTES, 1) - work.a.nbytes, 0)
    of_b = (rows - 1) // _BAND_HEIGHT * work.b.nbytes
    memory = misses * (nbytes + _REREAD * (of_a + of_b)) / _MEMORY_BYTES
    return _LAUNCH + math.hypot(busy, memory)


def _trip_time(work: Workload, machine: Machine, tile: Tile, sharing: Sharing, load: float, misses: float) -> float:
    """`load` is the fraction of the multiprocessors that are busy."""
    rows, columns = count_pieces(work, tile)
    depth = tile.k * work.itemsize / LINE_BYTES  # in lines
    box = LINE_BYTES // work.itemsize
    width = tile.n if work.b.along_k or tile.n < box else -(-tile.n // box) * box
    # Two blocks share the larger tile that they can, and each asks for half of it.
    shares_b = rows % 2 == 0 and (columns % 2 == 1 or tile.n > tile.m or sharing.cluster == 4)
    shares_a = columns % 2 == 0 and (not shares_b or sharing.cluster == 4)

    requested = copied = 0.0
    for operand, lines, is_shared in ((work.a, work.m / rows * depth, shares_a), (work.b, width * depth, shares_b)):
        if operand.alignment >= VECTOR_BYTES:
            requested += lines * (1 + _straddling(operand.alignment)) / (1 + is_shared)
        else:
            copied += lines * (1 + misses) / (2 if operand.alignment >= 4 else 1)
    clipped = (rows * tile.m - work.m) * depth * (1 / rows + _LAST_ROW / (1 + shares_a))

    tall, wide = (_engine_rows(tile.n), tile.m) if _is_transposed(tile) else (_engine_rows(tile.m), tile.n)
    multiplying = _MULTIPLY_ADD * tall * wide * tile.k * (1 + _FULL_LOAD * load)
    staging = _SHARED_LINE * (tall // 64 * (64 + wide) + tile.m + tile.n) * tile.k / 64
    stages = min(tile.stages, max(int(0.93 * machine.shared_bytes / ((tile.m + width) * depth * LINE_BYTES)), 2))
    return math.hypot(
        machine.slowness * math.hypot(multiplying, staging),
        _REQUEST * requested + _CLIPPED_LINE * clipped,
        _L2_LINE * requested * load,
        max(_COPIED_LINE * copied, _COPIED_TRIP) if copied else 0,
        _MISS_LATENCY * misses / (stages - 1),
    )


def _is_transposed(tile: Tile) -> bool:
    """The engine's rows come in powers of two, from 64, so they are the side that wastes less."""
    return _engine_rows(tile.n) * tile.m < _engine_rows(tile.m) * tile.n


def _engine_rows(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 64)


def _straddling(alignment: int) -> float:
    return _STRADDLING.get(alignment, 0 if alignment == LINE_BYTES else _UNALIGNED)
