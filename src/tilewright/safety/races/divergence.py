"""Refuses a group operation that its members may not reach together."""

from __future__ import annotations

import numpy as np

from tilewright.errors import DivergenceError
from tilewright.ir.core import Op
from tilewright.ir.ops.groups import Agree, Collective
from tilewright.ir.threads import BLOCK
from tilewright.safety.races.affine import Affine
from tilewright.safety.races.reach import Reach


def require_whole_groups(op: Collective, reach: Reach) -> None:
    """No thread may get here whose group is cut short by the end of the block."""
    threads = len(reach.mask)
    left_over = threads % op.size
    if op.size < BLOCK and not op.ragged and reach.mask[threads - left_over :].any():
        message = f"{op.name} needs {op.size} threads, but in a block of {threads} the last group has {left_over}"
        raise DivergenceError(message, f"Use a multiple of {op.size} threads, or keep the others out.", op.location)


def require_together(op: Op, name: str, size: int, reach: Reach) -> None:
    """In each group of `size`, all the threads must get here or none."""
    level = _sufficient_level(size, reach)
    if reach.level < level:
        message = f"only some members of the group may reach {name}: {_cause(reach, level)}"
        advice = "Move it out of the branch or loop, or make the condition the same for all, as the group's `any` does."
        raise DivergenceError(message, advice, op.location)


def require_agreement(op: Agree, value: Affine, reach: Reach) -> None:
    if value.level < _sufficient_level(op.size, reach):
        advice = "Compute it from parameters and the group's index, or pass it through the group's broadcast."
        raise DivergenceError(f"{op.name} may differ between the members of a group", advice, op.location)


def _sufficient_level(size: int, reach: Reach) -> int:
    """A block that is smaller than `size` need only be uniform as a whole."""
    padded_threads = 2 ** (len(reach.mask) - 1).bit_length()
    return min(size, padded_threads)


def _cause(reach: Reach, level: int) -> str:
    """Name two threads of a group that part, or else the line where they may."""
    leaders = np.arange(len(reach.mask)) // level * level
    differing = np.flatnonzero(reach.mask != reach.mask[leaders])
    if len(differing):
        rank = int(differing[0])
        leader = int(leaders[rank])
        inside, outside = (rank, leader) if reach.mask[rank] else (leader, rank)
        return f"thread {inside} may, and thread {outside} does not"
    locations = [guard.location for guard, _ in reach.guards if guard.level < level and guard.location]
    if not locations:
        return "they may part before it"
    first = min(locations, key=lambda location: location.line)
    return f"they may part at line {first.line}, `{first.text.strip()}`"
