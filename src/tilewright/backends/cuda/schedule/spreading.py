"""Decides among how many blocks of a cluster a piece's tiles are spread. Layouts treat those as one large block."""

from __future__ import annotations

import itertools

from tilewright.backends.cuda.layout.assign import recomputed_tiles
from tilewright.backends.cuda.remarks import Refusal
from tilewright.backends.cuda.target import REGISTER_FILE_BYTES, Target
from tilewright.ir.core import Op
from tilewright.ir.layout import log2, padded_shape
from tilewright.ir.ops.control import AnyLoop
from tilewright.ir.ops.faults import Faulted
from tilewright.ir.ops.memory import Load
from tilewright.ir.ops.tiles import Combining, Dot, Permute, Reduce, Slice, Take
from tilewright.ir.program import Program
from tilewright.transforms.reductions import SMALL_RESULT

_BLOCK_ELEMENTS = 16384  # with more, a block is alone on its multiprocessor, and nothing runs while it waits


def choose_spread(program: Program, target: Target, hint: int | None) -> int | Refusal:
    """A tile that one block can hold is spread only for reductions, whose partial results are all that need cross."""
    body = program.body
    tiles = [value for op in body.walk() for value in op.results if value.size > _BLOCK_ELEMENTS]
    if not tiles or not (tiles := [tile for tile in tiles if tile not in recomputed_tiles(body)]):
        return 1
    if target.max_cluster == 1:
        return Refusal(f"{target.name} has no clusters")
    if body.find(Dot):
        return Refusal("the kernel has a product")
    if program.ordered or body.find(Faulted):
        return Refusal("the kernel is ordered, or has a `while` loop and checks on the device")
    real = max(map(program.real_size, tiles))
    fewest = max(max(tile.nbytes for tile in tiles) // REGISTER_FILE_BYTES, 1)
    crossing = [op for op in body.walk() if isinstance(op, Combining | Permute | Slice | Take)]
    # In a loop, each trip would wait at the cluster's barrier.
    only_reduces = bool(crossing) and all(map(_exchanges_little, crossing)) and body.looped().isdisjoint(crossing)
    pays = fewest > 1 or (only_reduces and real > _BLOCK_ELEMENTS)
    wanted = padded_shape((real * held_tiles(program, real),))[0] // _BLOCK_ELEMENTS if pays else 1
    return min(max(1 << log2(hint or max(wanted, 1)), fewest), target.max_cluster)


def _exchanges_little(op: Op) -> bool:
    return isinstance(op, Reduce) and op.commutative and op.results[0].size <= SMALL_RESULT


def held_tiles(program: Program, size: int) -> int:
    """About how many tiles of this size are alive across the first reduction: those loaded before it, or carried."""
    ahead = list(itertools.takewhile(lambda op: not isinstance(op, Reduce), program.body.walk()))
    loaded = [op.result for op in ahead if isinstance(op, Load)]
    carried = [tile for op in ahead if isinstance(op, AnyLoop) for tile in op.carried]
    return max(sum(program.real_size(tile) >= size for tile in (*loaded, *carried)), 1)
