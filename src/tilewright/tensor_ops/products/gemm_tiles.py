"""Chooses a GEMM's tiles, and how it is launched, as the cheapest of a few. So new shapes soon stop compiling."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.dtypes import DType, accumulator, tfloat32
from tilewright.tensor_ops.products import gemm_costs
from tilewright.tensor_ops.products.gemm_costs import (
    LINE_BYTES,
    VECTOR_BYTES,
    Machine,
    Operand,
    Sharing,
    Tile,
    Workload,
)

_SIDES = (16, 32, 64, 128, 256)  # to which a tile shrinks for a small result
MOST_PARTS = 24
_SUM_BYTES = 128 * 1024  # of registers
_LARGE_SHARED_BYTES = 200 * 1024

# For 16-bit `wgmma`, which takes any width along one side.
_WGMMA_TILES = (
    *(Tile(m, 64, 128, stages=8) for m in (8, 16, 32, 48)),
    *(Tile(m, 64, 64, stages=8) for m in (80, 144)),
    *(Tile(64, n, 64, stages=8) for n in (32, 64, 128, 192, 256)),
    *(Tile(m, 128, 64) for m in (8, 16, 32, 80, 144, 160)),
    *(Tile(m, 256, 64) for m in (80, 144, 160, 176)),
    *(Tile(128, n, 64) for n in (96, 128, 160, 192, 224, 256)),
    Tile(256, 192, 64),
)
_OTHER_PIECES = ((128, 256), (128, 128), (64, 128), (64, 64), (32, 32))


class Gpu(NamedTuple):
    """From `tw.target_info`."""

    multiprocessors: int
    shared_bytes: int
    wgmma: bool


class Choice(NamedTuple):
    """A hint of None leaves that choice to the compiler."""

    tile: Tile
    parts: int | None
    stages: int | None
    cluster: int | None
    copies: tuple[bool, bool]  # whether `a` and `b` are first copied to where their rows are aligned


@functools.lru_cache(4096)
def choose(work: Workload, dtype: DType, gpu: Gpu, sums: int = 1, parts: int | None = None) -> Choice:
    """The kernel holds `sums` accumulators at once. `parts`, if it is given, is used as it is."""
    machine = Machine(gpu.multiprocessors, gpu.shared_bytes, _slowness(dtype, gpu))
    is_fitted = machine.slowness == 1 and dtype.size == 2  # only then is the model good enough to overrule the compiler
    tiles = _wgmma_tiles(work.m) if is_fitted else _other_tiles(dtype, gpu, sums)
    candidates = dict.fromkeys(_shrunk(tile, work) for tile in tiles)
    if not work.batches * work.m * work.n * work.k:
        return Choice(next(iter(candidates)), 1, None, None, (False, False))
    _, best = min(_timed_choices(work, machine, list(candidates), parts), key=lambda timed: timed[0])
    return best._replace(stages=best.tile.stages) if is_fitted else best._replace(parts=parts)


def least_side(length: int, most: int) -> int:
    """The least side of a tile that covers `length`, or else `most`."""
    return min(next((side for side in _SIDES if side >= length), most), most)


def depth_of(dtype: DType, shared_bytes: int) -> int:
    """A line, which is the widest swizzle. Bytes may be widened on their way, which takes room."""
    return min(max(LINE_BYTES // dtype.size, _SIDES[0]), 128 if shared_bytes >= _LARGE_SHARED_BYTES else 64)


def _slowness(dtype: DType, gpu: Gpu) -> float:
    if dtype.size == 1 or (dtype.size == 2 and dtype.is_float) or dtype is tfloat32:
        return max(dtype.size / 2, 1) * (1 if gpu.wgmma else 1.7)
    return 64 if dtype.kind == "complex" else 16


def _wgmma_tiles(rows: int) -> Iterator[Tile]:
    return (tile for tile in _WGMMA_TILES if least_side(rows, tile.m) == tile.m)


def _other_tiles(dtype: DType, gpu: Gpu, sums: int) -> Iterator[Tile]:
    most = _SUM_BYTES // (sums * accumulator(dtype).size)
    if dtype.kind == "complex":
        most = 32 * 32
    elif dtype.size == 8 and not dtype.is_float:
        most = 64 * 64
    elif dtype.size > 2 or not dtype.is_float:
        most = min(most, 128 * 128)
    depth = depth_of(dtype, gpu.shared_bytes)
    for m, n in _OTHER_PIECES:
        if m * n <= most:
            # A block of so many float64s is alone on its multiprocessor, so it pays for the start of each trip.
            yield Tile(m, n, 2 * depth if dtype.size == 8 and m * n == 128 * 128 else depth)


def _shrunk(tile: Tile, work: Workload) -> Tile:
    m, n = least_side(work.m, tile.m), least_side(work.n, tile.n)
    return tile._replace(m=m, n=n, k=least_side(work.k, tile.k))


def _timed_choices(
    work: Workload, machine: Machine, tiles: list[Tile], given: int | None
) -> Iterator[tuple[float, Choice]]:
    for copies_a, copies_b in itertools.product(_may_copy(work.a), _may_copy(work.b)):
        copying = copies_a * gemm_costs.copy_time(work.a) + copies_b * gemm_costs.copy_time(work.b)
        copied = work._replace(a=_aligned(work.a) if copies_a else work.a, b=_aligned(work.b) if copies_b else work.b)
        is_shifted = min(copied.a.alignment, copied.b.alignment) < 4  # in registers, which suits short trips
        for tile in [tile for tile in tiles if tile.k * work.itemsize <= LINE_BYTES or not is_shifted] or tiles:
            for parts in [given] if given else _parts_to_try(work, machine, tile):
                for cluster in (None, 4) if _suits_square_clusters(copied, machine, tile, parts) else (None,):
                    time = copying + gemm_costs.gemm_time(copied, machine, tile, Sharing(parts, cluster or 2))
                    yield time, Choice(tile, parts, None, cluster, (copies_a, copies_b))


def _suits_square_clusters(work: Workload, machine: Machine, tile: Tile, parts: int) -> bool:
    """They pay where rows straddle lines, if all run at once. Some multiprocessors are in no such cluster."""
    rows, columns = gemm_costs.count_pieces(work, tile)
    straddle = all(VECTOR_BYTES <= operand.alignment < LINE_BYTES for operand in (work.a, work.b))
    is_square = rows % 2 == columns % 2 == 0 and max(tile.m, tile.n) < 2 * min(tile.m, tile.n)
    fit = work.batches * rows * columns * parts <= machine.multiprocessors * 10 // 11
    return machine.slowness == 1 and straddle and is_square and fit


def _may_copy(operand: Operand) -> tuple[bool, ...]:
    return (False, True) if operand.may_copy and operand.alignment < VECTOR_BYTES else (False,)


def _aligned(operand: Operand) -> Operand:
    return operand._replace(alignment=LINE_BYTES)


def _parts_to_try(work: Workload, machine: Machine, tile: Tile) -> list[int]:
    """As many as fill the last wave, or fewer; and if it is over half full, as many as fill two or three."""
    rows, columns = gemm_costs.count_pieces(work, tile)
    remaining = (work.batches * rows * columns - 1) % machine.multiprocessors + 1
    filling = min(machine.multiprocessors // remaining, MOST_PARTS)
    counts = [filling, -(-filling // 2), -(-filling // 4)]
    if filling == 1 and work.batches * rows * columns < 2 * machine.multiprocessors:
        counts = [waves * machine.multiprocessors // remaining for waves in (2, 3)]
    return sorted({1, *(count for count in counts if 2 * count * tile.k <= work.k)})
